"""The toy world as a dataset: its clips and captions, and the settings that it can be run with."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.toy import dots

Draw = Callable[[dots.Scene, np.random.Generator, int], np.ndarray]

ABOUT = (
    "The task is a toy. Each video is a grid of coloured dots, and its caption gives their colours and the way that "
    "they drift. A checker reads the pixels, and calls a video right if it shows sharp dots that do what the caption "
    "says."
)
CLIPS_PER_MIXED_SCENE = 14
SCENES = [*dots.PLAIN, *(scene for scene in dots.MIXED for _ in range(CLIPS_PER_MIXED_SCENE))]
CAPTIONS = {f"{number:03}.mp4": scene.caption for number, scene in enumerate(SCENES)}
HELD_OUT = [scene.caption for scene in dots.HELD_OUT]
DEFINITION = [dots.COLOURS, dots.DIRECTIONS, dots.GROUND, dots.RADIUS, dots.SOFTNESS, list(CAPTIONS.values())]


def clips(geometry: Geometry) -> Iterator[np.ndarray]:
    return draw_all(SCENES, seed=1, frames=geometry.num_frames)


def vae_footage() -> np.ndarray:
    return np.stack(list(draw_all(dots.MIXED, seed=0, frames=dots.GEOMETRY.num_frames)))


def draw_all(
    scenes: Sequence[dots.Scene], seed: int, frames: int, draw: Draw = dots.Scene.draw
) -> Iterator[np.ndarray]:
    random = np.random.default_rng(seed)
    return (draw(scene, random, frames) for scene in scenes)


def as_understood(prompt: str) -> str:
    """The toy model knows one way to say each thing."""
    return dots.read(prompt).caption


def first_frame(prompt: str) -> np.ndarray:
    return dots.read(prompt).picture()


def check_config(config: Config) -> None:
    if set(config.buckets) - {config.video}:
        raise Refusal(f"The toy world has only {config.video}. Leave data.buckets empty.")
    if config.video not in [replace(dots.GEOMETRY, num_frames=frames) for frames in dots.LENGTHS]:
        raise Refusal(f"The toy world has {dots.GEOMETRY}, not {config.video}. Leave the video.* keys as they are.")
    if config.data.raw_dir and config.has_clips:
        raise Refusal(
            f"The toy world makes its own clips, and data.raw_dir (or its variable) names "
            f"{config.data.raw_dir}. Unset it, or train on those clips with scale=mini."
        )
