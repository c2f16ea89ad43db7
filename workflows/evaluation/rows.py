"""From one sampler's videos to its row of the table."""

from dataclasses import dataclass, field
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from workflows.evaluation import measures
from workflows.evaluation.features import FeatureModel, kernel_distance, subject_consistency, with_motion
from workflows.evaluation.measures import Video

NO_CLIPS = "no prompt is the caption of a training clip"
NO_FEATURES = "evaluation.feature_model is null"
TEACHER_MARGIN = 0.01


@dataclass
class Scores:
    """Takes videos one at a time, a prompt's seeds together, and keeps only the first and the last."""

    clips: dict[str, dict[str, Video]]
    feature_model: FeatureModel | None = None
    kept: list[Video] = field(default_factory=list)
    fidelities: list[float] = field(default_factory=list)
    nearest: list[str] = field(default_factory=list)
    differences: list[float] = field(default_factory=list)
    motions: list[float] = field(default_factory=list)
    saturations: list[float] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    _last_prompt: str | None = None

    def add(self, prompt: str, video: Video) -> None:
        if self.clips[prompt]:
            name, fidelity = measures.nearest(video, self.clips[prompt])
            self.nearest.append(name)
            self.fidelities.append(fidelity)
        if prompt == self._last_prompt:
            self.differences.append(1 - measures.likeness(video, self.kept[-1]))
        self.motions.append(measures.motion(video))
        self.saturations.append(measures.saturation(video))
        if self.feature_model:
            self.features.append(self.feature_model(video))
        self.kept, self._last_prompt = [*self.kept[:1], video], prompt

    def row(self, teacher: "Scores") -> dict[str, Any]:
        """A figure that does not apply is None, and `reasons` says why."""
        fidelities, clips = self.fidelities, {name for of_prompt in self.clips.values() for name in of_prompt}
        figures: dict[str, float | str] = {
            "fidelity": fmean(fidelities) if fidelities else NO_CLIPS,
            "fidelity_stderr": (
                stdev(fidelities) / len(fidelities) ** 0.5 if len(fidelities) > 1 else "it takes two scored samples"
            ),
            "coverage": len(set(self.nearest)) / len(clips) if clips else NO_CLIPS,
            "diversity": fmean(self.differences) if self.differences else "it takes two seeds for a prompt",
            "motion_ratio": _ratio(self.motions, teacher.motions, "the teacher's videos do not move"),
            "saturation_ratio": _ratio(self.saturations, teacher.saturations, "the teacher's videos are grey"),
            "kernel_distance": NO_FEATURES,
            "subject_consistency": NO_FEATURES,
        }
        if self.features:
            frames = (torch.cat([with_motion(video) for video in each.features]) for each in (self, teacher))
            figures["kernel_distance"] = kernel_distance(*frames)
            figures["subject_consistency"] = fmean(map(subject_consistency, self.features))
        reasons = {name: why for name, why in figures.items() if isinstance(why, str)}
        counts = {name: self.nearest.count(name) for name in sorted(clips)}
        return figures | dict.fromkeys(reasons) | {"samples": len(self.motions), "nearest": counts, "reasons": reasons}


def _ratio(values: list[float], teachers: list[float], why_not: str) -> float | str:
    return fmean(values) / fmean(teachers) if any(teachers) else why_not


def conclusion(rows: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Whether distillation worked, and the figures that say so."""
    teacher, baseline, student = rows["teacher"], rows["teacher_few_step"], rows["student"]
    if student["fidelity"] is None:
        return {"worked": None, "findings": [f"Fidelity does not apply: {student['reasons']['fidelity']}."]}
    gain, loss = student["fidelity"] - baseline["fidelity"], student["fidelity"] - teacher["fidelity"]
    return {
        "worked": gain > 0 and loss >= -TEACHER_MARGIN and student["coverage"] >= teacher["coverage"],
        "findings": [
            f"The student's fidelity is {gain:+.4f} against the few-step teacher's (wanted: above 0).",
            f"It is {loss:+.4f} against the teacher's (wanted: at least -{TEACHER_MARGIN}).",
            f"Its coverage is {student['coverage']:.2f} and the teacher's {teacher['coverage']:.2f} (wanted: no less).",
            f"It makes {teacher['model_calls'] / student['model_calls']:.3g}x fewer model calls.",
        ],
    }
