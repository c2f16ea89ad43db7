"""`model.transformer` and `model.loras`: the files that are laid over a pipeline's own transformer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workflows.core import records, sampling_record
from workflows.core.config.schema import ModelConfig
from workflows.core.errors import Refusal
from workflows.core.experts import EXPERTS, TRANSFORMER, TRANSFORMER_2, adapter_files, in_words, named_by
from workflows.models import weights
from workflows.models.adapter_file import AdapterFile
from workflows.models.protocol import Architecture, Family, Outline, denoising_components
from workflows.models.single_file import SingleFile
from workflows.models.tensor_file import TensorFile
from workflows.models.weights import SafetensorsWeights, Weights

# A file's name as `Overlay.names` gives it, and its SHA-256.
Mark = list[str]
SIDES = {"high": TRANSFORMER, "low": TRANSFORMER_2}


class LoraFile(NamedTuple):
    path: Path
    strength: float = 1.0
    expert: str | None = None
    """A key of `SIDES`, if the user gave one."""

    @classmethod
    def read(cls, text: str) -> "LoraFile":
        """FILE or FILE:STRENGTH, and then @high or @low for one of two experts."""
        start, at, side = text.rpartition("@")
        if at and side in SIDES:
            return cls.read(start)._replace(expert=side)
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
        return f"{self.path.name}:{self.how}"

    @property
    def how(self) -> str:
        return f"{self.strength:g}@{self.expert}" if self.expert else f"{self.strength:g}"

    def files(self) -> list["LoraFile"]:
        """A folder stands for the one adapter in it, or for the two that are named for their experts."""
        if not self.path.is_dir():
            return [self]
        found = sorted(self.path.glob("*.safetensors"))
        if len(found) == 1:
            return [self._replace(path=found[0])]
        pair = adapter_files(self.path)
        if len(found) == len(pair) == len(SIDES):
            return [self._replace(path=pair[part]) for side, part in SIDES.items() if self.expert in (None, side)]
        raise Refusal(f"model.loras names the folder {self.path}, which has {len(found)} .safetensors files. Name one.")

    def components(self, outline: Outline) -> list[str]:
        """Those that it goes on: the expert that the user, its header or its name says, or else all."""
        every = denoising_components(outline)
        if len(every) == 1:
            if self.expert:
                raise Refusal(f"model.loras gives {self} to one of two experts, and this model has one transformer.")
            return every
        if self.expert:
            require_expert(self.path, SIDES[self.expert])
            return [SIDES[self.expert]]
        own = _stated_expert(self.path) or named_by(self.path)
        return [own] if own else every


def _stated_expert(file: Path) -> str | None:
    """The component that the header of one of our files names."""
    record = sampling_record.of_adapter(file) if sampling_record.is_in(file) else None
    return next((component for component, name in EXPERTS.items() if record and record.expert == name), None)


def require_expert(file: Path, component: str, by_name: bool = False) -> None:
    own = _stated_expert(file) or (named_by(file) if by_name else None)
    if own and own != component:
        raise Refusal(
            f"{file} is for the {in_words(own)}, and is given to the {in_words(component)}. Are the two files swapped?"
        )


@dataclass(frozen=True)
class Overlay:
    transformers: Mapping[str, Path] = field(default_factory=dict)
    """By the component that each replaces."""
    loras: tuple[LoraFile, ...] = ()

    @classmethod
    def of(cls, model: ModelConfig) -> "Overlay":
        files = {TRANSFORMER: model.transformer, TRANSFORMER_2: model.transformer_2}
        transformers = {component: Path(file).expanduser() for component, file in files.items() if file}
        return cls(transformers, tuple(file for text in model.loras for file in LoraFile.read(text).files()))

    def __bool__(self) -> bool:
        return bool(self.transformers or self.loras)

    def __str__(self) -> str:
        return " and ".join(self.names)

    @property
    def names(self) -> list[str]:
        """Without their folders, so that they mean the same on another machine."""
        return [*(path.name for path in self.transformers.values()), *map(str, self.loras)]

    @property
    def files(self) -> list[Path]:
        return [*self.transformers.values(), *(lora.path for lora in self.loras)]

    def with_adapter(self, adapter: Path) -> "Overlay":
        """`adapter` is a file, or a folder with one for each expert."""
        added = [LoraFile(adapter)]
        if adapter.is_dir():
            added = [LoraFile(adapter_files(adapter)[component], expert=side) for side, component in SIDES.items()]
        return replace(self, loras=(*self.loras, *added))

    def marks(self) -> list[Mark]:
        """What a run records of them. Many adapters share one file name, so they are told apart by their bytes."""
        return [[name, records.file_hash(path).hex()] for name, path in zip(self.names, self.files, strict=True)]

    def digest(self) -> list[object]:
        return [records.digest_of(self.files), list(self.transformers), [lora.how for lora in self.loras]]

    def check_headers(self) -> None:
        """What can be refused before the model is known."""
        for component, path in self.transformers.items():
            TensorFile(path, f"model.{component}={path}")
        for lora in self.loras:
            TensorFile(lora.path, f"The adapter {lora.path}")

    def check(self, family: Family, architecture: Architecture) -> None:
        with torch.device("meta"):
            skeleton = family.new_transformer(architecture)
        components = denoising_components(family)
        for component, path in self.transformers.items():
            SingleFile(path, family, skeleton, component)
            if len(components) > 1:
                require_expert(path, component, by_name=True)
        for component in components:
            self.adapters(family, skeleton, component)

    def adapters(self, family: Family, skeleton: nn.Module, component: str) -> list[tuple[AdapterFile, float]]:
        loras = [lora for lora in self.loras if component in lora.components(family)]
        return [(AdapterFile(lora.path, family, skeleton), lora.strength) for lora in loras]

    def over(self, family: Family, pipeline: Path, component: str) -> "Merged":
        skeleton = weights.skeleton(family, pipeline, torch.float32, component)
        start: Weights
        if component in self.transformers:
            start = SingleFile(self.transformers[component], family, skeleton, component)
        else:
            start = SafetensorsWeights(pipeline, component)
            start.require_fit(skeleton)
        return Merged(start, self.adapters(family, skeleton, component))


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
