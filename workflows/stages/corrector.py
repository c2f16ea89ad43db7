"""Gives each of the evaluation's samples the teacher's correction. The teacher is loaded once, and only if needed."""

import logging
from collections.abc import Callable, Sequence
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
from workflows.sampling.sampler import encode_prompts
from workflows.stages.evaluator import Batch, Evaluator, Tested
from workflows.training.batches import on_device

log = logging.getLogger(__name__)


def correct(evaluator: Evaluator, teacher: ResolvedModel, rows: Sequence[Tested]) -> None:
    """Adds both corrections to every sample of `rows`. Like the samples, it is stored as it is measured."""
    digest = teacher.digest()
    work: list[tuple[Tested, Batch, Path]] = []
    for row in rows:
        if evaluator.latents(row.candidate, evaluator.batches()[0]).shape[1:] != evaluator.job.plan.shapes.latent:
            log.warning("%s has other latents than its teacher, so the teacher cannot correct them.", row.pipeline)
            continue
        for batch in evaluator.batches(row.is_trial):
            stored = evaluator.path(row.candidate, batch)
            work.append((row, batch, stored.with_stem(content_key(stored.stem, digest, SIGMA, WORST_SHARE))))

    missing = {path: (row, batch) for row, batch, path in work if not samples.recall(path)}
    if missing:
        total = sum(len(batch.seeds) for _, batch in missing.values())
        measure = _corrector(evaluator, teacher)
        with progress("The teacher corrects the samples", total, 0) as bar:
            for path, (row, batch) in missing.items():
                samples.store(path, measure(evaluator.latents(row.candidate, batch), batch))
                bar.update(len(batch.seeds))

    for row, batch, path in work:
        evaluator.used.add(path)
        for seed, found in zip(batch.seeds, samples.recall(path) or [], strict=True):
            row.drawn[batch.label][evaluator.seeds[batch.label].index(seed)].update(found)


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
    texts = encode_prompts(job.loader, teacher, [request.prompt for request in requests.values()])
    found = {label: texts[request.prompt] for label, request in requests.items()}
    if evaluator.images:
        with job.family.image_encoder(teacher.pipeline, job.loading) as encode:
            for label, request in requests.items():
                found[label] = {**found[label], **encode(images.as_input(evaluator.images[request]), job.config.video)}
    return found
