"""One caption as one tensor, as FastVideo stores it: CLIP's pooled vector in row 0, then Qwen's tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pack(tokens: Tensor, pooled: Tensor) -> Tensor:
    return torch.cat([F.pad(pooled, (0, tokens.shape[1] - len(pooled)))[None], tokens])


def unpack(text: Tensor, pooled_width: int) -> tuple[Tensor, Tensor]:
    return text[1:], text[0, :pooled_width]
