"""One update of each role, by the code that trains, on tensors that have shapes and no data.

The fake tensors are the CPU's, whose fused attention keeps what a GPU's keeps. Sharding and offloading move real
bytes, so they are not run: the `MemoryTracker` is told which share of each tensor stays on the device.
Of two experts, both are held and only the first is called, which takes what the second would.
"""

import copy
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from workflows import models
from workflows.core.config.schema import Config
from workflows.methods import specs
from workflows.methods.draws import Draws
from workflows.methods.protocol import Batch, Head, Method, Phase, RoleSpec
from workflows.models import experts, weights
from workflows.models.protocol import Condition, Denoiser, Shapes, denoising_components
from workflows.runtime import attention, offloading
from workflows.runtime.attention import external, qat
from workflows.runtime.attention.external import Attend
from workflows.runtime.sequence import Split
from workflows.training.frozen_base import divides
from workflows.training.loop import accumulate
from workflows.training.memory.tracker import MemoryTracker
from workflows.training.roles import Roles
from workflows.training.train_state import TrainState

META = torch.device("meta")


@dataclass
class TracedBytes:
    """As in `MemoryEstimate`, but with a peak for each kind of operator."""

    peaks: dict[Hashable, float] = field(default_factory=dict)
    resident: float = 0
    host: float = 0
    checkpoint: float = 0
    gradients: float = 0


def longest_block_list(transformer: nn.Module) -> nn.ModuleList:
    return max((each for each in transformer.modules() if isinstance(each, nn.ModuleList)), key=len)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class _ShortestRollout(Draws):
    """The rollout's length changes its time and not its peak, and the shortest is the quickest to trace."""

    def shared_index(self, purpose: str, count: int) -> int:
        return 0


