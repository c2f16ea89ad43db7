"""Kandinsky 5 as a `Family`."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from diffusers import Kandinsky5T2VPipeline, Kandinsky5Transformer3DModel
from torch import Tensor, nn

from workflows.models.kandinsky5 import pipeline as parts
from workflows.models.kandinsky5.denoiser import KandinskyDenoiser
from workflows.models.kandinsky5.mini.build import build_mini
from workflows.models.kandinsky5.outline import Kandinsky5Outline
from workflows.models.loading import load_strictly
from workflows.models.protocol import Architecture, Family
from workflows.runtime.offloading import Loading


class Kandinsky5(Kandinsky5Outline):
    lora_targets: tuple[str, ...] = (
        *("to_query", "to_key", "to_value", "self_attention.out_layer", "cross_attention.out_layer"),
        *("feed_forward.in_layer", "feed_forward.out_layer"),
    )

    build_mini = staticmethod(build_mini)
    denoiser = staticmethod(KandinskyDenoiser)
    video_encoder = staticmethod(parts.video_encoder)
    video_decoder = staticmethod(parts.video_decoder)
    text_encoder = staticmethod(parts.text_encoder)
    sampler = staticmethod(parts.sampler)
    text_template = staticmethod(parts.text_template)
    count_tokens = staticmethod(parts.count_tokens)

    def adapter_key(self, layer: str) -> str:
        return f"transformer.{layer}"

    def load_adapter(self, transformer: nn.Module, tensors: dict[str, Tensor]) -> None:
        Kandinsky5T2VPipeline.load_lora_into_transformer(Kandinsky5T2VPipeline.lora_state_dict(tensors), transformer)

    def image_encoder(self, pipeline: Path, loading: Loading) -> AbstractContextManager[Any]:
        return nullcontext(lambda image, geometry: {})

    def new_transformer(self, architecture: Architecture) -> nn.Module:
        return Kandinsky5Transformer3DModel.from_config(architecture["transformer"])

    def load_transformer(self, pipeline: Path, dtype: torch.dtype) -> nn.Module:
        """By the stock loader."""
        return load_strictly(Kandinsky5Transformer3DModel, pipeline / "transformer", dtype)

    def blocks(self, transformer: Any) -> list[nn.Module]:
        return [*transformer.text_transformer_blocks, *transformer.visual_transformer_blocks]

    def hidden_matrices(self, transformer: Any) -> list[nn.Parameter]:
        layers = [part for b in transformer.visual_transformer_blocks for part in (b.self_attention, b.feed_forward)]
        return [parameter for layer in layers for parameter in layer.parameters() if parameter.ndim == 2]

    def normaliser(self, pipeline: Path) -> Callable[[Tensor], Tensor]:
        scale = float(json.loads((pipeline / "vae" / "config.json").read_bytes())["scaling_factor"])
        return lambda stored: stored.permute(1, 2, 3, 0) * scale


FAMILY: Family = Kandinsky5()
