"""Student, teacher and critic. A role's attention, precision and sharding are bound when it is built."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from workflows.core.config.schema import Config, OptimizerConfig
from workflows.methods.dmd2 import DMD2, Discriminator
from workflows.methods.draws import generator
from workflows.methods.finetune import Finetune
from workflows.methods.from_scratch import FromScratch, PositionHead, Rivals, has_aids
from workflows.methods.protocol import Method
from workflows.models.adapters import Lora, linear_layers
from workflows.models.protocol import Denoiser, Family, Shapes
from workflows.runtime import offloading, sharding
from workflows.runtime.attention.external import Attend
from workflows.runtime.sequence import UNSPLIT, Split
from workflows.training.cost import FlopCounter
from workflows.training.train_state import TrainState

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


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    if torch.__version__ >= "2.12":
        return torch.compile(forward, recompile_limit=COMPILED_VARIANTS)  # type: ignore[call-overload]
    torch._dynamo.config.recompile_limit = COMPILED_VARIANTS
    return torch.compile(forward)


def add_lora(transformer: Any, family: Family, lora: Lora) -> None:
    from peft import LoraConfig

    targets = linear_layers(transformer) if lora.layers == "all" else list(family.lora_targets)
    transformer.add_adapter(LoraConfig(r=lora.rank, lora_alpha=lora.rank, target_modules=targets))
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


def warm_up(config: Config) -> tuple[OptimizerConfig, int] | None:
    """Regression has a fixed target. So it can take long steps, with momentum, which would upset the critic's game."""
    method = config.method
    if not (method.regression_lr and method.regression_steps):
        return None
    faster = replace(config.stage2.student, lr=method.regression_lr, betas=[0.9, 0.99])
    return replace(faster, schedule="linear", warmup_steps=10), method.regression_steps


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
    """By role."""
    loading: offloading.Loading
    mesh: DeviceMesh | None = None
    split: Split = UNSPLIT
    flop_counter: FlopCounter | None = None
    watch: Callable[[nn.Module], None] = lambda _: None
    """Gets the model that the stage is for, before it is sharded."""
    roles: dict[str, Role] = field(default_factory=dict)

    def build(self, stage: str, rivals: Rivals | None = None) -> tuple[Method, dict[str, TrainState]]:
        """The method of `stage1` or `stage2`, and the roles that it updates."""
        config, width = self.config, self.shapes[0].width
        if stage == "stage1":
            first, teacher = config.stage1, self.role("teacher", learns=True, watched=True)
            grid = [max(sides) for sides in zip(*(shapes.token_grid for shapes in self.shapes), strict=True)]
            head = self.head("position", lambda: PositionHead(width, grid)) if first.position_aid else None
            method = FromScratch(first, teacher, head, rivals) if has_aids(first) else Finetune(first, teacher)
            return method, {"teacher": self.train_state("teacher", head, first.optimizer)}

        student, critic = self.role("student", learns=True, watched=True), self.role("critic", learns=True)
        teacher = self.role("teacher", learns=False)
        head = self.head("discriminator", lambda: Discriminator(width)) if config.method.gan_weight else None
        return DMD2(config.method, student, teacher, critic, head), {
            "student": self.train_state(
                "student", None, config.stage2.student, config.method.ema_decay, warm_up(config)
            ),
            "critic": self.train_state("critic", head, config.stage2.critic),
        }

    def role(self, name: str, learns: bool, watched: bool = False) -> Denoiser:
        model = self.config.model
        transformer = self._learner(name) if learns else self._frozen()
        if watched:
            self.watch(transformer)
        attention = "stage1" if name == "teacher" and learns else name
        denoiser = self.family.denoiser(transformer, self.attend(attention), self.loading.dtype, self.split)
        if self.flop_counter:
            denoiser = self.flop_counter.watching(denoiser)
        blocks = self.family.blocks(transformer)
        for block in blocks if model.compile else []:
            block.forward = compiled(block.forward)  # type: ignore[method-assign]
        if not learns and offloading.offloads_teacher(self.config):
            self.fill(transformer, torch.device("cpu"))
            self.loading.place("transformer", transformer)
        else:
            if self.mesh:
                sharding.shard(transformer, blocks, self.mesh, self.loading.dtype, shared=model.lora_rank > 0)
            if not model.lora_rank:
                self.fill(transformer, self.loading.device)
        self.roles[name] = Role(transformer, denoiser)
        return denoiser

    def head(self, name: str, build: Callable[[], nn.Module]) -> nn.Module:
        with seeded(self.config.seed, name):
            head = build().to(self.loading.device)
        if self.mesh:
            sharding.shard(head, [], self.mesh, torch.float32)
        return head

    def train_state(self, name: str, head: nn.Module | None, config: OptimizerConfig, *more: Any) -> TrainState:
        transformer = self.roles[name].transformer
        return TrainState(transformer, head, config, self.family.hidden_matrices(transformer), *more)

    def _learner(self, name: str) -> nn.Module:
        """Float32 master weights, or float32 adapters over the shared base."""
        model = self.config.model
        transformer: Any = self._frozen() if model.lora_rank else self.empty(torch.float32).requires_grad_()
        if model.lora_rank:
            with seeded(self.config.seed, name, "lora"):
                add_lora(transformer, self.family, Lora.of(model))
        if model.activation_checkpointing:
            transformer.enable_gradient_checkpointing()
        return transformer

    def _frozen(self) -> nn.Module:
        """With LoRA, modules of its own around shared tensors, so no role ever has to switch another's adapter off."""
        if not self.config.model.lora_rank:
            return self.empty(self.loading.dtype)
        return copy.deepcopy(self._base, {id(parameter): parameter for parameter in self._base.parameters()})

    @cached_property
    def _base(self) -> nn.Module:
        self.fill(base := self.empty(self.loading.dtype), self.loading.device)
        return base
