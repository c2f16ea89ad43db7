"""`lora/`: the student as an adapter over `model.init_from`, reloaded as a user would load it, and scored."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from oracle.metrics import ms_ssim
from workflows.core import records
from workflows.core.experts import adapter_files
from workflows.core.folder import ADAPTER
from workflows.methods.flow import Schedule
from workflows.models import adapters, weights
from workflows.models.adapters import Factors
from workflows.sampling.checkpoint_weights import CheckpointWeights
from workflows.sampling.model import ResolvedModel
from workflows.sampling.sampler import encode_prompts, open_sampler
from workflows.stages import model_card
from workflows.stages.job import Job
from workflows.stages.references import image_of
from workflows.training.checkpoints import Checkpoint

log = logging.getLogger(__name__)

SEEDS = 4
# Of the distance from the base to the student. Past this, an adapter is another model.
LARGE_GAP = 0.5


def write(job: Job, checkpoint: Checkpoint, student: Mapping[str, CheckpointWeights]) -> dict[str, Any]:
    """`student` is by component. Two experts get a file each."""
    found: dict[str, Any] = {"rank": 0, "layers": 0, "bytes": 0}
    with records.atomic_folder(job.run / "lora") as folder:
        for component, trained in student.items():
            layers, record = _factors(job, trained, component), job.record(component)
            file = folder / (f"{record.expert}.safetensors" if record.expert else ADAPTER)
            save_file(adapters.as_tensors(job.family, layers, job.loading.dtype), file, record.as_header())
            found["rank"] = max(found["rank"], *(len(down) for _, down in layers.values()))
            found["layers"] += len(layers)
            found["bytes"] += file.stat().st_size
        adapter = folder if len(student) > 1 else file
        found |= _score(job, adapter)
        found["gap"] = _in_words(found)
        model_card.write_for_adapter(job, folder, checkpoint, adapter_files(adapter), found["gap"])
    log.info("Wrote %s. %s", job.run.adapter, found["gap"])
    if found["distance_left"] > LARGE_GAP:
        log.warning("The adapter is far from the student. %s", advice(job))
    return found


def as_loaded(job: Job, file: Path, schedule: Schedule | None = None) -> ResolvedModel:
    """As its card says: over the base, through diffusers' loader, and fused."""
    schedule = schedule or Schedule.of(job.config.method)
    return ResolvedModel("the adapter", job.run / "base", schedule.steps, schedule=schedule, adapter=file)


def advice(job: Job, student_is_bad: bool = False) -> str:
    """What to try for an adapter that is not good."""
    config = job.config
    if student_is_bad:
        return "It is made from the student, so mend that first."
    rank = config.export.lora_rank
    if not rank:
        return "It is stored in model.dtype, and may have lost a small change there. Try model.dtype=float32."
    said = f"Rank {rank} does not hold the student's change. "
    if rank < job.plan.shapes.width:
        said += f"Export again with export.lora_rank={min(4 * rank, job.plan.shapes.width)}, or train"
    else:
        said += "Train"
    said += f" an adapter with model.lora_rank={min(rank, 64)}. Changes to biases and norms fit in no adapter."
    if config.stage1.steps:
        said += " This one holds stage 1 too. To avoid that, give the teacher as model.init_from, with stage1.steps=0."
    return said


def _factors(job: Job, student: CheckpointWeights, component: str) -> dict[str, Factors]:
    base = weights.SafetensorsWeights(job.run / "base", component)
    names = sorted(adapters.linear_layers(weights.empty(job.family, job.run / "base", torch.float32, component)))
    if job.config.export.lora_rank:
        exported = weights.SafetensorsWeights(job.run / "student", component)
        return adapters.extract(names, exported, base, job.config.export.lora_rank)

    # A LoRA student keeps its own factors, joined to those of what stage 1 changed.
    teacher = weights.SafetensorsWeights(job.run / "teacher", component)
    layers = adapters.extract(names, teacher, base, job.config.model.lora_rank)
    for name in names:
        if own := student.factors(name):
            layers[name] = layers[name] | own if name in layers else own
    return layers


def _score(job: Job, file: Path) -> dict[str, Any]:
    """On the judged prompt. The first seed is the judged video's, and so that of the card's call."""
    loaded = as_loaded(job, file)
    student = _sample(job, job.student())
    adapted = _sample(job, loaded)
    bare = _sample(job, replace(loaded, adapter=None))

    scores = []
    with job.loader.decoder(job.run / "student") as decode:
        for ours, theirs in zip(adapted.split(1), student.split(1), strict=True):
            (video,) = decode(ours, "A sample of the adapter")
            (reference,) = decode(theirs, "A sample of the student")
            scores.append(float(ms_ssim(video, reference).mean()))
    left = float((adapted - student).norm() / (bare - student).norm().clamp(min=1e-12))
    return {"ms_ssim": scores[0], "mean_ms_ssim": fmean(scores), "distance_left": left}


def _sample(job: Job, model: ResolvedModel) -> Tensor:
    request = job.plan.request
    first = job.config.generation.seed
    image = image_of(job, request)
    texts = encode_prompts(job.loader, model, [request.prompt])
    with open_sampler(job.loader, model, texts, attend=None) as sampler:
        return torch.cat(
            [sampler.sample(request.prompt, image, [seed]).latents for seed in range(first, first + SEEDS)]
        )


def _in_words(found: dict[str, Any]) -> str:
    return (
        f"Rank {found['rank']}, {found['bytes'] / 2**20:,.1f} MiB. Its video has an MS-SSIM of {found['ms_ssim']:.4f} "
        f"against the student's, where 1 means equal, and of {found['mean_ms_ssim']:.4f} over {SEEDS} seeds. "
        f"On that one prompt, its latents are {found['distance_left']:.0%} as far from the student's as they are "
        "without the adapter."
    )
