"""From one sampler's samples to its row of the table."""

from collections import Counter
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np
import torch

from oracle.sets.broken import share
from workflows.evaluation.features import kernel_distance, subject_consistency, with_motion
from workflows.evaluation.samples import Samples, Video
from workflows.evaluation.scores import CORRECTIONS, correction_ratios, score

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


def row(samples: Samples, teacher: Samples, clips: Mapping[str, Mapping[str, Video]]) -> dict[str, Any]:
    """A figure that does not apply is None, and `reasons` says why. `clips` are the training clips of each prompt."""
    scores = score(samples, teacher)
    teacher_scores = score(teacher, teacher)
    # Each is a number, or the reason why there is none.
    figures: dict[str, float | str] = {}
    for name, reason in MEANS.items():
        mean = scores.mean(name)
        figures[name] = reason if mean is None else mean
    for name, reason in RATIOS.items():
        theirs = teacher_scores.mean(name)
        figures[f"{name}_ratio"] = (scores.mean(name) or 0) / theirs if theirs else f"the teacher's videos {reason}"
    figures["broken"] = share(scores.faults)
    for name in CORRECTIONS:
        figures[name] = _correction(samples, teacher, name)

    fidelities = []
    nearest: Counter[str] = Counter()
    for prompt, seeds in samples.items():
        for sample in seeds:
            if "fidelity" in sample:
                fidelities.append(sample["fidelity"])
                nearest[list(clips[prompt])[int(sample["nearest"])]] += 1
    names = sorted(name for prompt in samples for name in clips.get(prompt, {}))
    figures["coverage"] = len(nearest) / len(names) if names else NO_CLIPS
    if len(fidelities) > 1:
        figures["fidelity_stderr"] = float(np.std(fidelities, ddof=1) / len(fidelities) ** 0.5)
    else:
        figures["fidelity_stderr"] = "it takes two scored samples" if fidelities else NO_CLIPS

    figures["kernel_distance"] = figures["subject_consistency"] = NO_FEATURES
    if features := _features(samples):
        our_frames = torch.cat([with_motion(video) for video in features])
        their_frames = torch.cat([with_motion(video) for video in _features(teacher)])
        figures["kernel_distance"] = kernel_distance(our_frames, their_frames)
        figures["subject_consistency"] = fmean(subject_consistency(video) for video in features)

    reasons = {name: figure for name, figure in figures.items() if isinstance(figure, str)}
    return {
        **{name: None if name in reasons else figure for name, figure in figures.items()},
        "samples": sum(len(seeds) for seeds in samples.values()),
        "nearest": {name: nearest[name] for name in names},
        "reasons": reasons,
    }


def _correction(samples: Samples, teacher: Samples, name: str) -> float | str:
    ratios = correction_ratios(samples, teacher, name)
    if not ratios:
        return "the teacher cannot read these latents"
    mean = float(np.exp(np.log(np.concatenate(list(ratios.values()))).mean()))
    return mean if np.isfinite(mean) else "the teacher's prediction is not finite"


def _features(samples: Samples) -> list[torch.Tensor]:
    return [torch.from_numpy(x["features"]) for seeds in samples.values() for x in seeds if "features" in x]
