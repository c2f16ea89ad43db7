"""Small networks that read a transformer's tokens during training. None is exported."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workflows.methods.flow import sample_mean


class PositionHead(nn.Module):
    """Classifies each token's (t, h, w). RoPE gives no absolute position, and a new model is slow to infer one."""

    def __init__(self, width: int, grid: tuple[int, int, int]) -> None:
        super().__init__()
        self.grid = grid
        self.classify = nn.Linear(width, sum(grid))

    def forward(self, features: Tensor) -> Tensor:
        """[B, T, H, W, width] to the loss of each sample."""
        logits = self.classify(F.layer_norm(features.float(), features.shape[-1:])).split(self.grid, dim=-1)
        places = torch.meshgrid(*(torch.arange(side, device=features.device) for side in self.grid), indexing="ij")
        losses = [
            F.cross_entropy(axis.movedim(-1, 1), place.expand(axis.shape[:-1]), reduction="none")
            for axis, place in zip(logits, places, strict=True)
        ]
        return sample_mean(torch.stack(losses).sum(0))


class Discriminator(nn.Module):
    """Tells real clips from the student's, by the critic's features."""

    def __init__(self, width: int, hidden: int = 128) -> None:
        super().__init__()
        self.token = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.SiLU())
        self.clip = nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, 1))

    def forward(self, features: Tensor) -> Tensor:
        """[B, ..., width] to one logit a sample; positive means real."""
        return self.clip(self.token(features.float()).flatten(1, -2).mean(1)).sum(-1)
