"""The toy world for image-to-video: grey dots that change as they drift.

The first frame shows only which sites hold a dot. The caption gives the direction and two colours. Which dot takes
which colour, and which fades away, is left to chance.
"""

from collections.abc import Iterator

import numpy as np

from workflows.core.geometry import Geometry
from workflows.toy import checker, dataset, dots

ABOUT = (
    "The task is a toy. Each video starts from a grid of grey dots. Its caption gives the way that they drift, and "
    "two colours: each dot takes one of them, or fades away. A checker reads the pixels, and calls a video right if "
    "it shows sharp dots that do what the caption says."
)
# Each dot has its own grey in this range.
GREY = (115, 165)
EMPTY_SITES = 2
# In the time of `dots.DIRECTIONS`.
DURATION = 6.0
# The share of the clip after which the dots have their new colours.
CHANGED = 0.75
# Lossless. H.264 codes a first frame by what follows it, and a model learns to read each dot's future from that.
CRF = 0
DEFINITION = [dataset.DEFINITION, GREY, EMPTY_SITES, DURATION, CHANGED, CRF]


def draw(scene: dots.Scene, random: np.random.Generator, frames: int) -> np.ndarray:
    first = random.uniform(*GREY, (dots.SIDE**2, 1)).repeat(3, axis=1)
    last = random.choice(scene.choices, dots.SIDE**2)
    if len(scene.colours) > 1:
        empty = random.choice(dots.SIDE**2, EMPTY_SITES, replace=False)
        first[empty] = last[empty] = dots.GROUND
    changed = np.linspace(0, 1 / CHANGED, frames).clip(max=1)[:, None, None]
    colours = first + changed * (last - first) - dots.GROUND
    discs = dots.discs_at(dots.DIRECTIONS[scene.direction], _moments(frames))
    light = np.einsum("sthw,tsc->thwc", discs, colours.astype(np.float32), optimize=True)
    return (light + dots.GROUND).round().clip(0, 255).astype(np.uint8)


def clips(geometry: Geometry) -> Iterator[np.ndarray]:
    return dataset.draw_all(dataset.SCENES, seed=1, frames=geometry.num_frames, draw=draw)


def vae_footage(geometry: Geometry) -> np.ndarray:
    """A VAE that is fitted to shorter clips expects the dots to change faster, and overshoots."""
    return np.stack(list(dataset.draw_all(dots.MIXED, seed=0, frames=geometry.num_frames, draw=draw)))


def first_frame(prompt: str) -> np.ndarray:
    """It depends on the colours alone, so every direction starts from the same picture."""
    scene = dots.read(prompt)
    random = np.random.default_rng(list(" ".join(scene.colours).encode()))
    return draw(scene, random, dots.GEOMETRY.num_frames)[0]


def check(video: np.ndarray, caption: str, image: np.ndarray | None = None) -> checker.Reading:
    """It reads the last frames, when the dots have changed. A site that the image leaves empty must stay so."""
    scene = dots.read(caption)
    first = round(CHANGED * (len(video) - 1))
    reading = checker.read(video[first:], scene, _moments(len(video))[first:])
    if reading.fault is None and image is not None:
        was_empty = np.linalg.norm(checker.colours_of(image), axis=1) < checker.TOLERANCE
        has_dot = np.array(reading.sites) < len(scene.colours)
        if (was_empty & has_dot).any():
            return checker.Reading(checker.NOT_THE_IMAGE, reading.sites)
    return reading


def _moments(frames: int) -> tuple[float, ...]:
    return tuple(np.linspace(0, DURATION, frames))
