"""Recording a golden, and judging against it."""

import shutil
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest

from oracle.golden import load_golden
from tests.workflows import tiny
from tests.workflows.faults import FAULTS, Fault
from workflows import models
from workflows.core.config.compose import compose
from workflows.datasets import sample
from workflows.driver.verdict import goldens
from workflows.sampling import loader

pytestmark = pytest.mark.slow


@pytest.fixture
def copied_run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.fixture
def attempt(tiny_base, copied_run, tmp_path):
    def run(*extra, pixels=None):
        """`pixels` breaks the video that is generated."""
        golden, fault = tmp_path / "gold" / "video.mp4", Fault("generate", loader, "to_pixels", pixels)
        keys = (*tiny.TRAINED, "resume=true", f"oracle.reference={golden}", *extra)
        if pixels:
            fault.reopen(copied_run)
        with fault.inject() if pixels else nullcontext():
            return tiny.run("e2e", tiny_base, copied_run, *keys)

    return run


@pytest.fixture
def golden(attempt, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("KANDINSKY5_E2E_WRITE_REFERENCE", "1")
        outcome = attempt()
    assert (outcome.status, outcome.summary["verdict"]) == (0, "recorded"), outcome.out + outcome.err
    assert "PASS" not in outcome.out
    assert 'class="badge recorded"' in (outcome.root / "report.html").read_text()
    return tmp_path / "gold" / "video.mp4"


def test_the_student_trained_again_passes_and_a_broken_video_fails(attempt, golden):
    again = attempt("resume=false")
    assert (again.status, again.summary["verdict"], "already finished" in again.out) == (0, "pass", False)
    outcome = attempt(pixels=FAULTS["swapped colour channels"].broken)
    assert (outcome.status, outcome.summary["verdict"]) == (1, "fail")


def test_several_prompts_each_have_a_golden_and_any_can_fail_the_run(attempt, copied_run, tmp_path):
    prompts, home = tmp_path / "prompts.txt", tmp_path / "gold"
    prompts.write_text("\n".join(shot.caption for shot in sample.SHOTS[:2]))
    keys = (f"generation.prompt_file={prompts}", "generation.prompt_count=2")
    outcome = attempt(*keys, "oracle.write_reference=true", "oracle.tolerance=rerun")
    assert (outcome.status, outcome.summary["verdict"]) == (0, "recorded"), outcome.out + outcome.err
    assert load_golden(home / "video-2.mp4").provenance["prompt"] == sample.SHOTS[1].caption
    assert '"tolerance": "rerun"' in (home / "video-2.json").read_text()
    judged = attempt("oracle.tolerance=auto").summary["prompts"]
    assert [(each["verdict"], each["tolerance"]) for each in judged] == [("pass", "rerun")] * 2

    shutil.copy(home / "video.mp4", home / "video-2.mp4")
    (home / "video-2.json").unlink()
    outcome = attempt()
    assert (outcome.status, "at fault in video-2.mp4" in outcome.out) == (1, True)
    (home / "video-2.mp4").unlink()
    assert "no golden at" in attempt().err
    assert "needs as many prompts" in attempt("generation.prompt_count=3").err


def test_recording_again_keeps_the_previous_golden_to_review(attempt, golden, copied_run):
    first = golden.read_bytes()
    assert attempt("oracle.write_reference=true", "generation.seed=1").summary["verdict"] == "recorded"
    assert golden.with_name("video.previous.mp4").read_bytes() == first != golden.read_bytes()
    assert golden.with_name("video.review.png").exists()


def test_a_degenerate_clip_is_not_recorded(attempt, golden, copied_run):
    before = tiny.snapshot(golden.parent)
    outcome = attempt("oracle.write_reference=true", pixels=lambda real, *given: np.full_like(real(*given), 90))
    assert (outcome.status, outcome.summary["verdict"], tiny.snapshot(golden.parent)) == (1, "fail", before)


def test_a_golden_for_another_run_is_refused(attempt, golden, copied_run, tmp_path):
    raw = shutil.copytree(copied_run / "raw", tmp_path / "other")
    (raw / "videos" / "cat.mp4").unlink()
    before = tiny.snapshot(tmp_path)
    for override, named in {
        "generation.prompt=A dog": "prompt:",
        "seed=3": "seed: 0 -> 3",
        "video.width=80": "geometry:",
        "video.fps=24": "geometry:",
        f"data.raw_dir={raw}": "dataset:",
    }.items():
        outcome = attempt("resume=false", override)
        assert (outcome.status, named in outcome.err, tiny.snapshot(tmp_path)) == (2, True, before)


def test_changed_hyperparameters_and_devices_are_listed_and_left_to_the_gate(attempt, golden, monkeypatch):
    monkeypatch.setattr(goldens, "device_name", lambda _: "NVIDIA GB200")
    outcome = attempt("resume=false", "stage1.optimizer.lr=0.001", "stage1.steps=4")
    assert outcome.status == 1
    assert "stage1.optimizer.lr: 0.004 -> 0.001" in outcome.out
    assert "device: 'cpu' -> 'NVIDIA GB200'" in outcome.out


def test_a_device_matches_only_by_its_whole_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config, found = compose(["+recipe=kandinsky5", "scale=nightly"]).config, {}
    for name in ("NVIDIA B200", "NVIDIA GB200"):
        monkeypatch.setattr(goldens, "device_name", lambda _, name=name: name)
        found[name] = str(goldens.locate(config))
    assert found == {
        "NVIDIA B200": "data/references/kandinsky5/nightly/nvidia-b200/video.mp4",
        "NVIDIA GB200": "data/references/kandinsky5/nightly/nvidia-gb200/video.mp4",
    }


def test_the_committed_golden_is_for_the_default_job_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recorded = load_golden(goldens.locate(compose(["+recipe=kandinsky5", "scale=mini"]).config)).provenance
    assert (recorded["prompt"], recorded["seed"], recorded["dataset"]) == (
        sample.SHOTS[0].caption,
        0,
        sample.SAMPLES["photos"].fingerprint(),
    )


@pytest.mark.parametrize("scale", ["toy", "mini"])
@pytest.mark.parametrize("recipe", models.FAMILIES)
def test_each_recipe_ships_a_golden_of_its_own_job_in_the_wheel(recipe, scale, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = compose([f"+recipe={recipe}", f"scale={scale}"]).config
    recorded = load_golden(golden := goldens.locate(config)).provenance
    assert recorded["geometry"] == asdict(config.video) and recorded["settings"]["stage2.steps"] == config.stage2.steps
    assert recorded["dataset"] == sample.SAMPLES[config.data.sample].fingerprint()
    relative = Path("data/references", recipe, golden.parent.name)
    packed = (golden.parents[4] / "pyproject.toml").read_text()
    assert all(f'"{relative / name}"' in packed for name in ("video.mp4", "video.json"))


def test_three_and_three_steps_fail_against_the_committed_golden(tmp_path):
    steps = ["stage1.steps=3", "stage2.steps=3", "method.generator_update_interval=1"]
    quick = ["evaluation.enabled=false", "validation.every=0", "wandb.mode=disabled"]
    outcome = tiny.call("e2e", ["+recipe=kandinsky5", "scale=mini", f"root={tmp_path}", *steps, *quick], tmp_path)
    assert outcome.status == 1
    assert not next(check for check in outcome.summary["oracle"]["checks"] if check["name"] == "ms_ssim")["passed"]
