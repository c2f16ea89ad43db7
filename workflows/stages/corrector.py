"""Gives each of the evaluation's samples the teacher's correction. The teacher is loaded once, and only if needed."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from workflows.core.experts import TRANSFORMER, TRANSFORMER_2
from workflows.core.logs import progress
from workflows.datasets import images
from workflows.datasets.shards import content_key
from workflows.evaluation import samples
from workflows.evaluation.samples import Sample
from workflows.methods.correction import SIGMA, WORST_SHARE, correction
from workflows.methods.draws import Draws
from workflows.models import weights
from workflows.models.protocol import Condition
from workflows.runtime.sequence import UNSPLIT
from workflows.sampling.model import ResolvedModel
from workflows.stages.evaluator import Batch, Evaluator, Tested
from workflows.training.batches import on_device

log = logging.getLogger(__name__)


def correct(evaluator: Evaluator, teacher: ResolvedModel, rows: Sequence[Tested]) -> None:
    """Adds both corrections to every sample of `rows`. Like the samples, it is stored as it is measured."""
    world = evaluator.job.world
    digest = world.on_main(teacher.digest)
    work: list[tuple[Tested, Batch, Path]] = []
    for row in rows:
        if not world.on_main(partial(_has_the_teachers_latents, evaluator, row)):
            log.warning("%s has other latents than its teacher, so the teacher cannot correct them.", row.pipeline)
            continue
        for batch in evaluator.batches(row.is_trial):
            stored = evaluator.path(row.candidate, batch)
            work.append((row, batch, stored.with_stem(content_key(stored.stem, digest, SIGMA, WORST_SHARE))))

    found = world.on_main(lambda: {path: samples.recall(path) for _, _, path in work})
    missing = {path: (row, batch) for row, batch, path in work if not found[path]}
    if missing:
        measure = _corrector(evaluator, teacher)

        def measure_and_store(path: Path) -> list[Sample]:
            row, batch = missing[path]
            corrections = measure(evaluator.latents(row.candidate, batch), batch)
            samples.store(path, corrections)
            return corrections

        sizes = {path: len(batch.seeds) for path, (_, batch) in missing.items()}
        paths = sorted(missing, key=lambda path: -sizes[path])
        with progress("The teacher corrects the samples", sum(sizes.values()), enabled=world.is_main) as bar:
            for path, corrections in world.share(paths, measure_and_store, lambda x: f"correcting {missing[x][1]}"):
                found[path] = corrections
                bar.update(sizes[path])

    for row, batch, path in work:
        evaluator.used.add(path)
        for seed, corrected in zip(batch.seeds, found[path] or [], strict=True):
            row.drawn[batch.label][evaluator.seeds[batch.label].index(seed)].update(corrected)


def _has_the_teachers_latents(evaluator: Evaluator, row: Tested) -> bool:
    return evaluator.latents(row.candidate, evaluator.batches()[0]).shape[1:] == evaluator.job.plan.shapes.latent


def _corrector(evaluator: Evaluator, teacher: ResolvedModel) -> Callable[[Tensor, Batch], list[Sample]]:
    job = evaluator.job
    device = job.world.device
    conditions = _conditions(evaluator, teacher)
    # It is asked at one sigma, so one expert is enough.
    component = TRANSFORMER_2 if (job.plan.boundary or 0) > SIGMA else TRANSFORMER
    transformer = weights.skeleton(job.family, teacher.pipeline, job.loading.dtype, component)
    denoiser = job.family.denoiser(transformer, job.attend("teacher"), job.loading.dtype, UNSPLIT)
    teacher.overlay.over(job.family, teacher.pipeline, component).fill(transformer, torch.device("cpu"))
    job.loading.place(TRANSFORMER, transformer)

    def measure(latents: Tensor, batch: Batch) -> list[Sample]:
        latents = latents.to(device)
        # Every row gets the same noise for a seed.
        noise = Draws(0, "correction", 0, tuple(batch.seeds)).normal("noise", latents)
        condition = on_device(conditions[batch.label], device)
        return correction(denoiser, latents, noise, [condition] * len(latents), job.plan.shapes.given_frames)

    return measure


def _conditions(evaluator: Evaluator, teacher: ResolvedModel) -> dict[str, Condition]:
    job, requests = evaluator.job, evaluator.requests
    texts = evaluator.texts(teacher)
    found = {label: texts[request.prompt] for label, request in requests.items()}
    if evaluator.images:
        with job.family.image_encoder(teacher.pipeline, job.loading) as encode:
            for label, request in requests.items():
                found[label] = {**found[label], **encode(images.as_input(evaluator.images[request]), job.config.video)}
    return found
