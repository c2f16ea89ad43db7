"""What the denoisers of all diffusers transformers do alike: precision, split samples, and features."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workflows.models.protocol import Condition
from workflows.runtime.sequence import Split
from workflows.runtime.sharding import kept_in_float32


class BlockDenoiser:
    """`blocks` take the video's tokens, [B, tokens, width], as their first argument, and return them."""

    def __init__(self, transformer: Any, blocks: nn.ModuleList, dtype: torch.dtype, split: Split) -> None:
        self.transformer = transformer
        self.blocks = blocks
        self.dtype = dtype
        self.split = split
        if split.degree > 1:  # From the first block to the last, a rank holds only its share of the tokens.
            blocks[0].register_forward_pre_hook(lambda _, given: (split.mine(given[0]), *given[1:]))
            blocks[-1].register_forward_hook(lambda _, __, tokens: split.whole(tokens))
        if dtype != torch.float32:
            for layer in kept_in_float32(transformer):
                layer.forward = _without_autocast(layer.forward)  # type: ignore[method-assign]

    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        raise NotImplementedError

    def run(self, **arguments: Any) -> Any:
        device = arguments["hidden_states"].device
        with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return self.transformer(**arguments, return_dict=False)

    def with_features(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        middle = self.blocks[(len(self.blocks) - 1) // 2]
        with middle.register_forward_hook(lambda _, __, output: seen.append(output)):
            velocity = self(noisy, sigma, conditions)
        # The last block's output has already been gathered.
        features = seen[0] if len(self.blocks) == 1 else self.split.whole(seen[0])
        return velocity, features.unflatten(1, self.grid(noisy))

    def grid(self, latents: Tensor) -> list[int]:
        patches = self.transformer.config.patch_size
        return [side // patch for side, patch in zip(latents.shape[1:4], patches, strict=True)]


def of_any_length(*tensors: Tensor) -> None:
    """A compiled block that is given these makes one graph for every length of a caption."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, 1)


def from_first_frame(predict: Callable[[Tensor], Tensor], noisy: Tensor, sigma: Tensor, first: Tensor) -> Tensor:
    """For a pipeline that keeps the image's latent, `first`, in frame 0. Any sampler then ends on it."""
    towards_image = (noisy[:, :1] - first) / sigma.clamp(min=1e-6).view(-1, 1, 1, 1, 1)
    velocity = predict(torch.cat([first, noisy[:, 1:]], 1))
    return torch.cat([towards_image, velocity[:, 1:]], 1)


def _without_autocast(forward: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """diffusers keeps these layers in float32 whatever the model's dtype."""

    def run(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return forward(x)

    return run
