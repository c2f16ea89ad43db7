"""FSDP2, applied from outside the model, and the few places where a sharded tensor is not a plain one."""

import math
from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from workflows.runtime.world import World


def mesh_of(world: World, shard_size: int | None) -> DeviceMesh | None:
    """Weights are split over `shard_size` ranks, and repeated across such groups."""
    if world.size == 1:
        return None
    if shard_size is None or shard_size == world.size:
        return init_device_mesh(world.device.type, (world.size,))
    shape = (world.size // shard_size, shard_size)
    return init_device_mesh(world.device.type, shape, mesh_dim_names=("replicate", "shard"))


def kept_in_float32(module: nn.Module) -> list[nn.Module]:
    """The layers that diffusers loads in float32, whatever the model's dtype."""
    names = getattr(module, "_keep_in_fp32_modules", None) or ()
    return [layer for name, layer in module.named_modules() if name.rpartition(".")[2] in names]


def shard(
    module: nn.Module,
    blocks: Iterable[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype,
    left_whole: Collection[nn.Parameter] = (),
) -> None:
    """Weights are gathered in `dtype`, and gradients summed in float32."""
    unsharded = set(left_whole)
    if dtype != torch.float32:
        # Each of these is a unit of its own, with no mixed precision.
        for layer in kept_in_float32(module):
            if set(layer.parameters()) - unsharded:
                fully_shard(layer, mesh=mesh, ignored_params=unsharded)
    if set(module.parameters()) - unsharded:
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for unit in (*blocks, module):
            fully_shard(unit, mesh=mesh, ignored_params=unsharded, mp_policy=policy, reshard_after_forward=True)


def distributed(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """Cut as `shard` would cut it. Every rank has the same tensor, or one on the meta device."""
    placements = [*(Replicate() for _ in range(mesh.ndim - 1)), Shard(0)]
    return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def local(tensor: Tensor) -> Tensor:
    """This rank's shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    """All shards, gathered. Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def share_of(tensor: Tensor, like: Tensor) -> Tensor:
    """This rank's rows of a whole `tensor`, cut as `like` is. The other rows are not read."""
    if not isinstance(like, DTensor):
        return tensor
    mesh = like.device_mesh
    shard_axis = mesh.ndim - 1
    rows = math.ceil(len(tensor) / mesh.size(shard_axis))
    start = rows * mesh.get_local_rank(shard_axis)
    return tensor[start : start + rows]
