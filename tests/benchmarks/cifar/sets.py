"""Sets of samples, each stored with its measures as it is drawn, so that a study goes on where it stopped."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from tests.benchmarks.cifar.model import Flow
from tests.benchmarks.cifar.training import batch_of
from tests.benchmarks.kid import Features
from workflows.core.logs import progress
from workflows.evaluation import samples
from workflows.evaluation.samples import to_pixels
from workflows.methods.correction import correction
from workflows.methods.draws import Draws

TOGETHER = 32
# The verdict sees this many of each set, which is four times what a real run gives it.
JUDGED = 128


@dataclass
class Sets:
    folder: Path
    size: int
    teacher: Flow
    device: torch.device

    @cached_property
    def features(self):
        return Features(self.device)

    @torch.no_grad()
    def draw(self, name, sampler, stream="samples"):
        """`sampler` takes a batch. Sets of one `stream` start from the same noise."""
        found = []
        with progress(f"Sampling {name}", self.size, 0) as bar:
            for first in range(0, self.size, TOGETHER):
                numbers = tuple(range(first, min(first + TOGETHER, self.size)))
                path = self.folder / name / f"{first}-{numbers[-1]}.safetensors"
                if not samples.recall(path):
                    latents = sampler(batch_of(Draws(0, stream, 0, numbers), self.device))
                    path.parent.mkdir(parents=True, exist_ok=True)
                    samples.store(path, self._measured(latents.clamp(-1, 1), numbers))
                found += samples.recall(path)
                bar.update(len(numbers))
        return found

    def _measured(self, latents, numbers):
        pictures = to_pixels((latents[:, 0].cpu() + 1) / 2, "A sample")
        columns = self.features(pictures)
        found = [{name: np.ascontiguousarray(rows[i]) for name, rows in columns.items()} for i in range(len(numbers))]
        if numbers[0] < JUDGED:
            noise = Draws(0, "correction", 0, numbers).normal("noise", latents)
            for sample, picture, figures in zip(
                found, pictures, correction(self.teacher, latents, noise, []), strict=True
            ):
                sample |= figures | {"picture": picture}
        return found
