"""Delayed scaling's state. Scales move only between steps, so a recomputed forward pass sees what the first saw."""

import torch
from torch import Tensor

from workflows.core.errors import RunError
from workflows.debug.precision.casts import INPUTS, per_tensor_format
from workflows.runtime import quantisers
from workflows.runtime.world import World

UNSEEN = -1.0  # the amax of a tensor that has not occurred in this step


class DelayedScales:
    """A row for each linear layer of the model, and a column for each of INPUTS."""

    def __init__(self, layers: int, world: World) -> None:
        self._world = world
        self._scale = torch.ones(layers, len(INPUTS), device=world.device)
        self._history = torch.zeros(layers, len(INPUTS), quantisers.AMAX_HISTORY, device=world.device)
        self._amax = torch.full_like(self._scale, UNSEEN)

    def scale(self, layer: int, tensor: str) -> Tensor:
        return self._scale[layer, INPUTS.index(tensor)]

    def observe(self, layer: int, tensor: str, x: Tensor) -> None:
        slot = self._amax[layer, INPUTS.index(tensor)]
        slot.copy_(torch.maximum(slot, quantisers.amax(x)))

    def begin_step(self) -> None:
        self._amax.fill_(UNSEEN)

    def update(self) -> None:
        """Every rank must call it. A tensor that no rank saw in this step keeps its history."""
        by_rank = torch.stack(self._world.gather(self._amax.cpu()))
        amax = by_rank.amax(0).to(self._scale.device).unsqueeze(-1)
        shifted = torch.cat([amax, self._history[..., :-1]], -1)
        self._history = torch.where(amax == UNSEEN, self._history, shifted)
        for column, tensor in enumerate(INPUTS):
            scale, history = self._scale[:, column], self._history[:, column]
            scale.copy_(quantisers.delayed_scale(scale, history, per_tensor_format(tensor)))

    def state_dict(self) -> dict[str, Tensor]:
        return {"scale": self._scale.clone(), "amax_history": self._history.clone()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for key, own in (("scale", self._scale), ("amax_history", self._history)):
            if key not in state or state[key].shape != own.shape:
                raise RunError(
                    "The checkpoint holds no delayed-scaling state for this model. Resume with the debug.recipe that"
                    " it was trained with, or start afresh."
                )
            own.copy_(state[key])
