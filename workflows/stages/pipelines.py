"""From a checkpoint to a complete diffusers pipeline."""

import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workflows.core.errors import RunError
from workflows.models import adapters
from workflows.models.source import PATTERNS
from workflows.stages.job import Job
from workflows.training.checkpoints import Checkpoint
from workflows.training.roles import add_lora
from workflows.training.trainee import trainable

log = logging.getLogger(__name__)

LINK_ABOVE_BYTES = 64 * 2**20


def copy_components(source: Path, target: Path, names: Iterable[str]) -> None:
    """Large files are hard-linked, so that three pipelines cost one text encoder of disk."""
    shutil.copyfile(source / "model_index.json", target / "model_index.json")
    for name in names:
        (target / name).mkdir()
        for path in (path for pattern in PATTERNS for path in (source / name).glob(pattern)):
            if path.stat().st_size > LINK_ABOVE_BYTES:
                try:
                    os.link(path.resolve(), target / name / path.name)
                    continue
                except OSError as error:
                    log.info("Copying %s, as it cannot be hard-linked: %s.", path, error.strerror)
            shutil.copyfile(path, target / name / path.name)


def with_checkpoint(job: Job, start: Path, checkpoint: Checkpoint, prefix: str, lora_rank: int) -> nn.Module:
    """The weights under `prefix`, in an unwrapped float32 model."""
    transformer = job.family.load_transformer(start, torch.float32)
    if lora_rank:
        add_lora(transformer, job.family, lora_rank)
    else:
        transformer.requires_grad_()
    checkpoint.load({f"{prefix}.{name}": weight.detach() for name, weight in trainable(transformer).items()})
    return transformer


def trained_transformer(job: Job, start: Path, checkpoint: Checkpoint, prefix: str, lora_rank: int) -> nn.Module:
    """With its adapters merged into it."""
    transformer = with_checkpoint(job, start, checkpoint, prefix, lora_rank)
    if lora_rank:
        adapters.merge(transformer)
    return transformer


def write_pipeline(job: Job, start: Path, folder: Path, transformer: Any, scheduler: Any = None) -> None:
    """`start` with another transformer and, if given, another scheduler. What was written is read back and compared."""
    replaced = {"transformer": transformer} | ({"scheduler": scheduler} if scheduler else {})
    copy_components(start, folder, [name for name in job.family.components if name not in replaced])
    transformer.register_to_config(_name_or_path="")
    for name, part in replaced.items():
        part.save_pretrained(str(folder / name))
    if changed := differing(transformer, job.family.load_transformer(folder, torch.float32)):
        raise RunError(f"The exported transformer does not reload as it was saved: {', '.join(changed[:5])}.")


def differing(one: nn.Module, other: nn.Module) -> list[str]:
    ours, theirs = one.state_dict(), other.state_dict()
    both = ours.keys() & theirs.keys()
    return sorted(name for name in ours | theirs if name not in both or not torch.equal(ours[name], theirs[name]))
