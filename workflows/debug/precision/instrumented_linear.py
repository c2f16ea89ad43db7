"""The stand-in for one linear layer's forward pass, which casts and measures the tensors of its three matmuls."""

import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear
from torch.utils.module_tracker import ModuleTracker

from workflows.debug.precision.casts import CASTS, INPUTS, NVFP4, CastContext
from workflows.debug.precision.delayed_scaling import DelayedScales
from workflows.debug.precision.moments import DeviceMoments, measure
from workflows.debug.precision.rules import Rules
from workflows.debug.precision.statistics import Population, Statistic, members
from workflows.runtime.quantisers import Quantised, random_hadamard

_AUTOGRAD = ModuleTracker()


@dataclass
class StepState:
    """Shared by a probe and its layers."""

    rank: int
    step: int = 0
    recording: bool = False


@dataclass(eq=False)
class InstrumentedLinear:
    name: str
    index: int  # among the model's linear layers
    layer: nn.Linear
    rules: Rules
    clock: StepState
    delayed: DelayedScales | None
    due: dict[str, list[Statistic]] = field(default_factory=dict)
    measured: dict[tuple[str, Population], list[DeviceMoments]] = field(default_factory=dict)
    backward_passes: int = 0

    def __post_init__(self) -> None:
        self._stock_forward = self.layer.forward
        self._emulated = self.rules.changes_numbers

    def begin_step(self) -> None:
        self.due, self.measured, self.backward_passes = self.rules.due(self.clock.step), {}, 0

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        if self._emulated:
            dtype = _compute_dtype(x)
            x, weight = x.to(dtype), weight.to(dtype)
            output = _Emulated.apply(x, weight, None if bias is None else bias.to(dtype), self)
            return output.unflatten(0, x.shape[:-1]) if x.dim() > 1 else output[0]
        output = self._stock_forward(x)
        if not (self.clock.recording and (self.due or self.delayed)):
            return output
        return _Measured.apply(output, x, weight, self)

    def forward_pass(self, x: Tensor, weight: Tensor, output: Tensor) -> None:
        # A forward pass inside a backward pass is activation checkpointing's second look at the same numbers.
        if not _AUTOGRAD.is_bw:
            self.see("activation", x)
            self.see("output", output)
            if all(tensor != "weight" for tensor, _ in self.measured):
                self.see("weight", weight)

    def see(self, tensor: str, matrix: Tensor) -> None:
        if not self.clock.recording or not matrix.numel():
            return
        if self.delayed and tensor in INPUTS:
            self.delayed.see(self.index, tensor, matrix)
        casts: dict[tuple[str | None, bool], Quantised | None] = {}
        for population in dict.fromkeys(p for statistic in self.due.get(tensor, ()) for p in statistic.populations):
            x = matrix.T if population.columnwise else matrix
            key = population.recipe, population.columnwise
            if key not in casts:
                casts[key] = self._quantise(population.recipe, tensor, x) if population.recipe else None
            self.measured.setdefault((tensor, population), []).extend(
                measure(members(population, tensor, x, casts[key]))
            )

    def cast(self, gemm: str, tensor: str, matrix: Tensor) -> Tensor:
        """An input comes with its contracted axis last, which is the one that blocks follow."""
        name = self.rules.cast(gemm, tensor)
        if name is None or not matrix.numel():
            return matrix
        rotated = random_hadamard(matrix) if (name, gemm) == (NVFP4, "wgrad") else matrix
        return self._quantise(name, tensor, rotated).values.to(matrix.dtype)

    def _quantise(self, name: str, tensor: str, x: Tensor) -> Quantised:
        def delayed_scale() -> Tensor:
            return self.delayed.scale(self.index, tensor) if self.delayed else x.new_ones(())

        def generator() -> torch.Generator:
            # Its own stream, fixed by place and time: resuming needs no saved state, and logging draws nothing.
            place = f"{self.name} {self.clock.step} {self.clock.rank} {self.backward_passes}"
            return torch.Generator(x.device).manual_seed(zlib.crc32(place.encode()))

        return CASTS[name](x, CastContext(tensor, delayed_scale, generator))


def _compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Emulated(torch.autograd.Function):
    """y = x W^T + b as [rows, outputs], with the layer's casts around each of its three matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tap: InstrumentedLinear) -> Tensor:
        ctx.tap = tap
        ctx.save_for_backward(x, weight)
        with torch.autocast(x.device.type, enabled=False):
            output = linear(tap.cast("fprop", "activation", _matrix(x)), tap.cast("fprop", "weight", weight), bias)
            tap.forward_pass(_matrix(x), weight, output)
            return tap.cast("fprop", "output", output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        tap, (x, weight) = ctx.tap, ctx.saved_tensors
        dgrad = wgrad = None
        with torch.autocast(x.device.type, enabled=False):
            tap.see("gradient", gradient)
            if ctx.needs_input_grad[0]:
                dgrad = linear(tap.cast("dgrad", "gradient", gradient), tap.cast("dgrad", "weight", weight.T))
                tap.see("dgrad", dgrad)
                dgrad = tap.cast("dgrad", "dgrad", dgrad).reshape(x.shape)
            if ctx.needs_input_grad[1]:
                wgrad = linear(tap.cast("wgrad", "gradient", gradient.T), tap.cast("wgrad", "activation", _matrix(x).T))
                tap.see("wgrad", wgrad)
                wgrad = tap.cast("wgrad", "wgrad", wgrad)
        tap.backward_passes += 1
        return dgrad, wgrad, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


class _Measured(torch.autograd.Function):
    """The identity on the stock layer's output. Training keeps PyTorch's own matmuls, so it stays bit-identical."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, tap: InstrumentedLinear) -> Tensor:
        ctx.tap = tap
        ctx.save_for_backward(x if "wgrad" in tap.due else None, weight if "dgrad" in tap.due else None)
        with torch.autocast(x.device.type, enabled=False):
            tap.forward_pass(_matrix(x).to(output.dtype), weight.to(output.dtype), _matrix(output))
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        tap, (x, weight), gradient = ctx.tap, ctx.saved_tensors, _matrix(grad_output)
        with torch.autocast(gradient.device.type, enabled=False):
            tap.see("gradient", gradient)
            if weight is not None and ctx.needs_input_grad[1]:
                tap.see("dgrad", gradient @ weight.to(gradient.dtype))
            if x is not None and ctx.needs_input_grad[2]:
                tap.see("wgrad", gradient.T @ _matrix(x).to(gradient.dtype))
        return grad_output, None, None, None
