"""A plan attached to a model, for the length of a training run."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path

import torch
from torch import Tensor, nn

from workflows.debug.precision import statistics_log
from workflows.debug.precision.casts import DELAYED
from workflows.debug.precision.delayed_scaling import DelayedScales
from workflows.debug.precision.instrumented_linear import InstrumentedLinear, StepState
from workflows.debug.precision.rules import Rules
from workflows.debug.precision.statistics import Moments, Population
from workflows.runtime.world import World

Measured = dict[tuple[str, str, Population], Moments]  # by layer, tensor and population


class Probe:
    """Casts apply to every call of the model. Only calls between `begin_step` and `end_step` are measured."""

    def __init__(self, module: nn.Module, rules: dict[str, Rules], log_path: Path, world: World) -> None:
        self._log_path = log_path
        self._world = world
        self._state = StepState(world.rank)
        self._delayed = None
        if any(layer_rules.recipe == DELAYED for layer_rules in rules.values()):
            self._delayed = DelayedScales(len(rules), world)
        self._layers: list[InstrumentedLinear] = []
        modules = dict(module.named_modules())
        for index, (name, layer_rules) in enumerate(rules.items()):
            if layer_rules.changes_numbers or layer_rules.logs:
                layer = InstrumentedLinear(name, index, modules[name], layer_rules, self._state, self._delayed)
                # Its Python state changes at every step, which would make a compiled block recompile as often.
                modules[name].forward = torch.compiler.disable(layer.forward)
                self._layers.append(layer)

    def begin_step(self, step: int) -> None:
        self._state.step = step
        self._state.recording = True
        for layer in self._layers:
            layer.begin_step()
        if self._delayed:
            self._delayed.begin_step()

    def end_step(self) -> dict[str, float]:
        """Every rank must call it. Logs the step's figures, and returns them as debug/LAYER_TENSOR_STAT."""
        self._state.recording = False
        if self._delayed:
            self._delayed.update()
        if not any(layer.due for layer in self._layers):
            return {}
        figures = self._figures(self._merge_over_ranks())
        if figures and self._world.is_main:
            statistics_log.append(self._log_path, self._state.step, figures)
        return {f"debug/{layer}_{tensor}_{stat}": value for (layer, tensor, stat), value in figures.items()}

    def _merge_over_ranks(self) -> Measured:
        local: Measured = {}
        for layer in self._layers:
            for (tensor, population), pieces in layer.measured.items():
                local[layer.name, tensor, population] = reduce(Moments.merge, (piece.fetch() for piece in pieces))
        merged: Measured = {}
        for of_rank in self._world.gather(local):
            for key, moments in of_rank.items():
                _, tensor, _ = key
                if key not in merged:
                    merged[key] = moments
                elif tensor != "weight":  # Every rank computes with the same whole weight.
                    merged[key] = merged[key].merge(moments)
        return merged

    def _figures(self, measured: Measured) -> dict[statistics_log.Figure, float]:
        """A tensor that did not occur has none: a step that makes no update has no gradient."""
        figures = {}
        for layer in self._layers:
            for tensor, statistics in layer.due.items():
                for statistic in statistics:
                    keys = [(layer.name, tensor, population) for population in statistic.populations]
                    if keys[0] in measured:
                        moments = [measured[key] for key in keys]
                        figures[layer.name, tensor, statistic.name] = statistic.compute(*moments)
        return figures

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Calls made in here are still cast, but are not measured and move no state."""
        was_recording = self._state.recording
        self._state.recording = False
        try:
            yield
        finally:
            self._state.recording = was_recording

    def rewind(self, step: int) -> None:
        """Drop the log's records of steps after `step`, the last one that a resumed run keeps."""
        if self._world.is_main:
            statistics_log.rewind(self._log_path, step)

    def state_dict(self) -> dict[str, Tensor]:
        """The same on every rank. Empty unless the recipe is delayed scaling."""
        return self._delayed.state_dict() if self._delayed else {}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if self._delayed:
            self._delayed.load_state_dict(state)
