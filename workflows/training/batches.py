"""Which rows a rank trains on at a step. The step is the whole data position."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from workflows.core.config.schema import StageConfig
from workflows.datasets.encoded import PromptRows
from workflows.datasets.store import Store
from workflows.methods.draws import Draws, generator
from workflows.methods.protocol import Batch
from workflows.models.protocol import Condition
from workflows.runtime import process
from workflows.runtime.world import World


@lru_cache(maxsize=64)
def _order(seed: int, stream: str, epoch: int, rows: int) -> Tensor:
    return torch.randperm(rows, generator=generator(seed, stream, "epoch", epoch))


def on_device(condition: Condition, device: torch.device) -> dict[str, Tensor]:
    return {key: process.send(tensor, device) for key, tensor in condition.items()}


@dataclass
class Batches:
    """Epochs follow each other with no gap, so a dataset smaller than the batch is repeated."""

    store: Store | PromptRows
    normalise: Callable[[Tensor], Tensor]
    negative_text: Condition
    config: StageConfig
    seed: int
    stream: str
    world: World
    together: int = 1
    """Neighbouring ranks that work on the same samples."""
    given_frames: int = 0

    def at(self, step: int) -> list[Batch]:
        mine = range(self.world.rank // self.together, self.config.global_batch, self.world.size // self.together)
        size = self.config.micro_batch
        return [self._batch(step, tuple(mine[start : start + size])) for start in range(0, len(mine), size)]

    def rivals(self, count: int, batch: Batch, dropped: Sequence[bool]) -> list[list[Tensor]]:
        """For each sample, up to `count` other clips of its geometry and caption, or of any where that is dropped."""
        found = []
        for row, without_caption, chance in zip(batch.rows, dropped, batch.draws.uniform("rivals"), strict=True):
            bucket = self.store.bucket_of[row]
            group = bucket.rows if without_caption else self._alike[bucket.latent, self.store.captions[row]]
            # Every subset must be equally likely, or the average would be biased.
            drawn = random.Random(chance).sample(group, min(count + 1, len(group)))
            others = [other for other in drawn if other != row][:count]
            found.append([self.normalise(self.store[other].latent.to(batch.device)) for other in others])
        return found

    @cached_property
    def _alike(self) -> dict[tuple[tuple[int, ...], str], list[int]]:
        rows = defaultdict(list)
        for row, caption in enumerate(self.store.captions):
            rows[self.store.bucket_of[row].latent, caption].append(row)
        return rows

    def _batch(self, step: int, samples: tuple[int, ...]) -> Batch:
        draws, device = Draws(self.seed, self.stream, step, samples), self.world.device
        # A step has one geometry on all ranks, and each geometry comes as often as it has rows.
        bucket = self.store.bucket_of[draws.shared_index("bucket", len(self.store.bucket_of))]
        count = len(bucket.rows)
        places = [divmod((step - 1) * self.config.global_batch + sample, count) for sample in samples]
        numbers = tuple(bucket.rows[_order(self.seed, self.stream, epoch, count)[place]] for epoch, place in places)
        rows = [self.store[number] for number in numbers]
        has_clips, (channels, *grid) = rows[0].latent.numel(), bucket.latent
        latents = torch.stack([self.normalise(process.send(row.latent, device)) for row in rows]) if has_clips else None
        conditions: list[Condition] = [on_device(row.condition, device) for row in rows]
        negatives: list[Condition] = [{**condition, **self.negative_text} for condition in conditions]
        ids, shape = [row.id for row in rows], (len(rows), *grid, channels)
        return Batch(
            ids, bucket.geometry, shape, device, conditions, negatives, draws, latents, numbers, self.given_frames
        )
