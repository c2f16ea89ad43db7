"""Quantised attention in PyTorch, for any device. `qat` has the equations.

Each pass takes a bounded chunk of queries against all keys, so memory is linear in tokens. Scores are held as
[heads, keys, queries]: reductions over a block of keys then vectorise along the queries.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from workflows.runtime.quantisers import E2M1, E4M3, NVFP4_BLOCK

KEY_TILE = 32

# Scores in one chunk. A CPU wants them in its cache, and a GPU wants few launches.
CPU_CHUNK = 2**18
GPU_CHUNK = 2**26
MIN_QUERIES = 64


def forward(q: Tensor, k: Tensor, v: Tensor, training: bool) -> list[Tensor]:
    """[O]. The backward pass recomputes all that it needs."""
    queries, keys, values = _by_head(q), _by_head(k, KEY_TILE), _by_head(v, KEY_TILE)
    out = torch.empty_like(queries)
    for heads, rows in _chunks(queries, keys):
        weights = _quantise_(*_exponentials(queries[heads, rows], keys[heads], k.shape[1]))
        out[heads, rows] = weights.mT @ values[heads]
    return [_by_token(out, q)]


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """[dQ, dK, dV]."""
    queries, keys, values = _by_head(q), _by_head(k, KEY_TILE), _by_head(v, KEY_TILE)
    d_out = _by_head(grad)
    d_queries, d_keys, d_values = torch.empty_like(queries), torch.zeros_like(keys), torch.zeros_like(values)
    for heads, rows in _chunks(queries, keys):
        exponentials, block_amax, normaliser = _exponentials(queries[heads, rows], keys[heads], k.shape[1])
        softmax = (exponentials * normaliser).flatten(1, 3)
        d_values[heads].baddbmm_(_quantise_(exponentials, block_amax, normaliser), d_out[heads, rows])
        d_scores = (values[heads] @ d_out[heads, rows].mT).mul_(softmax)
        d_scores.addcmul_(softmax, d_scores.sum(1, keepdim=True), value=-1)
        d_queries[heads, rows] = d_scores.mT @ keys[heads]
        d_keys[heads].baddbmm_(d_scores, queries[heads, rows])
    scale = q.shape[-1] ** -0.5
    return [_by_token(d_queries.mul_(scale), q), _by_token(d_keys.mul_(scale), k), _by_token(d_values, v)]


def _exponentials(queries: Tensor, keys: Tensor, real_keys: int) -> tuple[Tensor, Tensor, Tensor]:
    """P~ as [heads, tiles, blocks, 16, queries], each block's amax, and each tile's factor from P~ to the softmax."""
    # Base 2, because exp2 is the cheaper exponential. Scaling after the product keeps its inputs exact in TF32.
    scale = math.log2(math.e) / math.sqrt(queries.shape[-1])
    scores = torch.baddbmm(keys.new_zeros(()), keys, queries.mT, beta=0, alpha=scale)
    scores[:, real_keys:] = -math.inf
    scores = scores.unflatten(1, (-1, KEY_TILE // NVFP4_BLOCK, NVFP4_BLOCK))
    block_max = scores.amax(3, keepdim=True)
    running_max = block_max.amax(2, keepdim=True).cummax(1).values
    exponentials = scores.sub_(running_max).exp2_()
    rescale = (running_max - running_max[:, -1:]).exp2_()
    total = exponentials.sum((2, 3), keepdim=True).mul_(rescale).sum(1, keepdim=True)
    return exponentials, block_max.sub_(running_max).exp2_(), rescale.div_(total)


def _quantise_(exponentials: Tensor, block_amax: Tensor, normaliser: Tensor) -> Tensor:
    """W as [heads, keys, queries], written over `exponentials`."""
    block_scale = E4M3.round_(block_amax.div_(E2M1.largest))
    # Where a block's scale is 0, any finite divisor serves: the block is multiplied by that 0 afterwards.
    codes = E2M1.round_(exponentials.mul_(block_scale.clamp(min=2.0**-9).reciprocal_()))
    return codes.mul_(block_scale.mul_(normaliser)).flatten(1, 3)


def _chunks(queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice]]:
    """Slices of heads and of queries, each pair of which has about a chunk's worth of scores."""
    scores_per_chunk = CPU_CHUNK if queries.device.type == "cpu" else GPU_CHUNK
    heads, query_count, _ = queries.shape
    key_count = keys.shape[1]
    rows_per_chunk = min(query_count, max(1, scores_per_chunk // key_count // MIN_QUERIES) * MIN_QUERIES)
    heads_per_chunk = max(1, scores_per_chunk // (rows_per_chunk * key_count))
    for head in range(0, heads, heads_per_chunk):
        for row in range(0, query_count, rows_per_chunk):
            yield slice(head, head + heads_per_chunk), slice(row, row + rows_per_chunk)


def _by_head(x: Tensor, multiple: int = 1) -> Tensor:
    """[batch, tokens, heads, dim] -> float32 [batch x heads, tokens, dim], zero-filled to a multiple of tokens."""
    return pad(x.transpose(1, 2).flatten(0, 1).float(), (0, 0, 0, -x.shape[1] % multiple)).contiguous()


def _by_token(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `_by_head`, to the shape and dtype of `like`."""
    batch, tokens, heads, _ = like.shape
    return like.new_empty(like.shape).copy_(x[:, :tokens].unflatten(0, (batch, heads)).transpose(1, 2))
