"""Ulysses (Jacobs et al., 2023): ranks split a sample's tokens, and in self-attention trade them for its heads.

Every rank of a group computes the same loss. So the gradients that they send each other add up to `degree` times the
true one, and FSDP's mean over all ranks makes it right.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from workflows.core.errors import Refusal
from workflows.runtime.attention.external import Attend
from workflows.runtime.world import World

TOKENS, HEADS = 1, 2


class _AllToAll(torch.autograd.Function):
    """Row i goes to rank i, and comes from it. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any) -> Tensor:
        ctx.group, sent = group, rows.contiguous()
        received = torch.empty_like(sent)
        if group is not None:
            dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


@dataclass(frozen=True)
class Split:
    degree: int = 1
    rank: int = 0
    group: Any = None
    """None in a rehearsal, which needs only the shapes."""

    @classmethod
    def of(cls, world: World, degree: int) -> "Split":
        """Neighbouring ranks form a group, as they are the likeliest to share a machine."""
        if degree == 1:
            return cls()
        mesh = init_device_mesh(world.device.type, (world.size // degree, degree))
        return cls(degree, world.rank % degree, mesh.get_group(1))

    def mine(self, x: Tensor) -> Tensor:
        """From [B, tokens, ...], this rank's tokens."""
        return x if self.degree == 1 else x.chunk(self.degree, TOKENS)[self.rank]

    def whole(self, x: Tensor) -> Tensor:
        return x if self.degree == 1 else self._exchange(x.expand(self.degree, *x.shape), TOKENS)

    def across(self, attend: Attend) -> Attend:
        """Self-attention over all the group's tokens, from and to this rank's."""

        def spread(*qkv: Tensor) -> Tensor:
            some_heads = (self._exchange(torch.stack(x.chunk(self.degree, HEADS)), TOKENS) for x in qkv)
            return self._exchange(torch.stack(attend(*some_heads).chunk(self.degree, TOKENS)), HEADS)

        return attend if self.degree == 1 else spread

    def _exchange(self, rows: Tensor, joined: int) -> Tensor:
        return torch.cat(_AllToAll.apply(rows, self.group).unbind(), joined)


UNSPLIT = Split()


def check(degree: int, ranks: int, heads: int, tokens: Iterable[int]) -> None:
    """`tokens` are those of a sample of each geometry."""
    counts = [(ranks, "rank(s) of distributed.nproc"), (heads, "attention heads")]
    counts += [(count, "tokens of a sample") for count in dict.fromkeys(tokens)]
    if undivided := [f"the {count:,} {what}" for count, what in counts if count % degree]:
        fitting = [str(each) for each in range(1, heads + 1) if not any(count % each for count, _ in counts)]
        raise Refusal(
            f"distributed.sequence_parallel={degree} does not divide {' or '.join(undivided)}. "
            f"These degrees divide the ranks, the heads and the tokens: {', '.join(fitting)}."
        )
