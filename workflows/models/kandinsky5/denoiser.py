"""Calls the transformer for training exactly as diffusers' pipeline calls it for sampling."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import Kandinsky5T2VPipeline
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workflows.models.denoising import BlockDenoiser
from workflows.models.kandinsky5 import attention
from workflows.models.kandinsky5.outline import SPACE_STRIDE, TEXT
from workflows.models.protocol import Condition
from workflows.runtime.attention.external import Attend
from workflows.runtime.sequence import UNSPLIT, Split


def pack(tokens: Tensor, pooled: Tensor) -> Condition:
    """CLIP's pooled vector, padded to the width of Qwen's tokens, and then those tokens."""
    first_row = F.pad(pooled, (0, tokens.shape[1] - len(pooled)))
    return {TEXT: torch.cat([first_row[None], tokens]).float().cpu()}


def unpack(condition: Condition, pooled_width: int) -> tuple[Tensor, Tensor]:
    return condition[TEXT][1:], condition[TEXT][0, :pooled_width]


class KandinskyDenoiser(BlockDenoiser):
    def __init__(self, transformer: Any, attend: Attend, dtype: torch.dtype, split: Split = UNSPLIT) -> None:
        super().__init__(transformer, transformer.visual_transformer_blocks, dtype, split)
        self.lengths = attention.install(transformer, attend, split)

    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        inputs = F.pad(noisy, (0, noisy.shape[-1] + 1)) if self.transformer.config.visual_cond else noisy
        return self.predict(inputs, sigma, conditions)

    def predict(self, inputs: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        """`inputs` has the noisy channels, as many for a condition, and a mask."""
        device = inputs.device
        pooled_width = self.transformer.config.in_text_dim2
        tokens, pooled = zip(*(unpack(each, pooled_width) for each in conditions), strict=True)
        lengths = [len(caption) for caption in tokens]
        # Activation checkpointing reads this again, so a graph must be spent before a call with other captions.
        self.lengths.set(lengths, device)
        height, width = (side * SPACE_STRIDE for side in inputs.shape[2:4])
        return self.run(
            hidden_states=inputs.to(self.dtype).contiguous(),
            encoder_hidden_states=pad_sequence(list(tokens), batch_first=True).to(self.dtype),
            pooled_projections=torch.stack(pooled).to(self.dtype),
            timestep=(sigma * 1000).to(self.dtype),
            visual_rope_pos=[torch.arange(length, device=device) for length in self.grid(inputs)],
            text_rope_pos=torch.arange(max(lengths), device=device),
            scale_factor=Kandinsky5T2VPipeline._get_scale_factor(None, height, width),
        ).float()
