"""Sequence parallelism, as in Ulysses (Jacobs et al., 2023).

The ranks of a group split a sample's tokens. For self-attention, each trades its tokens of all heads for all tokens of
some heads.

Every rank of a group computes the same loss. So the gradients that they send each other add up to `degree` times the
true one, and FSDP's mean over all ranks makes it right.
"""

import math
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

# Axes of [batch, tokens, heads, dim].
TOKENS = 1
HEADS = 2


class _AllToAll(torch.autograd.Function):
    """Row i goes to rank i, and comes from it. It is its own transpose."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Any) -> Tensor:
        ctx.group = group
        sent = rows.contiguous()
        received = torch.empty_like(sent)
        if group is not None:
            dist.all_to_all_single(received, sent, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradient, ctx.group), None


@dataclass(frozen=True)
class Split:
    """This rank's place in the group of `degree` ranks that share each sample."""

    degree: int = 1
    rank: int = 0
    group: Any = None
    """None in a dry run, which needs only the shapes."""

    @classmethod
    def of(cls, world: World, degree: int) -> "Split":
        """Neighbouring ranks form a group, as they are the likeliest to share a machine."""
        if degree == 1:
            return cls()
        mesh = init_device_mesh(world.device.type, (world.size // degree, degree))
        return cls(degree, world.rank % degree, mesh.get_group(1))

    def mine(self, x: Tensor) -> Tensor:
        """From [B, tokens, ...], this rank's tokens."""
        if self.degree == 1:
            return x
        return x.chunk(self.degree, TOKENS)[self.rank]

    def whole(self, x: Tensor) -> Tensor:
        """From this rank's tokens, those of the whole group."""
        if self.degree == 1:
            return x
        return self._exchange(x.expand(self.degree, *x.shape), join_axis=TOKENS)

    def across(self, attend: Attend) -> Attend:
        """Self-attention over all the group's tokens, from and to this rank's."""
        if self.degree == 1:
            return attend

        def attend_across_ranks(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k, v = (self._trade(x, split_axis=HEADS, join_axis=TOKENS) for x in (q, k, v))
            return self._trade(attend(q, k, v), split_axis=TOKENS, join_axis=HEADS)

        return attend_across_ranks

    def _trade(self, x: Tensor, split_axis: int, join_axis: int) -> Tensor:
        return self._exchange(torch.stack(x.chunk(self.degree, split_axis)), join_axis)

    def _exchange(self, rows: Tensor, join_axis: int) -> Tensor:
        """Send row i to rank i, and concatenate the rows that come back."""
        return torch.cat(_AllToAll.apply(rows, self.group).unbind(), join_axis)


UNSPLIT = Split()


def check(degree: int, ranks: int, heads: int, tokens: Iterable[int]) -> None:
    """Refuse a degree that does not divide the ranks, the heads and `tokens`, a sample's count for each geometry."""
    counts = [
        (ranks, "rank of distributed.nproc" if ranks == 1 else "ranks of distributed.nproc"),
        (heads, "attention heads"),
    ]
    counts += [(count, "tokens of a sample") for count in dict.fromkeys(tokens)]
    undivided = [f"the {count:,} {what}" for count, what in counts if count % degree != 0]
    if not undivided:
        return
    divisor = math.gcd(*(count for count, _ in counts))
    usable = [str(candidate) for candidate in range(1, divisor + 1) if divisor % candidate == 0]
    raise Refusal(
        f"distributed.sequence_parallel={degree} does not divide {' or '.join(undivided)}. "
        f"These degrees divide the ranks, the heads and the tokens: {', '.join(usable)}."
    )
