"""Sampling on several ranks, and what a signal or a death in the middle of it costs."""

import json
import os
import shutil
import signal
import sys
import time

import psutil
import pytest
from safetensors.torch import load_file

from tests.workflows import tiny
from tests.workflows.test_distributed import finish, start
from workflows.evaluation import samples
from workflows.stages.validation_samples import ValidationSamples
from workflows.training import checkpoints

pytestmark = pytest.mark.slow

TWO = "distributed.nproc=2"


def module(entry, *keys):
    return [sys.executable, "-m", f"workflows.{entry}", *keys]


def generating(root, folder, seeds):
    return [
        f"generation.pipeline={root}",
        "generation.prompt=a cat",
        f"generation.seeds={seeds}",
        f"generation.output_dir={folder}",
    ]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """As the ranks have. Another count rounds differently."""
    from workflows.driver import threads

    monkeypatch.setattr(threads, "choose", lambda *_: (1, ""))


def test_a_killed_rank_is_named_with_its_sample_and_the_rest_are_drawn_as_by_one(finished_run, tmp_path):
    folder, log = tmp_path / "two", tmp_path / "log"
    command = module("generate", *generating(finished_run, folder, 81), TWO)
    process = start(command, log)
    while len(list(folder.glob("a*.mp4"))) < 4 and process.poll() is None:
        time.sleep(0.01)
    next(child for child in psutil.Process(process.pid).children() if child.environ().get("RANK") == "1").kill()
    said = finish(process, log, status=3)
    assert "Rank 1 was killed by SIGKILL" in said and "Traceback" not in said
    assert "Rank 1 was at the sample of 'a cat' with seed" in said and "Rank 0 was at" not in said

    kept = {path: path.stat().st_mtime_ns for path in folder.glob("a*.mp4")}
    finish(start(command, log), log)
    assert 4 <= len(kept) < 81 and kept == {path: path.stat().st_mtime_ns for path in kept}
    assert tiny.call("generate", generating(finished_run, tmp_path / "one", 81)).status == 0
    assert tiny.snapshot(folder) == tiny.snapshot(tmp_path / "one")


@pytest.mark.long
def test_under_torchrun_more_ranks_than_videos_work(finished_run, tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    command = [*torchrun, "-m", "workflows.generate", *generating(finished_run, tmp_path / "videos", 1)]
    assert finish(start(command, tmp_path / "log"), tmp_path / "log").count("Videos: 1 in") == 1
    assert os.listdir(tmp_path / "videos") == ["a cat-0.mp4"]


def without_the_clock(rows):
    return {name: {key: value for key, value in row.items() if key != "seconds"} for name, row in rows.items()}


def test_two_ranks_validate_and_evaluate_as_one_does(tiny_base, tmp_path):
    """There are three validation samples, so a rank that has none must still call the sharded model."""
    keys = ("stage1.global_batch=2", "stage2.global_batch=2", "evaluation.enabled=true", "evaluation.gate=false")
    keys += ("validation.every=2", "validation.prompts=3", "validation.seeds=1", "evaluation.max_prompts=3")
    root, log = tmp_path / "two", tmp_path / "log"
    process = start(tiny.command("e2e", tiny_base, root, *keys, TWO), log)
    process.wait(600)
    summary = json.loads((root / "summary.json").read_text())
    assert summary["evaluation"], log.read_text()
    assert len(list(root.glob("stage2/validation/teacher-*.safetensors"))) == 3
    assert checkpoints.read(root / "stage2/checkpoint-4")

    alone = shutil.copytree(root, tmp_path / "one", ignore=shutil.ignore_patterns("evaluation"))
    assert tiny.call("evaluate", [f"root={alone}", "distributed.nproc=1"]).status == 0
    result = json.loads((alone / "manifests/evaluate.json").read_text())["result"]
    assert result["distillation"] == summary["distillation"]
    assert without_the_clock(result["rows"]) == without_the_clock(summary["evaluation"])
    for path in alone.glob("evaluation/samples/*"):
        theirs = samples.recall(root / path.relative_to(alone))
        assert all(map(samples.are_equal, samples.recall(path), theirs))

    shutil.rmtree(alone / "stage2")
    assert tiny.call("distill", [f"root={alone}", "distributed.nproc=1", "stage2.global_batch=2"]).status == 0
    for path in root.glob("stage2/validation/teacher-*.safetensors"):
        (ours,), (theirs,) = samples.recall(path), samples.recall(alone / path.relative_to(root))
        assert ours["correction"] == pytest.approx(theirs["correction"], rel=1e-3)


@pytest.mark.long
def test_two_ranks_compare_students_as_one_does(finished_run, tmp_path):
    keys = [
        f"evaluation.student={finished_run}",
        "evaluation.max_prompts=3",
        "evaluation.teacher_steps=3",
        "evaluation.gate=false",
    ]
    finish(start(module("evaluate", *keys, f"root={tmp_path / 'two'}", TWO), tmp_path / "log"), tmp_path / "log")
    assert tiny.call("evaluate", [*keys, f"root={tmp_path / 'one'}"]).status == 0
    one, two = (json.loads((tmp_path / name / "comparison/summary.json").read_text()) for name in ("one", "two"))
    assert one["students"] == two["students"]


@pytest.mark.parametrize("signalled_in", [2, 6], ids=["the student's", "the teacher's"])
def test_a_signal_in_a_validation_saves_after_that_sample_and_the_resume_repeats_none(
    tiny_base, copied_run, tmp_path, signalled_in, monkeypatch
):
    keys = ("stage2.steps=6", "validation.every=3", "validation.prompts=2", "validation.seeds=2")
    real, drawn = ValidationSamples._denoise, []

    def denoise(*given):
        drawn.append(given[-1])
        if len(drawn) == signalled_in:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*given)

    whole = shutil.copytree(copied_run, tmp_path / "whole")
    assert tiny.run("distill", tiny_base, whole, *keys).status == 0
    monkeypatch.setattr(ValidationSamples, "_denoise", denoise)
    stopped = tiny.run("distill", tiny_base, copied_run, *keys)
    assert (stopped.status, len(drawn)) == (3, signalled_in)
    assert "Stopped by SIGTERM, after saving stage2/checkpoint-3" in stopped.err

    assert tiny.run("distill", tiny_base, copied_run, *keys, "resume=true").status == 0
    assert len(drawn) == 4 * 4  # Of the teacher, of the start, and of the student twice.
    watch, weights = "stage2/validation/watch.json", "stage2/checkpoint-6/*.safetensors"
    assert (copied_run / watch).read_text() == (whole / watch).read_text()
    assert tiny.largest_difference(*(load_file(next(each.glob(weights))) for each in (copied_run, whole))) == 0
    assert not list(copied_run.glob("stage2/validation/student_*"))
