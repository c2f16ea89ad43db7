"""Wan I2V as a `Family`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from diffusers import WanImageToVideoPipeline
from PIL import Image
from torch import Tensor, nn
from transformers import CLIPVisionModel

from workflows.models.denoising import from_first_frame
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
    denoising_components,
)
from workflows.models.wan import pipeline as parts
from workflows.models.wan.denoiser import WanDenoiser
from workflows.models.wan.family import Wan
from workflows.models.wan.i2v.outline import CLIP, LATENT, TOKENS, WanI2VOutline, keeps_first_frame
from workflows.models.wan.mini.build import build_mini
from workflows.runtime.sequence import UNSPLIT

MODELS = parts.MODELS | {"image_encoder": CLIPVisionModel, "image_processor": None}
PIPELINE = replace(parts.PIPELINE, pipeline=WanImageToVideoPipeline, components=MODELS)


def _stacked(conditions: Sequence[Condition], key: str) -> Tensor:
    return torch.stack([each[key] for each in conditions])


class FirstFrameDenoiser(WanDenoiser):
    """TI2V-5B: the image is the first latent frame, at timestep 0."""

    def __init__(self, transformer: Any, attend: Attend, dtype: torch.dtype, split: Split) -> None:
        super().__init__(transformer, attend, dtype, split)
        if split.degree > 1:
            for block in self.blocks:
                block.register_forward_pre_hook(self._split_timesteps)

    def _split_timesteps(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Each token has a timestep of its own, so they are split as the tokens are."""
        tokens, text, timesteps, rope = inputs
        return tokens, text, self.split.mine(timesteps), rope

    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        by_token = sigma.view(-1, 1, 1, 1).repeat(1, *self.grid(noisy))
        by_token[:, 0] = 0
        first = _stacked(conditions, LATENT)
        return from_first_frame(lambda x: self.predict(x, by_token.flatten(1), conditions), noisy, sigma, first)


class ChannelDenoiser(WanDenoiser):
    """The 14B models: the image comes in channels of its own, and as CLIP's tokens."""

    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        inputs = torch.cat([noisy, _stacked(conditions, LATENT)], -1)
        if not self.transformer.config.image_dim:
            return self.predict(inputs, sigma, conditions)
        tokens = _stacked(conditions, TOKENS).to(self.dtype)
        return self.predict(inputs, sigma, conditions, encoder_hidden_states_image=tokens)


class ImageSampler(parts.WanSampler):
    def arguments(self, condition: Condition, negative: Condition, count: int) -> dict[str, Any]:
        return super().arguments(condition, negative, count) | {"image": Image.fromarray(condition[IMAGE].numpy())}


def _image_parts(pipeline: Path) -> list[str]:
    return ["vae", *(name for name in CLIP if (pipeline / name).is_dir())]


class WanI2V(WanI2VOutline, Wan):
    def build_mini(self, folder: Path, size: MiniSize, footage: Tensor, words: Sequence[str] = ()) -> None:
        architecture = self.mini_architecture(size)
        if keeps_first_frame(architecture["transformer"]):
            architecture["model_index"] = {"expand_timesteps": True}
        build_mini(WanImageToVideoPipeline, architecture, size, footage, words).save_pretrained(str(folder))

    def denoiser(self, transformer: nn.Module, attend: Attend, dtype: torch.dtype, split: Split = UNSPLIT) -> Denoiser:
        config: Any = transformer.config
        if keeps_first_frame(config):
            return FirstFrameDenoiser(transformer, attend, dtype, split)
        return ChannelDenoiser(transformer, attend, dtype, split)

    @contextmanager
    def image_encoder(self, pipeline: Path, loading: Loading) -> Iterator[Callable[[Tensor, Geometry], Condition]]:
        with PIPELINE.open(pipeline, loading, *_image_parts(pipeline)) as opened:

            @torch.no_grad()
            def encode(image: Tensor, geometry: Geometry) -> Condition:
                latent = opened.prepare_latents(
                    image[None].to(loading.device),
                    batch_size=1,
                    num_channels_latents=opened.vae.config.z_dim,
                    height=geometry.height,
                    width=geometry.width,
                    num_frames=geometry.num_frames,
                    dtype=torch.float32,
                    device=loading.device,
                    latents=torch.empty(0),  # So that it draws no noise.
                )[1]
                tokens = torch.zeros(1, 1)
                if opened.image_encoder is not None:
                    pixels = image.add(1).mul(127.5).round().to(torch.uint8).permute(1, 2, 0)
                    tokens = opened.encode_image(Image.fromarray(pixels.numpy()))[0]
                return {LATENT: latent[0].movedim(0, -1).cpu(), TOKENS: tokens.float().cpu()}

            yield encode

    @contextmanager
    def sampler(self, pipeline: Path, loading: Loading, attend: Attend | None) -> Iterator[Sampler]:
        names = *denoising_components(self), "scheduler", *_image_parts(pipeline)
        with PIPELINE.open(pipeline, loading, *names) as opened:
            yield ImageSampler(opened, attend)

    def handover(self, architecture: Architecture, loading: Loading) -> Handover:
        return Handover("WanImageToVideoPipeline", fits_comfyui=False)


FAMILY: Family = WanI2V()
