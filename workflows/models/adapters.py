"""Low-rank adapters as files: finding their factors, and loading one so that nothing is dropped in silence."""

import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from workflows.core.config.schema import ModelConfig
from workflows.core.errors import Refusal, first_line
from workflows.models.protocol import Family

# With these, the randomised SVD keeps the energy that the exact one does.
OVERSAMPLING, ITERATIONS = 2, 4


class Lora(NamedTuple):
    """What is trained. With a rank of 0, that is every weight."""

    rank: int = 0
    layers: str = "blocks"

    @classmethod
    def of(cls, model: ModelConfig) -> "Lora":
        return cls(model.lora_rank, model.lora_layers)


class Factors(NamedTuple):
    """A layer's change is `up @ down`. No scale is left over, as loaders disagree on where they would find one."""

    up: Tensor
    down: Tensor

    def __or__(self, other: "Factors") -> "Factors":
        """The factors of the sum of both changes."""
        return Factors(torch.cat([self.up, other.up], 1), torch.cat([self.down, other.down]))


def factorise(change: Tensor, rank: int) -> Factors:
    """The nearest change of at most that rank. Each factor gets the root of the singular values."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        left, values, right = torch.svd_lowrank(change, min(OVERSAMPLING * rank + 8, *change.shape), ITERATIONS)
    root = values[:rank].sqrt()
    return Factors(left[:, :rank] * root, (right[:, :rank] * root).T)


def linear_layers(transformer: nn.Module) -> list[str]:
    return [name for name, layer in transformer.named_modules() if isinstance(layer, nn.Linear)]


def extract(
    layers: Iterable[str], model: Mapping[str, Tensor], base: Mapping[str, Tensor], rank: int
) -> dict[str, Factors]:
    """The factors of each layer that changed. In float32: bfloat16 would round much of a small change away."""
    factors = {}
    for name in layers:
        change = model[f"{name}.weight"].float() - base[f"{name}.weight"].float()
        if change.any():
            factors[name] = factorise(change, rank)
    return factors


def as_tensors(family: Family, layers: Mapping[str, Factors], dtype: torch.dtype) -> dict[str, Tensor]:
    """By the names that an adapter's file gives them."""
    tensors = {}
    for name, factors in layers.items():
        key = family.adapter_key(name)
        tensors[f"{key}.lora_A.weight"] = factors.down.to(dtype).contiguous()
        tensors[f"{key}.lora_B.weight"] = factors.up.to(dtype).contiguous()
    return tensors


def attach(family: Family, transformer: nn.Module, file: Path) -> None:
    """diffusers' loader only warns when a file's names match no layer."""
    try:
        tensors = load_file(file)
        with warnings.catch_warnings(action="ignore"):
            family.load_adapter(transformer, dict(tensors))
    except (OSError, SafetensorError, ValueError, KeyError, IndexError, RuntimeError) as error:
        raise Refusal(f"The adapter {file} does not load: {first_line(error)}") from None
    loaded = sum(".lora_" in name for name, _ in transformer.named_parameters())
    listed = [name for name in tensors if not name.endswith(".alpha")]
    if not loaded or loaded < len(listed):
        amount = f"only {loaded} of its {len(listed)} weights" if loaded else "no weight"
        example = listed[0] if listed else "nothing"
        raise Refusal(
            f"The adapter {file} loads {amount} into this model. Its names are like {example!r}, and the model takes "
            f"{family.adapter_key('LAYER')}.lora_A.weight and lora_B.weight."
        )
    if not any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name or "lora_up" in name):
        raise Refusal(f"The adapter {file} changes no weight: all its up projections are zero.")


def merge(transformer: Any) -> None:
    transformer.fuse_lora()
    transformer.unload_lora()
