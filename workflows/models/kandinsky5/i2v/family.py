"""Kandinsky 5 I2V as a `Family`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import Kandinsky5I2VPipeline
from PIL import Image
from torch import Tensor, nn

from workflows.models.denoising import from_first_frame
from workflows.models.kandinsky5 import pipeline as parts
from workflows.models.kandinsky5.denoiser import KandinskyDenoiser
from workflows.models.kandinsky5.family import Kandinsky5
from workflows.models.kandinsky5.i2v.outline import FIRST_FRAME, Kandinsky5I2VOutline
from workflows.models.kandinsky5.mini.build import build_mini
from workflows.models.protocol import (
    IMAGE,
    Architecture,
    Attend,
    Condition,
    Denoiser,
    Family,
    Geometry,
    Handover,
    Loading,
    MiniSize,
    Sampler,
    Split,
)
from workflows.runtime.sequence import UNSPLIT

PIPELINE = replace(parts.PIPELINE, pipeline=Kandinsky5I2VPipeline)


class ImageDenoiser(KandinskyDenoiser):
    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        def predict(latents: Tensor) -> Tensor:
            """The condition's own channels stay zero. The last channel marks the frame that is given."""
            inputs = F.pad(latents, (0, latents.shape[-1] + 1))
            inputs[:, 0, ..., -1] = 1
            return self.predict(inputs, sigma, conditions)

        return from_first_frame(predict, noisy, sigma, torch.stack([each[FIRST_FRAME] for each in conditions]))


class ImageSampler(parts.KandinskySampler):
    def __init__(self, pipeline: Any, attend: Attend | None, vae_dtype: torch.dtype) -> None:
        super().__init__(pipeline, attend)
        # diffusers' pipeline hands the VAE an image in the transformer's dtype.
        pipeline.vae.encoder.register_forward_pre_hook(lambda _, given: given[0].to(vae_dtype))
        # Its last step averages over the batch, which would make a sample depend on its neighbours.
        normalise = Kandinsky5I2VPipeline(**dict.fromkeys(parts.MODELS)).normalize_first_frame
        pipeline.normalize_first_frame = lambda latents: torch.cat([normalise(sample) for sample in latents.split(1)])

    def arguments(self, condition: Condition, negative: Condition, count: int) -> dict[str, Any]:
        images = [Image.fromarray(condition[IMAGE].numpy())] * count
        return super().arguments(condition, negative, count) | {"image": images}


class Kandinsky5I2V(Kandinsky5I2VOutline, Kandinsky5):
    def build_mini(self, folder: Path, size: MiniSize, footage: Tensor, words: Sequence[str] = ()) -> None:
        build_mini(folder, size, footage, words, from_image=True)

    def denoiser(self, transformer: nn.Module, attend: Attend, dtype: torch.dtype, split: Split = UNSPLIT) -> Denoiser:
        return ImageDenoiser(transformer, attend, dtype, split)

    @contextmanager
    def image_encoder(self, pipeline: Path, loading: Loading) -> Iterator[Callable[[Tensor, Geometry], Condition]]:
        """The posterior's mean, as for clips. diffusers' pipeline draws a sample of it."""
        normalise = self.normaliser(pipeline)
        with self.video_encoder(pipeline, loading) as encode:
            yield lambda image, _: {FIRST_FRAME: normalise(encode(image[:, None]))}

    @contextmanager
    def sampler(self, pipeline: Path, loading: Loading, attend: Attend | None) -> Iterator[Sampler]:
        with PIPELINE.open(pipeline, loading, "transformer", "scheduler", "vae") as opened:
            yield ImageSampler(opened, attend, loading.vae_dtype)

    def handover(self, architecture: Architecture, loading: Loading) -> Handover:
        setup = super().handover(architecture, loading).setup
        if loading.vae_dtype != loading.dtype:
            setup += f"pipe.vae.encoder.register_forward_pre_hook(lambda _, given: given[0].to({loading.vae_dtype}))\n"
        return Handover("Kandinsky5I2VPipeline", setup)


FAMILY: Family = Kandinsky5I2V()
