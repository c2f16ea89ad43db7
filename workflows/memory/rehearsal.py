"""One update of each role, by the code that trains, on tensors that have shapes and no data.

The fake tensors are the CPU's, whose fused attention keeps what a GPU's keeps. Sharding and offloading move real
bytes, so they are not run: the ledger is told which share of each tensor stays on the device.
"""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from workflows import models
from workflows.config.schema import Config, StageConfig
from workflows.memory.ledger import Ledger
from workflows.methods.dmd2 import DMD2
from workflows.methods.draws import Draws
from workflows.methods.finetune import Finetune
from workflows.methods.heads import Discriminator, PositionHead
from workflows.methods.method import Batch, Method, Phase
from workflows.models.protocol import Attend
from workflows.runtime import attention, offloading
from workflows.runtime.attention import external, qat
from workflows.training.loop import accumulate
from workflows.training.roles import Cast, Role
from workflows.training.trainee import Trainee

META = torch.device("meta")


@dataclass
class Tally:
    """Bytes, for one rank but for `checkpoint`."""

    peaks: dict[Hashable, float] = field(default_factory=dict)
    resident: float = 0
    host: float = 0
    checkpoint: float = 0


def stack_of(transformer: nn.Module) -> nn.ModuleList:
    """The longest list of blocks."""
    return max((each for each in transformer.modules() if isinstance(each, nn.ModuleList)), key=len)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class _FirstExit(Draws):
    """The rollout's length changes its time and not its peak, and the shortest is the quickest to trace."""

    def shared_index(self, purpose: str, count: int) -> int:
        return 0


