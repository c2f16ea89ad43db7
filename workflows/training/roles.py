"""Student, teacher and critic. A role's attention, precision and sharding are bound when it is built."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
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
from workflows.models.protocol import Denoiser, Family, Shapes
from workflows.runtime import offloading, sharding
from workflows.runtime.attention.external import Attend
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


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    if torch.__version__ >= "2.12":
        return torch.compile(forward, recompile_limit=COMPILED_VARIANTS)  # type: ignore[call-overload]
    torch._dynamo.config.recompile_limit = COMPILED_VARIANTS
    return torch.compile(forward)


def add_lora(transformer: Any, family: Family, rank: int) -> None:
    from peft import LoraConfig

    transformer.add_adapter(LoraConfig(r=rank, lora_alpha=rank, target_modules=list(family.lora_targets)))
    for parameter in transformer.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()


@dataclass
class Cast:
    """The roles of one stage, all from the same weights. Training, the memory estimate and the tests use `build`."""

    config: Config
    family: Family
    shapes: Sequence[Shapes]
    """Of each geometry in the data."""
    load: Callable[[torch.dtype], nn.Module]
    attend: Callable[[str], Attend]
    """By role."""
    loading: offloading.Loading
    mesh: DeviceMesh | None = None
    watch: Callable[[nn.Module], None] = lambda _: None
    """Gets the model that the stage is for, before it is sharded."""
    roles: dict[str, Role] = field(default_factory=dict)

    def build(self, stage: str, rivals: Rivals | None = None) -> tuple[Method, dict[str, Trainee]]:
        """The method of `stage1` or `stage2`, and the roles that it updates."""
        config, width = self.config, self.shapes[0].width
        if stage == "stage1":
            first, teacher = config.stage1, self.role("teacher", learns=True, watched=True)
            grid = [max(sides) for sides in zip(*(shapes.token_grid for shapes in self.shapes), strict=True)]
            head = self.head("position", lambda: PositionHead(width, grid)) if first.position_aid else None
            method = FromScratch(first, teacher, head, rivals) if has_aids(first) else Finetune(first, teacher)
            return method, {"teacher": self.trainee("teacher", head, first.optimizer)}

        student, critic = self.role("student", learns=True, watched=True), self.role("critic", learns=True)
        teacher = self.role("teacher", learns=False)
        head = self.head("discriminator", lambda: Discriminator(width)) if config.method.gan_weight else None
        return DMD2(config.method, student, teacher, critic, head), {
            "student": self.trainee("student", None, config.stage2.student, config.method.ema_decay),
            "critic": self.trainee("critic", head, config.stage2.critic),
        }

    def role(self, name: str, learns: bool, watched: bool = False) -> Denoiser:
        model = self.config.model
        transformer = self._learner(name) if learns else self._frozen()
        if watched:
            self.watch(transformer)
        attention = "stage1" if name == "teacher" and learns else name
        denoiser = self.family.denoiser(transformer, self.attend(attention), self.loading.dtype)
        blocks = self.family.blocks(transformer)
        for block in blocks if model.compile else []:
            block.forward = compiled(block.forward)  # type: ignore[method-assign]
        if not learns and offloading.offloads_teacher(self.config):
            self.loading.place("transformer", transformer)
        else:
            sharding.place(transformer, blocks, self.loading.device, self.mesh, shared=model.lora_rank > 0)
        self.roles[name] = Role(transformer, denoiser)
        return denoiser

    def head(self, name: str, build: Callable[[], nn.Module]) -> nn.Module:
        with seeded(self.config.seed, name):
            head = build()
        sharding.place(head, [], self.loading.device, self.mesh)
        return head

    def trainee(self, name: str, head: nn.Module | None, config: OptimizerConfig, ema_decay: float = 0.0) -> Trainee:
        transformer = self.roles[name].transformer
        return Trainee(transformer, head, config, self.family.hidden_matrices(transformer), ema_decay)

    def _learner(self, name: str) -> nn.Module:
        """Float32 master weights, or float32 adapters over the shared base."""
        model = self.config.model
        transformer: Any = self._frozen() if model.lora_rank else self.load(torch.float32).requires_grad_()
        if model.lora_rank:
            with seeded(self.config.seed, name, "lora"):
                add_lora(transformer, self.family, model.lora_rank)
        if model.activation_checkpointing:
            transformer.enable_gradient_checkpointing()
        return transformer

    def _frozen(self) -> nn.Module:
        """With LoRA, modules of its own around shared tensors, so no role ever has to switch another's adapter off."""
        if not self.config.model.lora_rank:
            return self.load(self.loading.dtype)
        return copy.deepcopy(self._base, {id(parameter): parameter for parameter in self._base.parameters()})

    @cached_property
    def _base(self) -> nn.Module:
        return self.load(self.loading.dtype)
