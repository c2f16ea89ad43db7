"""Wan as a `Family`."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import WanPipeline, WanTransformer3DModel
from torch import Tensor, nn

from workflows.models.comfyui import ComfyModel
from workflows.models.protocol import (
    Architecture,
    Attend,
    Denoiser,
    Family,
    Handover,
    Loading,
    MiniSize,
    Sampler,
    Split,
    denoising_components,
)
from workflows.models.wan import pipeline as parts
from workflows.models.wan.comfyui import ComfyWan
from workflows.models.wan.denoiser import WanDenoiser
from workflows.models.wan.mini.build import build_mini
from workflows.models.wan.outline import SPACE_STRIDE, WanOutline
from workflows.runtime.sequence import UNSPLIT

# From diffusers' names to Wan's own, which are the only ones that both diffusers and ComfyUI load an adapter by.
OWN_NAMES = {
    r"attn1": "self_attn",
    r"attn2": "cross_attn",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    r"norm_added_k": "norm_k_img",
    r"(blocks\.\d+)\.norm2": r"\1.norm3",
    r"^scale_shift_table": "head.modulation",
    r"scale_shift_table": "modulation",
    r"proj_out": "head.head",
    r"condition_embedder\.time_proj": "time_projection.1",
    r"condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"condition_embedder\.image_embedder\.pos_embed": "img_emb.emb_pos",
}


class Wan(WanOutline, Family):
    lora_targets: tuple[str, ...] = ("to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2")

    video_encoder = staticmethod(parts.PIPELINE.video_encoder)
    text_encoder = staticmethod(parts.text_encoder)
    count_tokens = staticmethod(parts.count_tokens)

    def build_mini(self, folder: Path, size: MiniSize, footage: Tensor, words: Sequence[str] = ()) -> None:
        build_mini(WanPipeline, self.mini_architecture(size), size, footage, words).save_pretrained(str(folder))

    def new_transformer(self, architecture: Architecture) -> nn.Module:
        return WanTransformer3DModel.from_config(architecture["transformer"])

    def blocks(self, transformer: Any) -> list[nn.Module]:
        return list(transformer.blocks)

    def denoiser(self, transformer: nn.Module, attend: Attend, dtype: torch.dtype, split: Split = UNSPLIT) -> Denoiser:
        return WanDenoiser(transformer, attend, dtype, split)

    def normaliser(self, pipeline: Path) -> Callable[[Tensor], Tensor]:
        return partial(parts.scaled, vae=_vae_config(pipeline))

    def video_decoder(self, pipeline: Path, loading: Loading) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
        return parts.PIPELINE.video_decoder(pipeline, loading, parts.unscaled)

    @contextmanager
    def sampler(self, pipeline: Path, loading: Loading, attend: Attend | None) -> Iterator[Sampler]:
        with parts.PIPELINE.open(pipeline, loading, *denoising_components(self), "scheduler") as opened:
            # Without its VAE, the pipeline assumes Wan 2.1's.
            opened.vae_scale_factor_spatial = _vae_config(pipeline).get("scale_factor_spatial") or SPACE_STRIDE
            yield parts.WanSampler(opened, attend)

    def own_name(self, name: str) -> str:
        for pattern, replacement in OWN_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name

    def adapter_key(self, layer: str) -> str:
        return f"diffusion_model.{self.own_name(layer)}"

    def load_adapter(self, transformer: nn.Module, tensors: dict[str, Tensor]) -> None:
        WanPipeline.load_lora_into_transformer(WanPipeline.lora_state_dict(tensors), transformer)

    def handover(self, architecture: Architecture, loading: Loading) -> Handover:
        return Handover("WanPipeline", fits_comfyui=False)

    def comfyui(self, architecture: Architecture, source: str | None) -> ComfyModel:
        return ComfyWan(architecture, source)


def _vae_config(pipeline: Path) -> dict[str, Any]:
    return dict(json.loads((pipeline / "vae" / "config.json").read_bytes()))


FAMILY: Family = Wan()
