# mypy: disable-error-code="no-untyped-def"
"""Quantised attention in Triton. `qat` has the equations, and `qat_torch` is the reference.

Tensors are contiguous [batch, tokens, heads, dim]. Scores are in base 2.

dV needs each query's running maximum at each tile of keys, which is quadratic in tokens. So the backward pass takes
one slab of queries at a time: the dQ kernel records the slab's maxima, and the dK and dV kernel reads them. Memory
stays linear, and with no atomics the result is deterministic.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from workflows.runtime.attention.qat_torch import KEY_TILE
from workflows.runtime.quantisers import NVFP4_BLOCK

QUERY_SLAB = 2048

TILE = tl.constexpr(KEY_TILE)
BLOCK = tl.constexpr(NVFP4_BLOCK)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def _round(x, SMALLEST_NORMAL: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    """As `Format.round_`. It needs no FP8 or FP4 instruction."""
    binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    shift = tl.maximum(binade, SMALLEST_NORMAL) * (1.5 * 2.0 ** (23 - MANTISSA_BITS))
    return (x + shift) - shift


@triton.jit
def _phi(blocks, AXIS: tl.constexpr):
    """The NVFP4 round trip of values within 0..1, whose blocks lie along AXIS."""
    b = _round(tl.max(blocks, AXIS, keep_dims=True) / 6.0, 2.0**-6, 3)
    return _round(tl.minimum(blocks * (1.0 / tl.maximum(b, 2.0**-9)), 6.0), 1.0, 1) * b


@triton.jit
def _head(base, tokens, heads, DIM: tl.constexpr):
    """Pointers to the first token of this program's batch entry and head, as [1, DIM]."""
    index = tl.program_id(1).to(tl.int64)
    return base + (index // heads * tokens * heads + index % heads) * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def _load(head, rows, tokens, stride):
    return tl.load(head + rows[:, None] * stride, mask=rows[:, None] < tokens, other=0.0)


@triton.jit
def _store(head, rows, tokens, stride, value):
    tl.store(head + rows[:, None] * stride, value, mask=rows[:, None] < tokens)


@triton.jit
def _dot(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")


@triton.jit
def forward_kernel(
    Q, K, V, Out, Smooth, LogTotal, queries, keys, heads, DIM: tl.constexpr, ROWS: tl.constexpr, TRAINING: tl.constexpr
):
    stride = heads * DIM
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    q = _load(_head(Q, queries, heads, DIM), rows, queries, stride)
    k_head, v_head = _head(K, keys, heads, DIM), _head(V, keys, heads, DIM)
    running_max = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    out = tl.zeros([ROWS, DIM], tl.float32)
    smooth = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(0, keys, TILE):
        columns = start + tl.arange(0, TILE)
        scores = _dot(q, tl.trans(_load(k_head, columns, keys, stride))) * (LOG2_E * DIM**-0.5)
        scores = tl.where(columns[None, :] < keys, scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        rescale = tl.exp2(running_max - new_max)
        running_max = new_max
        exponentials = tl.exp2(scores - running_max[:, None])
        total = total * rescale + tl.sum(exponentials, 1)
        quantised = tl.reshape(_phi(tl.reshape(exponentials, [ROWS, TILE // BLOCK, BLOCK]), 2), [ROWS, TILE])
        v = _load(v_head, columns, keys, stride)
        out = out * rescale[:, None] + _dot(quantised, v)
        if TRAINING:
            smooth = smooth * rescale[:, None] + _dot(exponentials, v)
    _store(_head(Out, queries, heads, DIM), rows, queries, stride, out / total[:, None])
    if TRAINING:
        _store(_head(Smooth, queries, heads, DIM), rows, queries, stride, smooth / total[:, None])
        tl.store(LogTotal + tl.program_id(1) * queries + rows, running_max + tl.log2(total), mask=rows < queries)


@triton.jit(do_not_specialize=["first"])
def dq_kernel(
    Q, K, V, Grad, Smooth, LogTotal, Delta, Maxima, DQ, first, slab, queries, keys, heads,
    DIM: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    stride = heads * DIM
    index = tl.program_id(1).to(tl.int64)
    in_slab = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = first + in_slab
    q = _load(_head(Q, queries, heads, DIM), rows, queries, stride)
    grad = _load(_head(Grad, queries, heads, DIM), rows, queries, stride)
    smooth = _load(_head(Smooth, queries, heads, DIM), rows, queries, stride)
    delta = tl.sum(grad.to(tl.float32) * smooth.to(tl.float32), 1)
    tl.store(Delta + index * slab + in_slab, delta)
    log_total = tl.load(LogTotal + index * queries + rows, mask=rows < queries, other=0.0)
    k_head, v_head = _head(K, keys, heads, DIM), _head(V, keys, heads, DIM)
    maxima = Maxima + index * tl.cdiv(keys, TILE) * slab + in_slab
    running_max = tl.full([ROWS], float("-inf"), tl.float32)
    dq = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(0, keys, TILE):
        columns = start + tl.arange(0, TILE)
        k = _load(k_head, columns, keys, stride)
        scores = tl.where(columns[None, :] < keys, _dot(q, tl.trans(k)) * (LOG2_E * DIM**-0.5), float("-inf"))
        running_max = tl.maximum(running_max, tl.max(scores, 1))
        tl.store(maxima + start // TILE * slab, running_max)
        d_softmax = _dot(grad, tl.trans(_load(v_head, columns, keys, stride)))
        dq += _dot(tl.exp2(scores - log_total[:, None]) * (d_softmax - delta[:, None]), k)
    _store(_head(DQ, queries, heads, DIM), rows, queries, stride, dq * DIM**-0.5)


@triton.jit(do_not_specialize=["first"])
def dkdv_kernel(
    Q, K, V, Grad, LogTotal, Delta, Maxima, DK, DV, first, slab, queries, keys, heads,
    DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Adds one slab's share to float32 DK and DV. Scores are [keys, queries] here."""
    stride = heads * DIM
    index = tl.program_id(1).to(tl.int64)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    k = _load(_head(K, keys, heads, DIM), columns, keys, stride)
    v = _load(_head(V, keys, heads, DIM), columns, keys, stride)
    q_head, grad_head = _head(Q, queries, heads, DIM), _head(Grad, queries, heads, DIM)
    dk_head, dv_head = _head(DK, keys, heads, DIM), _head(DV, keys, heads, DIM)
    dk, dv = _load(dk_head, columns, keys, stride), _load(dv_head, columns, keys, stride)
    tiles = tl.cdiv(keys, TILE)
    tile_of_block = tl.minimum((tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS // BLOCK) * BLOCK) // TILE, tiles - 1)
    maxima = Maxima + (index * tiles + tile_of_block[:, None]) * slab
    for start in range(0, tl.minimum(slab, queries - first), ROWS):
        in_slab = start + tl.arange(0, ROWS)
        rows = first + in_slab
        q, grad = _load(q_head, rows, queries, stride), _load(grad_head, rows, queries, stride)
        scores = tl.where(columns[:, None] < keys, _dot(k, tl.trans(q)) * (LOG2_E * DIM**-0.5), float("-inf"))
        running_max = tl.load(maxima + in_slab[None, :])[:, None, :]
        log_total = tl.load(LogTotal + index * queries + rows, mask=rows < queries, other=0.0)
        exponentials = tl.exp2(tl.reshape(scores, [COLUMNS // BLOCK, BLOCK, ROWS]) - running_max)
        normaliser = tl.exp2(running_max - log_total[None, None, :])
        dv += _dot(tl.reshape(_phi(exponentials, 1) * normaliser, [COLUMNS, ROWS]), grad)
        softmax = tl.reshape(exponentials * normaliser, [COLUMNS, ROWS])
        delta = tl.load(Delta + index * slab + in_slab)
        dk += _dot(softmax * (_dot(v, tl.trans(grad)) - delta[None, :]), q)
    _store(dk_head, columns, keys, stride, dk)
    _store(dv_head, columns, keys, stride, dv)


def launch_options(head_dim: int, dtype: torch.dtype) -> dict[str, Any]:
    """Sizes that fit the 99 KiB of shared memory that the smallest supported GPUs give a block."""
    narrow = head_dim * dtype.itemsize <= 256 and dtype != torch.float32
    return {"DIM": head_dim, "ROWS": 64 if narrow else 32, "num_warps": 4, "num_stages": 2 if narrow else 1}


def forward(q: Tensor, k: Tensor, v: Tensor, training: bool) -> list[Tensor]:
    """[O], and for training also P V and the log2 of each row's softmax denominator."""
    batch, queries, heads, dim = q.shape
    options = launch_options(dim, q.dtype)
    out = torch.empty_like(q)
    smooth = torch.empty_like(q) if training else out
    log_total = q.new_empty(batch * heads, queries, dtype=torch.float32)
    with torch.cuda.device_of(q):
        forward_kernel[triton.cdiv(queries, options["ROWS"]), batch * heads](
            q, k, v, out, smooth, log_total, queries, k.shape[1], heads, TRAINING=training, **options
        )
    return [out, smooth, log_total] if training else [out]


def backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, smooth: Tensor, log_total: Tensor) -> list[Tensor]:
    """[dQ, dK, dV]."""
    batch, queries, heads, dim = q.shape
    keys = k.shape[1]
    options = launch_options(dim, q.dtype)
    rows = options["ROWS"]
    slab = min(QUERY_SLAB, triton.cdiv(queries, rows) * rows)
    delta = log_total.new_empty(batch * heads, slab)
    maxima = log_total.new_empty(batch * heads, triton.cdiv(keys, KEY_TILE), slab)
    dq, dk, dv = torch.empty_like(q), log_total.new_zeros(k.shape), log_total.new_zeros(v.shape)
    with torch.cuda.device_of(q):
        for first in range(0, queries, slab):
            sizes = (first, slab, queries, keys, heads)
            dq_kernel[triton.cdiv(min(slab, queries - first), rows), batch * heads](
                q, k, v, grad, smooth, log_total, delta, maxima, dq, *sizes, **options
            )
            dkdv_kernel[triton.cdiv(keys, rows), batch * heads](
                q, k, v, grad, log_total, delta, maxima, dk, dv, *sizes, COLUMNS=rows, **options
            )
    return [dq, dk.mul_(dim**-0.5).to(k.dtype), dv.to(v.dtype)]
