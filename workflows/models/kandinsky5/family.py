"""Kandinsky 5 as a `Family`."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers import Kandinsky5T2VPipeline, Kandinsky5Transformer3DModel
from torch import Tensor, nn

from workflows.models.comfyui import ComfyModel
from workflows.models.kandinsky5 import pipeline as parts
from workflows.models.kandinsky5.comfyui import ComfyKandinsky
from workflows.models.kandinsky5.denoiser import KandinskyDenoiser
from workflows.models.kandinsky5.mini.build import build_mini
from workflows.models.kandinsky5.outline import DENSE, Kandinsky5Outline
from workflows.models.protocol import Architecture, Denoiser, Family, Handover, MiniSize, Sampler
from workflows.runtime.attention.external import Attend
from workflows.runtime.offloading import Loading
from workflows.runtime.sequence import UNSPLIT, Split


class Kandinsky5(Kandinsky5Outline, Family):
    lora_targets: tuple[str, ...] = (
        "to_query",
        "to_key",
        "to_value",
        "self_attention.out_layer",
        "cross_attention.out_layer",
        "feed_forward.in_layer",
        "feed_forward.out_layer",
    )

    video_encoder = staticmethod(parts.PIPELINE.video_encoder)
    text_encoder = staticmethod(parts.text_encoder)
    text_template = staticmethod(parts.text_template)
    count_tokens = staticmethod(parts.count_tokens)

    def build_mini(self, folder: Path, size: MiniSize, footage: Tensor, words: Sequence[str] = ()) -> None:
        build_mini(folder, size, footage, words, from_image=False)

    def denoiser(self, transformer: nn.Module, attend: Attend, dtype: torch.dtype, split: Split = UNSPLIT) -> Denoiser:
        return KandinskyDenoiser(transformer, attend, dtype, split)

    def video_decoder(self, pipeline: Path, loading: Loading) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
        return parts.PIPELINE.video_decoder(pipeline, loading, lambda latents, vae: latents / vae.scaling_factor)

    @contextmanager
    def sampler(self, pipeline: Path, loading: Loading, attend: Attend | None) -> Iterator[Sampler]:
        with parts.PIPELINE.open(pipeline, loading, "transformer", "scheduler") as opened:
            yield parts.KandinskySampler(opened, attend)

    def handover(self, architecture: Architecture, loading: Loading) -> Handover:
        if architecture["transformer"].get("attention_type") == "nabla":
            return Handover(setup='pipe.transformer.register_to_config(attention_type="regular")\n')
        return Handover()

    def comfyui(self, architecture: Architecture, source: str | None) -> ComfyModel:
        return ComfyKandinsky(architecture, source)

    def load_adapter(self, transformer: nn.Module, tensors: dict[str, Tensor]) -> None:
        Kandinsky5T2VPipeline.load_lora_into_transformer(Kandinsky5T2VPipeline.lora_state_dict(tensors), transformer)

    def new_transformer(self, architecture: Architecture) -> nn.Module:
        return Kandinsky5Transformer3DModel.from_config(architecture["transformer"] | DENSE)

    def blocks(self, transformer: Any) -> list[nn.Module]:
        return [*transformer.text_transformer_blocks, *transformer.visual_transformer_blocks]

    def hidden_matrices(self, transformer: Any) -> list[nn.Parameter]:
        matrices = []
        for block in transformer.visual_transformer_blocks:
            for layer in (block.self_attention, block.feed_forward):
                matrices += [weight for weight in layer.parameters() if weight.ndim == 2]
        return matrices

    def normaliser(self, pipeline: Path) -> Callable[[Tensor], Tensor]:
        scale = float(json.loads((pipeline / "vae" / "config.json").read_bytes())["scaling_factor"])
        return lambda stored: stored.permute(1, 2, 3, 0) * scale


FAMILY: Family = Kandinsky5()
