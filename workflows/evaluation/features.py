"""Measures on a pretrained image model's features, for real models, where nearness to a training clip means little."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workflows.core.errors import Refusal, first_line
from workflows.evaluation.measures import Video
from workflows.models import hub

FRAMES = 16
# Of a Gaussian kernel on unit vectors: frames of one scene lie about 0.3 to 0.7 apart, unrelated ones about 1.4.
BANDWIDTH = 0.7


class FeatureModel:
    def __init__(self, name: str) -> None:
        from transformers import AutoImageProcessor, AutoModel

        try:
            cached, silence = (name, None) if hub.is_folder(name) else hub.reach(name, ["config.json"])
            source = str(cached) if silence else name
            self.processor: Any = AutoImageProcessor.from_pretrained(source, trust_remote_code=False)
            self.model: Any = AutoModel.from_pretrained(source, use_safetensors=True, trust_remote_code=False).eval()
            self(np.zeros((1, 64, 64, 3), np.uint8))
        except Exception as error:  # A missing file, the network, or a model that takes no images.
            raise Refusal(
                f"evaluation.feature_model={name} cannot be loaded: {first_line(error)}\n"
                "Give an image model's hub name or folder, or null to go without the feature measures."
            ) from None

    @torch.no_grad()
    def __call__(self, video: Video) -> Tensor:
        """Unit vectors for up to 16 evenly spaced frames: [frames, width]."""
        chosen = np.linspace(0, len(video) - 1, min(FRAMES, len(video))).round().astype(int)
        inputs = self.processor(images=list(video[chosen]), return_tensors="pt").to(self.model.device)
        return F.normalize(self.model(**inputs).pooler_output.flatten(1).double().cpu(), dim=1)


def with_motion(features: Tensor) -> Tensor:
    """Each frame after the first, with how far it moved from the one before: a frozen video has the right frames."""
    return torch.cat([features[1:], features.diff(dim=0).norm(dim=1, keepdim=True)], dim=1)


def kernel_distance(one: Tensor, other: Tensor) -> float:
    """Squared maximum mean discrepancy between two sets of frames; 0 for equal sets.

    The plain estimate, not the unbiased one, which assumes independent samples, and a video's frames are not.
    """

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        return torch.exp(-torch.cdist(a, b).square() / (2 * BANDWIDTH**2)).mean()

    return max(float(kernel(one, one) + kernel(other, other) - 2 * kernel(one, other)), 0.0)


def subject_consistency(features: Tensor) -> float:
    """Mean cosine of each frame with the first frame and with the one before it. A frozen video scores 1."""
    return float(((features[1:] @ features[0]).mean() + (features[1:] * features[:-1]).sum(1).mean()) / 2)
