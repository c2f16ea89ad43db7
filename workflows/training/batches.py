"""Which rows a rank trains on at a step. The step is the whole data position."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from workflows.config.schema import StageConfig
from workflows.datasets.store import Store
from workflows.methods.draws import Draws, generator
from workflows.methods.method import Batch
from workflows.runtime.world import World


@lru_cache(maxsize=2)
def _order(seed: int, stream: str, epoch: int, rows: int) -> list[int]:
    return torch.randperm(rows, generator=generator(seed, stream, "epoch", epoch)).tolist()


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
        rows = [self.store[_order(self.seed, self.stream, epoch, count)[place]] for epoch, place in places]
        return Batch(
            ids=[row.id for row in rows],
            latents=torch.stack([row.latent.permute(1, 2, 3, 0) for row in rows]).to(device) * self.latent_scale,
            texts=[row.text.to(device) for row in rows],
            draws=Draws(self.seed, self.stream, step, samples),
        )
