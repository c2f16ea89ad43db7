"""Calls the transformer for training exactly as the stock pipeline calls it for sampling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import Kandinsky5T2VPipeline
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from workflows.models.kandinsky5 import attention
from workflows.models.kandinsky5.outline import SPACE_STRIDE, TEXT
from workflows.models.protocol import Condition
from workflows.runtime.attention.external import Attend
from workflows.runtime.sequence import UNSPLIT, Split
from workflows.runtime.sharding import kept_in_float32


def pack(tokens: Tensor, pooled: Tensor) -> Condition:
    return {TEXT: torch.cat([F.pad(pooled, (0, tokens.shape[1] - len(pooled)))[None], tokens]).float().cpu()}


def unpack(condition: Condition, pooled_width: int) -> tuple[Tensor, Tensor]:
    return condition[TEXT][1:], condition[TEXT][0, :pooled_width]


class KandinskyDenoiser:
    def __init__(self, transformer: Any, attend: Attend, dtype: torch.dtype, split: Split = UNSPLIT) -> None:
        self.transformer, self.dtype, self.split = transformer, dtype, split
        self.lengths = attention.install(transformer, attend, split)
        if split.degree > 1:
            blocks = transformer.visual_transformer_blocks
            blocks[0].register_forward_pre_hook(lambda _, given: (split.mine(given[0]), *given[1:]))
            blocks[-1].register_forward_hook(lambda _, __, tokens: split.whole(tokens))
        if dtype != torch.float32:
            for layer in kept_in_float32(transformer):
                layer.forward = _without_autocast(layer.forward)  # type: ignore[method-assign]

    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        config, device = self.transformer.config, noisy.device
        tokens, pooled = zip(*(unpack(each, config.in_text_dim2) for each in conditions), strict=True)
        lengths = [len(caption) for caption in tokens]
        # Activation checkpointing reads this again, so a graph must be spent before a call with other captions.
        self.lengths.values = lengths if len(set(lengths)) > 1 else None
        height, width = (side * SPACE_STRIDE for side in noisy.shape[2:4])
        if config.visual_cond:
            noisy = F.pad(noisy, (0, noisy.shape[-1] + 1))
        with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            velocity = self.transformer(
                hidden_states=noisy.to(self.dtype).contiguous(),
                encoder_hidden_states=pad_sequence(list(tokens), batch_first=True).to(self.dtype),
                pooled_projections=torch.stack(pooled).to(self.dtype),
                timestep=(sigma * 1000).to(self.dtype),
                visual_rope_pos=[torch.arange(length, device=device) for length in self._grid(noisy)],
                text_rope_pos=torch.arange(max(lengths), device=device),
                scale_factor=Kandinsky5T2VPipeline._get_scale_factor(None, height, width),
                return_dict=False,
            )
        return velocity.float()

    def with_features(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> tuple[Tensor, Tensor]:
        blocks: nn.ModuleList = self.transformer.visual_transformer_blocks
        seen: list[Tensor] = []
        with blocks[(len(blocks) - 1) // 2].register_forward_hook(lambda _, __, output: seen.append(output)):
            velocity = self(noisy, sigma, conditions)
        features = seen[0] if len(blocks) == 1 else self.split.whole(seen[0])
        return velocity, features.unflatten(1, self._grid(noisy))

    def _grid(self, latents: Tensor) -> list[int]:
        return [side // patch for side, patch in zip(latents.shape[1:4], self.transformer.patch_size, strict=True)]


def _without_autocast(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The stock loader keeps these layers in float32 whatever the model's dtype."""

    def run(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return forward(x)

    return run
