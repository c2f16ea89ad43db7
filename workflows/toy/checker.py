"""Whether a clip of the toy world shows what its caption asks for. It reads pixels, and knows no model."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from workflows.toy import dots

STILL = (0.0, 0.0)
# In levels, as a distance in RGB. Halfway between any two things that a site may show is further than this from both.
TOLERANCE = 55.0
# The VAE softens a dot, so that real clips come back from it at this share of their contrast.
GAIN = 0.93


@dataclass(frozen=True)
class Reading:
    fault: str | None
    sites: list[int]
    """For each site, the nearest of the scene's choices."""


def check(video: np.ndarray, caption: str, image: np.ndarray | None = None) -> Reading:
    """An `image` fixes what each site shows."""
    scene = dots.read(caption)
    light = _light(video)
    frames = len(video)
    wanted = dots.DIRECTIONS[scene.direction]
    fits = {velocity: _fit(light, velocity, frames) for velocity in (STILL, *dots.DIRECTIONS.values())}
    colours, explained = fits.pop(wanted)
    distances = _distances(colours / GAIN, scene)
    sites = distances.argmin(1).tolist()
    if any(other >= explained for _, other in fits.values()):
        return Reading(f"the dots do not drift {scene.direction}", sites)
    if distances.min(1).max() > TOLERANCE:
        return Reading("a dot is faint, blended or of another colour", sites)
    masks, _ = _masks(wanted, frames)
    unexplained = light - masks.T @ colours
    if np.linalg.norm(_gaps(wanted, frames) @ unexplained, axis=1).max() > TOLERANCE:
        return Reading("there is a ghost between the dots", sites)
    if not any(site < len(scene.colours) for site in sites):
        return Reading("there are no dots", sites)
    if image is not None:
        # A clip of one frame has its dots where a longer one starts.
        image_colours, _ = _fit(_light(image), wanted, 1)
        if sites != _distances(image_colours, scene).argmin(1).tolist():
            return Reading("the dots are not those of the image", sites)
    return Reading(None, sites)


def _light(pixels: np.ndarray) -> np.ndarray:
    return (pixels.astype(np.float32) - dots.GROUND).reshape(-1, 3).astype(np.float32)


def _distances(colours: np.ndarray, scene: dots.Scene) -> np.ndarray:
    return np.linalg.norm(colours[:, None] + dots.GROUND - scene.choices, axis=2)


def _fit(light: np.ndarray, velocity: tuple[float, float], frames: int) -> tuple[np.ndarray, float]:
    """Each site's colour by least squares, and how much of the clip's energy that explains."""
    masks, energy = _masks(velocity, frames)
    colours = masks @ light / energy
    return colours, float((colours**2 * energy).sum())


@cache
def _masks(velocity: tuple[float, float], frames: int) -> tuple[np.ndarray, np.ndarray]:
    masks = dots.discs(velocity, frames).reshape(dots.SIDE**2, -1)
    return masks, (masks**2).sum(1, keepdims=True)


@cache
def _gaps(velocity: tuple[float, float], frames: int) -> np.ndarray:
    """Weights that fit a dot amid each four sites. Those at the border are left out, as the VAE smears dots there."""
    shifted = np.roll(dots.discs(velocity, frames), dots.PITCH // 2, (2, 3)).reshape(dots.SIDE, dots.SIDE, -1)
    masks = np.concatenate(shifted[:-1, :-1])
    return masks / (masks**2).sum(1, keepdims=True)