class Rehearsal:
    def __init__(self, config: Config, skeleton: Any, caption_tokens: int) -> None:
        """`skeleton` is the transformer with its weights on the meta device."""
        self.config, self.skeleton, self.caption_tokens = config, skeleton, caption_tokens
        self.family = models.family(config.model.family)
        self.shapes = self.family.shapes(dict(skeleton.config), config.video)
        self.on_gpu = config.device != "cpu"
        self.shards = config.distributed.shard_size or config.distributed.nproc
        self.ledger, self.tally = Ledger(), Tally()
        self.cast = Cast(self.family, self._load, replace(config.model, compile=False), config.video, config.seed, META)
        self.fakes: dict[Tensor, Tensor] = {}
        self.gathered = 0

    def run(self, stage: str) -> Tally:
        with torch.enable_grad():
            {"stage1": self._stage1, "stage2": self._stage2}[stage]()
        self.tally.peaks = {kind: live + self.gathered for kind, live in self.ledger.peaks.items()}
        return self.tally

    def _stage1(self) -> None:
        stage, cast = self.config.stage1, self.cast
        with META:
            teacher = cast.learner("teacher", self._attend(self.config.attention.teacher))
        with FakeTensorMode(), self.ledger:
            self._materialise(teacher)
            head = PositionHead(self.shapes.width, self.shapes.token_grid) if stage.position_aid else None
            method = Finetune(stage, teacher.denoiser, self._text(1), head)
            self._train(method, {"teacher": cast.trainee(teacher, head, stage.optimizer)}, stage, [1])

    def _stage2(self) -> None:
        stage, config, chosen, cast = self.config.stage2, self.config.method, self.config.attention, self.cast
        with META:
            student = cast.learner("student", self._attend(chosen.backend))
            critic = cast.learner("critic", self._attend(chosen.critic))
            teacher = cast.frozen(self._attend(chosen.teacher))
        brief = replace(config, regression_substeps=1, student_steps=min(config.student_steps, 2))
        steps = [*([1] if config.regression_steps else []), config.regression_steps + config.generator_update_interval]
        with FakeTensorMode(), self.ledger:
            self._materialise(student)
            self._materialise(critic)
            self._materialise(teacher, offloading.offloads_teacher(self.config))
            head = Discriminator(self.shapes.width) if config.gan_weight else None
            trainees = {
                "student": cast.trainee(student, None, stage.student, config.ema_decay),
                "critic": cast.trainee(critic, head, stage.critic),
            }
            method = DMD2(brief, student.denoiser, teacher.denoiser, critic.denoiser, self._text(1), head)
            self._train(method, trainees, stage, steps)

    def _train(self, method: Method, trainees: dict[str, Trainee], stage: StageConfig, steps: list[int]) -> None:
        for trainee in trainees.values():
            self._place(trainee)
        count = stage.global_batch // (self.config.distributed.nproc * stage.micro_batch)
        batches = [self._batch(stage.micro_batch, index) for index in range(count)]
        self.tally.resident = self.ledger.live
        for phase in (phase for step in steps for phase in method.phases(step)):
            self._update(phase, trainees[phase.role], batches)

    def _update(self, phase: Phase, trainee: Trainee, batches: list[Batch]) -> None:
        self.ledger.phase = phase.name
        # The second microbatch meets the first one's gradients, and each later one meets the same.
        accumulate(phase, batches[:2])
        trainee.optimizer.clip()
        self.ledger.charge([weight.grad for weight in trainee.weights.values() if weight.grad is not None], self._share)
        trainee.step(trainee.optimizer.config.lr)

    @property
    def _share(self) -> float:
        return 1 / self.shards

    def _place(self, trainee: Trainee) -> None:
        state = trainee.state()
        self.tally.checkpoint += bytes_of(state.values())
        self.ledger.charge(state.values(), self._share)
        if self.on_gpu:
            self.ledger.charge(trainee.ema.values(), 0)
            self.tally.host += bytes_of(trainee.ema.values()) * self._share
        for weight in trainee.weights.values():
            weight.register_post_accumulate_grad_hook(lambda weight: self.ledger.charge([weight.grad], self._share))

    def _materialise(self, role: Role, offloaded: bool = False) -> None:
        """From meta tensors, which `Module.to` can move, to fake ones, which autocast sees. Shared ones stay shared."""
        for layer in role.transformer.modules():
            places: list[dict[str, Any]] = [layer._parameters, layer._buffers, vars(layer)]
            for owned in places:
                for name, meta in list(owned.items()):
                    if isinstance(meta, Tensor):
                        if meta not in self.fakes:
                            fake = torch.empty(meta.shape, dtype=meta.dtype)
                            is_weight = isinstance(meta, nn.Parameter)
                            self.fakes[meta] = nn.Parameter(fake, meta.requires_grad) if is_weight else fake
                        owned[name] = self.fakes[meta]
        if offloaded:
            self._offload(role.transformer)
        elif self.config.distributed.nproc > 1:
            self._shard(role.transformer)

    def _shard(self, transformer: nn.Module) -> None:
        """FSDP holds whole: what lies outside the blocks, and its gradient; and four blocks' worth of buffers.

        Those are the block at work, the next one, the block's gradient, and the last gradient on its way out.
        """
        split = {
            weight for weight in transformer.parameters() if weight.requires_grad or not self.config.model.lora_rank
        }
        self.ledger.charge(split, self._share)
        blocks = [bytes_of(split & set(block.parameters())) for block in self.family.blocks(transformer)]
        self.gathered = max(self.gathered, 2 * (bytes_of(split) - sum(blocks)) + 4 * max(blocks))

    def _offload(self, transformer: nn.Module) -> None:
        offload = self.config.offload
        if offload.to == "cpu" and not self.on_gpu:
            return
        self.ledger.charge(transformer.parameters(), 0)
        self.tally.host += bytes_of(transformer.parameters()) if offload.to == "cpu" else 0
        if offload.level == "leaf":
            group = max(bytes_of(layer.parameters(recurse=False)) for layer in transformer.modules())
        else:
            group = offload.blocks_per_group * bytes_of(stack_of(transformer)[0].parameters())
        loaded: list[Tensor] = []
        transformer.register_forward_pre_hook(lambda *_: loaded.append(torch.empty(group, dtype=torch.uint8)))
        transformer.register_forward_hook(lambda *_: loaded.clear())

    def _load(self, dtype: torch.dtype) -> nn.Module:
        """As diffusers loads it, with some layers kept in float32."""
        transformer = copy.deepcopy(self.skeleton).eval().requires_grad_(False)
        for name, weight in transformer.named_parameters():
            if not set(name.split(".")) & set(transformer._keep_in_fp32_modules or ()):
                weight.data = weight.data.to(dtype)
        return transformer

    def _attend(self, name: str) -> Attend:
        """Every other backend keeps what PyTorch's fused attention keeps."""
        if attention.check_name(name) == "ATTN_QAT_TRAIN":
            return partial(qat.attend, kernel="triton" if self.on_gpu else "torch")
        return external.through_diffusers("native")

    def _text(self, tokens: int) -> Tensor:
        return torch.empty(tokens + 1, self.shapes.text_width)

    def _batch(self, size: int, index: int) -> Batch:
        samples = tuple(range(index * size, (index + 1) * size))
        texts = [self._text(self.caption_tokens) for _ in samples]
        return Batch([""] * size, torch.empty(size, *self.shapes.latent), texts, _FirstExit(0, "", 0, samples))
