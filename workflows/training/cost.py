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
from workflows.models.protocol import Architecture, Condition, Denoiser, Flops
from workflows.runtime.world import World

# The share of a GPU's peak that the hours assume, with recomputed blocks counted as work. It is not a measurement.
ASSUMED_UTILISATION = 0.35


@dataclass(frozen=True)
class Cost:
    flops: float
    """The model's own: what activation checkpointing computes again is left out, as is usual for utilisation."""
    recomputed: float

    def hours(self, speed: Speed, ranks: int) -> float:
        return (self.flops + self.recomputed) / (ASSUMED_UTILISATION * speed.flops * ranks) / 3600


def backward(config: Config, forward: Flops) -> float:
    """Each product is done again for each of its two inputs, but for a frozen weight."""
    return forward.linear * (1 if config.model.lora_rank else 2) + forward.attention * 2


def estimate(config: Config, architecture: Architecture, stage: str) -> Cost:
    """At the largest geometry and the longest caption, without validation."""
    outline = models.outline(config.model.family)
    call = outline.flops(architecture, outline.shapes(architecture, models.largest(config, architecture)))
    calls, trained = (config.stage1.steps,) * 2 if stage == "stage1" else _calls_in_stage2(config)
    samples = getattr(config, stage).global_batch
    again = trained * sum(call) * config.model.activation_checkpointing
    return Cost(samples * (calls * sum(call) + trained * backward(config, call)), samples * again)


def _calls_in_stage2(config: Config) -> tuple[float, float]:
    """For one place in the batch, on average: all forward passes, and those that a backward pass follows."""
    method = config.method
    guided, gan = 1 + (method.teacher_guidance != 1), int(method.gan_weight > 0)
    warm_up, critic = method.regression_steps, config.stage2.steps - method.regression_steps
    student = critic // method.generator_update_interval
    calls = warm_up * (method.student_steps * method.regression_substeps * guided + 1)
    calls += student * (guided + 1)
    rollouts = critic * (method.student_steps + 1) / 2
    return calls + rollouts + critic * (1 + gan), warm_up + (critic + student) * (1 + gan)


def speed_of(config: Config) -> Speed | None:
    """Of the GPU that is named, or else of the one that is here, if it is known."""
    if config.cost.gpu is not None:
        return gpus.named(config.cost.gpu)
    return gpus.of_card(torch.cuda.get_device_name(0)) if config.device != "cpu" and torch.cuda.is_available() else None


def describe(config: Config, stage: str, cost: Cost, speed: Speed | None) -> str:
    power = min(max(len(f"{cost.flops:.0f}") - 1, 9) // 3, 7)
    work = f"Estimated work for {stage}: {cost.flops / 1000**power:,.3g} {'GTPEZ'[power - 3]}FLOP"
    if speed is None:
        return f"{work}. For the hours, name a GPU, as in cost.gpu=H100."
    ranks = config.distributed.nproc
    hours = cost.hours(speed, ranks)
    span = (
        f"{hours:,.1f} hours" if hours >= 1 else f"{60 * hours:.0f} minutes" if hours >= 1 / 40 else "a minute or less"
    )
    return f"{work}, or {span} on {ranks} x {speed.name} at an assumed {ASSUMED_UTILISATION:.0%} of its peak."


@dataclass
class FlopCounter:
    """Counts the model calls of a step on this rank. All ranks do alike."""

    config: Config
    architecture: Architecture
    world: World
    flops: float = 0.0
    tokens: int = 0
    started: float = 0.0
    _known: dict[object, tuple[Flops, int]] = field(default_factory=dict)

    def watching(self, denoiser: Denoiser) -> Denoiser:
        return _CountedDenoiser(denoiser, self)

    def start(self) -> None:
        self.flops, self.tokens, self.started = 0.0, 0, time.perf_counter()

    def count(self, noisy: Tensor, conditions: Sequence[Condition], trains: bool) -> None:
        for condition in conditions:
            sizes = {name: tuple(tensor.shape) for name, tensor in condition.items()}
            if (key := (noisy.shape[1:], *sizes.values())) not in self._known:
                self._known[key] = self._of_one_call(noisy.shape[1:], sizes)
            call, tokens = self._known[key]
            self.flops += sum(call) + trains * backward(self.config, call)
            self.tokens += tokens

    def figures(self) -> dict[str, float]:
        """The clock does not wait for the device: each update has just done so, to read its loss."""
        seconds, replicas = time.perf_counter() - self.started, self.config.distributed.replicas
        rate = self.flops * replicas / self.world.size / seconds
        found = {"seconds": seconds, "tokens_per_second": self.tokens * replicas / seconds, "tflops": rate / 1e12}
        if self.world.device.type == "cuda" and (speed := self._speed):
            found["utilisation"] = rate / speed.flops
        return {f"speed/{name}": value for name, value in found.items()}

    @cached_property
    def _speed(self) -> Speed | None:
        return gpus.of_card(torch.cuda.get_device_name(self.world.device)) or speed_of(self.config)

    def _of_one_call(self, latent: Sequence[int], sizes: dict[str, tuple[int, ...]]) -> tuple[Flops, int]:
        outline = models.outline(self.config.model.family)
        usual = outline.shapes(self.architecture, self.config.video)
        sides = zip(latent, usual.token_grid, usual.latent, strict=False)
        frames, rows, columns = (side * tokens // cells for side, tokens, cells in sides)
        shapes = replace(usual, token_grid=(frames, rows, columns), condition=sizes)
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
