"""Calls the transformer for training exactly as diffusers' pipeline calls it for sampling."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workflows.models.denoising import BlockDenoiser
from workflows.models.protocol import Attend, Condition, Split
from workflows.models.wan import attention
from workflows.models.wan.outline import TEXT, TEXT_ROWS


def padded(condition: Condition) -> Tensor:
    return F.pad(condition[TEXT], (0, 0, 0, TEXT_ROWS - len(condition[TEXT])))


class WanDenoiser(BlockDenoiser):
    def __init__(self, transformer: Any, attend: Attend, dtype: torch.dtype, split: Split) -> None:
        super().__init__(transformer, transformer.blocks, dtype, split)
        self.context = attention.install(transformer, attend, split)

    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        return self.predict(noisy, sigma, conditions)

    def predict(self, inputs: Tensor, sigma: Tensor, conditions: Sequence[Condition], **more: Tensor) -> Tensor:
        """The timestep stays in float32, where bfloat16 would turn 937.5 into 936."""
        self.context.longest_caption = max(len(each[TEXT]) for each in conditions)
        (velocity,) = self.run(
            hidden_states=inputs.movedim(-1, 1).to(self.dtype).contiguous(),
            timestep=sigma * 1000,
            encoder_hidden_states=torch.stack([padded(each) for each in conditions]).to(self.dtype),
            **more,
        )
        return velocity.movedim(1, -1).float().contiguous()
