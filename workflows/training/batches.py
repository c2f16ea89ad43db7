"""Which rows a rank trains on at a step. The step is the whole data position."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from workflows.config.schema import StageConfig
from workflows.datasets.store import Row, Store
from workflows.methods.draws import Draws, generator
from workflows.methods.method import Batch
from workflows.runtime.world import World


@lru_cache(maxsize=2)
def _order(seed: int, stream: str, epoch: int, rows: int) -> list[int]:
    return torch.randperm(rows, generator=generator(seed, stream, "epoch", epoch)).tolist()


def scaled_latent(row: Row, scale: float, device: torch.device) -> Tensor:
    """[T, H, W, C], as the transformer takes it."""
    return row.latent.permute(1, 2, 3, 0).to(device) * scale


@dataclass
class Batches:
    """Epochs follow each other with no gap, so a dataset smaller than the batch is repeated."""

    store: Store
    latent_scale: float
    config: StageConfig
    seed: int
    stream: str
    world: World

    def at(self, step: int) -> list[Batch]:
        mine = range(self.world.rank, self.config.global_batch, self.world.size)
        size = self.config.micro_batch
        return [self._batch(step, tuple(mine[start : start + size])) for start in range(0, len(mine), size)]

    def _batch(self, step: int, samples: tuple[int, ...]) -> Batch:
        count, device = len(self.store), self.world.device
        places = [divmod((step - 1) * self.config.global_batch + sample, count) for sample in samples]
        numbers = tuple(_order(self.seed, self.stream, epoch, count)[place] for epoch, place in places)
        rows = [self.store[number] for number in numbers]
        return Batch(
            ids=[row.id for row in rows],
            latents=torch.stack([scaled_latent(row, self.latent_scale, device) for row in rows]),
            texts=[row.text.to(device) for row in rows],
            draws=Draws(self.seed, self.stream, step, samples),
            rows=numbers,
        )
