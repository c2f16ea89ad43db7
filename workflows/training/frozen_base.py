"""With LoRA, the frozen weights that all roles share. Each role has modules of its own around them.

The blocks' matrices are nearly all of a model. They alone are sharded, or stored in 8 bits.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from workflows.models import experts
from workflows.models.protocol import Family
from workflows.runtime import sharding
from workflows.runtime.float8 import Float8Linear


def large_layers(family: Family, model: nn.Module) -> dict[str, nn.Linear]:
    """The blocks' linear layers, but for those that diffusers keeps in float32."""
    inside: set[nn.Module] = set()
    for transformer in experts.each(model).values():
        inside.update(layer for block in family.blocks(transformer) for layer in block.modules())
        inside.difference_update(layer for part in sharding.kept_in_float32(transformer) for layer in part.modules())
    return {name: layer for name, layer in model.named_modules() if layer in inside and isinstance(layer, nn.Linear)}


def divides(weight: torch.Tensor, ranks: int) -> bool:
    """FSDP pads an uneven shard, and so would give each role a copy of its own. Such a matrix stays whole."""
    return len(weight) % ranks == 0


class FrozenBase:
    def __init__(
        self,
        family: Family,
        model: nn.Module,
        fill: Callable[[nn.Module], None],
        dtype: torch.dtype,
        in_float8: bool,
        mesh: DeviceMesh | None,
    ) -> None:
        """`model` gets its weights from `fill`, once each has its type and its shard."""
        self.family = family
        self.model = model
        self.dtype = dtype
        self.mesh = mesh
        if in_float8:
            for name, layer in large_layers(family, model).items():
                model.set_submodule(name, Float8Linear.like(layer))
        self.large = large_layers(family, model)
        for layer in self.large.values():
            if mesh and divides(layer.weight, mesh.size(mesh.ndim - 1)):
                layer.weight = nn.Parameter(sharding.distributed(layer.weight, mesh), requires_grad=False)
        fill(model)

    def copy(self) -> nn.Module:
        """For one role, to be given to `share` once it has its adapters.

        Until then a large weight is one number, as PEFT gives an adapter the type and the size of what it finds there.
        """
        # deepcopy leaves alone what its memo already holds.
        memo: dict[int, Any] = {id(weight): weight for weight in self.model.parameters()}
        for layer in self.large.values():
            stand_in = torch.zeros((), dtype=self.dtype, device=layer.weight.device).expand(layer.weight.shape)
            memo[id(layer.weight)] = nn.Parameter(stand_in, requires_grad=False)
        return copy.deepcopy(self.model, memo)

    def share(self, model: nn.Module) -> None:
        """Give a `copy` the large weights, and shard it with its adapters."""
        layers: dict[Any, torch.Tensor] = {}
        for name, ours in self.large.items():
            layer = model.get_submodule(name)
            layers[getattr(layer, "base_layer", layer)] = ours.weight
        # FSDP would cut a shard of its own for each role. So it cuts a weight on the meta device, and then gets ours.
        for layer, weight in layers.items():
            layer.weight = weight
            if sharding.is_sharded(weight):
                layer.weight = nn.Parameter(torch.empty(weight.shape, dtype=weight.dtype, device="meta"), False)
        if self.mesh:
            whole = {weight for weight in model.parameters() if not (weight.requires_grad or weight.is_meta)}
            for transformer in experts.each(model).values():
                sharding.shard(transformer, self.family.blocks(transformer), self.mesh, self.dtype, whole)
        for layer, weight in layers.items():
            layer.weight = weight
