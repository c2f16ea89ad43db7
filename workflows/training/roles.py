"""Student, teacher and critic. A role's attention, precision and sharding are bound when it is built."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from workflows.config.schema import ModelConfig, OptimizerConfig
from workflows.geometry import Geometry
from workflows.methods.draws import generator
from workflows.models.protocol import Attend, Denoiser, Family
from workflows.runtime import sharding
from workflows.training.trainee import Trainee

# All roles share a block's code. Their variants would pass torch's limit of 8, after which it stops compiling.
COMPILED_VARIANTS = 64


@dataclass
class Role:
    transformer: nn.Module
    denoiser: Denoiser


@contextmanager
def seeded(*key: object) -> Iterator[None]:
    """New layers draw their weights from torch's global generator; every rank must draw the same."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(generator(*key).initial_seed())
        yield


def add_lora(transformer: Any, family: Family, rank: int) -> None:
    from peft import LoraConfig

    transformer.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(family.lora_targets)))
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


@dataclass
class Cast:
    """Builds the roles of one stage, all from the same weights."""

    family: Family
    load: Callable[[torch.dtype], nn.Module]
    config: ModelConfig
    geometry: Geometry
    seed: int
    device: torch.device
    mesh: DeviceMesh | None = None

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.config.dtype)
        return dtype

    def learner(self, name: str, attend: Attend, before_sharding: Callable[[nn.Module], None] | None = None) -> Role:
        """Float32 master weights, or float32 adapters over the shared base."""
        transformer: Any
        if self.config.lora_rank:
            transformer = self._view_of_base()
            with seeded(self.seed, name, "lora"):
                add_lora(transformer, self.family, self.config.lora_rank)
        else:
            transformer = self.load(torch.float32).requires_grad_()
        if self.config.activation_checkpointing:
            transformer.enable_gradient_checkpointing()
        if before_sharding:
            before_sharding(transformer)
        return self._finish(transformer, attend)

    def frozen(self, attend: Attend, offload: Callable[[nn.Module], None] | None = None) -> Role:
        """With LoRA it is the shared base, which the learners need on the device, so it is never offloaded."""
        if self.config.lora_rank:
            return self._finish(self._view_of_base(), attend)
        return self._finish(self.load(self.dtype), attend, offload)

    def head(self, name: str, build: Callable[[], nn.Module]) -> nn.Module:
        with seeded(self.seed, name):
            head = build()
        sharding.place(head, [], self.device, self.mesh)
        return head

    def trainee(self, role: Role, head: nn.Module | None, config: OptimizerConfig, ema_decay: float = 0.0) -> Trainee:
        return Trainee(role.transformer, head, config, self.family.hidden_matrices(role.transformer), ema_decay)

    @cached_property
    def _base(self) -> nn.Module:
        return self.load(self.dtype)

    def _view_of_base(self) -> nn.Module:
        """Modules of its own around the same frozen tensors, so no role ever has to switch another's adapter off."""
        return copy.deepcopy(self._base, {id(parameter): parameter for parameter in self._base.parameters()})

    def _finish(
        self, transformer: nn.Module, attend: Attend, offload: Callable[[nn.Module], None] | None = None
    ) -> Role:
        denoiser = self.family.denoiser(transformer, attend, self.dtype, self.geometry)
        blocks = self.family.blocks(transformer)
        if self.config.compile:
            for block in blocks:
                block.forward = torch.compile(block.forward, recompile_limit=COMPILED_VARIANTS)  # type: ignore
        if offload:
            offload(transformer)
        else:
            sharding.place(transformer, blocks, self.device, self.mesh, shared=self.config.lora_rank > 0)
        return Role(transformer, denoiser)
