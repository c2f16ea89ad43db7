"""From a checkpoint to a complete diffusers pipeline."""

import json
import shutil
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workflows.core import records
from workflows.models import weights
from workflows.models.overlay import Overlay
from workflows.models.protocol import denoising_components
from workflows.models.source import PATTERNS
from workflows.stages.job import Job


def copy_components(source: Path, target: Path, names: Iterable[str]) -> None:
    """Large files are hard-linked, so that three pipelines cost one text encoder of disk."""
    shutil.copyfile(source / "model_index.json", target / "model_index.json")
    for name in names:
        if not (source / name).is_dir():
            continue
        (target / name).mkdir()
        for pattern in PATTERNS:
            for path in (source / name).glob(pattern):
                place = records.link_file if path.stat().st_size > records.LINK_ABOVE_BYTES else shutil.copyfile
                place(path, target / name / path.name)


def write_pipeline(
    job: Job, start: Path, folder: Path, transformers: Mapping[str, Callable[[str], Tensor]], scheduler: Any = None
) -> None:
    """`start` with other weights in each of its `transformers` and, if given, another scheduler."""
    replaced = [*transformers, "scheduler"] if scheduler else [*transformers]
    copy_components(start, folder, [name for name in job.family.components if name not in replaced])
    for component, weight in transformers.items():
        weights.write(folder, weights.empty(job.family, start, torch.float32, component), weight, component)
    if scheduler:
        scheduler.save_pretrained(str(folder / "scheduler"))
        # diffusers takes the scheduler's class from the index.
        index = json.loads((folder / "model_index.json").read_bytes())
        index["scheduler"] = ["diffusers", type(scheduler).__name__]
        (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")


def write_merged(job: Job, start: Path, folder: Path, overlay: Overlay) -> None:
    """`start` with `overlay` in its transformers. Their configs stay as they were published."""
    transformers = denoising_components(job.family)
    copy_components(start, folder, [name for name in job.family.components if name not in transformers])
    for component in transformers:
        skeleton = weights.skeleton(job.family, start, torch.float32, component)
        weights.write(folder, skeleton, overlay.over(job.family, start, component).__getitem__, component)
        shutil.copyfile(start / component / "config.json", folder / component / "config.json")


def same_weights(one: Path, other: Path, component: str) -> bool:
    ours, theirs = weights.SafetensorsWeights(one, component), weights.SafetensorsWeights(other, component)
    return all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours if name in theirs)
