from dataclasses import replace

import pytest
import torch

from tests.workflows.methods.test_dmd2 import TEXT, batch
from workflows.config.compose import compose
from workflows.methods.finetune import Finetune
from workflows.methods.flow import per_sample

CONFIG = compose(["+recipe=kandinsky5", "scale=full"]).stage1


def test_the_true_velocity_has_no_loss():
    def knows_the_clip_is_zero(noisy, sigma, texts):
        return noisy / per_sample(sigma, noisy)

    assert Finetune(CONFIG, knows_the_clip_is_zero, TEXT).loss(batch(1), 1).total.max() < 1e-10


def test_dropout_and_sigmas_have_the_shares_asked_for():
    no_caption, seen = torch.ones(1), {}

    def model(noisy, sigma, texts):
        seen.update(sigma=sigma, dropped=[text is no_caption for text in texts])
        return noisy

    Finetune(replace(CONFIG, caption_dropout=0.2, pure_noise_share=0.1), model, no_caption).loss(batch(1, 4000, 1), 1)
    assert sum(seen["dropped"]) / 4000 == pytest.approx(0.2, abs=0.02)
    assert (seen["sigma"] == 1).float().mean().item() == pytest.approx(0.1, abs=0.02)
    assert seen["sigma"][seen["sigma"] < 1].median().item() == pytest.approx(5 / 6, abs=0.01)