class DryRun(Roles):
    def __init__(self, config: Config, stage: str, skeleton: Any, shapes: Shapes) -> None:
        """`skeleton` is the transformer with its weights on the meta device."""
        config = specs.of_stage(config, stage).shortened()
        config = replace(config, model=replace(config.model, compile=False))
        super().__init__(
            config,
            models.family(config.model.family),
            [shapes],
            empty=self._copy_of_skeleton,
            fill=lambda transformer, device: None,
            attend=self._attend,
            loading=replace(offloading.Loading.of(config, META, Path()), place=lambda name, module: None),
            split=Split(config.distributed.sequence_parallel),
        )
        self.stage = stage
        self.skeleton = skeleton
        self.on_gpu = config.device != "cpu"
        self.tracker = MemoryTracker()
        self.traced = TracedBytes()
        # The share of a sharded tensor that one rank holds, and the bytes that FSDP gathers beside that.
        self._shards = config.distributed.shard_size or config.distributed.nproc
        self._share = 1 / self._shards
        self._gathered = 0
        self._fakes: dict[Tensor, Tensor] = {}

    def run(self) -> TracedBytes:
        stage = getattr(self.config, self.stage)
        with torch.enable_grad(), FakeTensorMode(), self.tracker:
            method, train_states = self.build(self.stage)
            for train_state in train_states.values():
                self._charge_train_state(train_state)
            microbatches = stage.global_batch // (self.config.distributed.replicas * stage.micro_batch)
            batches = [self._batch(stage.micro_batch, index) for index in range(microbatches)]
            self.traced.resident = self.tracker.live
            # Of two roles that are alike, the first holds more: the student also asks its teacher and its critic.
            first_of_its_kind: dict[tuple[str, int], str] = {}
            for phase in self._one_of_each_phase(method):
                train_state = train_states[phase.role]
                kind = train_state.optimizer.config.name, bytes_of(train_state.weights.values())
                if first_of_its_kind.setdefault(kind, phase.role) == phase.role:
                    self._update(phase, train_state, batches)
        self.traced.peaks = {kind: live + self._gathered for kind, live in self.tracker.peaks.items()}
        return self.traced

    def role(self, spec: RoleSpec) -> Denoiser:
        with _disable_current_modes(), META:
            denoiser = super().role(spec)
        for transformer in experts.each(self.roles[spec.name].transformer).values():
            self._make_fake(transformer)
            if self.is_offloaded(spec):
                self._offload(transformer)
            elif self.config.distributed.nproc > 1:
                self._shard(transformer)
        return denoiser

    def head(self, spec: Head) -> nn.Module:
        return spec.build(self.shapes)

    def _one_of_each_phase(self, method: Method) -> list[Phase]:
        """Whole steps are taken, as a phase may use what an earlier one of its step has left."""
        phases: list[Phase] = []
        for spec in specs.of_stage(self.config, self.stage).phases():
            if spec.steps and spec.name not in {phase.name for phase in phases}:
                phases += method.phases(spec.steps[0])
        return phases

    def _update(self, phase: Phase, train_state: TrainState, batches: list[Batch]) -> None:
        self.tracker.phase = phase.name
        if len(batches) > 1:  # Each microbatch after the first meets gradients, so one of those is traced.
            called = next(iter(train_state.experts), "")
            for name, weight in train_state.weights.items():
                if name.startswith((called, "head.")):
                    weight.grad = torch.empty_like(weight)
                    self.tracker.charge([weight.grad], self._share)
        accumulate(phase, batches[:1])
        train_state.optimizer.clip()
        trained = train_state.weights.values()
        self.tracker.charge((weight.grad for weight in trained if weight.grad is not None), self._share)
        train_state.step(train_state.optimizer.config.lr)

    def _charge_train_state(self, train_state: TrainState) -> None:
        state = train_state.state()
        self.traced.checkpoint += bytes_of(state.values())
        gradients = bytes_of(train_state.weights.values()) / max(len(train_state.experts), 1)
        self.traced.gradients = max(self.traced.gradients, gradients)
        self.tracker.charge(state.values(), self._share)
        if self.on_gpu:
            self.tracker.charge(train_state.ema.values(), 0)
            self.traced.host += bytes_of(train_state.ema.values()) * self._share
        for weight in train_state.weights.values():
            weight.register_post_accumulate_grad_hook(lambda weight: self.tracker.charge([weight.grad], self._share))

    def _make_fake(self, transformer: nn.Module) -> None:
        """From meta tensors, which `Module.to` can move, to fake ones, which autocast sees."""
        for layer in transformer.modules():
            tables: list[dict[str, Any]] = [layer._parameters, layer._buffers, vars(layer)]
            for table in tables:
                for name, value in list(table.items()):
                    if isinstance(value, Tensor):
                        table[name] = self._fake_of(value)

    def _fake_of(self, meta: Tensor) -> Tensor:
        """A tensor that several roles share has one fake."""
        if meta not in self._fakes:
            fake = torch.empty(meta.shape, dtype=meta.dtype)
            if isinstance(meta, nn.Parameter):
                fake = nn.Parameter(fake, meta.requires_grad)
            self._fakes[meta] = fake
        return self._fakes[meta]

    def _shard(self, transformer: nn.Module) -> None:
        """FSDP holds whole: what lies outside the blocks, and its gradient; and four blocks' worth of buffers.

        Those are the block at work, the next one, the block's gradient, and the last gradient on its way out. All are
        counted at the weights' own size, which is an upper bound where they are gathered in bfloat16. A frozen base
        has no gradient, so it takes three: the block at work, and the next one as it arrives and as it is unpacked.
        """
        sharded = set(transformer.parameters())
        frozen: set[Tensor | None] = set()
        if self.config.model.lora_rank:
            large = [layer.weight for layer in self.base.large.values() if divides(layer.weight, self._shards)]
            frozen = {self._fakes.get(weight) for weight in large}
            self.tracker.charge(sharded & frozen, self._share)
            sharded = {weight for weight in sharded if weight.requires_grad}
        self.tracker.charge(sharded, self._share)
        frozen_values = max(
            sum(weight.numel() for weight in block.parameters() if weight in frozen)
            for block in self.family.blocks(transformer)
        )
        blocks = [bytes_of(sharded & set(block.parameters())) for block in self.family.blocks(transformer)]
        outside_blocks = bytes_of(sharded) - sum(blocks)
        self._gathered = max(
            self._gathered, 2 * outside_blocks + 4 * max(blocks) + 3 * frozen_values * self.loading.dtype.itemsize
        )

    def _offload(self, transformer: nn.Module) -> None:
        offload = self.config.offload
        if offload.to == "cpu" and not self.on_gpu:
            return
        self.tracker.charge(transformer.parameters(), 0)
        if offload.to == "cpu":
            self.traced.host += bytes_of(transformer.parameters())
        if offload.level == "leaf":
            group = max(bytes_of(layer.parameters(recurse=False)) for layer in transformer.modules())
        else:
            group = offload.blocks_per_group * bytes_of(longest_block_list(transformer)[0].parameters())
        # One group's bytes are on the device for as long as a call lasts.
        loaded: list[Tensor] = []
        transformer.register_forward_pre_hook(lambda *_: loaded.append(torch.empty(group, dtype=torch.uint8)))
        transformer.register_forward_hook(lambda *_: loaded.clear())

    def _copy_of_skeleton(self, dtype: torch.dtype) -> nn.Module:
        names = denoising_components(self.family)
        return experts.joined({name: weights.as_loaded(copy.deepcopy(self.skeleton), dtype) for name in names})

    def _attend(self, role: str) -> Attend:
        """All backends but the 4-bit one keep what PyTorch's fused attention keeps."""
        backends = self.config.attention
        key = "backend" if role == "student" else role
        name = getattr(backends, key) or backends.teacher
        if attention.check_name(name) == "ATTN_QAT_TRAIN":
            return partial(qat.attend, kernel="triton" if self.on_gpu else "torch")
        return external.through_diffusers("native")

    def _batch(self, size: int, index: int) -> Batch:
        """The microbatch of that index, with conditions at their largest."""
        shapes = self.shapes[0]
        conditions: list[Condition] = []
        for _ in range(size):
            conditions.append({name: torch.empty(shape) for name, shape in shapes.condition.items()})
        latents = torch.empty(size, *shapes.latent)
        return Batch(
            ids=[""] * size,
            geometry=self.config.video,
            shape=latents.shape,
            device=latents.device,
            conditions=conditions,
            negatives=conditions,
            draws=_ShortestRollout(0, "", 0, tuple(range(index * size, (index + 1) * size))),
            latents=latents,
            given_frames=shapes.given_frames,
        )
