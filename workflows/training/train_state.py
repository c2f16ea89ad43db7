"""A role that learns: its weights, its optimiser and, for the student, their moving average."""

from collections.abc import Collection

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from workflows.core.config.schema import OptimizerConfig
from workflows.runtime.sharding import local
from workflows.training.ema import EMA
from workflows.training.optimizer import Optimizer


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


class TrainState:
    def __init__(
        self,
        transformer: nn.Module,
        head: nn.Module | None,
        config: OptimizerConfig,
        hidden: Collection[Tensor],
        ema_decay: float = 0.0,
        warm_up: tuple[OptimizerConfig, int] | None = None,
    ) -> None:
        """`warm_up` is another optimiser, for that many first steps."""
        own = trainable(transformer)
        self.weights = {f"model.{name}": weight for name, weight in own.items()}
        self.weights |= {f"head.{name}": weight for name, weight in trainable(head).items()} if head is not None else {}
        self.optimizer = Optimizer(config, self.weights, hidden)
        self.warm_up = Optimizer(warm_up[0], self.weights, hidden, warm_up[1]) if warm_up else None
        self.average = EMA(own, ema_decay)
        modules: tuple[object, ...] = transformer, head
        self._sharded = [module for module in modules if isinstance(module, FSDPModule)]
        self._sums = True

    @property
    def ema(self) -> dict[str, Tensor]:
        return self.average.wait()

    def sum_gradients(self, now: bool) -> None:
        """Whether the next backward pass sums its gradients over the ranks, or leaves them for a later one to."""
        for module in self._sharded if now != self._sums else ():
            module.set_requires_gradient_sync(now)
        self._sums = now

    def optimizer_at(self, step: int) -> Optimizer:
        return self.warm_up if self.warm_up and step <= self.warm_up.last_step else self.optimizer

    @torch.no_grad()
    def step(self, lr: float, optimizer: Optimizer | None = None) -> None:
        self.average.wait()
        (optimizer or self.optimizer).step(lr)
        self.average.update()

    @torch.no_grad()
    def checksum(self) -> list[float]:
        """Changes when this rank's share of the weights does."""
        return torch.stack([local(weight).sum(dtype=torch.float64) for weight in self.weights.values()]).tolist()

    def state(self) -> dict[str, Tensor]:
        """Live tensors: a checkpoint is saved from them, and loaded into them."""
        return {
            **{name: weight.detach() for name, weight in self.weights.items()},
            **{f"optimizer.{name}": value for name, value in self.optimizer.state().items()},
            **{f"optimizer.warm_up.{name}": x for name, x in (self.warm_up.state() if self.warm_up else {}).items()},
            **{f"ema.{name}": average for name, average in self.ema.items()},
        }
