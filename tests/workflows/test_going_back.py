"""A red run's advice, the commands that messages print, and `stage2.init_from`."""

import json
import shutil

import pytest
import torch

from tests.workflows import tiny
from workflows.driver import help_texts
from workflows.driver.command import Command
from workflows.driver.resolve import resolve
from workflows.driver.verdict import advice
from workflows.evaluation.alarm import Alarm
from workflows.stages.plan import Plan
from workflows.training import checkpoints
from workflows.training.tracking import read_metrics

pytestmark = pytest.mark.slow


@pytest.fixture
def root(trained_run, tmp_path):
    """Its name needs quotes, for the shell and for Hydra."""
    return shutil.copytree(trained_run, tmp_path / "my runs, №1")


def e2e(root, *keys, entry="e2e"):
    return tiny.call(entry, [f"root='{root}'", *keys], root)


def stored(folder, prefix):
    checkpoint = checkpoints.read(folder)
    state = {name: torch.empty(shape) for name, shape in checkpoint.shapes().items() if name.startswith(prefix)}
    checkpoint.load(state)
    return state


def test_the_alarm_stops_a_wild_rate_and_the_printed_command_gives_a_green_run(root):
    wild = ("stage2.init_from=teacher", "stage2.steps=230", "stage2.student.lr=0.05", "validation.every=1000")
    red = e2e(root, *wild)
    said = red.summary["advice"]
    assert (red.status, said["key"], said["value"], said["default"]) == (1, "stage2.student.lr", 0.05, 1e-4)
    assert "The alarm rang" in red.err and "Its default is 0.0001" in (root / "report.html").read_text()
    assert (
        said["since_step"] <= max(record["step"] for record in read_metrics(root) if record["stage"] == "stage2") < 60
    )
    assert said["checkpoint"] is None and "No checkpoint is known to be usable" in red.err

    (command,) = tiny.printed_commands(red.err)
    green = tiny.paste(command, root)
    assert (green.status, green.summary["advice"]) == (0, None), green.out + green.err
    assert green.summary["init_from"] == {"checkpoint": "teacher", "step": 0, "earlier_stage": "stage2.superseded-2"}
    assert checkpoints.latest(root / "stage2.superseded-2")


def test_a_false_alarm_stops_nothing_and_changes_no_weight(root, trained_run, monkeypatch):
    monkeypatch.setattr(Alarm, "_cause", lambda _: "a spike")
    outcome = e2e(root, "stage2.init_from=teacher", "validation.every=1000")
    assert outcome.status == 0 and outcome.out.count("A validation decides") == 4
    assert tiny.largest_difference(tiny.weights(root), tiny.weights(trained_run)) == 0


def test_a_usable_checkpoint_is_named_and_the_advice_goes_on_from_it_unless_a_key_shaped_it(root, monkeypatch):
    assert e2e(root, "stage2.init_from=teacher", "validation.every=20").status == 0
    watch = root / "stage2/validation/watch.json"
    history = json.loads(watch.read_text())
    (best,) = checkpoints.numbered(root / "stage2/best")
    for look in history["looks"]:  # Four steps already reach a clip that is known by heart, so there is little to gain.
        look["is_usable"] = look["step"] == best
    watch.write_text(json.dumps(history))
    checkpoint = f"{root}/stage2/best/checkpoint-{best}"

    def advised(suspects):
        monkeypatch.setattr(advice, "_suspects", lambda _: suspects)
        resolved = resolve(Command("e2e", [f"root='{root}'", "resume=true"]))
        return advice._advise(Plan(resolved.config, ["distill"], judged=True), was_stopped=True)

    blamed = advised({"stage2.student.lr": 1e-5})
    assert blamed.checkpoint == checkpoint and blamed.command.endswith("stage2.init_from=teacher")
    export, again = tiny.printed_commands("\n".join(advised({}).lines))
    assert tiny.paste(export).status == 0
    outcome = tiny.paste(again, root)
    assert (outcome.status, outcome.summary["init_from"]["checkpoint"]) == (0, checkpoint), outcome.err
    assert "stage2.student.lr=3.3e-05" in again


