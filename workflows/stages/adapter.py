"""`lora/`: the student as an adapter over `model.init_from`, reloaded as a user would load it, and scored."""

import logging
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from oracle.metrics import ms_ssim
from workflows.core import records
from workflows.core.folder import ADAPTER
from workflows.core.sampling_record import SamplingRecord
from workflows.evaluation.samples import to_pixels
from workflows.methods.flow import Schedule
from workflows.models import adapters, weights
from workflows.models.adapters import Factors
from workflows.sampling import model as subjects
from workflows.sampling.model import ResolvedModel
from workflows.stages import model_card
from workflows.stages.job import Job
from workflows.stages.pipelines import CheckpointWeights
from workflows.stages.references import image_of, starting_at
from workflows.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)

SEEDS = 4
# Of the distance from the base to the student. Past this, an adapter is another model.
LARGE_GAP = 0.5


def write(job: Job, checkpoint: Checkpoint, student: CheckpointWeights) -> dict[str, Any]:
    layers = _factors(job, student)
    found: dict[str, Any] = {"rank": max(len(down) for _, down in layers.values()), "layers": len(layers)}
    with records.atomic_folder(job.run.adapter.parent) as folder:
        tensors = adapters.as_tensors(job.family, layers, job.loading.dtype)
        save_file(tensors, folder / ADAPTER, SamplingRecord.of(job.config).as_header())
        found |= {"bytes": (folder / ADAPTER).stat().st_size} | _score(job, folder / ADAPTER)
        found["gap"] = _in_words(found)
        model_card.write(job, folder, model_card.of_adapter(job, checkpoint, found))
    log.info("Wrote %s. %s", job.run.adapter, found["gap"])
    if found["distance_left"] > LARGE_GAP:
        log.warning(
            "The adapter is far from the student. Raise export.lora_rank, or train with model.lora_rank. "
            "Changes to biases and norms fit in no adapter."
        )
    return found


def _factors(job: Job, student: CheckpointWeights) -> dict[str, Factors]:
    """A LoRA student keeps its own factors, beside those of what stage 1 changed."""
    trained, asked = job.config.model.lora_rank, job.config.export.lora_rank
    model, base = (weights.SafetensorsWeights(job.run / name) for name in ("student" if asked else "teacher", "base"))
    names = sorted(adapters.linear_layers(weights.empty(job.family, job.run / "base", torch.float32)))
    layers = adapters.extract(names, model, base, asked or trained)
    for name in () if asked else names:
        if own := student.factors(name):
            layers[name] = layers[name] | own if name in layers else own
    return layers


def _score(job: Job, file: Path) -> dict[str, Any]:
    """On the judged prompt. The first seed is the judged video's, and so that of the card's call."""
    schedule, base = Schedule.of(job.config.method), job.run / "base"
    student = _sample(job, ResolvedModel("student", job.run / "student", schedule.steps))
    adapted = _sample(job, ResolvedModel("adapter", base, schedule.steps, schedule=schedule, adapter=file))
    bare = _sample(job, ResolvedModel("base", base, schedule.steps, schedule=schedule))
    with job.family.video_decoder(job.run / "student", job.loading) as decode:
        pairs = (
            tuple(to_pixels(decode(x[None])[0], "A sample") for x in pair)
            for pair in zip(adapted, student, strict=True)
        )
        scores = [float(ms_ssim(*pair).mean()) for pair in pairs]
    left = float((adapted - student).norm() / (bare - student).norm().clamp(min=1e-12))
    return {"ms_ssim": scores[0], "mean_ms_ssim": fmean(scores), "distance_left": left}


def _sample(job: Job, subject: ResolvedModel) -> Tensor:
    prompt, first, samples = job.plan.prompt, job.config.generation.seed, []
    condition = starting_at(image_of(job, job.plan.request), job.texts([prompt])[prompt])
    with subjects.sampler(job, subject, None) as sampler:
        for seed in range(first, first + SEEDS):
            with job.seeded_sampling(seed):
                samples.append(sampler(condition, condition, job.config.video, subject.steps, 1.0).float().cpu())
    return torch.cat(samples)


def _in_words(found: dict[str, Any]) -> str:
    return (
        f"Rank {found['rank']}, {found['bytes'] / 2**20:,.1f} MiB. Against the student's video it has an MS-SSIM of "
        f"{found['ms_ssim']:.4f}, and of {found['mean_ms_ssim']:.4f} over {SEEDS} seeds. It leaves "
        f"{found['distance_left']:.0%} of the distance from the base's latents to the student's."
    )
