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

from workflows.models import weights
from workflows.models.adapters import Factors, Lora
from workflows.models.source import PATTERNS
from workflows.stages.job import Job
from workflows.training.checkpoints import Checkpoint
from workflows.training.roles import add_lora
from workflows.training.train_state import trainable

log = logging.getLogger(__name__)

LINK_ABOVE_BYTES = 64 * 2**20
READ_VALUES = 2**24


def copy_components(source: Path, target: Path, names: Iterable[str]) -> None:
    """Large files are hard-linked, so that three pipelines cost one text encoder of disk."""
    shutil.copyfile(source / "model_index.json", target / "model_index.json")
    for name in (name for name in names if (source / name).is_dir()):
        (target / name).mkdir()
        for path in (path for pattern in PATTERNS for path in (source / name).glob(pattern)):
            if path.stat().st_size > LINK_ABOVE_BYTES:
                try:
                    os.link(path.resolve(), target / name / path.name)
                    continue
                except OSError as error:
                    log.info("Copying %s, as it cannot be hard-linked: %s.", path, error.strerror)
            shutil.copyfile(path, target / name / path.name)


class CheckpointWeights:
    """A stage's float32 weights, by name: those under `prefix` in its checkpoint, or `start`'s with the adapters'."""

    def __init__(self, job: Job, start: Path, checkpoint: Checkpoint, prefix: str, lora: Lora) -> None:
        self.start, self.checkpoint, self.prefix = weights.SafetensorsWeights(start), checkpoint, prefix
        skeleton = weights.empty(job.family, start, torch.float32)
        if lora.rank:
            add_lora(skeleton, job.family, lora)
        else:
            skeleton.requires_grad_()
        self._shapes = {name: weight.shape for name, weight in sorted(trainable(skeleton).items())}
        self._held: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        if name in self._shapes:
            return self._read(name)
        weight = self.start[name].float()
        factors = self.factors(name.removesuffix(".weight"))
        return weight + factors.up @ factors.down if factors else weight

    def factors(self, layer: str) -> Factors | None:
        down, up = (f"{layer}.lora_{side}.default.weight" for side in "AB")
        return Factors(down=self._read(down), up=self._read(up)) if down in self._shapes else None

    def _read(self, name: str) -> Tensor:
        """With those that follow it, as each opening of a checkpoint reads all its headers."""
        if name not in self._held:
            names = list(self._shapes)
            self._held, room = {}, READ_VALUES
            for following in names[names.index(name) :]:
                self._held[following] = torch.empty(self._shapes[following])
                if (room := room - self._shapes[following].numel()) <= 0:
                    break
            self.checkpoint.load({f"{self.prefix}.{key}": tensor for key, tensor in self._held.items()})
        return self._held[name]


def write_pipeline(job: Job, start: Path, folder: Path, weight: Callable[[str], Tensor], scheduler: Any = None) -> None:
    """`start` with other weights in its transformer and, if given, another scheduler."""
    replaced = ("transformer", "scheduler") if scheduler else ("transformer",)
    copy_components(start, folder, [name for name in job.family.components if name not in replaced])
    weights.write(folder, weights.empty(job.family, start, torch.float32), weight)
    if scheduler:
        scheduler.save_pretrained(str(folder / "scheduler"))
        # diffusers takes the scheduler's class from the index.
        index = json.loads((folder / "model_index.json").read_bytes())
        index["scheduler"] = ["diffusers", type(scheduler).__name__]
        (folder / "model_index.json").write_text(json.dumps(index, indent=2) + "\n")


def same_weights(one: Path, other: Path) -> bool:
    ours, theirs = weights.SafetensorsWeights(one), weights.SafetensorsWeights(other)
    return all(torch.equal(ours[name].float(), theirs[name].float()) for name in ours)
