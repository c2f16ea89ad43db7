"""Stopping, killing and resuming. Each run ends on the student of one that was left alone, bit for bit."""

import os
import random
import shutil
import signal
import time
from unittest import mock

import pytest
import torch

from tests.workflows import tiny
from workflows.core import records
from workflows.driver.preflight import machine
from workflows.methods.dmd2 import DMD2
from workflows.training.tracking import read_metrics

pytestmark = pytest.mark.slow

LONGER = ("stage1.steps=12", "stage2.steps=12", "checkpoint.every=3", "method.gan_weight=0.1", "resume=true")
# A file whose appearance shows that the run has reached a stage.
MOMENTS = {
    "base": "plan.json",
    "preprocess": "manifests/base.json",
    "stage 1": "stage1/checkpoint-3",
    "a stage-1 save": "stage1/.checkpoint-*.partial",
    "the teacher's export": ".teacher.partial",
    "stage 2": "stage2/checkpoint-3",
    "a stage-2 save": "stage2/.checkpoint-*.partial",
    "export": ".student.partial",
    "generate": "manifests/export.json",
}


def work(base, root):
    with mock.patch.object(machine, "check"):  # Its memory estimate takes longer than the run, and has its own tests.
        raise SystemExit(tiny.run("e2e", base, root, *LONGER).status)


def run_until(processes, base, root, pattern, then=None, delay=0.0):
    process = processes.Process(target=work, args=(base, root))
    process.start()
    deadline = time.monotonic() + 300
    while then and process.is_alive() and not any(root.glob(pattern)) and time.monotonic() < deadline:
        time.sleep(0.001)
    if then:
        time.sleep(delay)
        os.kill(process.pid, then)
    process.join(300)
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(processes, tiny_base, tmp_path_factory):
    root = tmp_path_factory.mktemp("unbroken")
    assert run_until(processes, tiny_base, root, "") == 0
    return root


def assert_same_run(root, unbroken):
    assert tiny.largest_difference(tiny.weights(root), tiny.weights(unbroken)) == 0
    assert tiny.figures(root) == tiny.figures(unbroken)
    assert (
        records.read_record(root / "summary.json")["stage2"] == records.read_record(unbroken / "summary.json")["stage2"]
    )


def test_sigkill_in_every_stage_and_in_the_middle_of_saves(processes, tiny_base, unbroken, tmp_path):
    chance = random.Random(int(os.environ.get("KILL_SEED", 0)))
    for moment, pattern in MOMENTS.items():
        delay = chance.uniform(0, 0.004 if "." in pattern[:8] or moment == "base" else 0.08)
        assert run_until(processes, tiny_base, tmp_path, pattern, signal.SIGKILL, delay) == -signal.SIGKILL, moment
        assert not (tmp_path / "summary.json").exists(), moment
    assert run_until(processes, tiny_base, tmp_path, "") == 0
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("sent", ["SIGTERM", "SIGUSR1", "SIGHUP"])
def test_a_signal_saves_and_exits(processes, tiny_base, unbroken, tmp_path, sent):
    assert run_until(processes, tiny_base, tmp_path, "stage2/checkpoint-3", signal.Signals[sent]) == 3
    reached = read_metrics(tmp_path)[-1]["step"]
    assert (
        f"{sent}, after saving stage2/checkpoint-{reached}" in records.read_record(tmp_path / "summary.json")["message"]
    )
    assert run_until(processes, tiny_base, tmp_path, "") == 0
    assert_same_run(tmp_path, unbroken)


def test_resume_skips_finished_stages(tiny_base, copied_run):
    before = tiny.snapshot(copied_run / "student")
    out = tiny.finish("e2e", tiny_base, copied_run, "resume=true").out
    assert all(f"{stage}: already finished" in out for stage in ("pretrain", "distill", "export", "generate"))
    assert tiny.snapshot(copied_run / "student") == before


