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
NOT_THE_IMAGE = "the dots are not those of the image"


@dataclass(frozen=True)
class Reading:
    fault: str | None
    sites: list[int]
    """For each site, the nearest of the scene's choices."""


def check(video: np.ndarray, caption: str, image: np.ndarray | None = None) -> Reading:
    """An `image` fixes what each site shows."""
    scene = dots.read(caption)
    moments = dots.moments_of(len(video))
    reading = read(video, scene, moments)
    if reading.fault is None and image is not None:
        colours = colours_of(image, dots.DIRECTIONS[scene.direction], moments[0])
        if reading.sites != _distances(colours, scene).argmin(1).tolist():
            return Reading(NOT_THE_IMAGE, reading.sites)
    return reading


def read(frames: np.ndarray, scene: dots.Scene, moments: tuple[float, ...]) -> Reading:
    """Of frames in which no dot changes its colour."""
    light = _light(frames)
    wanted = dots.DIRECTIONS[scene.direction]
    fits = {velocity: _fit(light, velocity, moments) for velocity in (STILL, *dots.DIRECTIONS.values())}
    colours, explained = fits.pop(wanted)
    distances = _distances(colours / GAIN, scene)
    sites = distances.argmin(1).tolist()
    if any(other >= explained for _, other in fits.values()):
        return Reading(f"the dots do not drift {scene.direction}", sites)
    if distances.min(1).max() > TOLERANCE:
        return Reading("a dot is faint, blended or of another colour", sites)
    masks, _ = _masks(wanted, moments)
    unexplained = light - masks.T @ colours
    if np.linalg.norm(_gaps(wanted, moments) @ unexplained, axis=1).max() > TOLERANCE:
        return Reading("there is a ghost between the dots", sites)
    if not any(site < len(scene.colours) for site in sites):
        return Reading("there are no dots", sites)
    return Reading(None, sites)


def colours_of(image: np.ndarray, velocity: tuple[float, float] = STILL, moment: float = 0.0) -> np.ndarray:
    """Each site's colour in one frame, less the ground's: [sites, 3]."""
    return _fit(_light(image), velocity, (moment,))[0]


def _light(pixels: np.ndarray) -> np.ndarray:
    return (pixels.astype(np.float32) - dots.GROUND).reshape(-1, 3).astype(np.float32)


def _distances(colours: np.ndarray, scene: dots.Scene) -> np.ndarray:
    return np.linalg.norm(colours[:, None] + dots.GROUND - scene.choices, axis=2)


def _fit(light: np.ndarray, velocity: tuple[float, float], moments: tuple[float, ...]) -> tuple[np.ndarray, float]:
    """Each site's colour by least squares, and how much of the clip's energy that explains."""
    masks, energy = _masks(velocity, moments)
    colours = masks @ light / energy
    return colours, float((colours**2 * energy).sum())


@cache
def _masks(velocity: tuple[float, float], moments: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    masks = dots.discs_at(velocity, moments).reshape(dots.SIDE**2, -1)
    return masks, (masks**2).sum(1, keepdims=True)


@cache
def _gaps(velocity: tuple[float, float], moments: tuple[float, ...]) -> np.ndarray:
    """Weights that fit a dot amid each four sites. Those at the border are left out, as the VAE smears dots there."""
    shifted = np.roll(dots.discs_at(velocity, moments), dots.PITCH // 2, (2, 3)).reshape(dots.SIDE, dots.SIDE, -1)
    masks = np.concatenate(shifted[:-1, :-1])
    return masks / (masks**2).sum(1, keepdims=True)
