"""A family's small pipeline with random weights, and one clip and two captions for it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workflows import models
from workflows.core import records
from workflows.core.config.schema import Config
from workflows.datasets import images, sample
from workflows.models import source, weights
from workflows.models.protocol import TRANSFORMER, Architecture, Condition, Denoiser, Shapes, denoising_components
from workflows.runtime.attention.external import through_diffusers
from workflows.runtime.offloading import Loading
from workflows.runtime.sequence import UNSPLIT
from workflows.sampling.sampler import with_image
from workflows.stages.base import build_mini
from workflows.stages.pipelines import copy_components

CPU = torch.device("cpu")
SDPA = through_diffusers("native")
CAPTIONS = ("A kite &amp; a  cloud, drifting slowly over a long, empty beach", "rain")


def loading(dtype: torch.dtype = torch.float32) -> Loading:
    return Loading(CPU, dtype, torch.float32, False, lambda *_: None)


@dataclass
class TinyPipeline:
    config: Config
    place: Path

    def __post_init__(self) -> None:
        self.family = models.family(self.config.model.family)
        self.video = self.config.video
        shot = sample.SHOTS[0]
        self.clip = sample.film(shot.photograph, shot.start, shot.end, self.video)

    @cached_property
    def folder(self) -> Path:
        """No weight of its transformer is zero: shut gates would hide the blocks."""
        records.remove(self.place)
        self.place.mkdir(parents=True)
        if given := self.config.model.init_from:
            source.inspect(given, self.family)
            copy_components(source.fetch(given, self.family), self.place, self.family.components)
        else:
            build_mini(self.config, self.place)
        skeleton = weights.empty(self.family, self.place, torch.float32)
        generator = torch.Generator().manual_seed(0)

        def random(name: str) -> Tensor:
            like = skeleton.state_dict()[name]
            bound = (like[0].numel() if like.ndim > 1 else like.numel()) ** -0.5
            values = torch.empty(like.shape).uniform_(-bound, bound, generator=generator)
            is_gain = like.ndim == 1 and name.endswith("weight")
            return values + 1 if is_gain else values

        for component in denoising_components(self.family):
            records.remove(self.place / component)  # Its files may be links to the user's.
            weights.write(self.place, skeleton, random, component)
        return self.place

    @cached_property
    def architecture(self) -> Architecture:
        return source.inspect(str(self.folder), self.family).architecture

    @cached_property
    def shapes(self) -> Shapes:
        return self.family.shapes(self.architecture, self.video)

    @cached_property
    def texts(self) -> list[Condition]:
        with self.family.text_encoder(self.folder, loading()) as encode, torch.no_grad():
            return [encode(caption) for caption in CAPTIONS]

    @cached_property
    def latent(self) -> Tensor:
        with self.family.video_encoder(self.folder, loading()) as encode, torch.no_grad():
            pixels = torch.stack([images.as_input(frame) for frame in self.clip], dim=1)
            return self.family.normaliser(self.folder)(encode(pixels))

    def conditions(self, dtype: torch.dtype = torch.float32) -> list[Condition]:
        """As training has them."""
        with self.family.image_encoder(self.folder, loading(dtype)) as encode, torch.no_grad():
            start = encode(images.as_input(self.clip[0]), self.video)
        return [{**text, **start} for text in self.texts]

    def requests(self) -> list[Condition]:
        """As a sampler is given them."""
        image = self.clip[0] if self.family.image_keys else None
        return [with_image(text, image) for text in self.texts]

    def transformer(self, dtype: torch.dtype = torch.float32, component: str = TRANSFORMER) -> Any:
        transformer = weights.empty(self.family, self.folder, dtype, component)
        weights.SafetensorsWeights(self.folder, component).fill(transformer, CPU)
        return transformer

    def denoiser(self, transformer: Any, dtype: torch.dtype = torch.float32) -> Denoiser:
        return self.family.denoiser(transformer, SDPA, dtype, UNSPLIT)

    def noise(self, count: int) -> Tensor:
        return torch.randn(count, *self.shapes.latent, generator=torch.Generator().manual_seed(0))
