"""From a checkpoint to a complete diffusers pipeline."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workflows.core import records
from workflows.models import weights
from workflows.models.overlay import Overlay
from workflows.models.protocol import TRANSFORMER
from workflows.models.source import PATTERNS
from workflows.stages.job import Job

log = logging.getLogger(__name__)


def copy_components(source: Path, target: Path, names: Iterable[str]) -> None:
    """Large files are hard-linked, so that three pipelines cost one text encoder of disk."""
    shutil.copyfile(source / "model_index.json", target / "model_index.json")
    for name in names:
        if not (source / name).is_dir():
            continue
        (target / name).mkdir()
        for pattern in PATTERNS:
            for path in (source / name).glob(pattern):
                _link_or_copy(path, target / name / path.name)


def _link_or_copy(source: Path, target: Path) -> None:
    if source.stat().st_size > records.LINK_ABOVE_BYTES:
        try:
            os.link(source.resolve(), target)
            return
        except OSError as error:
            log.info("Copying %s, as it cannot be hard-linked: %s.", source, error.strerror)
    shutil.copyfile(source, target)


def write_pipeline(job: Job, start: Path, folder: Path, weight: Callable[[str], Tensor], scheduler: Any = None) -> None:
    """`start` with other weights in its transformer and, if given, another scheduler."""
    replaced = (TRANSFORMER, "scheduler") if scheduler else (TRANSFORMER,)
    copy_components(start, folder, [name for name in job.family.components if name not in replaced])
    weights.write(folder, weights.empty(job.family, start, torch.float32), weight)
    if scheduler:
        scheduler.save_pretrained(str(folder / "scheduler"))
        # diffusers takes the scheduler's class from the index.
        index = json.loads((folder / "model_index.json").read_bytes())
        index["scheduler"] = ["diffusers", type(scheduler).__name__]
        (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")


def write_merged(job: Job, start: Path, folder: Path, overlay: Overlay) -> None:
    """`start` with `overlay` in its transformer. Its config stays as it was published."""
    copy_components(start, folder, [name for name in job.family.components if name != TRANSFORMER])
    weights.write(
        folder, weights.skeleton(job.family, start, torch.float32), overlay.over(job.family, start).__getitem__
    )
    shutil.copyfile(start / TRANSFORMER / "config.json", folder / TRANSFORMER / "config.json")


def same_weights(one: Path, other: Path) -> bool:
    ours, theirs = weights.SafetensorsWeights(one), weights.SafetensorsWeights(other)
    return all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours if name in theirs)
