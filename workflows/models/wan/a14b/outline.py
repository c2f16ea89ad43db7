"""Wan A14B's sizes and limits."""

from collections.abc import Mapping
from typing import Any

from workflows.core.errors import OtherFamily
from workflows.core.experts import EXPERTS, TRANSFORMER, TRANSFORMER_2, in_words
from workflows.models.protocol import Architecture, Kind, MiniSize, Outline, Refusal
from workflows.models.wan.outline import COMPONENTS, WanOutline, sized


def with_experts(transformer: dict[str, Any], boundary: float) -> Architecture:
    return {"model_index": {"boundary_ratio": boundary}, TRANSFORMER: transformer, TRANSFORMER_2: transformer}


def _sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if not key.startswith("_")}


class A14BOutline(WanOutline):
    components: Mapping[str, Kind] = {**COMPONENTS, TRANSFORMER_2: "transformer"}
    published: Mapping[str, Architecture] = {
        "Wan-AI/Wan2.2-T2V-A14B-Diffusers": with_experts(sized(40, 40, 13824), 0.875)
    }

    def boundary(self, architecture: Architecture) -> float:
        return float(architecture["model_index"]["boundary_ratio"])

    def check_name(self, source: str) -> None:
        return

    def check_experts(self, architecture: Architecture, source: str) -> None:
        index = architecture["model_index"]
        boundary = index.get("boundary_ratio")
        if boundary is None and TRANSFORMER_2 not in architecture:
            raise OtherFamily(f"{source} has one transformer, and this recipe needs two. Use +recipe=wan or wan_i2v.")
        for component in EXPERTS:
            if component not in architecture or not any(index.get(component) or ()):
                raise Refusal(f"{source} lacks its {in_words(component)}, {component}. Give a whole pipeline.")
        if not isinstance(boundary, float) or not 0 < boundary < 1:
            raise Refusal(f"{source} has a boundary_ratio of {boundary} in model_index.json. It must lie in 0 to 1.")
        if _sizes(architecture[TRANSFORMER]) != _sizes(architecture[TRANSFORMER_2]):
            raise Refusal(f"The two experts of {source} have different configs, which is not supported.")

    def mini_architecture(self, size: MiniSize) -> Architecture:
        """It has the published model's channels and boundary."""
        (published,) = self.published.values()
        channels = {"in_channels": published[TRANSFORMER]["in_channels"]}
        return with_experts(super().mini_architecture(size)[TRANSFORMER] | channels, self.boundary(published))


OUTLINE: Outline = A14BOutline()
