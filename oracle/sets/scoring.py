"""From sets of videos that are not aligned to their value on each measure, by prompt and seed."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from oracle.measure import looks
from oracle.metrics import ms_ssim
from oracle.sets.paired import MEASURES

# Figures and small arrays, by name. One that does not apply is absent.
Sample = dict[str, np.ndarray]
# By prompt, a seed each.
Samples = Mapping[str, Sequence[Sample]]
# By measure and prompt, a value a seed.
Values = dict[str, dict[str, np.ndarray]]
# Each sample's diversity is measured against this many others.
NEIGHBOURS = 3


def describe(video: np.ndarray) -> Sample:
    """Enough of a video to compare it with others, and small enough to keep for every one."""
    figures = {"edges": looks.edges(video), "motion": looks.motion(video), "saturation": looks.saturation(video)}
    arrays = {"palette": looks.palette(video), "thumbnails": looks.glance(video, 4, 96)}
    return {name: np.array(value) for name, value in figures.items()} | arrays


def score(samples: Samples, reference: Samples) -> Values:
    values: Values = {}

    def keep(name: str, prompt: str, figures: np.ndarray) -> None:
        values.setdefault(name, {})[prompt] = np.array(figures, float)

    descriptors: dict[str, Callable[[Sample], np.ndarray]] = {"colour_distance": lambda sample: sample["palette"]}
    if all("features" in seeds[0] for seeds in samples.values()):
        descriptors["feature_distance"] = _mean_direction
    theirs = {name: {p: np.stack([*map(f, x)]) for p, x in reference.items()} for name, f in descriptors.items()}
    for prompt, seeds in samples.items():
        for measure in MEASURES:
            if measure.name in seeds[0]:
                keep(measure.name, prompt, np.stack([sample[measure.name] for sample in seeds]))
        if len(seeds) > 1:
            keep("diversity", prompt, _diversity(seeds))
        for name, descriptor in descriptors.items() if len(reference[prompt]) > 1 else ():
            ours = np.stack([*map(descriptor, seeds)])
            every = _distances(ours, theirs[name][prompt])
            # The reference's sample of the same seed is left out: for the reference itself it lies at 0.
            near = every.mean(1, where=np.eye(len(every), every.shape[1]) == 0)
            keep(name, prompt, near)
            if name == "colour_distance" and (others := [x for other, x in theirs[name].items() if other != prompt]):
                keep("prompt_following", prompt, _distances(ours, np.concatenate(others)).mean(1) - near)
    return values


def _diversity(seeds: Sequence[Sample]) -> np.ndarray:
    """1 - MS-SSIM between each seed and the next few."""
    frames = np.stack([sample["thumbnails"] for sample in seeds])
    rolled = (np.roll(frames, step, 0) for step in range(1, min(NEIGHBOURS, len(seeds) // 2) + 1))
    likeness = [ms_ssim(np.concatenate(frames), np.concatenate(others)).reshape(len(seeds), -1) for others in rolled]
    return 1 - np.mean(likeness, axis=(0, 2))


def _distances(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.linalg.norm(one[:, None] - other, axis=2)


def _mean_direction(sample: Sample) -> np.ndarray:
    mean = sample["features"].mean(0)
    return mean / np.linalg.norm(mean)
