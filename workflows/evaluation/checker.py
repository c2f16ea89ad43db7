"""Whether a clip of the toy world shows what its caption asks for. It reads pixels, and knows no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from workflows.core import dots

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


def check(video: np.ndarray, caption: str) -> Reading:
    scene, light = dots.read(caption), (video.astype(np.float32) - dots.GROUND).reshape(-1, 3).astype(np.float32)
    wanted = dots.DIRECTIONS[scene.direction]
    fits = {velocity: _fit(light, velocity) for velocity in (STILL, *dots.DIRECTIONS.values())}
    colours, explained = fits.pop(wanted)
    distances = np.linalg.norm(colours[:, None] / GAIN + dots.GROUND - scene.choices, axis=2)
    sites, worst = distances.argmin(1).tolist(), distances.min(1).max()
    if any(other >= explained for _, other in fits.values()):
        return Reading(f"the dots do not drift {scene.direction}", sites)
    if worst > TOLERANCE:
        return Reading("a dot is faint, blended or of another colour", sites)
    if np.linalg.norm(_gaps(wanted) @ (light - _masks(wanted)[0].T @ colours), axis=1).max() > TOLERANCE:
        return Reading("there is a ghost between the dots", sites)
    if not any(site < len(scene.colours) for site in sites):
        return Reading("there are no dots", sites)
    return Reading(None, sites)


def entropy(samples: Sequence[Sequence[int]]) -> float:
    """In bits, of what each site shows over the samples of one caption. The mean over sites."""
    shares = (np.array(samples)[..., None] == np.arange(3)).mean(0)
    return float(-(shares * np.log2(np.maximum(shares, 1e-9))).sum(1).mean())


def _fit(light: np.ndarray, velocity: tuple[float, float]) -> tuple[np.ndarray, float]:
    """Each site's colour by least squares, and how much of the clip's energy that explains."""
    masks, energy = _masks(velocity)
    colours = masks @ light / energy
    return colours, float((colours**2 * energy).sum())


@cache
def _masks(velocity: tuple[float, float]) -> tuple[np.ndarray, np.ndarray]:
    masks = dots.discs(velocity).reshape(dots.SIDE**2, -1)
    return masks, (masks**2).sum(1, keepdims=True)


@cache
def _gaps(velocity: tuple[float, float]) -> np.ndarray:
    """Weights that fit a dot amid each four sites. Those at the border are left out, as the VAE smears dots there."""
    shifted = np.roll(dots.discs(velocity), dots.PITCH // 2, (2, 3)).reshape(dots.SIDE, dots.SIDE, -1)
    masks = np.concatenate(shifted[:-1, :-1])
    return masks / (masks**2).sum(1, keepdims=True)
