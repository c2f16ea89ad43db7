"""From one sampler's samples to its row of the table."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch

from workflows.evaluation.features import kernel_distance, subject_consistency, with_motion
from workflows.evaluation.samples import Samples, Video
from workflows.evaluation.scores import Scores

NO_CLIPS = "no prompt is the caption of a training clip"
NO_FEATURES = "evaluation.feature_model is null"
NO_CHECKER = "only the toy world has a checker"
MEANS = {
    "accuracy": NO_CHECKER,
    "entropy": NO_CHECKER,
    "fidelity": NO_CLIPS,
    "diversity": "it takes two seeds for a prompt",
    "prompt_match": "there is no evaluation.prompt_model",
}
RATIOS = {"edges": "are blank", "motion": "do not move", "saturation": "are grey"}


def row(
    ours: tuple[Samples, Scores], teacher: tuple[Samples, Scores], clips: Mapping[str, Mapping[str, Video]]
) -> dict[str, Any]:
    """A figure that does not apply is None, and `reasons` says why."""
    samples, scores = ours
    figures: dict[str, float | str] = {
        name: why if (mean := scores.mean(name)) is None else mean for name, why in MEANS.items()
    }
    for name, why in RATIOS.items():
        theirs = teacher[1].mean(name)
        figures[f"{name}_ratio"] = (scores.mean(name) or 0) / theirs if theirs else f"the teacher's videos {why}"

    scored = [(prompt, sample) for prompt, seeds in samples.items() for sample in seeds if "fidelity" in sample]
    nearest = Counter(list(clips[prompt])[int(sample["nearest"])] for prompt, sample in scored)
    names = sorted(name for prompt in samples for name in clips.get(prompt, {}))
    figures["coverage"] = len(nearest) / len(names) if names else NO_CLIPS
    figures["fidelity_stderr"] = "it takes two scored samples" if scored else NO_CLIPS
    if len(scored) > 1:
        figures["fidelity_stderr"] = float(np.std([x["fidelity"] for _, x in scored], ddof=1) / len(scored) ** 0.5)

    figures["kernel_distance"] = figures["subject_consistency"] = NO_FEATURES
    if features := _features(samples):
        frames = (torch.cat([*map(with_motion, each)]) for each in (features, _features(teacher[0])))
        figures["kernel_distance"] = kernel_distance(*frames)
        figures["subject_consistency"] = fmean(map(subject_consistency, features))
    reasons = {name: why for name, why in figures.items() if isinstance(why, str)}
    counts = {"samples": sum(map(len, samples.values())), "nearest": {name: nearest[name] for name in names}}
    return figures | dict.fromkeys(reasons) | counts | {"reasons": reasons}


def _features(samples: Samples) -> list[torch.Tensor]:
    return [torch.from_numpy(x["features"]) for seeds in samples.values() for x in seeds if "features" in x]
