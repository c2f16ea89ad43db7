"""A transformer's weights as a training checkpoint has them, read a few at a time."""

from pathlib import Path

import torch
from torch import Tensor

from workflows.models import experts, weights
from workflows.models.adapters import Factors, Lora
from workflows.models.protocol import TRANSFORMER, Family, denoising_components
from workflows.training.checkpoints import Checkpoint
from workflows.training.roles import add_lora
from workflows.training.train_state import trainable

# Each opening of a checkpoint reads all its headers, so this many values are read together.
READ_VALUES = 2**24


class CheckpointWeights:
    """Float32 weights by name: those under `prefix` in the checkpoint or, with LoRA, `start`'s plus the adapter's."""

    def __init__(
        self, family: Family, start: Path, checkpoint: Checkpoint, prefix: str, lora: Lora, component: str = TRANSFORMER
    ) -> None:
        self.start = weights.SafetensorsWeights(start, component)
        self.checkpoint = checkpoint
        self.prefix = f"{prefix}.{experts.prefix(family, component)}"
        skeleton = weights.empty(family, start, torch.float32, component)
        if lora.rank:
            add_lora(skeleton, family, lora)
        else:
            skeleton.requires_grad_()
        self._shapes = {name: weight.shape for name, weight in sorted(trainable(skeleton).items())}
        self._held: dict[str, Tensor] = {}

    def __call__(self, name: str) -> Tensor:
        if name in self._shapes:
            return self._read(name)
        weight = self.start[name].float()
        factors = self.factors(name.removesuffix(".weight"))
        return weight + factors.up @ factors.down if factors else weight

    def factors(self, layer: str) -> Factors | None:
        down, up = f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"
        if down not in self._shapes:
            return None
        return Factors(down=self._read(down), up=self._read(up))

    def _read(self, name: str) -> Tensor:
        if name not in self._held:
            names = list(self._shapes)
            self._held = {}
            room = READ_VALUES
            for following in names[names.index(name) :]:
                self._held[following] = torch.empty(self._shapes[following])
                room -= self._shapes[following].numel()
                if room <= 0:
                    break
            self.checkpoint.load({self.prefix + key: tensor for key, tensor in self._held.items()})
        return self._held[name]


def of_each(
    family: Family, start: Path, checkpoint: Checkpoint, prefix: str, lora: Lora
) -> dict[str, CheckpointWeights]:
    """By denoising component."""
    names = denoising_components(family)
    return {name: CheckpointWeights(family, start, checkpoint, prefix, lora, name) for name in names}
