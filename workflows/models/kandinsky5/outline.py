"""Kandinsky 5's sizes and limits."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from workflows.core.config.schema import MiniSize
from workflows.core.errors import OtherFamily, Refusal
from workflows.core.geometry import Geometry
from workflows.models.protocol import Architecture, Flops, Frozen, Kind, Outline, Shapes

log = logging.getLogger(__name__)

DENSE = {"attention_type": "regular"}
_NO_NABLA = "It needs NABLA attention, which is not supported. Use a 5-second model."
# The VAE's compression, and the side of a token in latent cells.
SPACE_STRIDE = 8
TIME_STRIDE = 4
PATCH = 2
LATENT_CHANNELS = 16
ROPE_POSITIONS = 128
# One caption as one tensor, as FastVideo stores it: CLIP's pooled vector in row 0, then up to 512 of Qwen's tokens.
TEXT = "text_embedding"
TEXT_ROWS = 513
COMPONENTS: Mapping[str, Kind] = {
    "transformer": "transformer",
    "vae": "vae",
    "text_encoder": "text_encoder",
    "text_encoder_2": "text_encoder",
    "tokenizer": "tokenizer",
    "tokenizer_2": "tokenizer",
    "scheduler": "other",
}
QWEN_WEIGHTS, CLIP_WEIGHTS = 8_292_000_000, 123_000_000
MINI_AXES = (8, 12, 12)
MINI_TEXT_WIDTH = 32
_EVERY_SIZE: dict[str, Any] = {"in_visual_dim": LATENT_CHANNELS, "out_visual_dim": LATENT_CHANNELS, "visual_cond": True}
LITE = _EVERY_SIZE | {
    "in_text_dim": 3584,
    "in_text_dim2": 768,
    "time_dim": 512,
    "model_dim": 1792,
    "ff_dim": 7168,
    "num_text_blocks": 2,
    "num_visual_blocks": 32,
    "axes_dims": [16, 24, 24],
}
PRO = LITE | {
    "time_dim": 1024,
    "model_dim": 4096,
    "ff_dim": 16384,
    "num_text_blocks": 4,
    "num_visual_blocks": 60,
    "axes_dims": [32, 48, 48],
}


class Kandinsky5Outline(Outline):
    components = COMPONENTS
    text_keys: tuple[str, ...] = (TEXT,)
    text_limit = TEXT_ROWS - 1
    published: Mapping[str, Architecture] = {
        "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers": {"transformer": LITE},
        "kandinskylab/Kandinsky-5.0-T2V-Pro-sft-5s-Diffusers": {"transformer": PRO},
    }
    pipeline_classes: tuple[str, ...] = ("Kandinsky5T2VPipeline",)

    def check_geometry(self, geometry: Geometry) -> None:
        geometry.require_grid("Kandinsky 5", SPACE_STRIDE * PATCH, TIME_STRIDE, ROPE_POSITIONS)

    def check_name(self, source: str) -> None:
        if re.search(r"(?i)kandinsky[^/]*-10s\b[^/]*$", source):
            raise Refusal(f"{source} is a 10-second model. {_NO_NABLA}")

    def check_architecture(self, architecture: Architecture, source: str) -> None:
        config = architecture["transformer"]
        found = architecture["model_index"].get("_class_name")
        if found not in self.pipeline_classes:
            raise OtherFamily(f"{source} is a {found}; this recipe needs a {self.pipeline_classes[0]}.")
        if absent := sorted({"axes_dims", "in_text_dim", "in_visual_dim", "model_dim"} - config.keys()):
            raise Refusal(f"{source} lacks {', '.join(absent)} in transformer/config.json. Give a whole pipeline.")
        if config.get("attention_type") == "nabla":
            # One file of the 5-second Pro is dense at standard resolution and sparse at HD. Its config says sparse.
            if config["model_dim"] != PRO["model_dim"] or re.search(r"(?i)[-_]10s\b[^/]*$", source):
                raise Refusal(f"{source} is a sparse model. {_NO_NABLA}")
            log.warning("%s asks for NABLA. It runs dense here, as the 5-second Pro does below HD.", source)

    def shapes(self, architecture: Architecture, geometry: Geometry) -> Shapes:
        config = architecture["transformer"]
        frames = (geometry.num_frames - 1) // TIME_STRIDE + 1
        rows, columns = geometry.height // SPACE_STRIDE, geometry.width // SPACE_STRIDE
        return Shapes(
            latent=(frames, rows, columns, config["in_visual_dim"]),
            token_grid=(frames, rows // PATCH, columns // PATCH),
            width=config["model_dim"],
            head_dim=sum(config["axes_dims"]),
            condition={TEXT: (TEXT_ROWS, config["in_text_dim"])},
        )

    def flops(self, architecture: Architecture, shapes: Shapes) -> Flops:
        """Without the layers that run once a sample, such as modulation."""
        config = architecture["transformer"]
        width = shapes.width
        blocks, text_blocks = config["num_visual_blocks"], config["num_text_blocks"]
        video_tokens = shapes.tokens
        text_tokens = shapes.condition[TEXT][0] - 1  # Row 0 is the pooled vector.

        # A linear layer has `width` on one side. These add up the other side of each layer that a token passes.
        encoder = 4 * width + 2 * config["ff_dim"]  # Self-attention's four projections, and the feed-forward's two.
        cross = 2 * width  # Cross-attention has two projections for the video, and two for the text.
        channels = shapes.latent[-1]
        in_channels = 2 * channels + 1 if config.get("visual_cond") else channels
        patches = PATCH**2 * (in_channels + channels)
        linear = video_tokens * (blocks * (encoder + cross) + patches)
        linear += text_tokens * (text_blocks * encoder + blocks * cross + config["in_text_dim"])

        pairs = blocks * video_tokens * (video_tokens + text_tokens) + text_blocks * text_tokens**2
        return Flops(2.0 * width * linear, 4.0 * width * pairs)

    def frozen(self, architecture: Architecture) -> Frozen | None:
        if architecture["transformer"]["in_text_dim"] != LITE["in_text_dim"]:
            return None
        return Frozen(QWEN_WEIGHTS + CLIP_WEIGHTS, 246_478_803, decoding_values=19_800, decoding_flops=23.3e6)

    def mini_architecture(self, size: MiniSize) -> Architecture:
        head_dim = sum(MINI_AXES)
        least = PATCH**2 * LATENT_CHANNELS
        if size.width % head_dim or size.width < least:
            raise Refusal(f"model.mini.width={size.width} must be a multiple of {head_dim}, and at least {least}.")
        config = {
            "time_dim": 64,
            "num_text_blocks": 1,
            "axes_dims": MINI_AXES,
            "in_text_dim": MINI_TEXT_WIDTH,
            "in_text_dim2": MINI_TEXT_WIDTH,
            "model_dim": size.width,
            "ff_dim": size.feed_forward,
            "num_visual_blocks": size.blocks,
        }
        return {"transformer": _EVERY_SIZE | config}


OUTLINE: Outline = Kandinsky5Outline()
