"""The toy world: a grid of coloured dots that drift. A caption fixes the colours and the direction, and no more."""

import re
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry

GEOMETRY = Geometry(height=64, width=64, num_frames=9, fps=8)
# A longer clip drifts as far, more slowly. Kandinsky's image-to-video pipeline needs one.
LENGTHS = (9, 17)
# The grid has SIDE x SIDE sites, PITCH pixels apart. A dot fades out over SOFTNESS pixels.
SIDE = 4
PITCH = 16
RADIUS = 5.25
SOFTNESS = 4.5
GROUND = (24, 26, 40)
COLOURS = {
    "red": (255, 45, 70),
    "yellow": (255, 235, 50),
    "green": (20, 210, 100),
    "blue": (70, 105, 255),
}
# Pixels a frame, as (down, right).
DIRECTIONS = {"left": (0.0, -0.5), "right": (0.0, 0.5), "up": (-0.5, 0.0), "down": (0.5, 0.0)}
WORDS = (*COLOURS, *DIRECTIONS, "and", "dots", "drift", "rows", "of")


@dataclass(frozen=True)
class Scene:
    """With two colours, each site is a dot of either, or empty. With one, every site is a dot of it."""

    colours: tuple[str, ...]
    direction: str

    @property
    def caption(self) -> str:
        subject = " and ".join(self.colours) if len(self.colours) > 1 else f"rows of {self.colours[0]}"
        return f"{subject} dots drift {self.direction}"

    @property
    def choices(self) -> np.ndarray:
        """What a site may show: [choices, 3]."""
        choices = [COLOURS[name] for name in self.colours]
        if len(self.colours) > 1:
            choices.append(GROUND)
        return np.array(choices, float)

    def draw(self, random: np.random.Generator, frames: int = GEOMETRY.num_frames) -> np.ndarray:
        return render(random.choice(self.choices, SIDE**2), DIRECTIONS[self.direction], frames)

    def picture(self) -> np.ndarray:
        """A first frame, the same at every call, and in no training clip unless the scene has one right answer."""
        return self.draw(np.random.default_rng(list(self.caption.encode())))[0]


def read(caption: str) -> Scene:
    """Any sentence with one or two of the colours, and one direction."""
    words = list(dict.fromkeys(re.findall(r"[a-z]+", caption.casefold())))
    colours = [word for word in words if word in COLOURS]
    directions = [word for word in words if word in DIRECTIONS]
    if len(colours) not in (1, 2) or len(directions) != 1:
        raise Refusal(
            f"The toy model cannot draw {caption!r}. Name one or two of {', '.join(COLOURS)}, and one of "
            f"{', '.join(DIRECTIONS)}, as in 'green and blue dots drift up'."
        )
    return Scene(tuple(colours), directions[0])


def _scenes(held_out: bool) -> list[Scene]:
    """Each pair of colours is never seen in one of the directions, in either order."""
    scenes = []
    for order in (1, -1):
        for number, pair in enumerate(combinations(COLOURS, 2)):
            unseen = list(DIRECTIONS)[number % len(DIRECTIONS)]
            scenes += [Scene(pair[::order], direction) for direction in DIRECTIONS if (direction == unseen) == held_out]
    return scenes


HELD_OUT = _scenes(held_out=True)
MIXED = _scenes(held_out=False)
# Each has one right answer, so its video survives retraining and can be a golden.
PLAIN = [Scene((colour,), direction) for colour in COLOURS for direction in DIRECTIONS]


def moments_of(frames: int) -> tuple[float, ...]:
    """For each frame, the time since its dots stood at their sites' centres."""
    return tuple(np.linspace(-1, 1, frames) * (GEOMETRY.num_frames // 2))


def discs(velocity: tuple[float, float], frames: int = GEOMETRY.num_frames) -> np.ndarray:
    return discs_at(velocity, moments_of(frames))


@cache
def discs_at(velocity: tuple[float, float], moments: tuple[float, ...]) -> np.ndarray:
    """How far each site's dot covers each pixel: [sites, T, H, W]. Dots that leave come in on the other side."""
    centres = (np.indices((SIDE, SIDE)).reshape(2, -1, 1) + 0.5) * PITCH - 0.5
    places = centres + np.reshape(velocity, (2, 1, 1)) * moments
    size = SIDE * PITCH
    down, across = (np.arange(size) - places[..., None] + size / 2) % size - size / 2
    distance = np.hypot(down[..., :, None], across[..., None, :])
    return np.clip((RADIUS - distance) / SOFTNESS + 0.5, 0, 1).astype(np.float32)


def render(sites: np.ndarray, velocity: tuple[float, float], frames: int = GEOMETRY.num_frames) -> np.ndarray:
    """From each site's colour, [sites, 3], to uint8 [T, H, W, 3]."""
    light = np.tensordot(discs(velocity, frames), (sites - GROUND).astype(np.float32), (0, 0))
    return (light + GROUND).round().clip(0, 255).astype(np.uint8)
