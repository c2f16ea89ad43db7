"""The other clips that could have given a sample's noisy latent, for stage 1's averaged target."""

import random
from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from workflows.datasets.store import Store
from workflows.methods.method import Batch
from workflows.training.batches import scaled_latent


class RivalClips:
    def __init__(self, store: Store, latent_scale: float, count: int) -> None:
        self.store, self.latent_scale, self.count = store, latent_scale, count
        self.rows_of: dict[str, list[int]] = defaultdict(list)
        for row, caption in enumerate(store.captions):
            self.rows_of[caption].append(row)

    def __call__(self, batch: Batch, dropped: Sequence[bool]) -> list[list[Tensor]]:
        """For each sample, up to `count` other clips of its caption; where that is dropped, of the whole dataset."""
        found, device = [], batch.latents.device
        for row, without_caption, chance in zip(batch.rows, dropped, batch.draws.uniform("rivals"), strict=True):
            group = range(len(self.store)) if without_caption else self.rows_of[self.store.captions[row]]
            # Every subset must be equally likely, or the average would be biased.
            drawn = random.Random(chance).sample(group, min(self.count + 1, len(group)))
            others = [other for other in drawn if other != row][: self.count]
            found.append([scaled_latent(self.store[other], self.latent_scale, device) for other in others])
        return found