def test_a_student_that_had_too_few_steps_is_told_to_take_more(root):
    red = e2e(root, "resume=true", "oracle.least_change=0.9")
    assert (red.status, red.summary["advice"]["key"]) == (1, "stage2.steps")
    (command,) = tiny.printed_commands(red.out)
    assert "resume=true stage2.steps=450" in command
    assert tiny.paste(f"{command} stage2.steps=42 oracle.least_change=1e-4").status == 0


def test_stage_2_begins_with_every_role_of_the_checkpoint_and_keeps_the_old_stage(root):
    before = tiny.snapshot(root / "stage2")
    keys = (
        f"stage2.init_from='{root}/stage2/checkpoint-40'",
        "stage2.steps=2",
        "stage2.student.lr=1e-9",
        "stage2.critic.lr=1e-9",
    )
    outcome = e2e(root, *keys)
    assert outcome.status == 0, outcome.err
    assert before.items() <= tiny.snapshot(root / "stage2.superseded-1").items()
    for prefix, most in (("student.model", 1e-6), ("critic.model", 1e-6), ("student.ema", 1e-4)):
        old, new = (
            stored(root / name, prefix) for name in ("stage2.superseded-1/checkpoint-40", "stage2/checkpoint-2")
        )
        assert tiny.largest_difference(old, new) < most
    assert outcome.summary["init_from"]["step"] == 40
    assert "went on from step 40" in (root / "student/README.md").read_text()

    # As a requeued job does. The checkpoint is no longer where it was.
    shutil.rmtree(root / "stage2.superseded-1")
    assert "distill: already finished" in e2e(root, *keys).out
    shutil.rmtree(root / "stage2/checkpoint-2")
    assert "Beginning with the weights of" in e2e(root, "resume=true").out
    assert not list(root.glob("stage2.superseded-*"))


def test_a_checkpoint_of_another_model_or_rank_is_refused_and_nothing_moves(root, finished_run, tmp_path):
    alone = shutil.copytree(root / "stage2/checkpoint-40", tmp_path / "alone")
    cases = {
        (f"stage2.init_from={finished_run}/stage2/checkpoint-4",): "is of another model: its teacher",
        (f"stage2.init_from='{root}/stage2/checkpoint-40'", "model.lora_rank=4"): "model.lora_rank: 0 -> 4",
        (f"stage2.init_from={alone}", "model.lora_rank=4"): "its tensors are not those",
        (f"stage2.init_from='{root}/stage1/checkpoint-600'",): "holds no student",
        ("stage2.init_from=nowhere",): "stage2/checkpoint-40, teacher.",
    }
    before = tiny.snapshot(root)
    for keys, words in cases.items():
        outcome = e2e(root, *keys, entry="distill")
        assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert tiny.snapshot(root) == before


def run_all(outcome):
    commands = tiny.printed_commands(outcome.out + outcome.err)
    assert commands, outcome.out + outcome.err
    for command in commands:
        pasted = tiny.paste(command)
        assert pasted.status == 0, command + pasted.err


def test_the_commands_that_refusals_and_notes_print_run(root, tmp_path):
    run_all(e2e(root, entry="distill"))  # To catch up.

    e2e(root, "stage2.steps=41", "resume=true", entry="distill")
    videos = ["generation.prompt=a cat", f"generation.output_dir={tmp_path / 'videos'}"]
    run_all(tiny.call("generate", [f"generation.pipeline='{root}'", *videos]))

    (root / "manifests/export.json").unlink()
    run_all(e2e(root, entry="generate"))
    run_all(tiny.run("e2e", f"'{root}/stage2/checkpoint-41'", tmp_path / "other"))


def test_the_command_that_continues_a_run_which_was_set_aside_runs(tiny_base, copied_run):
    (copied_run / "summary.json").unlink()
    run_all(tiny.run("e2e", tiny_base, copied_run))


@pytest.mark.parametrize("entry", sorted(help_texts._COMMANDS))
def test_the_example_in_each_help_is_taken(entry, finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        shutil.copytree(finished_run, tmp_path / "runs" / name)
    (tmp_path / "prompts.txt").write_text("a cat")
    example, _ = help_texts._COMMANDS[entry]
    outcome = tiny.paste(f"python -m workflows.{entry} {example} --cfg job")
    assert outcome.status == 0, outcome.err
