"""Kandinsky 5 as a `Family`."""

import json
from pathlib import Path
from typing import Any

import torch
from diffusers import Kandinsky5Transformer3DModel
from torch import nn

from workflows.errors import Refusal
from workflows.geometry import Geometry
from workflows.models.kandinsky5 import pipeline as parts
from workflows.models.kandinsky5.denoiser import KandinskyDenoiser
from workflows.models.kandinsky5.mini.build import build_mini
from workflows.models.kandinsky5.mini.transformer import mini_config
from workflows.models.loading import load_strictly
from workflows.models.protocol import Family, Shapes

SPACE_STRIDE, TIME_STRIDE, PATCH = 8, 4, 2
ROPE_POSITIONS = 128


class Kandinsky5:
    components: tuple[str, ...] = parts.COMPONENTS
    lora_targets: tuple[str, ...] = (
        *("to_query", "to_key", "to_value", "self_attention.out_layer", "cross_attention.out_layer"),
        *("feed_forward.in_layer", "feed_forward.out_layer"),
    )

    mini_config = staticmethod(mini_config)
    build_mini = staticmethod(build_mini)
    denoiser = staticmethod(KandinskyDenoiser)
    video_encoder = staticmethod(parts.video_encoder)
    video_decoder = staticmethod(parts.video_decoder)
    text_encoder = staticmethod(parts.text_encoder)
    sampler = staticmethod(parts.sampler)

    def check_geometry(self, geometry: Geometry) -> None:
        unit = SPACE_STRIDE * PATCH
        for name, side in (("height", geometry.height), ("width", geometry.width)):
            if side % unit or not unit <= side <= unit * ROPE_POSITIONS:
                nearest = min(max(round(side / unit), 1), ROPE_POSITIONS) * unit
                raise Refusal(
                    f"video.{name}={side}: Kandinsky 5 takes multiples of {unit} up to {unit * ROPE_POSITIONS}. "
                    f"The nearest is {nearest}."
                )
        frames, most = geometry.num_frames, TIME_STRIDE * (ROPE_POSITIONS - 1) + 1
        if frames % TIME_STRIDE != 1 or not 5 <= frames <= most:
            nearest = min(max(round((frames - 1) / TIME_STRIDE), 1) * TIME_STRIDE + 1, most)
            raise Refusal(
                f"video.num_frames={frames}: Kandinsky 5 takes 4k + 1 frames, from 5 to {most}. "
                f"The nearest is {nearest}."
            )

    def check_pipeline(self, index: dict[str, Any], transformer_config: dict[str, Any], source: str) -> None:
        if index.get("_class_name") != "Kandinsky5T2VPipeline":
            raise Refusal(f"{source} is a {index.get('_class_name')}; this recipe needs a Kandinsky5T2VPipeline.")
        if absent := sorted({"axes_dims", "in_text_dim", "in_visual_dim", "model_dim"} - transformer_config.keys()):
            raise Refusal(f"{source} lacks {', '.join(absent)} in transformer/config.json. Give a whole pipeline.")
        if transformer_config.get("attention_type", "regular") == "nabla":
            raise Refusal(f"{source} uses NABLA sparse attention, which is not supported. Use a 5-second model.")

    def shapes(self, transformer_config: dict[str, Any], geometry: Geometry) -> Shapes:
        frames = (geometry.num_frames - 1) // TIME_STRIDE + 1
        rows, columns = geometry.height // SPACE_STRIDE, geometry.width // SPACE_STRIDE
        return Shapes(
            latent=(frames, rows, columns, transformer_config["in_visual_dim"]),
            token_grid=(frames, rows // PATCH, columns // PATCH),
            width=transformer_config["model_dim"],
            head_dim=sum(transformer_config["axes_dims"]),
            text_width=transformer_config["in_text_dim"],
        )

    def new_transformer(self, transformer_config: dict[str, Any]) -> nn.Module:
        return Kandinsky5Transformer3DModel.from_config(transformer_config)

    def load_transformer(self, pipeline: Path, dtype: torch.dtype) -> nn.Module:
        return load_strictly(Kandinsky5Transformer3DModel, pipeline / "transformer", dtype)

    def blocks(self, transformer: Any) -> list[nn.Module]:
        return [*transformer.text_transformer_blocks, *transformer.visual_transformer_blocks]

    def hidden_matrices(self, transformer: Any) -> list[nn.Parameter]:
        layers = [part for b in transformer.visual_transformer_blocks for part in (b.self_attention, b.feed_forward)]
        return [parameter for layer in layers for parameter in layer.parameters() if parameter.ndim == 2]

    def latent_scale(self, pipeline: Path) -> float:
        return float(json.loads((pipeline / "vae" / "config.json").read_text())["scaling_factor"])


FAMILY: Family = Kandinsky5()
