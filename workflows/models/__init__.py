"""Model families, behind the protocols in `protocol.py`."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import cast

from workflows.core import plugins
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal, first_line, require_choice
from workflows.core.geometry import Geometry
from workflows.models.protocol import Architecture, Family, Outline
from workflows.runtime import sequence

# Each package has `outline.OUTLINE` and `family.FAMILY`.
FAMILIES = {
    "kandinsky5": "workflows.models.kandinsky5",
    "kandinsky5_i2v": "workflows.models.kandinsky5.i2v",
    "wan": "workflows.models.wan",
    "wan_i2v": "workflows.models.wan.i2v",
    "wan_a14b": "workflows.models.wan.a14b",
    "wan_a14b_i2v": "workflows.models.wan.a14b.i2v",
}


def outline(name: str) -> Outline:
    return cast(Outline, _load(name, "outline"))


def family(name: str) -> Family:
    return cast(Family, _load(name, "family"))


def _load(name: str, module: str) -> object:
    require_choice("model.family", name, [*FAMILIES, *plugins.installed()])
    packages = [FAMILIES[name]] if name in FAMILIES else []
    packages += plugins.installed().get(name, [])
    package, *others = dict.fromkeys(packages)
    if others:
        raise Refusal(f"Both {package} and {others[0]} call themselves the family {name}. Uninstall or rename one.")
    try:
        return getattr(import_module(f"{package}.{module}"), module.upper())
    except (ImportError, AttributeError, SyntaxError) as error:
        raise Refusal(f"The family {name} does not load from {package}.{module}: {first_line(error)}") from None


def check_bucket(config: Config, bucket: Geometry) -> None:
    """A model that samples no single frame still trains on one, unless that frame is its condition."""
    is_free_still = bucket.num_frames == 1 and not outline(config.model.family).image_keys
    frames = config.video.num_frames if is_free_still else bucket.num_frames
    try:
        outline(config.model.family).check_geometry(replace(bucket, num_frames=frames))
    except Refusal as error:
        raise Refusal(f"The bucket of {bucket} has {str(error).removeprefix('video.')}") from None


def largest(config: Config, architecture: Architecture) -> Geometry:
    shapes = partial(outline(config.model.family).shapes, architecture)
    return max((config.video, *config.buckets), key=lambda each: math.prod(shapes(each).latent))


def check_split(config: Config, architecture: Architecture, geometries: Iterable[Geometry]) -> None:
    """Refuse a degree of sequence parallelism that does not divide the ranks, the heads and the tokens."""
    ranks = config.distributed
    shapes = [outline(config.model.family).shapes(architecture, geometry) for geometry in geometries]
    heads = shapes[0].width // shapes[0].head_dim
    sequence.check(ranks.sequence_parallel, ranks.nproc, heads, (each.tokens for each in shapes))
