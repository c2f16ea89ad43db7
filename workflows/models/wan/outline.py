"""Wan's sizes and limits."""

import re
from collections.abc import Mapping
from typing import Any

from workflows.core.errors import OtherFamily
from workflows.models.protocol import Architecture, Flops, Frozen, Geometry, Kind, MiniSize, Outline, Refusal, Shapes

# Wan 2.1's VAE's compression, and the side of a token in latent cells.
SPACE_STRIDE = 8
TIME_STRIDE = 4
PATCH = 2
LATENT_CHANNELS = 16
ROPE_POSITIONS = 1024
# A caption's own rows, as FastVideo stores them. The model sees them padded with zeros to TEXT_ROWS.
TEXT = "text_embedding"
TEXT_ROWS = 512
COMPONENTS: Mapping[str, Kind] = {
    "transformer": "transformer",
    "vae": "vae",
    "text_encoder": "text_encoder",
    "tokenizer": "tokenizer",
    "scheduler": "other",
}
UMT5_WIDTH = 4096
UMT5_WEIGHTS, CLIP_WEIGHTS = 5_681_000_000, 632_000_000
MINI_HEAD = 32
MINI_TEXT_WIDTH = 32
_TWO_EXPERTS = "is one of Wan 2.2's two-expert models. Use +recipe=wan_a14b, or wan_a14b_i2v from an image."
_NEEDED = {
    "num_attention_heads",
    "attention_head_dim",
    "in_channels",
    "out_channels",
    "text_dim",
    "ffn_dim",
    "num_layers",
}


def sized(heads: int, layers: int, feed_forward: int, channels: int = LATENT_CHANNELS, **other: Any) -> dict[str, Any]:
    """The transformer's config at one size."""
    config = {
        "num_attention_heads": heads,
        "attention_head_dim": 128,
        "num_layers": layers,
        "ffn_dim": feed_forward,
        "in_channels": channels,
        "out_channels": channels,
        "text_dim": UMT5_WIDTH,
    }
    return config | other


TI2V_5B: Mapping[str, Architecture] = {
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": {"transformer": sized(24, 30, 14336, 48), "vae": {"scale_factor_spatial": 16}}
}


class WanOutline(Outline):
    components = COMPONENTS
    text_keys: tuple[str, ...] = (TEXT,)
    text_limit = TEXT_ROWS
    published: Mapping[str, Architecture] = {
        "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": {"transformer": sized(12, 30, 8960)},
        "Wan-AI/Wan2.1-T2V-14B-Diffusers": {"transformer": sized(40, 40, 13824)},
        **TI2V_5B,
    }

    def check_geometry(self, geometry: Geometry) -> None:
        geometry.require_grid("Wan", SPACE_STRIDE * PATCH, TIME_STRIDE, ROPE_POSITIONS)

    def check_name(self, source: str) -> None:
        if re.search(r"(?i)wan[^/]*[-_]A14B", source):
            raise OtherFamily(f"{source} {_TWO_EXPERTS}")

    def check_architecture(self, architecture: Architecture, source: str) -> None:
        index = architecture["model_index"]
        self.check_experts(architecture, source)
        self.check_class(index, source)
        if absent := sorted(_NEEDED - architecture["transformer"].keys()):
            raise Refusal(f"{source} lacks {', '.join(absent)} in transformer/config.json. Give a whole pipeline.")

    def check_experts(self, architecture: Architecture, source: str) -> None:
        index = architecture["model_index"]
        if index.get("boundary_ratio") is not None or any(index.get("transformer_2") or ()):
            raise OtherFamily(f"{source} {_TWO_EXPERTS}")

    def check_class(self, index: Mapping[str, Any], source: str) -> None:
        if index.get("_class_name") != "WanPipeline":
            raise OtherFamily(f"{source} is a {index.get('_class_name')}; this recipe needs a WanPipeline.")

    def shapes(self, architecture: Architecture, geometry: Geometry) -> Shapes:
        config = architecture["transformer"]
        stride = architecture.get("vae", {}).get("scale_factor_spatial") or SPACE_STRIDE
        if geometry.height % (stride * PATCH) or geometry.width % (stride * PATCH):
            geometry.require_grid("this Wan model", stride * PATCH, TIME_STRIDE, ROPE_POSITIONS)
        frames = (geometry.num_frames - 1) // TIME_STRIDE + 1
        rows, columns = geometry.height // stride, geometry.width // stride
        return Shapes(
            latent=(frames, rows, columns, config["out_channels"]),
            token_grid=(frames, rows // PATCH, columns // PATCH),
            width=config["num_attention_heads"] * config["attention_head_dim"],
            head_dim=config["attention_head_dim"],
            condition={TEXT: (TEXT_ROWS, config["text_dim"])},
        )

    def flops(self, architecture: Architecture, shapes: Shapes) -> Flops:
        """Without the layers that embed the time. A caption's padding counts as one row, as it is computed."""
        config = architecture["transformer"]
        width = shapes.width
        blocks = config["num_layers"]
        video_tokens = shapes.tokens
        text_tokens = min(shapes.condition[TEXT][0] + 1, TEXT_ROWS)

        # A linear layer has `width` on one side. These add up the other side of each layer that a token passes.
        # In a block, a video token passes six attention projections and the feed-forward, and a text token two.
        patches = PATCH**2 * (config["in_channels"] + config["out_channels"])
        linear = video_tokens * (blocks * (6 * width + 2 * config["ffn_dim"]) + patches)
        linear += text_tokens * (blocks * 2 * width + config["text_dim"] + width)

        pairs = blocks * video_tokens * (video_tokens + text_tokens)
        return Flops(2.0 * width * linear, 4.0 * width * pairs)

    def frozen(self, architecture: Architecture) -> Frozen | None:
        config = architecture["transformer"]
        if config["text_dim"] != UMT5_WIDTH:
            return None
        encoders = UMT5_WEIGHTS + (CLIP_WEIGHTS if config.get("image_dim") else 0)
        if config["out_channels"] == LATENT_CHANNELS:
            return Frozen(encoders, 126_892_531, decoding_values=4950, decoding_flops=8.6e6)
        return Frozen(encoders, 704_688_668, decoding_values=5450, decoding_flops=18.7e6)

    def mini_architecture(self, size: MiniSize) -> Architecture:
        least = PATCH**2 * LATENT_CHANNELS
        if size.width % MINI_HEAD or size.width < least:
            raise Refusal(f"model.mini.width={size.width} must be a multiple of {MINI_HEAD}, and at least {least}.")
        small = {"attention_head_dim": MINI_HEAD, "text_dim": MINI_TEXT_WIDTH, "freq_dim": 64}
        return {"transformer": sized(size.width // MINI_HEAD, size.blocks, size.feed_forward) | small}


OUTLINE: Outline = WanOutline()
