"""Samples during training: a video for people, and in stage 2 the measures that early stopping goes by."""

import logging
import shlex
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path

import torch
from torch import Tensor

from oracle.video import write_video
from workflows.core import records
from workflows.core.config.schema import guidance_of
from workflows.core.errors import JudgedBad
from workflows.core.geometry import Geometry
from workflows.datasets import images
from workflows.datasets.encoded import PromptRows
from workflows.datasets.shards import content_key
from workflows.datasets.store import Store
from workflows.evaluation import early_stopping, samples
from workflows.evaluation.samples import Measurer, Sample, Samples, Video
from workflows.evaluation.scores import Scores, score
from workflows.methods.correction import correction
from workflows.methods.draws import Draws
from workflows.methods.flow import Schedule, schedule
from workflows.methods.protocol import Batch
from workflows.methods.sampling import euler_path, few_step
from workflows.models.protocol import Condition
from workflows.stages.job import Job
from workflows.stages.references import image_of, training_clips
from workflows.training import checkpoints
from workflows.training.batches import on_device
from workflows.training.roles import Role
from workflows.training.train_state import TrainState

log = logging.getLogger(__name__)

Sampling = Callable[[Batch], Tensor]


class Validation:
    """Runs on every rank: a sharded model is called by all of them or by none."""

    def __init__(
        self,
        job: Job,
        stage: Path,
        roles: dict[str, Role],
        student: TrainState | None,
        texts: Mapping[str, Condition],
        store: Store | PromptRows,
    ) -> None:
        self.job = job
        self.config = job.config
        self.stage = stage
        self.roles = roles
        self.student = student
        self.texts = texts
        self.store = store
        self.folder = stage / "validation"
        self.steps = getattr(job.config, stage.name).steps
        self.pipeline = job.run / ("teacher" if student else "base")
        if self.config.validation.every:
            self.start = job.world.on_main(self._encode_image)
        # Prompts serve any geometry. An encoded image serves only its own.
        self.bucket = max(store.buckets.values(), key=lambda each: len(each.rows)) if job.family.image_keys else None

    def _encode_image(self) -> Condition:
        if (image := image_of(self.job, self.job.plan.request)) is None:
            return {}
        with self.job.family.image_encoder(self.pipeline, self.job.loading) as encode:
            return encode(images.as_input(image), self.config.video)

    @torch.no_grad()
    def __call__(self, step: int) -> None:
        job, every = self.job, self.config.validation.every
        if not every or (step % every and step != self.steps):
            return
        sampling = partial(self._few_steps, "student") if self.student else self._many_steps
        prompt = {**self.start, **self.texts[job.plan.request.prompt]}
        is_judged = self.student and early_stopping.is_on(self.config)
        # What is shown and ranked is what would be exported.
        exports_average = self.config.export.weights == "ema"
        with self.student.average.applied() if self.student and exports_average else nullcontext():
            latents = sampling(self._batch([prompt], "validation", 0, self.config.video))
            job.world.on_main(lambda: self._show(latents, step))
            found = self._sample(sampling) if is_judged else []
        if self.student and is_judged:
            self._judge(self.student, found, step)

    def _few_steps(self, role: str, batch: Batch) -> Tensor:
        own = Schedule.of(self.config.method)
        return few_step(self.roles[role].denoiser, batch, own.sigmas, own.renoise)

    def _many_steps(self, batch: Batch) -> Tensor:
        evaluation = self.config.evaluation
        sigmas = schedule(evaluation.teacher_steps, evaluation.teacher_shift or self.config.stage1.shift)
        guidance = evaluation.teacher_guidance[0]
        scales = guidance_of(guidance, evaluation.teacher_guidance_2) if guidance > 1 else guidance
        return euler_path(self.roles["teacher"].denoiser, batch, sigmas, scales)[1]

    def _batch(self, conditions: list[Condition], stream: str, first: int, geometry: Geometry) -> Batch:
        config, device, count = self.config, self.job.world.device, len(conditions)
        conditions = [on_device(each, device) for each in conditions]
        negatives: list[Condition] = [{**each, **self.texts[config.generation.negative_prompt]} for each in conditions]
        draws = Draws(config.generation.seed, stream, 0, tuple(range(first, first + count)))
        shape = count, *self.job.family.shapes(self.job.plan.architecture, geometry).latent
        return Batch(
            [stream] * count, geometry, shape, device, conditions, negatives, draws, boundary=self.job.plan.boundary
        )

    def _show(self, latents: Tensor, step: int) -> None:
        job, path = self.job, self.folder / f"step-{step}.mp4"
        with job.loader.decoder(self.pipeline) as decode:
            (video,) = decode(latents, f"The validation sample at step {step}")
        write_video(path, video, self.config.video.fps)
        job.tracker.video(self.stage.name, step, "validation/video", path)
        sample = Measurer()(video, job.plan.request.prompt, clips=self._clips)
        figures = {f"validation/{name}": float(sample[name]) for name in early_stopping.OF_ONE_SAMPLE if name in sample}
        job.tracker.log(self.stage.name, step, figures)

    @cached_property
    def _clips(self) -> list[Video]:
        """The training clips of the judged prompt."""
        prompt, image = self.job.plan.request
        return [] if image else list(training_clips(self.job, [prompt])[prompt].values())

    @cached_property
    def _measure(self) -> Measurer:
        """On the host: the memory estimate leaves no room on the device."""
        return self.job.measurer(torch.device("cpu"))

    @cached_property
    def _rows(self) -> list[int]:
        """Training captions from all over the dataset, so that the evaluation's prompts stay unseen."""
        store, wanted = self.store, self.config.validation
        fitting = self.bucket.rows if self.bucket else range(len(store))
        rows = list({store.captions[row]: row for row in fitting}.values())
        chosen = dict.fromkeys(rows[index * len(rows) // wanted.prompts] for index in range(wanted.prompts))
        seeds = wanted.seeds * wanted.prompts // len(chosen)  # With fewer captions, each gets more.
        return [row for row in chosen for _ in range(seeds)]

    def _sample(self, sampling: Sampling) -> list[Sample]:
        job, rows, together = self.job, self._rows, self.config.stage2.micro_batch
        geometry = self.bucket.geometry if self.bucket else self.config.video
        teacher, given_frames = self.roles["teacher"].denoiser, job.plan.shapes.given_frames
        batches = []
        corrections = []
        for first in range(0, len(rows), together):
            conditions: list[Condition] = [self.store[row].condition for row in rows[first : first + together]]
            batch = self._batch(conditions, "watch", first, geometry)
            latents = sampling(batch)
            noise = batch.draws.normal("correction", latents)
            corrections += correction(teacher, latents, noise, batch.conditions, given_frames)
            batches.append(latents)

        def measure() -> list[Sample]:
            with job.loader.decoder(self.pipeline) as decode:
                videos = (video for batch in batches for video in decode(batch, "A validation sample"))
                return [
                    self._measure(video, self.store.captions[row]) | corrected
                    for row, video, corrected in zip(rows, videos, corrections, strict=True)
                ]

        return job.world.on_main(measure)

    def _by_prompt(self, found: list[Sample]) -> Samples:
        grouped: dict[str, list[Sample]] = {}
        for row, sample in zip(self._rows, found, strict=True):
            grouped.setdefault(self.store.captions[row], []).append(sample)
        return grouped

    @cached_property
    def _references(self) -> tuple[Samples, Scores, Scores]:
        """The teacher's samples, their scores, and those of the student as it began. A resumed run reads them back."""
        teacher = self._stored("teacher", self._many_steps)
        start = self._stored("start", partial(self._few_steps, "teacher"))
        return teacher, score(teacher, teacher), score(start, teacher)

    def _stored(self, name: str, sampling: Sampling) -> Samples:
        config, world = self.config, self.job.world
        evaluation = asdict(config.evaluation)
        for added in ("teacher_guidance_2", "teacher_shift"):  # What earlier releases stored is found without them.
            if evaluation[added] is None:
                del evaluation[added]
        key = content_key(samples.VERSION, self._rows, evaluation, config.generation.seed, config.stage1.shift)
        path = self.folder / f"{name}-{key}.safetensors"
        found = world.on_main(lambda: samples.recall(path))
        if not found or "correction" not in found[0]:  # Earlier releases did not measure it.
            found = self._sample(sampling)
            world.on_main(partial(samples.store, path, found))
        return self._by_prompt(found)

    def _judge(self, student: TrainState, found: list[Sample], step: int) -> None:
        """Keep the student if it is the best so far, and stop the stage if it has gone bad."""
        job = self.job
        teacher_samples, teacher, start = self._references
        now = early_stopping.assess(step, score(self._by_prompt(found), teacher_samples), teacher, start)
        job.tracker.log(self.stage.name, step, now.figures)
        log.info("%s", now)

        path = self.folder / "watch.json"
        stored = job.world.on_main(lambda: records.read_record(path)) or {"looks": []}
        history = [early_stopping.ValidationResult(**each) for each in stored["looks"] if each["step"] < step]
        history.append(now)
        if early_stopping.best(history) is now:
            self._save_best(student, step)
        job.world.on_main(lambda: records.write_record(path, {"looks": [asdict(each) for each in history]}))

        if step == self.steps or not self.config.evaluation.gate:
            return
        if reason := early_stopping.reason_to_stop(history, self.config.validation.patience):
            raise JudgedBad(
                f"Stage 2 was stopped at step {step} of {self.steps}. {reason}\n"
                f"See {self.folder}, and lower the learning rates. The best student so far, of step "
                f"{early_stopping.best(history).step}, is kept: "
                f"`python -m workflows.export root={shlex.quote(str(job.run.root))} export.checkpoint=best` exports "
                "it. To go on regardless, add resume=true validation.patience=0."
            )

    def _save_best(self, student: TrainState, step: int) -> None:
        folder = self.stage / early_stopping.BEST
        state = student.state()
        weights = {f"student.{name}": state[name] for name in state if not name.startswith("optimizer.")}
        self.job.world.on_main(partial(_discard_later, folder, step))
        checkpoints.save(folder, step, {"student": int(student.optimizer.updates)}, weights, 1, self.job.world)


def _discard_later(best: Path, step: int) -> None:
    """A run that resumes from an earlier checkpoint may meet a best one of steps that it is yet to repeat."""
    for number, folder in checkpoints.numbered(best).items():
        if number > step:
            records.discard(folder)
