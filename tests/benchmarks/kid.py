"""KID, precision and recall of one set of pictures against another, with their errors."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models import resnet18
from torchvision.transforms.functional import normalize
from transformers import AutoModel

from oracle.sets.distribution import distances

DINO, RESNET = "facebook/dinov2-small", "timm/resnet18.a1_in1k"
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
NEIGHBOURS = 3
BLOCKS = 32


class Features:
    def __init__(self, device, side=224):
        self.side = side
        self.device = device
        self.dino = AutoModel.from_pretrained(DINO, use_safetensors=True).to(device)
        self.resnet = resnet18()
        self.resnet.load_state_dict(load_file(hf_hub_download(RESNET, "model.safetensors")))
        self.resnet.fc = torch.nn.Identity()
        self.resnet.eval().to(device)

    @torch.no_grad()
    def __call__(self, pictures):
        """Of uint8 [B, H, W, 3], by each model."""
        pixels = torch.from_numpy(pictures).to(self.device).permute(0, 3, 1, 2) / 255
        pixels = normalize(F.interpolate(pixels, self.side, mode="bicubic").clamp(0, 1), **IMAGENET)
        return {"dino": self.dino(pixels).pooler_output.cpu().numpy(), "resnet": self.resnet(pixels).cpu().numpy()}


def kid(ours, theirs):
    """The unbiased squared MMD under the kernel (x . y / d + 1)^3.

    Rows of one index may come from the same noise, and so are never compared.
    """
    others = np.eye(len(ours)) == 0

    def kernel(one, other):
        return ((one.astype(float) @ other.astype(float).T / one.shape[1] + 1) ** 3).mean(where=others)

    return kernel(ours, ours) + kernel(theirs, theirs) - 2 * kernel(ours, theirs)


def precision(ours, theirs):
    """The share of ours that lie as near to one of theirs as its third neighbour does."""
    radii = np.sort(distances(theirs, theirs), axis=1)[:, NEIGHBOURS]
    return (distances(ours, theirs) <= radii).any(1).mean()


def recall(ours, theirs):
    return precision(theirs, ours)


class Estimate(NamedTuple):
    value: float
    without_each_block: np.ndarray

    @property
    def error(self):
        """The jackknife's standard error. It covers the draw of both sets, and not that of the training run."""
        return float(self.without_each_block.std() * (len(self.without_each_block) - 1) ** 0.5)

    def less(self, other):
        """Both were measured against one reference, whose share of their errors then cancels."""
        return Estimate(self.value - other.value, self.without_each_block - other.without_each_block)

    def shown(self, scale=1, digits=2):
        return f"{self.value * scale:.{digits}f} ± {self.error * scale:.{digits}f}"


def estimate(measure, ours, theirs):
    """The two sets are of one size."""
    blocks = np.arange(len(ours)) % min(BLOCKS, len(ours))
    partial = [measure(ours[blocks != block], theirs[blocks != block]) for block in np.unique(blocks)]
    return Estimate(float(measure(ours, theirs)), np.array(partial))
