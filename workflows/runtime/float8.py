"""Frozen weights in 8 bits. They are widened for each product, so any device can run them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FLOAT8 = torch.float8_e4m3fn


class Float8Linear(nn.Linear):
    """Each row has a scale. Without one, most weights of a wide layer would lie below the type's normal range."""

    weight_scale: Tensor

    @classmethod
    def like(cls, layer: nn.Linear) -> "Float8Linear":
        """With the layer's own bias. A weight on the meta device is given later, through `narrowed`."""
        made = cls(layer.in_features, layer.out_features, bias=False, device="meta")
        made.bias = layer.bias
        made.register_buffer("weight_scale", torch.ones(layer.out_features, 1, dtype=layer.weight.dtype), False)
        stored = layer.weight.to(FLOAT8) if layer.weight.is_meta else made.narrowed(layer.weight)
        made.weight = nn.Parameter(stored, requires_grad=False)
        return made

    def narrowed(self, weight: Tensor) -> Tensor:
        """The whole weight as it is to be stored. This sets the scales."""
        weight, largest = weight.to(self.weight_scale.device).float(), torch.finfo(FLOAT8).max
        self.weight_scale.copy_(weight.abs().amax(1, keepdim=True).clamp(min=1e-12) / largest)
        # A scale that was rounded down would give values past the type's end, which become NaN.
        return (weight / self.weight_scale).clamp(-largest, largest).to(FLOAT8)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(self.weight_scale.dtype) * self.weight_scale, self.bias)
