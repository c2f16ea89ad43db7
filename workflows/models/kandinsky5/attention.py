"""The arithmetic of diffusers' attention processor, with a choice of kernel and captions of unequal length."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workflows.models.denoising import of_any_length
from workflows.runtime.attention.external import Attend
from workflows.runtime.process import send
from workflows.runtime.sequence import UNSPLIT, Split


@dataclass
class CaptionLengths:
    """The true length of each padded caption in the batch."""

    values: list[int] | None = None
    """None while all are equal."""
    tensor: Tensor | None = None
    """None for a single caption. A compiled block reads this, as each new list would make it compile again."""

    def set(self, lengths: list[int], device: torch.device) -> None:
        self.values = lengths if len(set(lengths)) > 1 else None
        self.tensor = send(torch.tensor(lengths), device) if len(lengths) > 1 else None


class Processor:
    def __init__(self, attend: Attend, lengths: CaptionLengths | None, split: Split = UNSPLIT) -> None:
        """`lengths` is given where the keys are text. Kandinsky has no mask, so padding would change the result."""
        self.attend = split.across(attend)
        self.lengths = lengths
        self.split = split

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        rotary_emb: Tensor | None = None,
        sparse_params: None = None,
    ) -> Tensor:
        context = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        query = attn.to_query(hidden_states).unflatten(-1, (attn.num_heads, -1))
        key = attn.to_key(context).unflatten(-1, (attn.num_heads, -1))
        value = attn.to_value(context).unflatten(-1, (attn.num_heads, -1))
        query = attn.query_norm(query.float()).type_as(value)
        key = attn.key_norm(key.float()).type_as(value)
        if rotary_emb is not None:
            rope = self.split.mine(rotary_emb)
            query, key = _rotate(query, rope), _rotate(key, rope)

        return attn.out_layer(self._attend(query, key, value).flatten(-2))

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self.lengths is None or self.lengths.tensor is None:
            return self.attend(query, key, value)
        if torch.compiler.is_compiling():  # Only PyTorch's kernel takes a mask.
            is_text = torch.arange(key.shape[1], device=key.device) < self.lengths.tensor.view(-1, 1, 1, 1)
            q, k, v = (each.transpose(1, 2) for each in (query, key, value))
            return F.scaled_dot_product_attention(q, k, v, attn_mask=is_text).transpose(1, 2)
        if self.lengths.values is None:
            return self.attend(query, key, value)
        samples = zip(query.split(1), key.split(1), value.split(1), self.lengths.values, strict=True)
        return torch.cat([self.attend(q, k[:, :length], v[:, :length]) for q, k, v, length in samples])


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    """RoPE, rounded through bfloat16 as diffusers does even in float32."""
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # Inductor fuses this form and cannot generate complex arithmetic, which is the faster one in eager mode.
        rotated = (rope * pairs.unsqueeze(-2)).sum(-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(rope[..., 0, 0], rope[..., 1, 0]))
    return rotated.flatten(-2).to(torch.bfloat16).type_as(x)


def install(transformer: Any, attend: Attend, split: Split = UNSPLIT) -> CaptionLengths:
    lengths = CaptionLengths()
    processors = {}
    for name in transformer.attn_processors:
        if name.startswith("text_") or "cross_attention" in name:  # The keys are text, which is never split.
            processors[name] = Processor(attend, lengths)
        else:
            processors[name] = Processor(attend, None, split)
    transformer.set_attn_processor(processors)
    for block in transformer.text_transformer_blocks:  # It takes the text, the time, and the text's RoPE.
        block.register_forward_pre_hook(lambda _, given: of_any_length(given[0], given[2]))
    for block in transformer.visual_transformer_blocks:  # It takes the video, and then the text.
        block.register_forward_pre_hook(lambda _, given: of_any_length(given[1]))
    return lengths
