from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from tests.workflows.methods.test_dmd2 import NO_CAPTION, batch
from workflows.core.config.compose import compose
from workflows.methods.finetune import Finetune
from workflows.methods.flow import per_sample
from workflows.methods.from_scratch import FromScratch, towards_average, widened

CONFIG = compose(["+recipe=kandinsky5", "scale=full"]).config.stage1


def aided(config, model, **aids):
    return FromScratch(config, SimpleNamespace(with_features=lambda *given: (model(*given), None)), **aids)


def test_the_true_velocity_has_no_loss():
    def knows_the_clip_is_zero(noisy, sigma, texts):
        return noisy / per_sample(sigma, noisy)

    assert Finetune(CONFIG, knows_the_clip_is_zero).loss(batch(1), 1).total.max() < 1e-10


def test_dropout_and_sigmas_have_the_shares_asked_for():
    seen = {}

    def model(noisy, sigma, texts):
        seen.update(sigma=sigma, dropped=[text is NO_CAPTION for text in texts])
        return noisy

    aided(replace(CONFIG, caption_dropout=0.2, pure_noise_share=0.1), model).loss(batch(1, 4000, 1), 1)
    assert sum(seen["dropped"]) / 4000 == pytest.approx(0.2, abs=0.02)
    assert (seen["sigma"] == 1).float().mean().item() == pytest.approx(0.1, abs=0.02)
    assert seen["sigma"][seen["sigma"] < 1].median().item() == pytest.approx(5 / 6, abs=0.01)


def test_the_spread_multiplies_the_logit_of_the_sigmas():
    assert [widened(level, 2.0) for level in (0.0, 0.25, 0.5, 1.0)] == pytest.approx([0, 0.1, 0.5, 1])
    seen = []

    def model(noisy, sigma, texts):
        seen.append(sigma)
        return noisy

    aided(replace(CONFIG, shift=1.0, spread=2.0), model).loss(batch(1, 4000, 1), 1)
    assert (seen[0] < 0.1).float().mean().item() == pytest.approx(0.25, abs=0.02)


def test_with_rivals_the_exact_velocity_of_two_clips_has_no_loss():
    # For clips of all +1 and all -1, E[x0 | x] = tanh((1 - sigma) sum(x) / sigma^2).
    def exact(noisy, sigma, texts):
        s = per_sample(sigma, noisy)
        return (noisy - torch.tanh((1 - s) * noisy.sum(1, keepdim=True) / s**2)) / s

    ones = replace(batch(1, 200, 4), latents=torch.ones(200, 4))
    averaged = aided(CONFIG, exact, rivals=lambda _, dropped: [[-torch.ones(4)]] * len(dropped))
    assert averaged.loss(ones, 1).total.max() < 1e-8
    assert Finetune(CONFIG, exact).loss(ones, 1).total.mean() > 0.3


@pytest.mark.parametrize(("sigma", "expected"), [(1.0, 3.0), (1e-9, 0.0)])
def test_pure_noise_weighs_all_clips_alike_and_a_clean_latent_only_its_own(sigma, expected):
    clean, noise = torch.full((4,), 3.0), torch.ones(4)
    moved = towards_average(clean, noise, torch.tensor(sigma), [torch.zeros(4), -clean])
    assert moved.tolist() == pytest.approx([expected] * 4)
