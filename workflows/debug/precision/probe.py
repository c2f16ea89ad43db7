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
from workflows.debug.precision.moments import Moments
from workflows.debug.precision.rules import Rules
from workflows.debug.precision.statistics import Population
from workflows.runtime.world import World

Measured = dict[tuple[str, str, Population], Moments]  # by layer, tensor and population


class Probe:
    """Casts apply to every call of the model. Only calls between `begin_step` and `end_step` are measured."""

    def __init__(self, module: nn.Module, rules: dict[str, Rules], log_path: Path, world: World) -> None:
        self._log_path, self._world, self._clock = log_path, world, StepState(world.rank)
        delayed = any(layer_rules.recipe == DELAYED for layer_rules in rules.values())
        self._delayed = DelayedScales(len(rules), world) if delayed else None
        layers = dict(module.named_modules())
        self._taps = [
            InstrumentedLinear(name, index, layers[name], layer_rules, self._clock, self._delayed)
            for index, (name, layer_rules) in enumerate(rules.items())
            if layer_rules.changes_numbers or layer_rules.logs
        ]
        for tap in self._taps:
            # A tap's Python state changes at every step, which would make a compiled block recompile as often.
            vars(tap.layer)["forward"] = torch.compiler.disable(tap.forward)

    def begin_step(self, step: int) -> None:
        self._clock.step, self._clock.recording = step, True
        for tap in self._taps:
            tap.begin_step()
        if self._delayed:
            self._delayed.forget_step()

    def end_step(self) -> dict[str, float]:
        """Collective. Logs the step's figures, and returns them on every rank as debug/LAYER_TENSOR_STAT."""
        self._clock.recording = False
        if self._delayed:
            self._delayed.update()
        if not any(tap.due for tap in self._taps):
            return {}
        merged = self._merged()
        figures = {
            (tap.name, tensor, statistic.name): statistic.finish(
                *(merged[tap.name, tensor, population] for population in statistic.populations)
            )
            for tap in self._taps
            for tensor, statistics in tap.due.items()
            for statistic in statistics
            if (tap.name, tensor, statistic.populations[0]) in merged
        }
        if figures and self._world.is_main:
            statistics_log.append(self._log_path, self._clock.step, figures)
        return {f"debug/{'_'.join(figure)}": value for figure, value in figures.items()}

    def _merged(self) -> Measured:
        local = {
            (tap.name, *key): reduce(Moments.merge, (piece.fetch() for piece in pieces))
            for tap in self._taps
            for key, pieces in tap.measured.items()
        }
        merged: Measured = {}
        for of_rank in self._world.gather(local):
            for key, moments in of_rank.items():
                if key not in merged:
                    merged[key] = moments
                elif key[1] != "weight":  # Every rank computes with the same whole weight.
                    merged[key] = merged[key].merge(moments)
        return merged

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Calls made in here are still cast, but are not measured and move no state."""
        recording, self._clock.recording = self._clock.recording, False
        try:
            yield
        finally:
            self._clock.recording = recording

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
