"""What a run takes besides its training steps: the encoders, validation and the evaluation, each with its VAE."""

import json
import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from workflows import models
from workflows.core.config.compose import with_settings
from workflows.core.config.schema import Config
from workflows.core.gpus import Speed
from workflows.evaluation import early_stopping, workload
from workflows.evaluation.workload import Workload
from workflows.models.protocol import TRANSFORMER, Architecture, Frozen
from workflows.runtime.offloading import is_offloaded
from workflows.training.cost import Cost, estimate

# diffusers' video VAEs decode tiles of this side, at this stride.
TILE, TILE_STRIDE = 256, 192
# An upper bound on the bytes that a call with no gradient holds, for each token and unit of the model's width.
SAMPLING_BYTES = 70
# Of a model that is offloaded, at most this share is on the device.
OFFLOADED_SHARE = 0.15
# The tensor cores work half as fast on float32.
FLOAT32_SLOWDOWN = 2


@cache
def _count_weights(family: str, architecture: str) -> int:
    with torch.device("meta"):
        transformer = models.family(family).new_transformer(json.loads(architecture))
    return sum(weight.numel() for weight in transformer.parameters())


@dataclass(frozen=True)
class Night:
    config: Config
    architecture: Architecture

    @cached_property
    def frozen(self) -> Frozen:
        return models.outline(self.config.model.family).frozen(self.architecture) or Frozen(0, 0, 0, 0)

    @cached_property
    def transformer_weights(self) -> int:
        """Of one expert, if there are two."""
        return _count_weights(self.config.model.family, json.dumps(self.architecture))

    def peaks(self, resident: int = 0) -> dict[str, int]:
        """Bytes on each GPU. `resident` are those that training holds between its steps."""
        config, size = self.config, self._size(self.config.model.dtype)
        shapes = models.outline(config.model.family).shapes(self.architecture, config.video)
        # Two experts take turns where they must. A sampler keeps its transformer while the VAE decodes.
        transformer = self._on_device(TRANSFORMER, self.transformer_weights * size)
        call = SAMPLING_BYTES * shapes.tokens * shapes.width * size // torch.bfloat16.itemsize
        vae = self._on_device("vae", self.frozen.vae_weights * self._size(config.model.vae_dtype))
        found = {
            "encoding": self._on_device("text_encoder", self.frozen.encoder_weights * size),
            "sampling": transformer + vae + call,
            "decoding": transformer + vae + self._decoding(),
        }
        if resident and config.validation.every:
            found["validation"] = resident + vae + self._decoding()
        return found

    def hours(
        self, speed: Speed, trained: Collection[str], evaluation: Workload | None, prompts: int
    ) -> dict[str, float]:
        """Of the whole run, the `trained` stages included."""
        config, ranks = self.config, self.config.distributed.nproc
        outline = models.outline(config.model.family)
        call = sum(outline.flops(self.architecture, outline.shapes(self.architecture, config.video)))
        calls, decodes = self._validation(trained)
        by_rank = {
            "encoding": 2 * self.frozen.encoder_weights * outline.text_limit * prompts / ranks,
            "validation": calls * call + decodes * self._decoding_flops(),
        }
        if evaluation:
            at_work = evaluation.compared / math.ceil(evaluation.compared / ranks)
            by_rank["evaluation"] = (evaluation.calls * call + evaluation.drawn * self._decoding_flops()) / at_work
        hours = {stage: estimate(config, self.architecture, stage).hours(speed, ranks) for stage in trained}
        return hours | {name: Cost(flops, 0).hours(speed, 1) for name, flops in by_rank.items()}

    def _validation(self, trained: Collection[str]) -> tuple[float, int]:
        """The model calls and the decoded clips that a rank goes through."""
        config, wanted = self.config, self.config.validation
        if not wanted.every:
            return 0, 0
        slow = workload.teacher_calls(config.evaluation.teacher_steps, config.evaluation.teacher_guidance[0])
        fast = config.method.student_steps
        times = {stage: math.ceil(getattr(config, stage).steps / wanted.every) for stage in trained}
        calls, decodes = times.get("stage1", 0) * slow + times.get("stage2", 0) * fast, sum(times.values())
        if "stage2" in trained and early_stopping.is_on(config):
            share = math.ceil(wanted.prompts * wanted.seeds / config.distributed.replicas)
            sets = times["stage2"] + 2  # The teacher's and the start's are drawn once.
            calls += share * (slow + (sets - 1) * fast + sets * workload.CALLS_OF_A_CORRECTION)
            decodes += share * sets
        return calls / config.distributed.sequence_parallel, decodes

    def _decoding(self) -> int:
        video, model = self.config.video, self.config.model
        pixels = video.height * video.width
        at_once = min(video.height, TILE) * min(video.width, TILE) if model.vae_tiling else pixels
        # The frames are held as they come, joined, and once more as they are turned into a video.
        frames = 3 * 3 * pixels * video.num_frames if self.frozen.decoding_values else 0
        return (self.frozen.decoding_values * at_once + frames) * self._size(model.vae_dtype)

    def _decoding_flops(self) -> float:
        video, model = self.config.video, self.config.model
        flops = self.frozen.decoding_flops * video.height * video.width * video.num_frames
        overlap = (TILE / TILE_STRIDE) ** 2 if model.vae_tiling else 1
        return flops * overlap * (FLOAT32_SLOWDOWN if model.vae_dtype == "float32" else 1)

    def _on_device(self, component: str, count: int) -> int:
        return round(count * OFFLOADED_SHARE) if is_offloaded(self.config.offload, component) else count

    @staticmethod
    def _size(dtype: str) -> int:
        return int(getattr(torch, dtype).itemsize)


def savings(
    config: Config, architecture: Architecture, room: float, resident: int, fixed: Collection[str]
) -> dict[str, Any]:
    """The keys that tile or offload what would not fit in `room` bytes otherwise. Those in `fixed` are left alone."""
    keys: dict[str, Any] = {}

    def is_over(*parts: str) -> bool:
        peaks = Night(with_settings(config, keys), architecture).peaks(resident)
        return any(peaks.get(part, 0) > room for part in parts)

    if "model.vae_tiling" not in fixed and not config.model.vae_tiling and is_over("decoding", "validation"):
        keys["model.vae_tiling"] = True
    for component, parts in {"text_encoder": ["encoding"], TRANSFORMER: ["sampling", "decoding"]}.items():
        if "offload.components" not in fixed and is_over(*parts) and not is_offloaded(config.offload, component):
            keys["offload.components"] = [*keys.get("offload.components", config.offload.components), component]
    return keys
