"""The arithmetic of diffusers' attention processor, with a choice of kernel, and less work on a caption's padding.

Wan pads every caption with zero rows, and attends to them. They are all alike, so one row can replace them all if the
logarithm of their number is added to its logit. Only PyTorch's kernel takes such a bias: the backend that is chosen
runs self-attention, which is nearly all of the work.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workflows.models.denoising import of_any_length
from workflows.models.protocol import Attend, Split
from workflows.models.wan.outline import TEXT_ROWS
from workflows.runtime.sequence import UNSPLIT


@dataclass
class Context:
    """The rows that cross-attention gets: an image's, if the model takes any, and then the captions'."""

    image_rows: int = 0
    longest_caption: int = TEXT_ROWS


class SelfAttention:
    def __init__(self, attend: Attend, split: Split) -> None:
        self.attend = split.across(attend)
        self.split = split

    def __call__(self, attn: Any, tokens: Tensor, _: None, mask: None, rope: tuple[Tensor, Tensor]) -> Tensor:
        cos, sin = (self.split.mine(table[..., ::2]).float() for table in rope)
        query = _rotate(_heads(attn, attn.to_q(tokens), attn.norm_q), cos, sin)
        key = _rotate(_heads(attn, attn.to_k(tokens), attn.norm_k), cos, sin)
        return attn.to_out[0](self.attend(query, key, _heads(attn, attn.to_v(tokens))).flatten(2))


class CrossAttention:
    def __init__(self, context: Context) -> None:
        self.context = context

    def __call__(self, attn: Any, tokens: Tensor, rows: Tensor, mask: None, rope: None) -> Tensor:
        image, text = rows[:, : self.context.image_rows], rows[:, self.context.image_rows :]
        query = _heads(attn, attn.to_q(tokens), attn.norm_q)
        # The last row counts for itself and for all that were cut off. The bias has the query's dtype, so bfloat16
        # rounds that count by up to 1.6%.
        copies = torch.full((1, 1), TEXT_ROWS - text.shape[1] + 1, dtype=torch.float64, device=query.device)
        bias = F.pad(copies.log().type_as(query), (text.shape[1] - 1, 0))
        key = _heads(attn, attn.to_k(text), attn.norm_k)
        attended = _attend(query, key, _heads(attn, attn.to_v(text)), bias)
        if attn.add_k_proj is not None:
            key = _heads(attn, attn.add_k_proj(image), attn.norm_added_k)
            attended = attended + _attend(query, key, _heads(attn, attn.add_v_proj(image)))
        return attn.to_out[0](attended)


def _heads(attn: Any, x: Tensor, norm: Any = None) -> Tensor:
    """Wan normalises over all heads at once."""
    if norm is not None:
        x = norm(x.to(norm.weight.dtype)).type_as(x)
    return x.unflatten(2, (attn.heads, -1))


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
    attended = F.scaled_dot_product_attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), bias)
    return attended.transpose(1, 2).flatten(2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():  # Inductor cannot generate complex arithmetic, which is faster in eager mode.
        real, imaginary = pairs.unbind(-1)
        rotated = torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos, sin))
    return rotated.flatten(-2).type_as(x)


def install(transformer: Any, attend: Attend, split: Split = UNSPLIT) -> Context:
    """Before each call, set the result's `longest_caption`."""
    context = Context()
    for block in transformer.blocks:
        block.attn1.set_processor(SelfAttention(attend, split))
        block.attn2.set_processor(CrossAttention(context))
        block.register_forward_pre_hook(lambda _, given: of_any_length(given[1]))

    def keep_one_row_of_padding(_: Any, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0][:, : context.longest_caption + 1]

    def count_image_rows(_: Any, __: Any, rows: Tensor) -> None:
        context.image_rows = rows.shape[1]

    embedder = transformer.condition_embedder
    embedder.text_embedder.register_forward_pre_hook(keep_one_row_of_padding)
    if embedder.image_embedder is not None:
        embedder.image_embedder.register_forward_hook(count_image_rows)
    return context
