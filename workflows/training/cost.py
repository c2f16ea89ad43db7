"""The arithmetic of training: what a stage will take, and what each step took."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from workflows import models
from workflows.core import gpus
from workflows.core.config.schema import Config
from workflows.core.gpus import Speed
from workflows.methods import specs
from workflows.models.protocol import Architecture, Condition, Denoiser, Flops
from workflows.runtime.world import World

# The share of a GPU's peak that the hours assume, with recomputed blocks counted as work. It is not a measurement.
ASSUMED_UTILISATION = 0.35
FLOP_UNITS = {"GFLOP": 1e9, "TFLOP": 1e12, "PFLOP": 1e15, "EFLOP": 1e18, "ZFLOP": 1e21}


@dataclass(frozen=True)
class Cost:
    flops: float
    """The model's own: what activation checkpointing computes again is left out, as is usual for utilisation."""
    recomputed: float

    def hours(self, speed: Speed, ranks: int) -> float:
        return (self.flops + self.recomputed) / (ASSUMED_UTILISATION * speed.flops * ranks) / 3600


def backward(config: Config, forward: Flops) -> float:
    """The FLOPs of a backward pass. It repeats each product once for each input, but not for a frozen weight."""
    linear_repeats = 1 if config.model.lora_rank else 2
    return forward.linear * linear_repeats + forward.attention * 2


def estimate(config: Config, architecture: Architecture, stage: str) -> Cost:
    """At the largest geometry and the longest caption, without validation."""
    outline = models.outline(config.model.family)
    call = outline.flops(architecture, outline.shapes(architecture, models.largest(config, architecture)))
    phases = specs.of_stage(config, stage).phases()
    batch = getattr(config, stage).global_batch
    forward_passes = batch * sum(len(phase.steps) * phase.forward_passes for phase in phases)
    backward_passes = batch * sum(len(phase.steps) * phase.backward_passes for phase in phases)
    flops = forward_passes * sum(call) + backward_passes * backward(config, call)
    if config.model.activation_checkpointing:
        return Cost(flops, recomputed=backward_passes * sum(call))
    return Cost(flops, recomputed=0.0)


def speed_of(config: Config) -> Speed | None:
    """Of the GPU that is named, or else of the one that is here, if it is known."""
    if config.cost.gpu is not None:
        return gpus.named(config.cost.gpu)
    if config.device != "cpu" and torch.cuda.is_available():
        return gpus.of_card(torch.cuda.get_device_name(0))
    return None


def describe(config: Config, stage: str, cost: Cost, speed: Speed | None) -> str:
    work = f"Estimated work for {stage}: {_flops_in_words(cost.flops)}"
    if speed is None:
        return f"{work}. For the hours, name a GPU, as in cost.gpu=H100."
    ranks = config.distributed.nproc
    duration = hours_in_words(cost.hours(speed, ranks))
    return f"{work}, or {duration} on {ranks} x {speed.name} at an assumed {ASSUMED_UTILISATION:.0%} of its peak."


def _flops_in_words(flops: float) -> str:
    unit = "GFLOP"
    for name, size in FLOP_UNITS.items():
        if flops >= size:
            unit = name
    return f"{flops / FLOP_UNITS[unit]:,.3g} {unit}"


def hours_in_words(hours: float) -> str:
    minutes = 60 * hours
    if minutes >= 60:
        return f"{hours:,.1f} hours"
    if minutes >= 1.5:
        return f"{minutes:.0f} minutes"
    return "a minute or less"


@dataclass
class FlopCounter:
    """Counts the model calls of a step on this rank. Every rank makes the same calls."""

    config: Config
    architecture: Architecture
    world: World
    flops: float = 0.0
    tokens: int = 0
    started: float = 0.0
    _cache: dict[object, tuple[Flops, int]] = field(default_factory=dict)

    def counting(self, denoiser: Denoiser) -> Denoiser:
        """The same denoiser, whose calls are now counted."""
        return _CountedDenoiser(denoiser, self)

    def start(self) -> None:
        self.flops = 0.0
        self.tokens = 0
        self.started = time.perf_counter()

    def count(self, noisy: Tensor, conditions: Sequence[Condition], has_backward: bool) -> None:
        for condition in conditions:
            sizes = {name: tuple(tensor.shape) for name, tensor in condition.items()}
            key = (noisy.shape[1:], *sizes.values())
            if key not in self._cache:
                self._cache[key] = self._of_one_call(noisy.shape[1:], sizes)
            call, tokens = self._cache[key]
            self.tokens += tokens
            self.flops += sum(call)
            if has_backward:
                self.flops += backward(self.config, call)

    def figures(self) -> dict[str, float]:
        """The clock does not wait for the device: each update has just done so, to read its loss."""
        seconds = time.perf_counter() - self.started
        replicas = self.config.distributed.replicas
        flops_per_second = self.flops * replicas / self.world.size / seconds
        figures = {
            "speed/seconds": seconds,
            "speed/tokens_per_second": self.tokens * replicas / seconds,
            "speed/tflops": flops_per_second / 1e12,
        }
        if self.world.device.type == "cuda" and self._speed:
            figures["speed/utilisation"] = flops_per_second / self._speed.flops
        return figures

    @cached_property
    def _speed(self) -> Speed | None:
        return gpus.of_card(torch.cuda.get_device_name(self.world.device)) or speed_of(self.config)

    def _of_one_call(self, latent: Sequence[int], sizes: dict[str, tuple[int, ...]]) -> tuple[Flops, int]:
        """The FLOPs and the tokens of one sample, which may be of another bucket than `config.video`."""
        outline = models.outline(self.config.model.family)
        default = outline.shapes(self.architecture, self.config.video)
        frames, rows, columns = (latent[axis] * default.token_grid[axis] // default.latent[axis] for axis in range(3))
        shapes = replace(default, token_grid=(frames, rows, columns), condition=sizes)
        return outline.flops(self.architecture, shapes), shapes.tokens


@dataclass(frozen=True)
class _CountedDenoiser:
    denoiser: Denoiser
    flop_counter: FlopCounter

    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        velocity = self.denoiser(noisy, sigma, conditions)
        self.flop_counter.count(noisy, conditions, velocity.requires_grad)
        return velocity

    def with_features(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> tuple[Tensor, Tensor]:
        velocity, features = self.denoiser.with_features(noisy, sigma, conditions)
        self.flop_counter.count(noisy, conditions, velocity.requires_grad)
        return velocity, features
