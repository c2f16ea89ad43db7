"""A resume, or a stage run alone, takes from the root every key that is not given."""

import json
import shutil

import pytest

from tests.workflows import tiny
from workflows.core.config.compose import settings_of
from workflows.core.errors import Refusal
from workflows.driver.command import Command
from workflows.driver.resolve import resolve


def keys(entry, root, *given, config_dir=None):
    return settings_of(resolve(Command(entry, [f"root={root}", *given], config_dir)).config)


def rewrite(root, **changes):
    record = json.loads((root / "settings.json").read_text())
    (root / "settings.json").write_text(
        json.dumps(record | changes | {"settings": record["settings"] | changes.get("settings", {})})
    )


def test_every_key_comes_back_and_the_log_says_so(tiny_base, copied_run):
    typed = keys("e2e", copied_run, *tiny.overrides(tiny_base, copied_run))
    assert keys("distill", copied_run) == typed
    assert keys("e2e", copied_run, "+recipe=kandinsky5", "resume=true") == typed | {"resume": True}
    outcome = tiny.call("e2e", [f"root={copied_run}", "resume=true"])
    assert "Taken from the root: device='cpu', video.height=32" in outcome.out
    assert "distill: already finished" in outcome.out


def test_a_fresh_run_takes_nothing(copied_run):
    assert keys("e2e", copied_run, "+recipe=kandinsky5", "scale=mini")["stage1.steps"] == 2000


def test_a_key_and_a_variable_beat_the_root(copied_run, monkeypatch):
    monkeypatch.setenv("DISTILLGATE_ATTENTION_BACKEND", "auto")
    found = keys("distill", copied_run, "stage2.student={lr:0.5}")
    assert (found["attention.backend"], found["stage2.student.lr"], found["stage2.steps"]) == ("auto", 0.5, 4)


def test_a_changed_default_does_not_strand_a_run(copied_run, tmp_path):
    rewrite(copied_run, settings={"method.sigma_min": 0.125})
    assert keys("e2e", copied_run, "+recipe=kandinsky5", "scale=mini", "resume=true")["method.sigma_min"] == 0.125


def test_an_edit_to_the_users_own_recipe_counts_as_given(copied_run, tmp_path):
    (tmp_path / "recipe").mkdir()
    text = "# @package _global_\ndefaults: [kandinsky5, _self_]\nstage2: {steps: 9}\ncheckpoint: {keep: 7}\n"
    (tmp_path / "recipe" / "mine.yaml").write_text(text)
    rewrite(copied_run, own={"stage2.steps": 8, "checkpoint.keep": 7})
    found = keys("distill", copied_run, "+recipe=mine", config_dir=tmp_path)
    assert (found["stage2.steps"], found["checkpoint.keep"]) == (9, 2)


def test_a_key_that_follows_another_still_does_but_a_begun_stage_keeps_its_batch(copied_run):
    assert keys("generate", copied_run, "seed=5")["generation.seed"] == 5
    assert keys("distill", copied_run, "distributed.nproc=2")["stage2.global_batch"] == 2
    assert keys("export", copied_run, "distributed.nproc=2")["stage2.global_batch"] == 1
    rewrite(copied_run, settings={"generation.seed": 3})
    assert keys("distill", copied_run, "seed=5")["generation.seed"] == 3
    with pytest.raises(Refusal, match=r"samples with generation\.seed, which is 3"):
        keys("generate", copied_run, "seed=5")


def test_another_kind_of_student_brings_its_own_defaults(copied_run):
    (copied_run / "run.json").write_text(json.dumps({"version": 1, "scale": "full"}))
    rewrite(copied_run, settings={"stage2.student.lr": 0.25})
    assert keys("distill", copied_run, "resume=false", "model.lora_rank=0")["stage2.student.lr"] == 0.25
    assert keys("distill", copied_run, "resume=false", "model.lora_rank=4")["stage2.student.lr"] == 1e-4


def test_such_a_default_never_replaces_a_key_that_was_given(copied_run):
    assert tiny.call("export", [f"root={copied_run}", "checkpoint.keep=3"]).status == 0
    (copied_run / "run.json").write_text(json.dumps({"version": 1, "scale": "toy"}))
    euler = ("distill", copied_run, "resume=false", "method.sampler=euler")
    assert keys(*euler)["stage2.steps"] == 4
    rewrite(copied_run, given=[])
    assert keys(*euler)["stage2.steps"] == 900


def test_a_prompt_replaces_the_roots_prompt_file(copied_run):
    rewrite(copied_run, settings={"generation.prompt_file": "prompts.txt"})
    assert keys("generate", copied_run, "generation.prompt=rain")["generation.prompt_file"] is None


def test_recording_is_never_remembered(copied_run):
    rewrite(copied_run, settings={"oracle.write_reference": True, "oracle.reference": "golden.mp4"})
    assert keys("e2e", copied_run, "resume=true")["oracle.write_reference"] is False


def test_a_full_run_resumes_with_its_root_alone(copied_run):
    (copied_run / "run.json").write_text(json.dumps({"version": 1, "scale": "full"}))
    found = keys("e2e", copied_run)
    assert (found["scale"], found["resume"], found["stage1.steps"]) == ("full", True, 4)


@pytest.mark.parametrize(("entry", "is_kept"), [("generate", False), ("export", True)])
def test_looking_at_another_prompt_does_not_change_the_run(copied_run, entry, is_kept):
    assert tiny.call(entry, [f"root={copied_run}", "generation.prompt=rain"]).status == 0
    assert (keys("e2e", copied_run, "resume=true")["generation.prompt"] == "rain") == is_kept


def test_relative_paths_hold_from_another_folder(tiny_base, finished_run, tmp_path, monkeypatch):
    shutil.copytree(finished_run / "raw", tmp_path / "here" / "clips")
    monkeypatch.chdir(tmp_path / "here")
    assert tiny.run("preprocess", tiny_base, "run", "data.raw_dir=clips", "data.preprocessed_dir=rows").status == 0
    monkeypatch.chdir(tmp_path)
    outcome = tiny.call("preprocess", ["root=here/run"])
    assert "Latents: 0 encoded, 4 cached" in outcome.out, outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["here"]


@pytest.mark.parametrize("text", ["", '{"version": 1, "settings"', '{"version": 1}'])
def test_damaged_settings_are_refused_with_a_way_out(copied_run, text):
    before = keys("export", copied_run)
    (copied_run / "settings.json").write_text(text)
    outcome = tiny.call("export", [f"root={copied_run}"])
    assert (outcome.status, "settings.json is damaged" in outcome.err) == (2, True)
    (copied_run / "settings.json").unlink()
    assert keys("export", copied_run) == before


def test_a_recipe_whose_key_follows_a_typed_one_resumes(tiny_base, tmp_path):
    (tmp_path / "recipe").mkdir()
    recipe = "# @package _global_\ndefaults: [kandinsky5, _self_]\ngeneration:\n  prompt_file: ${data.prompts}\n"
    (tmp_path / "recipe" / "mine.yaml").write_text(recipe)
    (tmp_path / "prompts.txt").write_text("A kite rises.\n")
    typed = ("+recipe=mine", f"--config-dir={tmp_path}", f"data.prompts={tmp_path / 'prompts.txt'}", "resume=true")
    for _ in range(2):
        outcome = tiny.finish("e2e", tiny_base, tmp_path / "run", *typed)
    assert "distill: already finished" in outcome.out and outcome.summary["generation"]["prompt"] == "A kite rises."
