"""FSDP2, applied from outside the model, and the few places where a sharded tensor is not a plain one."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate

from workflows.runtime.world import World


def mesh_of(world: World, shard_size: int | None) -> DeviceMesh | None:
    """Weights are split over `shard_size` ranks, and repeated across such groups."""
    if world.size == 1:
        return None
    if shard_size is None or shard_size == world.size:
        return init_device_mesh(world.device.type, (world.size,))
    shape = (world.size // shard_size, shard_size)
    return init_device_mesh(world.device.type, shape, mesh_dim_names=("replicate", "shard"))


def place(
    module: nn.Module, blocks: Iterable[nn.Module], device: torch.device, mesh: DeviceMesh | None, shared: bool = False
) -> None:
    """Put `module` on the device, sharded if there is a mesh. With `shared`, its frozen weights stay whole."""
    if mesh is None or shared:
        module.to(device)
    if mesh is None:
        return
    frozen = {parameter for parameter in module.parameters() if not parameter.requires_grad} if shared else None
    if frozen is not None and len(frozen) == len(list(module.parameters())):
        return
    for block in blocks:
        fully_shard(block, mesh=mesh, ignored_params=frozen)
    fully_shard(module, mesh=mesh, ignored_params=frozen, reshard_after_forward=True)


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def share_of(tensor: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a whole `tensor`, cut as `like` is."""
    if not isinstance(like, DTensor):
        return tensor
    replicated = DTensor.from_local(tensor, like.device_mesh, [Replicate()] * like.device_mesh.ndim)
    return replicated.redistribute(placements=like.placements).to_local()
