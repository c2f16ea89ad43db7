"""A student that takes Euler steps is sampled with them by every command, and by stock diffusers."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from oracle.video import read_video, write_video
from tests.workflows import rig, tiny
from tests.workflows.families.test_recipes import frames_by_card
from tests.workflows.test_named_models import generate, video
from workflows.core import records
from workflows.core.config.compose import settings_of, with_settings
from workflows.core.errors import RunError
from workflows.core.folder import RunFolder
from workflows.driver.command import Command
from workflows.driver.resolve import resolve
from workflows.evaluation.workload import few_step_samplers
from workflows.methods.flow import schedule
from workflows.models.schedulers import require_student_scheduler

KEYS = ("method.sampler=euler", "method.schedule_shift=3", "stage1.steps=0", "model.lora_rank=4")
SIZE = ("video.height=32", "video.width=48", "video.num_frames=5")
SCHEDULE = ("method.student_steps=4", "method.schedule_shift=3")


@pytest.fixture(scope="module")
def root(finished_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("euler") / "run"
    return tiny.finish("e2e", finished_run / "teacher", folder, *KEYS, "stage2.student.lr=1e-2").root


@pytest.fixture(scope="module")
def its_video(root, tmp_path_factory):
    return video(root, tmp_path_factory.mktemp("euler") / "videos")


@pytest.mark.parametrize("folder", ["student", "lora"])
def test_the_card_gives_the_judged_video_and_names_euler(root, folder, tmp_path, monkeypatch):
    write_video(tmp_path / "stock.mp4", frames_by_card(root, folder, monkeypatch), 12)
    difference = read_video(tmp_path / "stock.mp4").astype(int) - read_video(root / "generated/video.mp4")
    assert np.abs(difference).mean() <= (0 if folder == "student" else 1)
    card = (root / folder / "README.md").read_text()
    assert "takes Euler steps" in card and ("| euler |" in card or folder == "student")


@pytest.mark.parametrize("model", ["student", "stage2/checkpoint-4"])
def test_every_form_of_it_takes_euler_steps_untold(root, its_video, model, tmp_path):
    assert video(root / model, tmp_path / "videos") == its_video


@pytest.mark.parametrize("model", ["student", "lora", "stage2/checkpoint-4"])
def test_the_other_kind_of_step_is_obeyed_with_a_warning(root, model, tmp_path):
    outcome = generate(root / model, tmp_path / "other", "method.sampler=renoise")
    assert "trained with method.sampler=euler, and is sampled with renoise" in outcome.err
    assert (tmp_path / "other/kite-0.mp4").read_bytes() != video(root / model, tmp_path / "own")


def test_a_scheduler_that_was_swapped_is_not_used(root, its_video, finished_run, tmp_path):
    student = shutil.copytree(root / "student", tmp_path / "student")
    shutil.copytree(finished_run / "student/scheduler", student / "scheduler", dirs_exist_ok=True)
    assert video(student, tmp_path / "videos") == its_video


def test_another_tools_adapter_warns_until_its_kind_of_step_is_given(root, tmp_path):
    save_file(load_file(RunFolder(root).adapter), bare := tmp_path / "bare.safetensors")
    keys = (*SCHEDULE, *SIZE, f"model.init_from={root / 'base'}")
    assert "does not say which kind of step" in generate(bare, tmp_path / "untold", *keys).err
    told = generate(bare, tmp_path / "told", *keys, "method.sampler=euler")
    assert "kind of step" not in told.err
    assert (tmp_path / "told/kite-0.mp4").read_bytes() == video(root / "lora", tmp_path / "ours")


def test_a_teacher_has_no_use_for_the_key(root, tmp_path):
    outcome = generate(root / "teacher", tmp_path / "videos", "method.sampler=euler", "scale=mini")
    assert outcome.status == 0  # It asks for nothing new: the run that it lies in has that value.
    outcome = generate(root / "teacher", tmp_path / "other", "method.sampler=renoise")
    assert outcome.status == 2 and "sampled as a teacher" in outcome.err


def test_it_is_not_taken_for_a_teacher(root, tmp_path):
    keys = [f"evaluation.teacher={root / 'student'}", f"evaluation.student={root / 'lora'}", f"root={tmp_path / 'x'}"]
    outcome = tiny.call("evaluate", [*keys, "device=cpu"])
    assert outcome.status == 2 and "wrong way round" in outcome.err


@pytest.mark.parametrize("command", ["export", "distill"])
def test_its_checkpoint_is_neither_exported_nor_continued_with_the_other_kind(root, command, tmp_path):
    copy = shutil.copytree(root, tmp_path / "run")
    outcome = tiny.call(command, [f"root={copy}", "method.sampler=renoise", "resume=true"])
    assert outcome.status == 2 and "method.sampler: 'euler' -> 'renoise'" in outcome.err


def test_an_export_with_the_other_scheduler_is_caught(root, finished_run):
    with pytest.raises(RunError, match=r"takes Euler steps.*re-noised"):
        require_student_scheduler(root / "student", schedule(4, 3.0), renoise=True)
    with pytest.raises(RunError, match=r"re-noises.*took Euler steps"):
        require_student_scheduler(finished_run / "student", schedule(4, 10.0), renoise=False)


def test_the_baseline_may_use_its_schedule():
    config = with_settings(rig.configure("scale=toy"), {"method.sampler": "euler"})
    assert ("Euler", 2.0) in {(way.solver, way.shift) for way in few_step_samplers(config, 4, 1.0)}


def test_a_full_root_keeps_the_settings_that_it_began_with(tmp_path):
    keys = ["+recipe=wan", "scale=full", "model.lora_rank=8", f"root={tmp_path / 'run'}"]
    new = resolve(Command("e2e", keys)).config
    assert (new.method.sampler, new.method.score_from_next_step, new.stage2.critic.lr) == ("euler", False, 2e-5)

    settings = settings_of(new) | {"method.score_from_next_step": True, "stage2.critic.lr": 2e-4}
    del settings["method.sampler"]
    with RunFolder(tmp_path / "run").claim("full", clear=False):
        records.write_record(tmp_path / "run/settings.json", {"settings": settings, "first_caption": "A cat."})
    old = resolve(Command("e2e", keys)).config
    assert (old.method.sampler, old.method.score_from_next_step, old.stage2.critic.lr) == ("renoise", True, 2e-4)
