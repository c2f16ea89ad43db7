"""The studies on real grounds: their measures, and the published model's wrapper on a tiny UNet."""

import numpy as np
import pytest
import torch
from diffusers import DDIMScheduler, DDPMScheduler, UNet2DModel

from tests.benchmarks import kid, ranking
from tests.benchmarks.cifar import __main__ as cifar
from tests.benchmarks.cifar import model, sets, training
from workflows.methods.draws import Draws
from workflows.methods.flow import to_clean

CPU = torch.device("cpu")


def normal(seed, count=256, shift=0.0):
    return np.random.default_rng(seed).normal(shift, size=(count, 4))


def test_kid_has_its_closed_form_value():
    # Within each set the kernel is (1 + 1)^3 and (4 + 1)^3, and across them (2 + 1)^3.
    assert kid.kid(np.ones((3, 2)), 2 * np.ones((3, 2))) == pytest.approx(8 + 125 - 2 * 27)


def test_the_error_of_kid_is_its_spread_over_draws():
    estimates = [kid.estimate(kid.kid, normal(seed, 64, 0.7), normal(100 + seed, 64)) for seed in range(40)]
    spread = np.std([each.value for each in estimates])
    assert np.mean([each.error for each in estimates]) == pytest.approx(spread, rel=0.3)


def test_a_lost_mode_costs_recall_and_no_precision():
    theirs = np.concatenate([normal(0), normal(1, shift=20)])
    assert kid.precision(normal(2), theirs) > 0.9
    assert kid.recall(normal(2), theirs) == pytest.approx(0.48, abs=0.03)


def test_only_a_clear_order_can_be_reversed():
    kids = {
        name: [kid.estimate(kid.kid, normal(seed, shift=shift), normal(9))]
        for seed, (name, shift) in enumerate({"near": 0.0, "also near": 0.0, "far": 1.0}.items())
    }
    clear, reversed_ = ranking.disagreements({"near": 0, "also near": -2, "far": -1}, kids)
    assert (clear, reversed_) == ([("near", "far"), ("also near", "far")], [("also near", "far")])


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(model, "HAS_BFLOAT16", False)
    torch.manual_seed(0)
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "add_attention": False}
    UNet2DModel(32, block_out_channels=[4], layers_per_block=1, norm_num_groups=2, **blocks).save_pretrained(tmp_path)
    DDPMScheduler().save_pretrained(tmp_path)
    return tmp_path


def test_an_euler_step_of_the_wrapper_is_diffusers_ddim_step(source):
    flow = model.Flow(source, CPU)
    ddim = DDIMScheduler.from_pretrained(source, clip_sample=False)
    ddim.set_timesteps(10)
    high, low = (flow.ratios[timestep] / (1 + flow.ratios[timestep]) for timestep in (500, 400))
    unit = Draws(0, "test", 0, (0,)).normal("x", torch.zeros(1, *model.FRAME))
    expected = ddim.step(flow.noise(unit, 500), 500, unit)

    noisy = unit * torch.hypot(high, 1 - high)
    velocity = flow(noisy, high[None])
    stepped = (noisy - (high - low) * velocity) / torch.hypot(low, 1 - low)
    torch.testing.assert_close(stepped, expected.prev_sample, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(
        to_clean(noisy, velocity, high[None]), expected.pred_original_sample, atol=1e-4, rtol=1e-4
    )


def test_the_study_goes_on_where_it_stopped(source, tmp_path, monkeypatch):
    def pixels_for_features(pictures):
        return dict.fromkeys(("dino", "resnet"), pictures[:, ::16, ::16].reshape(len(pictures), -1) / 255 + 1)

    monkeypatch.setattr(sets, "Features", lambda device: pixels_for_features)
    monkeypatch.setattr(model, "TEACHER_CALLS", 3)
    brief = "stage2.steps=3 stage2.student.lr=1e-2 method.regression_steps=1"
    variants = [brief, f"{brief} seed=1"]
    arguments = (tmp_path / "study", variants, 32, CPU, source)
    cifar.study(*arguments)
    first = (tmp_path / "study/results.md").read_text()
    assert "below that of" in first and len({path.read_bytes() for path in tmp_path.glob("study/*.png")}) == 6

    monkeypatch.setattr(model.Flow, "noise", None)
    cifar.study(*arguments)
    assert (tmp_path / "study/results.md").read_text() == first


def test_the_student_is_not_the_teacher(source, tmp_path):
    student, _ = training.train(
        training.configure("stage2.steps=1", "stage2.student.lr=1e-2"), source, tmp_path / "x", CPU
    )
    assert not torch.equal(student.unet.conv_in.weight, model.Flow(source, CPU).unet.conv_in.weight)
