"""A replacement for one linear layer's forward pass, which casts and measures the tensors of its three matmuls."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import linear
from torch.utils.module_tracker import ModuleTracker

from workflows.debug.precision.casts import CASTS, INPUTS, NVFP4, CastContext
from workflows.debug.precision.delayed_scaling import DelayedScales
from workflows.debug.precision.rules import Rules
from workflows.debug.precision.statistics import DeviceMoments, Population, Statistic, measure, numbers_of
from workflows.runtime.quantisers import Quantised, random_hadamard

# Only asked whether a backward pass is running. It is never entered, so it installs no hook.
_AUTOGRAD = ModuleTracker()


@dataclass
class StepState:
    """Shared by a probe and its layers."""

    rank: int
    step: int = 0
    recording: bool = False


class InstrumentedLinear:
    def __init__(
        self, name: str, index: int, module: nn.Linear, rules: Rules, state: StepState, delayed: DelayedScales | None
    ) -> None:
        self.name = name
        self.index = index  # among the model's linear layers
        self.module = module
        self.rules = rules
        self.state = state
        self.delayed = delayed
        self.due: dict[str, list[Statistic]] = {}  # in this step, by tensor
        self.measured: dict[tuple[str, Population], list[DeviceMoments]] = {}
        self.backward_passes = 0
        self._original_forward = module.forward
        self._emulated = rules.changes_numbers

    def begin_step(self) -> None:
        self.due = self.rules.due(self.state.step)
        self.measured = {}
        self.backward_passes = 0

    def forward(self, x: Tensor) -> Tensor:
        if self._emulated:
            return self._emulated_forward(x)
        output = self._original_forward(x)
        if self.state.recording and (self.due or self.delayed):
            return _Measured.apply(output, x, self.module.weight, self)
        return output

    def _emulated_forward(self, x: Tensor) -> Tensor:
        dtype = _compute_dtype(x)
        x = x.to(dtype)
        weight = self.module.weight.to(dtype)
        bias = None if self.module.bias is None else self.module.bias.to(dtype)
        output = _Emulated.apply(x, weight, bias, self)
        if x.dim() == 1:
            return output[0]
        return output.unflatten(0, x.shape[:-1])

    def observe_forward(self, x: Tensor, weight: Tensor, output: Tensor) -> None:
        if _AUTOGRAD.is_bw:  # Activation checkpointing is recomputing numbers that were already measured.
            return
        self.observe("activation", x)
        self.observe("output", output)
        weight_is_measured = any(tensor == "weight" for tensor, _ in self.measured)
        if not weight_is_measured:
            self.observe("weight", weight)

    def observe(self, tensor: str, matrix: Tensor) -> None:
        """Add `matrix` to delayed scaling's amax, and to the statistics of `tensor` that are due."""
        if not self.state.recording or not matrix.numel():
            return
        if self.delayed and tensor in INPUTS:
            self.delayed.observe(self.index, tensor, matrix)
        populations: list[Population] = []
        for statistic in self.due.get(tensor, ()):
            populations += statistic.populations
        # Statistics share populations, and populations share round trips: each is computed once.
        round_trips: dict[tuple[str | None, bool], Quantised] = {}
        for population in dict.fromkeys(populations):
            x = matrix.T if population.columnwise else matrix
            key = (population.recipe, population.columnwise)
            if population.recipe and key not in round_trips:
                round_trips[key] = self._quantise(population.recipe, tensor, x)
            numbers = numbers_of(population, tensor, x, round_trips.get(key))
            self.measured.setdefault((tensor, population), []).extend(measure(numbers))

    def cast(self, gemm: str, tensor: str, matrix: Tensor) -> Tensor:
        """An input comes with its contracted axis last, which is the one that blocks follow."""
        name = self.rules.cast(gemm, tensor)
        if name is None or not matrix.numel():
            return matrix
        dtype = matrix.dtype
        if name == NVFP4 and gemm == "wgrad":
            matrix = random_hadamard(matrix)
        return self._quantise(name, tensor, matrix).values.to(dtype)

    def _quantise(self, name: str, tensor: str, x: Tensor) -> Quantised:
        def delayed_scale() -> Tensor:
            return self.delayed.scale(self.index, tensor) if self.delayed else x.new_ones(())

        def generator() -> torch.Generator:
            # Seeded by layer, step, rank and pass: resuming needs no saved state, and logging disturbs no draw.
            seed = f"{self.name} {self.state.step} {self.state.rank} {self.backward_passes}"
            return torch.Generator(x.device).manual_seed(zlib.crc32(seed.encode()))

        return CASTS[name](x, CastContext(tensor, delayed_scale, generator))


def _compute_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if torch.is_autocast_enabled(x.device.type) else x.dtype


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


class _Emulated(torch.autograd.Function):
    """y = x W^T + b as [rows, outputs], with the layer's casts around each of its three matmuls."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: InstrumentedLinear) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(x, weight)
        with torch.autocast(x.device.type, enabled=False):
            output = linear(layer.cast("fprop", "activation", _matrix(x)), layer.cast("fprop", "weight", weight), bias)
            layer.observe_forward(_matrix(x), weight, output)
            return layer.cast("fprop", "output", output)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad, _ = ctx.needs_input_grad
        dgrad = wgrad = None
        with torch.autocast(x.device.type, enabled=False):
            layer.observe("gradient", gradient)
            if x_needs_grad:
                dgrad = linear(layer.cast("dgrad", "gradient", gradient), layer.cast("dgrad", "weight", weight.T))
                layer.observe("dgrad", dgrad)
                dgrad = layer.cast("dgrad", "dgrad", dgrad).reshape(x.shape)
            if weight_needs_grad:
                wgrad = linear(
                    layer.cast("wgrad", "gradient", gradient.T), layer.cast("wgrad", "activation", _matrix(x).T)
                )
                layer.observe("wgrad", wgrad)
                wgrad = layer.cast("wgrad", "wgrad", wgrad)
        layer.backward_passes += 1
        bias_grad = gradient.sum(0) if bias_needs_grad else None
        return dgrad, wgrad, bias_grad, None


class _Measured(torch.autograd.Function):
    """The identity on the original layer's output. Training keeps PyTorch's own matmuls, so it stays bit-identical."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, layer: InstrumentedLinear) -> Tensor:
        ctx.layer = layer
        # The backward pass computes wgrad and dgrad a second time, only to measure them.
        ctx.save_for_backward(x if "wgrad" in layer.due else None, weight if "dgrad" in layer.due else None)
        with torch.autocast(x.device.type, enabled=False):
            layer.observe_forward(_matrix(x).to(output.dtype), weight.to(output.dtype), _matrix(output))
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        layer = ctx.layer
        x, weight = ctx.saved_tensors
        _, x_needs_grad, weight_needs_grad, _ = ctx.needs_input_grad
        gradient = _matrix(grad_output)
        with torch.autocast(gradient.device.type, enabled=False):
            layer.observe("gradient", gradient)
            if weight is not None and x_needs_grad:
                layer.observe("dgrad", gradient @ weight.to(gradient.dtype))
            if x is not None and weight_needs_grad:
                layer.observe("wgrad", gradient.T @ _matrix(x).to(gradient.dtype))
        return grad_output, None, None, None
