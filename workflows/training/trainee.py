"""A role that learns: its weights, its optimiser and, for the student, their moving average."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from workflows.core.config.schema import OptimizerConfig
from workflows.runtime.sharding import local
from workflows.training.optimizer import Optimizer


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


class Trainee:
    def __init__(
        self,
        transformer: nn.Module,
        head: nn.Module | None,
        config: OptimizerConfig,
        hidden: Collection[Tensor],
        ema_decay: float = 0.0,
    ) -> None:
        own = trainable(transformer)
        self.weights = {f"model.{name}": weight for name, weight in own.items()}
        self.weights |= {f"head.{name}": weight for name, weight in trainable(head).items()} if head is not None else {}
        self.optimizer = Optimizer(config, self.weights, hidden)
        self.ema_decay = ema_decay
        # On the CPU: it is touched once an update, and would be a whole model's worth of device memory.
        self.ema = {name: weight.detach().to("cpu", copy=True) for name, weight in own.items() if ema_decay > 0}

    @torch.no_grad()
    def step(self, lr: float) -> None:
        self.optimizer.step(lr)
        for name, average in self.ema.items():
            local(average).lerp_(local(self.weights[f"model.{name}"]).cpu(), 1 - self.ema_decay)

    @torch.no_grad()
    def checksum(self) -> list[float]:
        """Changes when this rank's share of the weights does."""
        return torch.stack([local(weight).sum(dtype=torch.float64) for weight in self.weights.values()]).tolist()

    def state(self) -> dict[str, Tensor]:
        """Live tensors: a checkpoint is saved from them, and loaded into them."""
        return {
            **{name: weight.detach() for name, weight in self.weights.items()},
            **{f"optimizer.{name}": value for name, value in self.optimizer.state().items()},
            **{f"ema.{name}": average for name, average in self.ema.items()},
        }
