"""Wan A14B I2V's sizes and limits."""

from collections.abc import Mapping

from workflows.models.protocol import Architecture, Outline
from workflows.models.wan.a14b.outline import A14BOutline, with_experts
from workflows.models.wan.i2v.outline import WanI2VOutline
from workflows.models.wan.outline import sized


class A14BI2VOutline(A14BOutline, WanI2VOutline):
    optional = ()
    published: Mapping[str, Architecture] = {
        "Wan-AI/Wan2.2-I2V-A14B-Diffusers": with_experts(sized(40, 40, 13824, in_channels=36), 0.9)
    }


OUTLINE: Outline = A14BI2VOutline()
