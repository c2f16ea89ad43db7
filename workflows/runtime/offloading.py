"""Where frozen components live: on the device, or off it until needed, through diffusers' group offloading."""

import logging
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workflows.core.config.schema import Config, OffloadConfig
from workflows.core.errors import Refusal, RunError, require_choice
from workflows.core.experts import TRANSFORMER_2

log = logging.getLogger(__name__)

# These classes read a child's weight without calling the child, so the child's hook never loads it.
UNSAFE_AT_LEAF_LEVEL = ("MultiheadAttention", "HunyuanDiTAttentionPool")


@dataclass(frozen=True)
class Loading:
    """How frozen components are loaded. `place(name, module)` puts one on the device, or offloads it."""

    device: torch.device
    dtype: torch.dtype
    vae_dtype: torch.dtype
    vae_tiling: bool
    place: Callable[[str, nn.Module], None]
    given: Callable[[str], nn.Module | None] = lambda _: None
    """Gives a component, where the pipeline's own is not to be read."""

    @classmethod
    def of(cls, config: Config, device: torch.device, scratch: Path) -> "Loading":
        return cls(
            device=device,
            dtype=getattr(torch, config.model.dtype),
            vae_dtype=getattr(torch, config.model.vae_dtype),
            vae_tiling=config.model.vae_tiling,
            place=placer(config.offload, device, scratch),
        )


def is_offloaded(config: OffloadConfig, component: str) -> bool:
    if component in config.exclude_modules:
        return False
    return component in config.components or "all" in config.components


def offloads_teacher(config: Config) -> bool:
    """Whether stage 2 does. With LoRA the student and the critic share the teacher's weights, so those must stay."""
    return is_offloaded(config.offload, "transformer") and not config.model.lora_rank


def check(config: Config, components: Collection[str], distilling: bool) -> list[str]:
    """Refuse offload settings that cannot work. Returns notes for the user on those that do less than they seem."""
    offload = config.offload
    ranks = config.distributed.nproc
    components = [name for name in components if name != TRANSFORMER_2]  # `transformer` stands for both experts.
    for name in offload.components:
        require_choice("offload.components", name, [*components, "all"])
    for name in offload.exclude_modules:
        require_choice("offload.exclude_modules", name, components)
    notes: list[str] = []
    if not offload.components:
        return notes
    if offload.to == "disk" and config.device == "cuda" and ranks > 1:
        raise Refusal(
            f"offload.to=disk does not work on {ranks} GPUs: diffusers reloads weights without the GPU's index. "
            "Set offload.to=cpu."
        )
    if offload.to == "cpu" and config.device == "cpu":
        notes.append("offload.to=cpu saves nothing on device=cpu; offload.to=disk does.")
    if distilling and is_offloaded(offload, "transformer"):
        if not offloads_teacher(config):
            notes.append(
                "Stage 2 does not offload its teacher: with LoRA it shares the student's frozen weights, and takes no "
                "memory of its own. The transformer is offloaded when it samples."
            )
        elif ranks > 1:
            notes.append(f"An offloaded teacher is not sharded: each of the {ranks} ranks keeps a whole one.")
    return notes


def placer(config: OffloadConfig, device: torch.device, scratch: Path) -> Callable[[str, nn.Module], None]:
    """The `place` of a `Loading`. Weights that are offloaded to disk go into `scratch`."""

    def place(component: str, module: nn.Module) -> None:
        if not is_offloaded(config, component):
            module.to(device)
            return
        problem = _why_not_offloadable(module, config.level)
        if problem is None:
            _offload(component, module, config, device, scratch)
            return
        way_out = f"Set offload.exclude_modules=[{component}] to accept that"
        if _why_not_offloadable(module, "block") is None:
            way_out += ", or offload.level=block"
        log.warning(
            f"{component} cannot be offloaded at {config.level} level, and stays on {device}: {problem}. {way_out}."
        )
        module.to(device)

    return place


def _why_not_offloadable(module: nn.Module, level: str) -> str | None:
    """Why `module` would run with weights that were never loaded, if it would."""
    if not getattr(module, "_supports_group_offloading", True):
        return f"{type(module).__name__} does not support group offloading"
    if level != "leaf":
        return None
    for name, layer in module.named_modules():
        if any(base.__name__ in UNSAFE_AT_LEAF_LEVEL for base in type(layer).__mro__):
            return f"{name or 'it'} is a {type(layer).__name__}, which reads its layers' weights without calling them"
    return None


def _offload(component: str, module: nn.Module, config: OffloadConfig, device: torch.device, scratch: Path) -> None:
    from diffusers.hooks import apply_group_offloading

    if any(weight.requires_grad for weight in module.parameters()):
        raise RunError(f"{component} has weights that train. Only a frozen model can be offloaded.")
    folder = None
    if config.to == "disk":
        # diffusers names a file by its group alone and never rewrites it: in a used folder it runs another's weights.
        scratch.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=f"{component}-", dir=scratch)
        weakref.finalize(module, shutil.rmtree, folder, ignore_errors=True)
    _untie(module)
    apply_group_offloading(
        module,
        onload_device=device,
        offload_type=f"{config.level}_level",
        num_blocks_per_group=config.blocks_per_group,
        offload_to_disk_path=folder,
        block_modules=sorted(_block_containers(module)),
    )
    module.register_forward_pre_hook(_forbid_gradients, with_kwargs=True)


def _block_containers(module: nn.Module) -> set[str]:
    """The names of the children that diffusers must search, down to each list of blocks.

    Left to itself diffusers searches one level deep, and loads all else when the root is called. A text encoder would
    be one group, and a VAE, whose `decode` never calls the root, would not be loaded at all.
    """
    if not any(isinstance(layer, nn.ModuleList) for layer in module.modules()):
        return set()
    names = set()
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList | nn.Sequential) and not _has_gaps(child):
            names.add(name)
            names.update(_block_containers(child))
    return names


def _has_gaps(module: nn.Module) -> bool:
    """diffusers trips over a list that holds None, so its owner stays in its parent's group."""
    return any(isinstance(child, nn.ModuleList) and None in list(child) for child in module.children())


def _untie(module: nn.Module) -> None:
    """Give each layer its own Parameter. The first group to own a tied one would release it under the second."""
    seen: set[nn.Parameter] = set()
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            if weight in seen:
                setattr(layer, name, nn.Parameter(weight.data, requires_grad=False))
            seen.add(weight)


def _forbid_gradients(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in (*args, *kwargs.values())):
        raise RunError(
            f"No gradient can pass through an offloaded {type(module).__name__}: its weights are gone by then."
        )
