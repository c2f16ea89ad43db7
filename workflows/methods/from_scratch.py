"""Stage 1 with the aids that let a small, untrained model learn a few clips in minutes. Published models need none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workflows.core.config.schema import Stage1Config
from workflows.methods.finetune import Finetune, FinetuneSpec
from workflows.methods.flow import flow_loss, per_sample, renoise, sample_mean, shifted
from workflows.methods.protocol import Batch, Head, Loss, Method, Rivals, RoleSpec
from workflows.models.protocol import Denoiser, Shapes


def has_aids(config: Stage1Config) -> bool:
    return bool(config.rival_clips or config.position_aid or config.pure_noise_share or config.spread != 1)


@dataclass
class FromScratch(Finetune):
    position_head: nn.Module | None = None
    rivals: Rivals | None = None

    def loss(self, batch: Batch, step: int) -> Loss:
        clean, sigma = batch.clips, self.sigma(batch)
        noise = batch.draws.normal("noise", clean)
        target = noise - clean
        if self.rivals:
            samples = zip(clean, noise, sigma, self.rivals(batch, self.dropped(batch)), strict=True)
            target += torch.stack([towards_average(*sample) for sample in samples])
        velocity, features = self.model.with_features(renoise(clean, noise, sigma), sigma, self.conditions(batch))
        loss = flow_loss(batch.generated_frames(velocity), batch.generated_frames(target))
        if self.position_head is None:
            return Loss(loss, {"loss": loss})
        position = self.position_head(features)
        weight = self.config.position_aid * (1 - step / self.config.steps)
        return Loss(loss + weight * position, {"loss": loss, "position_loss": position})

    def sigma(self, batch: Batch) -> Tensor:
        config = self.config

        def from_uniform(chances: list[float]) -> Tensor:
            # Every sampler starts at exactly 1, which a continuous draw would never hit.
            levels = [min(chance / (1 - config.pure_noise_share), 1.0) for chance in chances]
            return shifted(torch.tensor([widened(level, config.spread) for level in levels]), config.shift)

        return batch.sigmas("sigma", from_uniform)


def towards_average(clean: Tensor, noise: Tensor, sigma: Tensor, rivals: Sequence[Tensor]) -> Tensor:
    """For one sample: from eps - x_0 to its mean over x_0 and `rivals`, each weighted by how well it explains x_sigma.

    That mean has the same expectation, and less variance (Xu et al., 2023, "Stable Target Field").
    """
    if not rivals:
        return torch.zeros_like(clean)
    gaps = clean - torch.stack([clean, *rivals])
    implied_noise = noise + gaps * (1 - sigma) / sigma
    weights = (-implied_noise.double().square().flatten(1).sum(1) / 2).softmax(0).to(gaps.dtype)
    return (per_sample(weights, gaps) * gaps).sum(0) / sigma


def widened(level: float, spread: float) -> float:
    """Multiplies the logit by `spread`: above 1, levels move from the middle towards both ends."""
    return float(level**spread / (level**spread + (1 - level) ** spread))


class PositionHead(nn.Module):
    """Classifies each token's (t, h, w). RoPE gives no absolute position, and a new model is slow to infer one."""

    def __init__(self, width: int, grid: Sequence[int]) -> None:
        super().__init__()
        self.grid = list(grid)
        self.classify = nn.Linear(width, sum(grid))

    @classmethod
    def for_shapes(cls, shapes: Sequence[Shapes]) -> "PositionHead":
        """With a class for every position of every geometry."""
        grid = [max(each.token_grid[axis] for each in shapes) for axis in range(3)]
        return cls(shapes[0].width, grid)

    def forward(self, features: Tensor) -> Tensor:
        """[B, T, H, W, width] to the loss of each sample."""
        logits = self.classify(F.layer_norm(features.float(), features.shape[-1:])).split(self.grid, dim=-1)
        sides = (torch.arange(side, device=features.device) for side in features.shape[1:4])
        places = torch.meshgrid(*sides, indexing="ij")
        losses = [
            F.cross_entropy(axis.movedim(-1, 1), place.expand(axis.shape[:-1]), reduction="none")
            for axis, place in zip(logits, places, strict=True)
        ]
        return sample_mean(torch.stack(losses).sum(0))


class FromScratchSpec(FinetuneSpec):
    def roles(self) -> list[RoleSpec]:
        (teacher,) = super().roles()
        if self.config.stage1.position_aid:
            teacher = teacher._replace(head=Head("position", PositionHead.for_shapes))
        return [teacher]

    def build(self, denoisers: Mapping[str, Denoiser], heads: Mapping[str, nn.Module], rivals: Rivals | None) -> Method:
        return FromScratch(self.config.stage1, denoisers["teacher"], heads.get("teacher"), rivals)
