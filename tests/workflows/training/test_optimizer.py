from dataclasses import replace

import pytest
import torch
from torch import nn

from workflows.core.config.schema import OptimizerConfig
from workflows.training.optimizer import Optimizer, learning_rate
from workflows.training.train_state import TrainState

ADAMW = OptimizerConfig("adamw", 1e-2, [0.9, 0.99], 0.1, 1e9, "constant", 0)


def trained_beside(config, peer, shape=(24, 40)):
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(shape, generator=generator)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    optimizer, reference = Optimizer(config, {"w": ours}, [ours]), peer([theirs])
    for _ in range(5):
        theirs.grad = torch.randn(shape, generator=generator)
        ours.grad = theirs.grad.clone()
        optimizer.step(config.lr)
        reference.step()
    return optimizer, ours.detach() - start, theirs.detach() - start


@pytest.mark.parametrize("beta1", [0.9, 0.0])
def test_adamw_is_torchs_and_keeps_no_first_moment_at_beta1_0(beta1):
    config = replace(ADAMW, betas=[beta1, 0.99])
    optimizer, ours, theirs = trained_beside(
        config, lambda p: torch.optim.AdamW(p, 1e-2, (beta1, 0.99), weight_decay=0.1)
    )
    torch.testing.assert_close(ours, theirs)
    assert ("first.w" in optimizer.state()) == (beta1 > 0)


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_is_torchs_up_to_its_bfloat16(shape):
    def peer(parameters):
        return torch.optim.Muon(parameters, 1e-2, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")

    _, ours, theirs = trained_beside(replace(ADAMW, name="muon"), peer, shape)
    assert (ours - theirs).norm() / theirs.norm() < 0.03


def test_clipping_reports_the_norm_before_it():
    weight = nn.Parameter(torch.zeros(2))
    weight.grad = torch.tensor([3.0, 4.0])
    assert Optimizer(replace(ADAMW, clip_norm=1.0), {"w": weight}, []).clip().item() == 5
    torch.testing.assert_close(weight.grad, torch.tensor([0.6, 0.8]))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.1, 1, 1, 1]), ("linear", [0.1, 1, 5 / 6, 1 / 60]), ("cosine", [0.1, 0.9045, 0.5, 0.00025])],
)
def test_schedules(schedule, rates):
    config = replace(ADAMW, lr=1.0, schedule=schedule, warmup_steps=10)
    assert [learning_rate(config, step, 100) for step in (1, 21, 51, 100)] == pytest.approx(rates, abs=1e-4)


def test_the_average_follows_the_weights():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    train_state = TrainState(layer, None, replace(ADAMW, weight_decay=0.0), [], ema_decay=0.75)
    layer.weight.grad = -torch.ones(1, 1)
    train_state.step(1.0)
    assert (layer.weight.item(), train_state.ema["weight"].item()) == pytest.approx((1.0, 0.25))
    assert layer.weight.grad is None
