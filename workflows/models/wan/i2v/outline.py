"""Wan I2V's sizes and limits."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from workflows.core.errors import OtherFamily
from workflows.models.protocol import Architecture, Flops, Geometry, Kind, Outline, Refusal, Shapes
from workflows.models.wan.outline import COMPONENTS, TI2V_5B, WanOutline, sized

LATENT = "image_latent"
# A model that has no image encoder has a single zero for its tokens.
TOKENS = "image_tokens"
CLIP: Mapping[str, Kind] = {"image_encoder": "image_encoder", "image_processor": "other"}
_14B = {
    "transformer": sized(40, 40, 13824, in_channels=36, image_dim=1280, added_kv_proj_dim=5120),
    "image_encoder": {"image_size": 224, "patch_size": 14},
}


def keeps_first_frame(transformer: Mapping[str, Any]) -> bool:
    return bool(transformer["in_channels"] == transformer["out_channels"])


class WanI2VOutline(WanOutline):
    components: Mapping[str, Kind] = {**COMPONENTS, **CLIP}
    optional = tuple(CLIP)
    image_keys: tuple[str, ...] = (LATENT, TOKENS)
    published: Mapping[str, Architecture] = {
        "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _14B,
        "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": _14B,
        **TI2V_5B,
    }

    def check_class(self, index: Mapping[str, Any], source: str) -> None:
        kind = index.get("_class_name")
        # TI2V-5B does both, and is published as text-to-video.
        if kind != "WanImageToVideoPipeline" and not (kind == "WanPipeline" and index.get("expand_timesteps")):
            raise OtherFamily(f"{source} is a {kind}; this recipe needs a WanImageToVideoPipeline, or TI2V-5B.")

    def check_architecture(self, architecture: Architecture, source: str) -> None:
        super().check_architecture(architecture, source)
        config = architecture["transformer"]
        if keeps_first_frame(config) != bool(architecture["model_index"].get("expand_timesteps")):
            raise Refusal(f"{source} has an expand_timesteps that does not fit its {config['in_channels']} channels.")
        if config.get("pos_embed_seq_len"):
            raise Refusal(f"{source} takes a first and a last frame, which is not supported. Use an I2V model.")
        if config.get("image_dim") and "image_encoder" not in architecture:
            raise Refusal(f"{source} is not whole: it lacks image_encoder. Give a complete diffusers pipeline.")

    def shapes(self, architecture: Architecture, geometry: Geometry) -> Shapes:
        shapes = super().shapes(architecture, geometry)
        config = architecture["transformer"]
        frames, rows, columns, channels = shapes.latent
        if keeps_first_frame(config):
            given_frames = 1
            latent = (1, rows, columns, channels)
        else:
            given_frames = 0
            latent = (frames, rows, columns, config["in_channels"] - channels)
        tokens = (1, 1)
        if config.get("image_dim"):
            clip = architecture["image_encoder"]
            patches_a_side = clip.get("image_size", 224) // clip.get("patch_size", 32)
            tokens = (patches_a_side**2 + 1, config["image_dim"])
        condition = {**shapes.condition, LATENT: latent, TOKENS: tokens}
        return replace(shapes, condition=condition, given_frames=given_frames)

    def flops(self, architecture: Architecture, shapes: Shapes) -> Flops:
        linear, attention = super().flops(architecture, shapes)
        config = architecture["transformer"]
        width = shapes.width
        if keeps_first_frame(config):  # Each token's timestep is embedded on its own.
            linear += 2.0 * width * shapes.tokens * (7 * width + config.get("freq_dim", 256))
        elif config.get("image_dim"):  # Each block also attends to the image's tokens.
            rows = config["num_layers"] * shapes.condition[TOKENS][0]
            linear += 4.0 * width**2 * rows
            attention += 4.0 * width * shapes.tokens * rows
        return Flops(linear, attention)


OUTLINE: Outline = WanI2VOutline()
