"""One update of each role, by the code that trains, on tensors that have shapes and no data.

The fake tensors are the CPU's, whose fused attention keeps what a GPU's keeps. Sharding and offloading move real
bytes, so they are not run: the ledger is told which share of each tensor stays on the device.
"""

import copy
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes

from workflows import models
from workflows.core.config.compose import with_settings
from workflows.core.config.schema import Config
from workflows.methods.draws import Draws
from workflows.methods.protocol import Batch
from workflows.models import weights
from workflows.models.protocol import Condition, Denoiser, Shapes
from workflows.runtime import attention, offloading
from workflows.runtime.attention import external, qat
from workflows.runtime.attention.external import Attend
from workflows.runtime.sequence import Split
from workflows.training.loop import accumulate
from workflows.training.memory.tracker import MemoryTracker
from workflows.training.roles import Roles
from workflows.training.train_state import TrainState

META = torch.device("meta")


@dataclass
class Tally:
    """Bytes, for one rank but for `checkpoint`."""

    peaks: dict[Hashable, float] = field(default_factory=dict)
    resident: float = 0
    host: float = 0
    checkpoint: float = 0
    gradients: float = 0


def stack_of(transformer: nn.Module) -> nn.ModuleList:
    """The longest list of blocks."""
    return max((each for each in transformer.modules() if isinstance(each, nn.ModuleList)), key=len)


def bytes_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class _FirstExit(Draws):
    """The rollout's length changes its time and not its peak, and the shortest is the quickest to trace."""

    def shared_index(self, purpose: str, count: int) -> int:
        return 0


class DryRun(Roles):
    def __init__(self, config: Config, skeleton: Any, shapes: Shapes) -> None:
        """`skeleton` is the transformer with its weights on the meta device."""
        brief = {"method.regression_substeps": 1, "method.student_steps": min(config.method.student_steps, 2)}
        config = with_settings(config, brief | {"model.compile": False})
        loading = replace(offloading.Loading.of(config, META, Path()), place=lambda *_: None)
        super().__init__(
            config, models.family(config.model.family), [shapes], self._load, lambda *_: None, self._attend, loading
        )
        self.split = Split(config.distributed.sequence_parallel)
        self.skeleton, self.on_gpu = skeleton, config.device != "cpu"
        self._share = 1 / (config.distributed.shard_size or config.distributed.nproc)
        self.tracker, self.tally = MemoryTracker(), Tally()
        self.fakes: dict[Tensor, Tensor] = {}
        self.gathered = 0

    def run(self, name: str) -> Tally:
        stage, warm_up = getattr(self.config, name), self.config.method.regression_steps
        steps = (
            [1] if name == "stage1" else [*[1] * bool(warm_up), warm_up + self.config.method.generator_update_interval]
        )
        with torch.enable_grad(), FakeTensorMode(), self.tracker:
            method, train_states = self.build(name)
            for train_state in train_states.values():
                self._place(train_state)
            count = stage.global_batch // (self.config.distributed.replicas * stage.micro_batch)
            batches = [self._batch(stage.micro_batch, index) for index in range(count)]
            self.tally.resident = self.tracker.live
            for phase in (phase for step in steps for phase in method.phases(step)):
                self.tracker.phase, train_state = phase.name, train_states[phase.role]
                # The second microbatch meets the first one's gradients, and each later one meets the same.
                accumulate(phase, batches[:2])
                train_state.optimizer.clip()
                self.tracker.charge([w.grad for w in train_state.weights.values() if w.grad is not None], self._share)
                train_state.step(train_state.optimizer.config.lr)
        self.tally.peaks = {kind: live + self.gathered for kind, live in self.tracker.peaks.items()}
        return self.tally

    def role(self, name: str, learns: bool, watched: bool = False) -> Denoiser:
        with _disable_current_modes(), META:
            denoiser = super().role(name, learns)
        self._materialise(self.roles[name].transformer, not learns and offloading.offloads_teacher(self.config))
        return denoiser

    def head(self, name: str, build: Callable[[], nn.Module]) -> nn.Module:
        return build()

    def _place(self, train_state: TrainState) -> None:
        state = train_state.state()
        self.tally.checkpoint += bytes_of(state.values())
        self.tally.gradients = max(self.tally.gradients, bytes_of(train_state.weights.values()))
        self.tracker.charge(state.values(), self._share)
        if self.on_gpu:
            self.tracker.charge(train_state.ema.values(), 0)
            self.tally.host += bytes_of(train_state.ema.values()) * self._share
        for weight in train_state.weights.values():
            weight.register_post_accumulate_grad_hook(lambda weight: self.tracker.charge([weight.grad], self._share))

    def _materialise(self, transformer: nn.Module, offloaded: bool) -> None:
        """From meta tensors, which `Module.to` can move, to fake ones, which autocast sees. Shared ones stay shared."""
        for layer in transformer.modules():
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
            self._offload(transformer)
        elif self.config.distributed.nproc > 1:
            self._shard(transformer)

    def _shard(self, transformer: nn.Module) -> None:
        """FSDP holds whole: what lies outside the blocks, and its gradient; and four blocks' worth of buffers.

        Those are the block at work, the next one, the block's gradient, and the last gradient on its way out. All are
        counted at the weights' own size, which is an upper bound where they are gathered in bfloat16.
        """
        split = {
            weight for weight in transformer.parameters() if weight.requires_grad or not self.config.model.lora_rank
        }
        self.tracker.charge(split, self._share)
        blocks = [bytes_of(split & set(block.parameters())) for block in self.family.blocks(transformer)]
        self.gathered = max(self.gathered, 2 * (bytes_of(split) - sum(blocks)) + 4 * max(blocks))

    def _offload(self, transformer: nn.Module) -> None:
        offload = self.config.offload
        if offload.to == "cpu" and not self.on_gpu:
            return
        self.tracker.charge(transformer.parameters(), 0)
        self.tally.host += bytes_of(transformer.parameters()) if offload.to == "cpu" else 0
        if offload.level == "leaf":
            group = max(bytes_of(layer.parameters(recurse=False)) for layer in transformer.modules())
        else:
            group = offload.blocks_per_group * bytes_of(stack_of(transformer)[0].parameters())
        loaded: list[Tensor] = []
        transformer.register_forward_pre_hook(lambda *_: loaded.append(torch.empty(group, dtype=torch.uint8)))
        transformer.register_forward_hook(lambda *_: loaded.clear())

    def _load(self, dtype: torch.dtype) -> nn.Module:
        return weights.as_loaded(copy.deepcopy(self.skeleton), dtype)

    def _attend(self, role: str) -> Attend:
        """Every other backend keeps what PyTorch's fused attention keeps."""
        name = getattr(self.config.attention, "backend" if role == "student" else role)
        name = name or self.config.attention.teacher
        if attention.check_name(name) == "ATTN_QAT_TRAIN":
            return partial(qat.attend, kernel="triton" if self.on_gpu else "torch")
        return external.through_diffusers("native")

    def _batch(self, size: int, index: int) -> Batch:
        shapes, draws = self.shapes[0], _FirstExit(0, "", 0, tuple(range(index * size, (index + 1) * size)))
        longest: list[Condition] = [{k: torch.empty(s) for k, s in shapes.condition.items()} for _ in range(size)]
        clips = torch.empty(size, *shapes.latent)
        batch = Batch([""] * size, self.config.video, clips.shape, clips.device, longest, longest, draws, clips)
        return replace(batch, given_frames=shapes.given_frames)
