"""Measures on a pretrained image model's features, for real models, where nearness to a training clip means little."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workflows.core.config.schema import EvaluationConfig
from workflows.core.errors import Refusal, first_line
from workflows.models import hub

SIGLIP = "google/siglip-base-patch16-224"
FRAMES = 16
# Of a Gaussian kernel on unit vectors: frames of one scene lie about 0.3 to 0.7 apart, unrelated ones about 1.4.
BANDWIDTH = 0.7


class _Pretrained:
    def __init__(self, key: str, name: str, processor: str, try_out: Callable[[np.ndarray], object]) -> None:
        import transformers

        try:
            source = hub.name_to_load(name)
            self.processor: Any = getattr(transformers, processor).from_pretrained(source, trust_remote_code=False)
            self.model = transformers.AutoModel.from_pretrained(source, use_safetensors=True, trust_remote_code=False)
            try_out(np.zeros((1, 64, 64, 3), np.uint8))
        except Exception as error:  # A missing file, the network, or a model of another kind.
            raise Refusal(
                f"evaluation.{key}={name} cannot be loaded: {first_line(error)}\n"
                "Give a model's hub name or folder, or null to go without its measures."
            ) from None


class FeatureModel(_Pretrained):
    def __init__(self, name: str) -> None:
        super().__init__("feature_model", name, "AutoImageProcessor", self)

    @torch.no_grad()
    def __call__(self, video: np.ndarray) -> Tensor:
        """Unit vectors for up to 16 evenly spaced frames: [frames, width]."""
        inputs = self.processor(images=_frames(video, FRAMES), return_tensors="pt").to(self.model.device)
        return F.normalize(self.model(**inputs).pooler_output.flatten(1).double().cpu(), dim=1)


class PromptModel(_Pretrained):
    def __init__(self, name: str) -> None:
        super().__init__("prompt_model", name, "AutoProcessor", lambda video: self(video, "a"))

    @torch.no_grad()
    def __call__(self, video: np.ndarray, prompt: str) -> float:
        """100 times the mean cosine between the prompt and a few frames. SigLIP was trained on padded text."""
        text = {"text": [prompt], "padding": "max_length", "truncation": True}
        text["max_length"] = self.model.config.text_config.max_position_embeddings
        inputs = self.processor(images=_frames(video, FRAMES // 4), return_tensors="pt", **text)
        output = self.model(**inputs.to(self.model.device))
        return 100 * float((output.image_embeds @ output.text_embeds.T).mean())


def load(config: EvaluationConfig, device: torch.device) -> tuple[FeatureModel | None, PromptModel | None]:
    name = config.prompt_model
    if name == "auto":  # A run that keeps away from the hub for one model is not sent there for the other.
        name = SIGLIP if config.feature_model and not hub.is_folder(config.feature_model) else None
    feature_model = FeatureModel(config.feature_model) if config.feature_model else None
    prompt_model = PromptModel(name) if name else None
    for each in (feature_model, prompt_model):
        if each:
            each.model.to(device)
    return feature_model, prompt_model


def _frames(video: np.ndarray, count: int) -> list[np.ndarray]:
    return list(video[np.linspace(0, len(video) - 1, min(count, len(video))).round().astype(int)])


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
