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
    """How many neighbouring ranks work on the same samples: the degree of sequence parallelism."""
    given_frames: int = 0
    boundary: float | None = None

    def at(self, step: int) -> list[Batch]:
        """This rank's microbatches."""
        replica = self.world.rank // self.together
        replicas = self.world.size // self.together
        mine = range(replica, self.config.global_batch, replicas)
        size = self.config.micro_batch
        return [self._batch(step, tuple(mine[start : start + size])) for start in range(0, len(mine), size)]

    def rivals(self, count: int, batch: Batch, dropped: Sequence[bool]) -> list[list[Tensor]]:
        """For each sample, up to `count` other clips of its geometry and caption, or of any where that is dropped."""
        found = []
        for row, without_caption, chance in zip(batch.rows, dropped, batch.draws.uniform("rivals"), strict=True):
            bucket = self.store.bucket_of[row]
            group = bucket.rows if without_caption else self._rows_by_caption[bucket.latent, self.store.captions[row]]
            # Every subset must be equally likely, or the average would be biased.
            drawn = random.Random(chance).sample(group, min(count + 1, len(group)))
            others = [other for other in drawn if other != row][:count]
            found.append([self.normalise(self.store[other].latent.to(batch.device)) for other in others])
        return found

    @cached_property
    def _rows_by_caption(self) -> dict[tuple[tuple[int, ...], str], list[int]]:
        """By latent shape and caption."""
        rows = defaultdict(list)
        for row, caption in enumerate(self.store.captions):
            rows[self.store.bucket_of[row].latent, caption].append(row)
        return rows

    def _batch(self, step: int, samples: tuple[int, ...]) -> Batch:
        device = self.world.device
        draws = Draws(self.seed, self.stream, step, samples)
        # A step has one geometry on all ranks, and each geometry comes as often as it has rows.
        bucket = self.store.bucket_of[draws.shared_index("bucket", len(self.store.bucket_of))]
        numbers = tuple(self._row_number(bucket.rows, step, sample) for sample in samples)
        rows = [self.store[number] for number in numbers]
        latents = None
        if rows[0].latent.numel():  # A row of a prompt alone has an empty latent.
            latents = torch.stack([self.normalise(process.send(row.latent, device)) for row in rows])
        conditions: list[Condition] = [on_device(row.condition, device) for row in rows]
        channels, *grid = bucket.latent
        return Batch(
            ids=[row.id for row in rows],
            geometry=bucket.geometry,
            shape=(len(rows), *grid, channels),
            device=device,
            conditions=conditions,
            negatives=[{**condition, **self.negative_text} for condition in conditions],
            draws=draws,
            latents=latents,
            rows=numbers,
            given_frames=self.given_frames,
            boundary=self.boundary,
        )

    def _row_number(self, rows: Sequence[int], step: int, sample: int) -> int:
        epoch, place = divmod((step - 1) * self.config.global_batch + sample, len(rows))
        return rows[int(_order(self.seed, self.stream, epoch, len(rows))[place])]
