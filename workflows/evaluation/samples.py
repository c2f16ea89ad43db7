"""What is kept of a sampled video: enough to compare it with others, and small enough to keep for every one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from torch import Tensor

from oracle.files import atomic_path
from oracle.metrics import ms_ssim
from oracle.sets.broken import fault_of
from oracle.sets.samples import Sample as Sample
from oracle.sets.samples import Samples as Samples
from oracle.sets.scoring import describe
from workflows.core.errors import RunError
from workflows.evaluation import first_frame
from workflows.evaluation.features import FeatureModel, PromptModel
from workflows.toy.checker import Reading

Video = np.ndarray
# Part of the name of every stored sample. Raise it if a stored figure changes its meaning.
VERSION = 1


def to_pixels(frames: Tensor, name: str) -> Video:
    """From floats in 0..1 to uint8 [T, H, W, 3]. A NaN would otherwise be cast to black."""
    if not frames.isfinite().all():
        raise RunError(
            f"{name} holds NaN. The activation trace (docs/troubleshooting.md) names the first layer that does."
        )
    return frames.clamp(0, 1).mul(255).round().to(torch.uint8).contiguous().numpy()


@dataclass
class Measurer:
    feature_model: FeatureModel | None = None
    prompt_model: PromptModel | None = None
    checker: Callable[[Video, str, np.ndarray | None], Reading] | None = None

    def __call__(
        self, video: Video, prompt: str, image: np.ndarray | None = None, clips: Sequence[Video] = ()
    ) -> Sample:
        """`clips` are the training clips with that caption."""
        found: dict[str, Any] = describe(video)
        found["fault"] = fault_of(video, len(video))
        if image is not None:
            found |= first_frame.describe(video, image)
        if clips:
            scores = [ms_ssim(video, clip).mean() for clip in clips]
            found |= {"fidelity": max(scores), "nearest": np.argmax(scores)}
        if self.feature_model:
            found["features"] = self.feature_model(video).numpy()
        if self.prompt_model:
            found["prompt_match"] = self.prompt_model(video, prompt)
        if self.checker:
            reading = self.checker(video, prompt, image)
            found |= {"accuracy": float(reading.fault is None), "sites": reading.sites}
        return {name: np.array(value, order="C") for name, value in found.items()}


def are_equal(one: Sample, other: Sample) -> bool:
    """In all but the time that they took."""
    names = one.keys() - {"seconds"}
    return one.keys() == other.keys() and all(np.array_equal(one[name], other[name]) for name in names)


def store(path: Path, samples: Sequence[Sample]) -> None:
    arrays = {f"{index}.{name}": value for index, sample in enumerate(samples) for name, value in sample.items()}
    with atomic_path(path) as partial:
        partial.write_bytes(save(arrays, {"version": str(VERSION)}))


def recall(path: Path) -> list[Sample] | None:
    """None if the file is absent or damaged: it only saves work."""
    samples: dict[int, Sample] = {}
    try:
        for key, value in load_file(path).items():
            index, _, name = key.partition(".")
            samples.setdefault(int(index), {})[name] = value
    except (FileNotFoundError, SafetensorError):
        return None
    return [samples[index] for index in sorted(samples)]
