"""Draws and measures the samples of a validation. The ranks share them out, and each is stored as it is made."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workflows.core.config.schema import guidance_of
from workflows.core.geometry import Geometry
from workflows.datasets.encoded import PromptRows
from workflows.datasets.shards import content_key
from workflows.datasets.store import Store
from workflows.evaluation import samples
from workflows.evaluation.samples import Measurer, Sample, Samples
from workflows.methods.correction import correction
from workflows.methods.draws import Draws
from workflows.methods.flow import Schedule, schedule
from workflows.methods.protocol import Batch
from workflows.methods.sampling import euler_path, few_step
from workflows.models.protocol import Condition
from workflows.stages.job import Job
from workflows.training.batches import on_device
from workflows.training.roles import Role

Sampling = Callable[[Batch], Tensor]


class ValidationSamples:
    """Runs on every rank: a sharded model is called by all of them or by none."""

    def __init__(
        self,
        job: Job,
        folder: Path,
        pipeline: Path,
        roles: dict[str, Role],
        negative: Condition,
        store: Store | PromptRows,
    ) -> None:
        self.job = job
        self.config = job.config
        self.folder = folder
        self.pipeline = pipeline
        self.roles = roles
        self.negative = negative
        self.store = store
        # Prompts serve any geometry. An encoded image serves only its own.
        self.bucket = max(store.buckets.values(), key=lambda each: len(each.rows)) if job.family.image_keys else None

    def few_steps(self, role: str, batch: Batch) -> Tensor:
        own = Schedule.of(self.config.method)
        return few_step(self.roles[role].denoiser, batch, own.sigmas, own.renoise)

    def many_steps(self, batch: Batch) -> Tensor:
        evaluation = self.config.evaluation
        sigmas = schedule(evaluation.teacher_steps, evaluation.teacher_shift or self.config.stage1.shift)
        guidance = evaluation.teacher_guidance[0]
        scales = guidance_of(guidance, evaluation.teacher_guidance_2) if guidance > 1 else guidance
        return euler_path(self.roles["teacher"].denoiser, batch, sigmas, scales)[1]

    def batch(self, conditions: list[Condition], stream: str, first: int, geometry: Geometry) -> Batch:
        job, device, count = self.job, self.job.world.device, len(conditions)
        conditions = [on_device(each, device) for each in conditions]
        negatives: list[Condition] = [{**each, **self.negative} for each in conditions]
        draws = Draws(self.config.generation.seed, stream, 0, tuple(range(first, first + count)))
        shape = count, *job.family.shapes(job.plan.architecture, geometry).latent
        return Batch(
            [stream] * count, geometry, shape, device, conditions, negatives, draws, boundary=job.plan.boundary
        )

    def of_teacher(self, heed: Callable[[], None]) -> Samples:
        return self._stored_whole("teacher") or self._draw("teacher", self.many_steps, heed)

    def of_start(self, heed: Callable[[], None]) -> Samples:
        """The student as it began is its teacher in few steps."""
        sampling = partial(self.few_steps, "teacher")
        return self._stored_whole("start") or self._draw("start", sampling, heed, Schedule.of(self.config.method))

    def of_student(self, step: int, weights: str, heed: Callable[[], None]) -> Samples:
        """`weights` names those that the student has now."""
        return self._draw(f"student_{step}", partial(self.few_steps, "student"), heed, weights)

    def forget_students(self, but_of_step: int | None = None) -> None:
        """They serve only to finish a validation that was cut short."""
        for path in self.folder.glob("student_*.safetensors"):
            if not path.name.startswith(f"student_{but_of_step}-") and self.job.world.is_main:
                path.unlink()

    @cached_property
    def _rows(self) -> list[int]:
        """Training captions from all over the dataset, so that the evaluation's prompts stay unseen."""
        store, wanted = self.store, self.config.validation
        fitting = self.bucket.rows if self.bucket else range(len(store))
        rows = list({store.captions[row]: row for row in fitting}.values())
        chosen = dict.fromkeys(rows[index * len(rows) // wanted.prompts] for index in range(wanted.prompts))
        seeds = wanted.seeds * wanted.prompts // len(chosen)  # With fewer captions, each gets more.
        return [row for row in chosen for _ in range(seeds)]

    @cached_property
    def _key(self) -> str:
        config = self.config
        evaluation = asdict(config.evaluation)
        for added in ("teacher_guidance_2", "teacher_shift"):  # What earlier releases stored is found without them.
            if evaluation[added] is None:
                del evaluation[added]
        return content_key(samples.VERSION, self._rows, evaluation, config.generation.seed, config.stage1.shift)

    def _stored_whole(self, name: str) -> Samples | None:
        """Earlier releases kept them in one file, and the first did not measure the correction."""
        found = self.job.world.on_main(lambda: samples.recall(self.folder / f"{name}-{self._key}.safetensors"))
        return self._by_prompt(found) if found and "correction" in found[0] else None

    def _draw(self, name: str, sampling: Sampling, heed: Callable[[], None], *way: object) -> Samples:
        """`heed` is called between batches, and may stop the work. `way` is what else the samples depend on."""
        world, numbers, size = self.job.world, range(len(self._rows)), self.config.stage2.micro_batch
        parts = [numbers[first : first + size] for first in numbers[::size]]
        paths = {part: self.folder / f"{name}-{content_key(self._key, list(part), *way)}.safetensors" for part in parts}
        found = world.on_main(lambda: {part: samples.recall(paths[part]) or [] for part in parts})
        missing = [part for part in parts if not found[part]]
        together = self.config.distributed.sequence_parallel

        def make(part: range) -> list[Sample]:
            latents, corrections = self._denoise(sampling, part)
            if world.rank % together:
                return []
            made = [
                each | corrected for each, corrected in zip(self._measured(latents, part), corrections, strict=True)
            ]
            samples.store(paths[part], made)
            return made

        def keep_company() -> None:
            self._denoise(sampling, missing[-1])

        def describe(part: range) -> str:
            return f"validation sample {part[0] + 1} ({name}), of {self._caption(part[0])[:80]!r}"

        if missing:
            heed()
        for part, made in world.share(missing, make, describe, together, keep_company):
            found[part] = made
            heed()
        return self._by_prompt([sample for part in parts for sample in found[part]])

    def _denoise(self, sampling: Sampling, part: range) -> tuple[Tensor, list[dict[str, np.ndarray]]]:
        """All of the work that calls a model."""
        geometry = self.bucket.geometry if self.bucket else self.config.video
        batch = self.batch([self.store[self._rows[number]].condition for number in part], "watch", part[0], geometry)
        latents = sampling(batch)
        noise = batch.draws.normal("correction", latents)
        teacher, given_frames = self.roles["teacher"].denoiser, self.job.plan.shapes.given_frames
        return latents, correction(teacher, latents, noise, batch.conditions, given_frames)

    def _measured(self, latents: Tensor, part: range) -> list[Sample]:
        with self.job.loader.decoder(self.pipeline) as decode:
            videos = decode(latents, "A validation sample")
        return [self._measure(video, self._caption(number)) for number, video in zip(part, videos, strict=True)]

    @cached_property
    def _measure(self) -> Measurer:
        """On the host: the memory estimate leaves no room on the device."""
        return self.job.measurer(torch.device("cpu"))

    def _caption(self, number: int) -> str:
        return self.store.captions[self._rows[number]]

    def _by_prompt(self, found: list[Sample]) -> Samples:
        grouped: dict[str, list[Sample]] = {}
        for number, sample in enumerate(found):
            grouped.setdefault(self._caption(number), []).append(sample)
        return grouped
