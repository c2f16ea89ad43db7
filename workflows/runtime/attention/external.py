"""Calls into other projects' attention kernels, each on [batch, tokens, heads, dim]."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from workflows.runtime.quantisers import NVFP4_BLOCK

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def through_diffusers(backend: str) -> Attend:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        from diffusers.models.attention_dispatch import dispatch_attention_fn

        return dispatch_attention_fn(q, k, v, backend=backend)

    return attend


def sage_three(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """diffusers has this kernel only as a download from the Hub, so the installed package is called directly."""
    from sageattn3 import sageattn3_blackwell

    return _heads_first(sageattn3_blackwell, q, k, v)


def fp4_on_sm12x(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from attn_qat_infer import sageattn_blackwell

    return _heads_first(sageattn_blackwell, q, k, v)


def fp4_on_sm10x(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from flash_attn.cute.interface import _flash_attn_fwd

    q_codes, q_scales = _packed_fp4(q)
    k_codes, k_scales = _packed_fp4(k)
    return _flash_attn_fwd(q_codes, k_codes, v, softmax_scale=q.shape[-1] ** -0.5, mSFQ=q_scales, mSFK=k_scales)[0]


def _heads_first(kernel: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call a kernel that takes and returns [batch, heads, tokens, dim]."""
    # Always a copy: these kernels may subtract the mean from their keys in place.
    copies = (x.transpose(1, 2).clone(memory_format=torch.contiguous_format) for x in tensors)
    return kernel(*copies, is_causal=False).transpose(1, 2)


def _packed_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP4 codes, and their scales in the tensor cores' order: tiles of 128 tokens (32 x 4) by 4 blocks."""
    from flashinfer import SfLayout, nvfp4_quantize

    batch, tokens, heads, dim = x.shape
    matrix = pad(x.flatten(2), (0, 0, 0, -tokens % 128)).flatten(0, 1)
    tensor_scale = x.new_ones(1, dtype=torch.float32)
    codes, scales = nvfp4_quantize(matrix, tensor_scale, sfLayout=SfLayout.layout_128x4, do_shuffle=False)
    codes = codes.view(torch.float4_e2m1fn_x2).reshape(batch, -1, heads, dim // 2)[:, :tokens]
    by_head = scales.reshape(batch, -1, heads, dim // NVFP4_BLOCK // 4, 32, 4, 4).transpose(1, 2).contiguous()
    return codes, by_head.permute(4, 5, 2, 6, 3, 1, 0)
