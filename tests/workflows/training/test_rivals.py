from collections import Counter

import pytest
import torch

from tests.workflows.rig import Rows
from workflows.datasets.store import Row
from workflows.methods.draws import Draws
from workflows.methods.protocol import Batch
from workflows.training.batches import Batches

SCALE = 0.5
NUMBERED = Rows([Row("x", caption, torch.full((1, 1, 1, 1), float(row)), {}) for row, caption in enumerate("abbbbc")])


def rivals_of(row, count, dropped=False, samples=(0,)):
    size, draws = len(samples), Draws(0, "test", 1, tuple(samples))
    batch = Batch(["x"] * size, None, (), torch.device("cpu"), [], [], draws, rows=(row,) * size)
    batches = Batches(NUMBERED, lambda latent: latent * SCALE, {}, None, 0, "test", None)
    found = batches.rivals(count, batch, [dropped] * size)
    return [tuple(sorted(latent.item() / SCALE for latent in each)) for each in found]


@pytest.mark.parametrize(
    ("row", "dropped", "expected"), [(0, False, ()), (2, False, (1, 3, 4)), (0, True, (1, 2, 3, 4, 5))]
)
def test_rivals_share_the_caption_unless_it_is_dropped(row, dropped, expected):
    assert rivals_of(row, 9, dropped) == [expected]


def test_every_subset_is_equally_likely():
    counts = Counter(rivals_of(2, 2, samples=range(1500)))
    assert counts == pytest.approx({(1, 3): 500, (1, 4): 500, (3, 4): 500}, abs=60)


def test_the_split_of_a_batch_does_not_change_them():
    assert rivals_of(2, 1, samples=range(8))[4:] == rivals_of(2, 1, samples=range(4, 8))