def test_a_damaged_last_checkpoint_is_trained_again_not_replaced_by_an_older_one(tiny_base, finished_run, tmp_path):
    tiny.finish("e2e", tiny_base, tmp_path, "checkpoint.every=3")
    next((tmp_path / "stage2" / "checkpoint-4").glob("*.safetensors")).write_bytes(b"")
    (tmp_path / "manifests" / "export.json").unlink()
    assert "Continuing from" in tiny.finish("e2e", tiny_base, tmp_path, "resume=true", "debug.config=tensor_stats").out
    assert tiny.largest_difference(tiny.weights(tmp_path), tiny.weights(finished_run)) == 0


def test_raising_the_steps_continues_with_the_same_average(tiny_base, tmp_path, monkeypatch):
    constant = ("stage2.student.schedule=constant", "stage2.critic.schedule=constant", "export.weights=ema")
    tiny.finish("e2e", tiny_base, tmp_path / "whole", *constant, "stage2.steps=8")
    tiny.finish("e2e", tiny_base, tmp_path / "parts", *constant)
    steps, phases = [], DMD2.phases
    monkeypatch.setattr(DMD2, "phases", lambda self, step: steps.append(step) or phases(self, step))
    outcome = tiny.finish("e2e", tiny_base, tmp_path / "parts", *constant, "stage2.steps=8", "resume=true")
    assert (steps, outcome.summary["stage2"]["student_updates"]) == ([5, 6, 7, 8], 4)
    assert tiny.largest_difference(tiny.weights(tmp_path / "parts"), tiny.weights(tmp_path / "whole")) == 0


def test_a_longer_stage_1_sets_the_old_stage_2_aside(tiny_base, finished_run, copied_run):
    outcome = tiny.finish("e2e", tiny_base, copied_run, "resume=true", "stage1.steps=6")
    assert tiny.snapshot(copied_run / "stage2.superseded-1") == tiny.snapshot(finished_run / "stage2")
    assert "started from other weights" in outcome.err
    assert tiny.largest_difference(tiny.weights(copied_run), tiny.weights(finished_run)) > 0


def test_batch_2_gives_the_gradients_of_two_accumulations(tiny_base, tmp_path, monkeypatch):
    from workflows.training.optimizer import Optimizer

    gradients, step = [], Optimizer.step

    def record(self, lr):
        flat = torch.cat([w.grad.flatten() for w in self.weights.values() if w.grad is not None])
        gradients.extend([flat] if type(flat) is torch.Tensor else [])  # The memory estimate steps on fake tensors.
        step(self, lr)

    batch = ("stage2.global_batch=2", "stage2.steps=2", "method.gan_weight=0.1", "method.teacher_guidance=2")
    root = tiny.finish("e2e", tiny_base, tmp_path, "stage1.steps=1").root
    monkeypatch.setattr(Optimizer, "step", record)
    for micro_batch in (1, 2):
        assert tiny.run("distill", tiny_base, root, *batch, f"stage2.micro_batch={micro_batch}").status == 0
    assert len(gradients) == 6  # critic, student, critic; twice
    for accumulated, batched in zip(gradients[:3], gradients[3:], strict=True):
        assert (accumulated - batched).norm() / accumulated.norm() < 2e-3  # RoPE rounds through bfloat16


def test_the_warm_up_has_its_own_rate_and_resumes_bit_for_bit(tiny_base, tmp_path):
    keys = (
        "method.regression_steps=4",
        "method.regression_lr=0.01",
        "stage2.steps=6",
        "checkpoint.every=2",
        "checkpoint.keep=3",
    )
    unbroken = tiny.weights(tiny.finish("e2e", tiny_base, tmp_path, *keys).root)
    rates = [row.get("regression/lr") for row in read_metrics(tmp_path) if row["stage"] == "stage2"]
    assert rates[:2] == pytest.approx([0.001, 0.002]) and rates[4:] == [None, None]
    for step in (4, 6):
        shutil.rmtree(tmp_path / f"stage2/checkpoint-{step}")
    assert "checkpoint-2" in tiny.finish("e2e", tiny_base, tmp_path, *keys, "resume=true").out
    assert tiny.largest_difference(tiny.weights(tmp_path), unbroken) == 0
