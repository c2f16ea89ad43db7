"""Builds the roles that a method asks for. A role's attention, precision and sharding are bound when it is built."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from workflows.core.config.schema import Config
from workflows.methods import specs
from workflows.methods.draws import generator
from workflows.methods.protocol import Head, Method, Rivals, RoleSpec
from workflows.models import experts
from workflows.models.adapters import Lora, linear_layers
from workflows.models.protocol import TRANSFORMER, Denoiser, Family, Shapes
from workflows.runtime import offloading, sharding
from workflows.runtime.attention.external import Attend
from workflows.runtime.sequence import UNSPLIT, Split
from workflows.training.compiling import compile_block
from workflows.training.cost import FlopCounter
from workflows.training.frozen_base import FrozenBase
from workflows.training.train_state import TrainState


@dataclass
class Role:
    transformer: nn.Module
    """With two experts, both."""
    denoiser: Denoiser


@contextmanager
def seeded(*key: object) -> Iterator[None]:
    """New layers draw their weights from torch's global generator; every rank must draw the same."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(generator(*key).initial_seed())
        yield


def add_lora(transformer: Any, family: Family, lora: Lora) -> None:
    from peft import LoraConfig

    targets = linear_layers(transformer) if lora.layers == "all" else list(family.lora_targets)
    transformer.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.rank, target_modules=targets))
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


@dataclass
class Roles:
    """The roles of one stage, all from the same weights. Training, the memory estimate and the tests use `build`."""

    config: Config
    family: Family
    shapes: Sequence[Shapes]
    """Of each geometry in the data."""
    empty: Callable[[torch.dtype], nn.Module]
    fill: Callable[[nn.Module, torch.device], None]
    """A transformer gets its weights only once it is sharded, so that no rank holds them all."""
    attend: Callable[[str], Attend]
    """Takes a `RoleSpec.attention`."""
    loading: offloading.Loading
    mesh: DeviceMesh | None = None
    split: Split = UNSPLIT
    flop_counter: FlopCounter | None = None
    watch: Callable[[nn.Module], None] = lambda _: None
    """Is called with the model that the stage exports, before it is sharded, to attach debug hooks."""
    boundary: float | None = None
    roles: dict[str, Role] = field(default_factory=dict)

    def build(self, stage: str, rivals: Rivals | None = None) -> tuple[Method, dict[str, TrainState]]:
        """The method of `stage1` or `stage2`, and the roles that it updates."""
        spec = specs.of_stage(self.config, stage)
        roles = spec.roles()
        denoisers = {role.name: self.role(role) for role in roles}
        heads = {role.name: self.head(role.head) for role in roles if role.head}
        train_states = {role.name: self.train_state(role, heads.get(role.name)) for role in roles if role.learns}
        return spec.build(denoisers, heads, rivals), train_states

    def role(self, spec: RoleSpec) -> Denoiser:
        model = self._trainable(spec.name) if spec.learns else self._frozen()
        if spec.is_result:
            self.watch(model)
        denoisers = []
        for transformer in experts.each(model).values():
            attend = self.attend(spec.attention)
            denoisers.append(self.family.denoiser(transformer, attend, self.loading.dtype, self.split))
            if self.config.model.compile:
                for block in self.family.blocks(transformer):
                    compile_block(block)
        denoiser = experts.routed(denoisers, self.boundary)
        if self.flop_counter:
            denoiser = self.flop_counter.counting(denoiser)
        self._load_weights(model, spec)
        self.roles[spec.name] = Role(model, denoiser)
        return denoiser

    def head(self, spec: Head) -> nn.Module:
        with seeded(self.config.seed, spec.name):
            head = spec.build(self.shapes).to(self.loading.device)
        if self.mesh:
            sharding.shard(head, [], self.mesh, torch.float32)
        return head

    def train_state(self, spec: RoleSpec, head: nn.Module | None) -> TrainState:
        if spec.optimizer is None:
            raise ValueError(f"The {spec.name} is frozen, and has no train state.")
        transformer = self.roles[spec.name].transformer
        hidden = [weight for each in experts.each(transformer).values() for weight in self.family.hidden_matrices(each)]
        return TrainState(transformer, head, spec.optimizer, hidden, spec.ema_decay, spec.warm_up)

    def is_offloaded(self, spec: RoleSpec) -> bool:
        return not spec.learns and offloading.offloads_teacher(self.config)

    def _load_weights(self, model: nn.Module, spec: RoleSpec) -> None:
        transformers = experts.each(model).values()
        if self.config.model.lora_rank:
            self.base.share(model)
        elif self.is_offloaded(spec):
            self.fill(model, torch.device("cpu"))
            for transformer in transformers:
                self.loading.place(TRANSFORMER, transformer)
        else:
            if self.mesh:
                for transformer in transformers:
                    sharding.shard(transformer, self.family.blocks(transformer), self.mesh, self.loading.dtype)
            self.fill(model, self.loading.device)

    def _trainable(self, name: str) -> nn.Module:
        """Float32 master weights, or float32 adapters over the shared base."""
        config = self.config.model
        model = self.base.copy() if config.lora_rank else self.empty(torch.float32).requires_grad_()
        transformer: Any
        with seeded(self.config.seed, name, "lora"):
            for transformer in experts.each(model).values():
                if config.lora_rank:
                    add_lora(transformer, self.family, Lora.of(config))
                if config.activation_checkpointing:
                    transformer.enable_gradient_checkpointing()
        return model

    def _frozen(self) -> nn.Module:
        return self.base.copy() if self.config.model.lora_rank else self.empty(self.loading.dtype)

    @cached_property
    def base(self) -> FrozenBase:
        dtype, in_float8 = self.loading.dtype, self.config.model.base_dtype == "float8"

        def fill(model: nn.Module) -> None:
            self.fill(model, self.loading.device)

        return FrozenBase(self.family, self.empty(dtype), fill, dtype, in_float8, self.mesh)
