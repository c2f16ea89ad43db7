"""Whether the student was trained: with no golden, and against the signature of a nightly one."""

import json
import shutil
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.workflows import tiny
from tests.workflows.faults import FAULTS
from workflows.core.errors import Refusal
from workflows.evaluation import signature
from workflows.training.optimizer import Optimizer

LONG = {"seed": 0, "stage1.steps": 2000, "stage2.steps": 450}
SHORT = {"seed": 0, "stage1.steps": 3, "stage2.steps": 3}


@pytest.fixture
def signed(tmp_path):
    torch.manual_seed(0)
    start, *directions = torch.randn(3, 100, 77)

    def sign(first, second=0.0, draws=SHORT, loss=1.0):
        moved = start + first * directions[0] + second * directions[1]
        for name, weight in (("teacher", start), ("student", moved)):
            file = tmp_path / name / "transformer" / "diffusion_pytorch_model.safetensors"
            file.parent.mkdir(parents=True, exist_ok=True)
            save_file({"matrix": weight, "bias": torch.full((4,), 1000.0)}, file)
        return signature.sign(tmp_path / "teacher", tmp_path / "student", [{"student/loss": loss}] * 3, draws)

    return sign


def failed(ours, golden):
    return [check.name for check in signature.checks(ours, golden, 1e-4) if not check.passed]


def test_the_signature_holds_the_size_and_the_angle_of_the_change(signed):
    one, other = signed(0.01), signed(0.006, 0.008)
    assert (one["size"], other["size"]) == pytest.approx((0.01, 0.01), rel=0.03)
    assert np.dot(one["direction"], other["direction"]) == pytest.approx(0.6, abs=0.12)


def test_a_short_run_must_match_closely_and_a_long_one_in_size(signed):
    short, long = signed(0.01), signed(0.01, draws=LONG)
    assert failed(signed(0, 0.01), short) == ["change_direction"]
    assert failed(signed(0.02, loss=2), short) == ["change_size", "student/loss"]
    assert failed(signed(0, 0.02, LONG, loss=2), long) == []
    assert failed(signed(0, 0.01, SHORT | {"seed": 1}, loss=9), short) == []
    assert failed(signed(0.001, draws=LONG, loss=9), long) == ["change_size", "student/loss"]
    assert failed(signed(1e-6), None) == ["moved"]


@pytest.mark.parametrize("damage", [{"size": "x"}, {"curves": 3}, {"direction": [1, 2]}, {"version": 2}])
def test_a_damaged_or_later_signature_is_refused(signed, damage):
    assert signature.of_golden({"training": signed(0.01)}, "g.mp4")
    with pytest.raises(Refusal, match="training signature"):
        signature.of_golden({"training": signed(0.01) | damage}, "g.mp4")


@pytest.mark.slow
def test_a_student_that_hardly_moved_fails_with_no_golden_and_is_not_recorded(tiny_base, trained_run, tmp_path):
    root, golden = shutil.copytree(trained_run, tmp_path / "run"), tmp_path / "golden.mp4"
    keys = (*tiny.TRAINED, "stage2.steps=2", "stage2.student.lr=1e-8", "export.weights=student")
    assert tiny.run("distill", tiny_base, root, *keys).status == 0
    outcome = tiny.run("e2e", tiny_base, root, *keys, "resume=true")
    assert (outcome.status, outcome.summary["proves"]) == (1, ["sound"])
    assert "Trained: NO. The student hardly differs from its teacher" in outcome.out.splitlines()[-3]
    assert 'name="trained">\n      <failure' in (root / "junit.xml").read_text()
    recording = ("resume=true", "oracle.write_reference=true", f"oracle.reference={golden}")
    assert (tiny.run("e2e", tiny_base, root, *keys, *recording).status, golden.exists()) == (1, False)


def last_bit_noise():
    real, generator = Optimizer.clip, torch.Generator().manual_seed(0)

    def clip(optimizer):
        """Flips the last of bfloat16's bits, in which the gradients were computed, of one value in a hundred."""
        for gradient in (weight.grad for weight in optimizer.weights.values() if weight.grad is not None):
            gradient.view(torch.int32).bitwise_xor_((torch.rand(gradient.shape, generator=generator) < 0.01) << 16)
        return real(optimizer)

    return mock.patch.object(Optimizer, "clip", clip)


@pytest.fixture(scope="module")
def nightly(trained_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nightly")
    keys = ["+recipe=kandinsky5", "scale=nightly", "device=cpu", "wandb.mode=disabled", "evaluation.enabled=false"]
    keys += ["video.height=48", "video.width=64", "video.num_frames=5", "video.fps=12", f"root={folder / 'run'}"]
    keys += [f"model.init_from={trained_run / 'teacher'}", f"oracle.reference={folder / 'golden.mp4'}"]

    def run(*extra):
        return tiny.call("e2e", [*keys, *extra], folder / "run")

    with mock.patch.object(torch, "use_deterministic_algorithms", wraps=torch.use_deterministic_algorithms) as switch:
        recorded = run("oracle.write_reference=true")
    assert recorded.summary["verdict"] == "recorded", recorded.out + recorded.err
    switch.assert_any_call(True)
    return run


@pytest.mark.slow
@pytest.mark.parametrize("disturbance", [nullcontext, last_bit_noise])
def test_a_nightly_rerun_passes(nightly, disturbance):
    with disturbance():
        outcome = nightly()
    assert (outcome.status, outcome.summary["proves"]) == (0, ["sound", "trained"]), outcome.out
    assert outcome.summary["attention"]["sampling"]["name"] == "TORCH_SDPA"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "disturbance", "check"),
    [
        ((), FAULTS["a flipped DMD gradient"].inject, "change_direction"),
        (("stage2.student.lr=2e-8",), nullcontext, "change_size"),
        (("method.teacher_guidance=1",), nullcontext, "student/loss"),
    ],
)
def test_a_nightly_run_that_trained_otherwise_fails(nightly, keys, disturbance, check):
    with disturbance():
        outcome = nightly(*keys)
    found = outcome.summary["questions"]["trained"]["checks"]
    assert (outcome.status, check in [each["name"] for each in found if not each["passed"]]) == (1, True)


@pytest.mark.slow
def test_a_golden_of_the_first_release_is_sampled_as_it_was_and_its_training_is_not_compared(nightly, tmp_path):
    golden = tmp_path / "golden.mp4"
    nightly("oracle.write_reference=true", f"oracle.reference={golden}", "attention.sampling=null")
    sidecar = json.loads(golden.with_suffix(".json").read_text())
    del sidecar["provenance"]["training"]
    golden.with_suffix(".json").write_text(json.dumps(sidecar))
    outcome = nightly(f"oracle.reference={golden}")
    assert (outcome.status, outcome.summary["attention"]["sampling"]["name"]) == (0, "ATTN_QAT_TRAIN")
    assert "has no training signature" in outcome.out
