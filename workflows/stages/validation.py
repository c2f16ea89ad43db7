"""Samples during training: a video for people, and in stage 2 the measures that early stopping goes by."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from oracle.video import write_video
from workflows.core import records
from workflows.core.errors import JudgedBad
from workflows.datasets import images
from workflows.datasets.encoded import PromptRows
from workflows.datasets.store import Store
from workflows.evaluation import early_stopping
from workflows.evaluation.alarm import Alarm
from workflows.evaluation.early_stopping import History, ValidationResult
from workflows.evaluation.samples import Measurer, Samples, Video
from workflows.evaluation.scores import Scores, score
from workflows.models.protocol import Condition
from workflows.stages.job import Job
from workflows.stages.references import image_of, training_clips
from workflows.stages.validation_samples import ValidationSamples
from workflows.training import checkpoints
from workflows.training.loop import Validator
from workflows.training.roles import Role
from workflows.training.tracking import read_metrics
from workflows.training.train_state import TrainState

log = logging.getLogger(__name__)


class Validation(Validator):
    """It runs on every rank."""

    def __init__(
        self,
        job: Job,
        stage: Path,
        roles: dict[str, Role],
        train_states: Mapping[str, TrainState],
        texts: Mapping[str, Condition],
        store: Store | PromptRows,
    ) -> None:
        self.job = job
        self.config = job.config
        self.stage = stage
        self.train_states = train_states
        self.student = train_states.get("student")
        self.texts = texts
        self.folder = stage / "validation"
        self.steps = getattr(job.config, stage.name).steps
        self.pipeline = job.run / ("teacher" if self.student else "base")
        negative = texts[self.config.generation.negative_prompt]
        self.samples = ValidationSamples(job, self.folder, self.pipeline, roles, negative, store)
        self.alarm = Alarm()
        self._second_look: tuple[int, str | None] | None = None
        self._references: tuple[Samples, Scores, Scores] | None = None
        if self.config.validation.every:
            self.start = job.world.on_main(self._encode_image)

    def catch_up(self, step: int, heed: Callable[[], None]) -> None:
        self.samples.forget_students(but_of_step=step)
        is_due, alarm = self.job.world.on_main(lambda: self._unfinished(step))
        self._validate(step, is_due, alarm, heed)

    def after(self, step: int, figures: Mapping[str, float], heed: Callable[[], None]) -> None:
        alarm = self.job.world.on_main(lambda: self._or_second_look(step, self.alarm.hear(step, figures)))
        if alarm and not self.config.validation.every and self.alarm.calls == 1:
            log.warning("At step %d, %s. With validation.every=0, nothing looks at the student.", step, alarm)
        self._validate(step, self._is_due(step), alarm, heed)

    def _or_second_look(self, step: int, alarm: str | None) -> str | None:
        """Until that is due, the alarm calls no other. Stage 1 has no alarm."""
        if self._second_look and step <= self._second_look[0]:
            return self._second_look[1] if step == self._second_look[0] else None
        return alarm if self.student else None

    def _is_due(self, step: int) -> bool:
        every = self.config.validation.every
        return bool(step and every) and (step % every == 0 or step == self.steps)

    @property
    def _is_judged(self) -> bool:
        return bool(self.student) and early_stopping.is_on(self.config)

    def _unfinished(self, step: int) -> tuple[bool, str | None]:
        """What a signal cut short at that step: the validation that was due, and the alarm's. The alarm catches up."""
        alarm = self.alarm.replay(read_metrics(self.job.run.root)).get(step) if self.student else None
        history = History.read(self.stage, before=step + 1)
        if self.student and (self.stage / early_stopping.HISTORY).exists():
            history.write(self.stage)
        is_done = any(each.step == step for each in history.looks) if self._is_judged else self._video(step).exists()
        self._second_look = history.second_look()
        is_answered = any(each.step == step for each in history.alarms)
        return self._is_due(step) and not is_done, None if is_answered else self._or_second_look(step, alarm)

    @torch.no_grad()
    def _validate(self, step: int, is_due: bool, alarm: str | None, heed: Callable[[], None]) -> None:
        if is_due:
            heed()
            # What is shown and ranked is what would be exported.
            self._look(step, self.config.export.weights, None, heed)
        if alarm and self.config.validation.every and step < self.steps:
            heed()
            log.info("At step %d, %s. A validation decides whether that does harm.", step, alarm)
            # Their average would show the harm only later.
            self._look(step, "student", alarm, heed)

    def _look(self, step: int, weights: str, alarm: str | None, heed: Callable[[], None]) -> None:
        with self.student.average.applied() if self.student and weights == "ema" else nullcontext():
            self._show(step)
            if not (self._is_judged or alarm):
                return
            found = self.samples.of_student(step, weights, heed)
        if self._references is None:
            theirs = self.samples.of_teacher(heed)
            self._references = theirs, score(theirs, theirs), score(self.samples.of_start(heed), theirs)
        theirs, teacher, start = self._references
        now = self.job.world.on_main(lambda: early_stopping.assess(step, score(found, theirs), teacher, start, alarm))
        self._judge(now)

    def _encode_image(self) -> Condition:
        if (image := image_of(self.job, self.job.plan.request)) is None:
            return {}
        with self.job.family.image_encoder(self.pipeline, self.job.loading) as encode:
            return encode(images.as_input(image), self.config.video)

    def _video(self, step: int) -> Path:
        return self.folder / f"step-{step}.mp4"

    def _show(self, step: int) -> None:
        prompt = {**self.start, **self.texts[self.job.plan.request.prompt]}
        batch = self.samples.batch([prompt], "validation", 0, self.config.video)
        latents = self.samples.few_steps("student", batch) if self.student else self.samples.many_steps(batch)
        self.job.world.on_main(lambda: self._write_video(latents, step))

    def _write_video(self, latents: Tensor, step: int) -> None:
        job = self.job
        with job.loader.decoder(self.pipeline) as decode:
            (video,) = decode(latents, f"The validation sample at step {step}")
        write_video(self._video(step), video, self.config.video.fps)
        job.tracker.video(self.stage.name, step, "validation/video", self._video(step))
        sample = Measurer()(video, job.plan.request.prompt, clips=self._clips)
        figures = {f"validation/{name}": float(sample[name]) for name in early_stopping.OF_ONE_SAMPLE if name in sample}
        job.tracker.log(self.stage.name, step, figures)

    @cached_property
    def _clips(self) -> list[Video]:
        """The training clips of the judged prompt."""
        prompt, image = self.job.plan.request
        return [] if image else list(training_clips(self.job, [prompt])[prompt].values())

    def _judge(self, now: ValidationResult) -> None:
        """Keep the student if it is the best so far, and stop the stage if it has gone bad."""
        job, step = self.job, now.step
        job.tracker.log(self.stage.name, step, now.figures)
        log.info("%s", now)

        history = job.world.on_main(lambda: History.read(self.stage))
        of_its_kind = history.alarms if now.alarm else history.looks
        of_its_kind.append(now)
        if not now.alarm and early_stopping.best(history.looks) is now:
            self._save_best(step)
        job.world.on_main(lambda: history.write(self.stage))
        self.samples.forget_students()
        self._second_look = history.second_look() if self.config.validation.patience else None

        if step == self.steps or not self.config.evaluation.gate:
            return
        if reason := early_stopping.reason_to_stop(of_its_kind, self.config.validation.patience):
            raise JudgedBad(f"Stage 2 was stopped at step {step} of {self.steps}. {reason}\nSee {self.folder}.")

    def _save_best(self, step: int) -> None:
        """With its critic, so that `stage2.init_from` can go on from it."""
        folder = self.stage / early_stopping.BEST
        weights: dict[str, Tensor] = {}
        for role, train_state in self.train_states.items():
            state = train_state.state()
            weights |= {f"{role}.{name}": state[name] for name in state if not name.startswith("optimizer.")}
        updates = {"student": int(self.train_states["student"].optimizer.updates)}
        self.job.world.on_main(partial(_discard_later, folder, step))
        checkpoints.save(folder, step, updates, weights, 1, self.job.world)


def _discard_later(best: Path, step: int) -> None:
    """A run that resumes from an earlier checkpoint may meet a best one of steps that it is yet to repeat."""
    for number, folder in checkpoints.numbered(best).items():
        if number > step:
            records.discard(folder)
