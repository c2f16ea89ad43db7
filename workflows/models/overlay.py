"""`model.transformer` and `model.loras`: the files that are laid over a pipeline's own transformer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workflows.core import records
from workflows.core.config.schema import ModelConfig
from workflows.core.errors import Refusal
from workflows.models import weights
from workflows.models.adapter_file import AdapterFile
from workflows.models.protocol import Architecture, Family
from workflows.models.single_file import SingleFile
from workflows.models.tensor_file import TensorFile
from workflows.models.weights import SafetensorsWeights, Weights

# A file's name as `Overlay.names` gives it, and its SHA-256.
Mark = list[str]


class LoraFile(NamedTuple):
    path: Path
    strength: float = 1.0

    @classmethod
    def read(cls, text: str) -> "LoraFile":
        """FILE, or FILE:STRENGTH."""
        name, colon, number = text.rpartition(":")
        try:
            strength = float(number) if colon else None
        except ValueError:
            strength = None
        if strength is None:
            return cls(Path(text).expanduser())
        if not math.isfinite(strength):
            raise Refusal(f"model.loras has {text}. A strength must be a finite number, as in {name}:0.8.")
        return cls(Path(name).expanduser(), strength)

    def __str__(self) -> str:
        return f"{self.path.name}:{self.strength:g}"


@dataclass(frozen=True)
class Overlay:
    transformer: Path | None = None
    loras: tuple[LoraFile, ...] = ()

    @classmethod
    def of(cls, model: ModelConfig) -> "Overlay":
        transformer = Path(model.transformer).expanduser() if model.transformer else None
        return cls(transformer, tuple(map(LoraFile.read, model.loras)))

    def __bool__(self) -> bool:
        return bool(self.transformer or self.loras)

    def __str__(self) -> str:
        return " and ".join(self.names)

    @property
    def names(self) -> list[str]:
        """Without their folders, so that they mean the same on another machine."""
        names = [self.transformer.name] if self.transformer else []
        return [*names, *map(str, self.loras)]

    @property
    def files(self) -> list[Path]:
        files = [self.transformer] if self.transformer else []
        return [*files, *(lora.path for lora in self.loras)]

    def with_adapter(self, file: Path) -> "Overlay":
        return replace(self, loras=(*self.loras, LoraFile(file)))

    def marks(self) -> list[Mark]:
        """What a run records of them. Many adapters share one file name, so they are told apart by their bytes."""
        return [[name, records.file_hash(path).hex()] for name, path in zip(self.names, self.files, strict=True)]

    def digest(self) -> list[object]:
        return [records.digest_of(self.files), [lora.strength for lora in self.loras]]

    def check_headers(self) -> None:
        """What can be refused before the model is known."""
        if self.transformer:
            TensorFile(self.transformer, f"model.transformer={self.transformer}")
        for lora in self.loras:
            TensorFile(lora.path, f"The adapter {lora.path}")

    def check(self, family: Family, architecture: Architecture) -> None:
        with torch.device("meta"):
            skeleton = family.new_transformer(architecture)
        if self.transformer:
            SingleFile(self.transformer, family, skeleton)
        self.adapters(family, skeleton)

    def adapters(self, family: Family, skeleton: nn.Module) -> list[tuple[AdapterFile, float]]:
        return [(AdapterFile(path, family, skeleton), strength) for path, strength in self.loras]

    def over(self, family: Family, pipeline: Path) -> "Merged":
        skeleton = weights.skeleton(family, pipeline, torch.float32)
        start: Weights
        if self.transformer:
            start = SingleFile(self.transformer, family, skeleton)
        else:
            start = SafetensorsWeights(pipeline)
            start.require_fit(skeleton)
        return Merged(start, self.adapters(family, skeleton))


def merged(name: str, weight: Tensor, adapters: Sequence[tuple[AdapterFile, float]]) -> Tensor:
    """In float32: bfloat16 would round much of a small change away."""
    for adapter, strength in adapters:
        if name in adapter.parts:
            weight = weight.float() + strength * adapter.change(name)
    return weight


class Merged(Weights):
    def __init__(self, start: Weights, adapters: Sequence[tuple[AdapterFile, float]]) -> None:
        self.start = start
        self.adapters = adapters

    def __getitem__(self, name: str) -> Tensor:
        return merged(name, self.start[name], self.adapters)

    def __iter__(self) -> Iterator[str]:
        return iter(self.start)

    def __len__(self) -> int:
        return len(self.start)
