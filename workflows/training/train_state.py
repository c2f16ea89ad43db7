"""A role that learns: its weights, its optimiser and, for the student, their moving average."""

from collections.abc import Collection, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from workflows.core.config.schema import OptimizerConfig
from workflows.core.experts import in_words
from workflows.methods.protocol import WarmUp
from workflows.models import experts
from workflows.runtime.sharding import local
from workflows.training.ema import EMA
from workflows.training.optimizer import Optimizer

T = TypeVar("T")


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def _prefixed(prefix: str, values: Mapping[str, T]) -> dict[str, T]:
    return {f"{prefix}.{name}": value for name, value in values.items()}


class TrainState:
    def __init__(
        self,
        transformer: nn.Module,
        head: nn.Module | None,
        config: OptimizerConfig,
        hidden: Collection[Tensor],
        ema_decay: float = 0.0,
        warm_up: WarmUp | None = None,
    ) -> None:
        """`hidden` holds the matrices that Muon would train."""
        model_weights = trainable(transformer)
        self.weights = _prefixed("model", model_weights)
        if head is not None:
            self.weights |= _prefixed("head", trainable(head))
        transformers = experts.each(transformer)
        self.experts = {f"model.{name}.": in_words(name) for name in transformers} if len(transformers) > 1 else {}
        """What each is called, by how the names of its weights begin."""
        self.optimizer = Optimizer(config, self.weights, hidden, experts=self.experts)
        self.warm_up = None
        if warm_up:
            self.warm_up = Optimizer(warm_up.optimizer, self.weights, hidden, warm_up.steps, self.experts)
        self.average = EMA(model_weights, ema_decay)
        modules: tuple[object, ...] = *transformers.values(), head
        self._sharded = [module for module in modules if isinstance(module, FSDPModule)]
        self._syncs_gradients = True

    @property
    def ema(self) -> dict[str, Tensor]:
        return self.average.wait()

    def sum_gradients(self, now: bool) -> None:
        """Whether the next backward pass sums its gradients over the ranks, or leaves them for a later one to."""
        if now != self._syncs_gradients:
            for module in self._sharded:
                module.set_requires_gradient_sync(now)
            self._syncs_gradients = now

    def optimizer_at(self, step: int) -> Optimizer:
        if self.warm_up and step <= self.warm_up.last_step:
            return self.warm_up
        return self.optimizer

    @torch.no_grad()
    def step(self, lr: float, optimizer: Optimizer | None = None) -> None:
        self.average.wait()
        (optimizer or self.optimizer).step(lr)
        self.average.update()

    @torch.no_grad()
    def checksum(self, prefix: str = "") -> list[float]:
        """Changes when this rank's share of the weights does, or of those whose names begin so."""
        weights = [weight for name, weight in self.weights.items() if name.startswith(prefix)]
        return torch.stack([local(weight).sum(dtype=torch.float64) for weight in weights]).tolist()

    def updates(self) -> dict[str, int]:
        """Of each expert so far, by its prefix."""
        optimizers = [self.optimizer, self.warm_up] if self.warm_up else [self.optimizer]
        return {prefix: sum(int(each.updates_of[prefix]) for each in optimizers) for prefix in self.experts}

    def state(self) -> dict[str, Tensor]:
        """Live tensors: a checkpoint is saved from them, and loaded into them."""
        state = {name: weight.detach() for name, weight in self.weights.items()}
        state |= _prefixed("optimizer", self.optimizer.state())
        if self.warm_up:
            state |= _prefixed("optimizer.warm_up", self.warm_up.state())
        return state | _prefixed("ema", self.ema)
