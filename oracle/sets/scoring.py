"""From sets of videos that are not aligned to their value on each measure, by prompt and seed."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from oracle.measure import looks
from oracle.metrics import ms_ssim
from oracle.sets import distribution
from oracle.sets.distribution import distances
from oracle.sets.paired import MEASURES
from oracle.sets.samples import Sample, Samples, Values

# Each sample's diversity is measured against this many others.
NEIGHBOURS = 3


def describe(video: np.ndarray) -> Sample:
    """Enough of a video to compare it with others, and small enough to keep for every one."""
    figures = {"edges": looks.edges(video), "motion": looks.motion(video), "saturation": looks.saturation(video)}
    arrays = {"palette": looks.palette(video), "flow": looks.heading(video), "thumbnails": looks.glance(video, 4, 96)}
    return {name: np.array(value) for name, value in figures.items()} | arrays


def score(samples: Samples, reference: Samples) -> Values:
    values: Values = defaultdict(dict)
    palettes = {prompt: _stacked(seeds, "palette") for prompt, seeds in reference.items()}
    for prompt, seeds in samples.items():
        for measure in MEASURES:
            if all(measure.name in sample for sample in seeds):
                values[measure.name][prompt] = _stacked(seeds, measure.name).astype(float)
        if len(seeds) > 1:
            values["diversity"][prompt] = _diversity(seeds)
        if len(reference[prompt]) < 2:
            continue
        ours = _stacked(seeds, "palette")
        near = _mean_over_other_seeds(distances(ours, palettes[prompt]))
        values["colour_distance"][prompt] = near
        if others := [theirs for other, theirs in palettes.items() if other != prompt]:
            values["prompt_following"][prompt] = distances(ours, np.concatenate(others)).mean(1) - near
        agreement = _stacked(seeds, "flow") @ _stacked(reference[prompt], "flow").T
        values["heading"][prompt] = _mean_over_other_seeds(agreement)
    return dict(values) | distribution.score(samples, reference)


def _stacked(seeds: Sequence[Sample], name: str) -> np.ndarray:
    return np.stack([sample[name] for sample in seeds])


def _mean_over_other_seeds(pairs: np.ndarray) -> np.ndarray:
    """Of [ours, the reference's]. The same seed is left out, as for the reference itself that is the same video."""
    return pairs.mean(1, where=np.eye(*pairs.shape) == 0)


def _diversity(seeds: Sequence[Sample]) -> np.ndarray:
    """1 - MS-SSIM between each seed and the next few."""
    frames = _stacked(seeds, "thumbnails")
    rolled = (np.roll(frames, step, 0) for step in range(1, min(NEIGHBOURS, len(seeds) // 2) + 1))
    likeness = [ms_ssim(np.concatenate(frames), np.concatenate(others)).reshape(len(seeds), -1) for others in rolled]
    return 1 - np.mean(likeness, axis=(0, 2))
