"""A set of videos as a whole, over all its prompts, on one feature vector for each video."""

import numpy as np
from PIL import Image

from oracle.sets.samples import Sample, Samples, Values

SIDE = 16
# Videos whose vectors lie nearer than this are copies of each other.
LEAST_SPREAD = 0.01


def score(samples: Samples, reference: Samples) -> Values:
    """Each prompt counts with as many seeds as both sets have."""
    counts = {prompt: min(len(seeds), len(reference[prompt])) for prompt, seeds in samples.items()}
    if sum(counts.values()) < 2:
        return {}
    ours, theirs = (
        np.stack([vector(sample) for prompt, count in counts.items() for sample in side[prompt][:count]])
        for side in (samples, reference)
    )
    prompts = np.repeat(list(counts), list(counts.values()))
    found = {"feature_distance": energy_distance(ours, theirs)}
    if len(counts) > 1:
        found["distinctness"] = distances(ours, ours).min(1, where=prompts[:, None] != prompts, initial=np.inf)
    return {name: {prompt: values[prompts == prompt] for prompt in counts} for name, values in found.items()}


def vector(sample: Sample) -> np.ndarray:
    """The mean direction of an image model's features. With no such model, the pixels of a tiny copy."""
    if "features" in sample:
        mean = sample["features"].mean(0)
        return mean / np.linalg.norm(mean)
    frames = [Image.fromarray(frame).resize((SIDE, SIDE), Image.Resampling.BOX) for frame in sample["thumbnails"]]
    pixels = np.array(frames).ravel() / 255
    return pixels / np.sqrt(len(pixels))


def energy_distance(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """(2 E|x - y| - E|x - x'| - E|y - y'|) / E|y - y'|, where x is ours and y theirs.

    It is 0 for two draws from one distribution, and about 1 if ours is one of their videos, repeated. Rows with the
    same index share a prompt and a seed, and are never compared. The result has a jackknife value for each row:
    their mean is the distance, and their spread gives its error.
    """
    others = np.eye(len(ours)) == 0
    across = distances(ours, theirs)
    own_spread = distances(theirs, theirs)
    terms = (across + across.T - distances(ours, ours) - own_spread).mean(1, where=others)
    return (2 * terms - terms.mean()) / max(own_spread.mean(where=others), LEAST_SPREAD)


def distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """[len(one), len(other)], with no array larger than that."""
    one, other = one.astype(float), other.astype(float)
    squared = np.square(one).sum(1)[:, None] + np.square(other).sum(1) - 2 * one @ other.T
    return np.sqrt(np.maximum(squared, 0))
