"""The one training loop. It knows nothing of diffusion: a method yields phases, and each is one optimiser update."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from workflows.core.config.schema import CheckpointConfig
from workflows.core.errors import Diverged, JudgedBad, Stopped
from workflows.core.logs import progress
from workflows.debug.precision import Probe
from workflows.methods.protocol import Batch, Method, Phase
from workflows.runtime import process
from workflows.runtime.world import World
from workflows.training import checkpoints
from workflows.training.batches import Batches
from workflows.training.cost import FlopCounter
from workflows.training.optimizer import learning_rate
from workflows.training.tracking import Tracker
from workflows.training.train_state import TrainState

log = logging.getLogger(__name__)

# Each sample's id, and its losses by name.
Samples = list[tuple[str, dict[str, float]]]
# By role and by an expert's prefix, which is empty for the whole role: that expert's updates, and the checksum.
Progress = dict[tuple[str, str], tuple[int | None, list[float]]]


def accumulate(
    phase: Phase, batches: list[Batch], summing: Callable[[bool], None] = lambda _: None
) -> list[dict[str, Tensor]]:
    """Leave the mean gradient on the role's weights, with one graph alive at a time. Returns the losses to log.

    Before each microbatch, `summing` is told whether it is the last.
    """
    logged = []
    for batch in batches:
        summing(batch is batches[-1])
        loss = phase.loss(batch)
        (loss.total.mean() / len(batches)).backward()
        logged.append({name: values.detach() for name, values in loss.parts.items()})
    return logged


class Validator:
    """Looks at the model between steps. This one does nothing.

    Where it works for long, it calls `heed` now and then, which raises once a signal has come.
    """

    def catch_up(self, step: int, heed: Callable[[], None]) -> None:
        """Training goes on from `step`. Finish what was cut short there."""

    def after(self, step: int, figures: Mapping[str, float], heed: Callable[[], None]) -> None:
        """`figures` are those that the step logged."""


@dataclass
class Loop:
    folder: Path
    steps: int
    method: Method
    train_states: dict[str, TrainState]
    batches: Batches
    checkpoint: CheckpointConfig
    tracker: Tracker
    world: World
    validator: Validator = field(default_factory=Validator)
    probe: Probe | None = None
    flop_counter: FlopCounter | None = None
    reduce_once: bool = False
    """Whether ranks keep whole gradients until the last microbatch, and sum them only then."""
    find_origin: Callable[[], checkpoints.Checkpoint | None] = lambda: None
    """Whose weights the roles begin with, if `folder` has no checkpoint. Optimisers and steps begin afresh."""

    def run(self) -> dict[str, int]:
        """Train from the newest whole checkpoint in `folder`, if any. Returns the number of updates of each phase."""
        stage = self.folder.name
        start, updates = self._restore()
        self.tracker.rewind(stage, start)
        before = self._progress()
        updated: set[str] = set()
        with process.stop_when_ready() as signals, progress(stage, self.steps, start, self.world.is_main) as bar:

            def heed() -> None:
                # All ranks stop at the same place, whichever of them got the signal.
                for received in self.world.gather(signals[:1]):
                    if received:
                        raise Stopped(received[0])

            with self._saving_if_stopped(start, updates, is_saved=True):
                self.validator.catch_up(start, heed)
            for step in range(start + 1, self.steps + 1):
                phases = list(self.method.phases(step))
                figures = self.step(step, phases)
                updates.update(phase.name for phase in phases)
                updated.update(phase.role for phase in phases)
                self.tracker.log(stage, step, figures)
                losses = (f"{name} {value:.4g}" for name, value in figures.items() if name.endswith("/loss"))
                bar.set_postfix_str(", ".join(losses), refresh=False)
                bar.update()

                is_last = step == self.steps
                if is_last:
                    self._require_learning(before, updated)
                saves = is_last or (self.checkpoint.every > 0 and step % self.checkpoint.every == 0)
                if saves:
                    self._save(step, updates)
                # After the save: decoding a video needs memory of its own, and a failure must not cost the steps.
                with self._saving_if_stopped(step, updates, saves):
                    self.validator.after(step, figures, heed)
                    heed()
        return dict(updates)

    @contextmanager
    def _saving_if_stopped(self, step: int, updates: Counter[str], is_saved: bool) -> Iterator[None]:
        """By a signal, or as bad: the user may disagree, and go on from here."""
        try:
            with self.probe.paused() if self.probe else nullcontext():
                yield
        except (JudgedBad, Stopped) as stop:
            if not is_saved:
                self._save(step, updates)
            if isinstance(stop, JudgedBad):
                raise
            saved = f"{self.folder.name}/checkpoint-{step}"
            raise Stopped(f"Stopped by {stop}, after saving {saved}. {process.RESUME}") from None

    def step(self, step: int, phases: Iterable[Phase]) -> dict[str, float]:
        """Make its updates. Returns what is to be logged."""
        if self.probe:
            self.probe.begin_step(step)
        if self.flop_counter:
            self.flop_counter.start()
        batches = self.batches.at(step)
        figures: dict[str, float] = {}
        for phase in phases:
            figures |= self._update(phase, batches, step)
        if self.probe:
            figures |= self.probe.end_step()
        if self.flop_counter:
            figures |= self.flop_counter.figures()
        return figures

    def _update(self, phase: Phase, batches: list[Batch], step: int) -> dict[str, float]:
        train_state = self.train_states[phase.role]
        logged = accumulate(phase, batches, lambda is_last: train_state.sum_gradients(is_last or not self.reduce_once))
        columns = {name: torch.cat([parts[name] for parts in logged]) for name in logged[0]}
        # In one transfer, as each waits for the device.
        norm, *values = torch.cat([train_state.optimizer.clip()[None], *columns.values()]).tolist()
        ids = [sample for batch in batches for sample in batch.ids]
        mine: Samples = []
        for index, sample in enumerate(ids):
            mine.append((sample, dict(zip(columns, values[index :: len(ids)], strict=True))))
        samples = [sample for rank in self.world.gather(mine) for sample in rank]
        self._require_finite(phase, step, samples, norm)

        optimizer = train_state.optimizer_at(step)
        lr = learning_rate(optimizer.config, step, optimizer.last_step or self.steps)
        train_state.step(lr, optimizer)
        figures = {"grad_norm": norm, "lr": lr}
        for name in columns:
            figures[name] = fmean(losses[name] for _, losses in samples)
        return {f"{phase.name}/{name}": value for name, value in figures.items()}

    def _require_finite(self, phase: Phase, step: int, samples: Samples, norm: float) -> None:
        broken = [sample for sample, losses in samples if not all(map(math.isfinite, losses.values()))]
        if not broken and math.isfinite(norm):
            return
        if self.probe:  # This step's statistics are the ones that show which layer went wrong.
            self.probe.end_step()
        what = "loss" if broken else "gradient"
        suspects = ", ".join(dict.fromkeys(broken or [sample for sample, _ in samples]))
        newest = next(iter(checkpoints.numbered(self.folder).values()), None)
        kept = f", and {newest} is kept" if newest else ""
        raise Diverged(
            f"The {phase.role}'s {what} is not finite at step {step} of {self.folder.name}, on sample {suspects}. "
            f"The update was not applied{kept}.\n"
            "Check that sample's stored latent, or lower the learning rate."
        )

    def _progress(self) -> Progress:
        found: Progress = {}
        for role, train_state in self.train_states.items():
            found[role, ""] = None, train_state.checksum()
            for prefix, updates in train_state.updates().items():
                found[role, prefix] = updates, train_state.checksum(prefix)
        return found

    def _require_learning(self, before: Progress, updated: set[str]) -> None:
        for (role, prefix), (updates, checksum) in sorted(self._progress().items()):
            earlier_updates, earlier_checksum = before[role, prefix]
            was_updated = updates != earlier_updates if prefix else role in updated
            if was_updated and all(self.world.gather(checksum == earlier_checksum)):
                whose = f"{role}'s {self.train_states[role].experts[prefix]}" if prefix else role
                raise JudgedBad(
                    f"The {whose}'s weights are the same after its updates in {self.folder.name}: it never trained.\n"
                    f"Look at {role}/grad_norm and {role}/lr in metrics.jsonl."
                )

    def _save(self, step: int, updates: Counter[str]) -> None:
        checkpoints.save(self.folder, step, dict(updates), self._state(), self.checkpoint.keep, self.world)

    def _state(self) -> dict[str, Tensor]:
        parts = {role: train_state.state() for role, train_state in self.train_states.items()}
        if self.probe:
            parts["probe"] = self.probe.state_dict()
        state = {}
        for part, tensors in parts.items():
            state.update({f"{part}.{name}": tensor for name, tensor in tensors.items()})
        return state

    def _restore(self) -> tuple[int, Counter[str]]:
        """The last step that was saved, and the updates of each phase up to it."""
        start = 0
        updates: Counter[str] = Counter()
        found = self.world.on_main(lambda: checkpoints.latest(self.folder))
        if found:
            log.info("Continuing from %s.", found.folder)
            state = self._state()
            found.load(state, self.world)
            if self.probe:
                self.probe.load_state_dict({name: state[f"probe.{name}"] for name in self.probe.state_dict()})
            start = found.step
            updates.update(found.updates)
        elif origin := self.world.on_main(self.find_origin):
            self._take_weights(origin)
        if self.probe:
            self.probe.rewind(start)
        return start, updates

    def _take_weights(self, origin: checkpoints.Checkpoint) -> None:
        log.info("Beginning with the weights of %s.", origin.folder)
        stored = origin.shapes()
        for role, train_state in self.train_states.items():
            weights = {f"{role}.{name}": weight.detach() for name, weight in train_state.weights.items()}
            if absent := weights.keys() - stored.keys():
                log.warning("It lacks %d of the %s's %d tensors, which begin anew.", len(absent), role, len(weights))
            if found := {name: weight for name, weight in weights.items() if name in stored}:
                origin.load(found, self.world)
            train_state.average.restart()
            average = {f"{role}.ema.{name}": weight for name, weight in train_state.ema.items()}
            if average and average.keys() <= stored.keys():
                origin.load(average, self.world)
