"""A key that the user typed is obeyed, or refused with the reason, by every command."""

import pytest
import yaml

from tests.workflows import tiny
from workflows.core.config.compose import flatten
from workflows.driver import cli

# How each command is pointed at a finished run.
COMMANDS = {
    "e2e": ("e2e", "root={run}", "resume=true"),
    "preprocess": ("preprocess", "root={run}"),
    "pretrain": ("pretrain", "root={run}"),
    "distill": ("distill", "root={run}"),
    "export": ("export", "root={run}"),
    "generate": ("generate", "root={run}"),
    "evaluate": ("evaluate", "root={run}"),
    "benchmark": ("benchmark", "root={run}"),
    "generate any": ("generate", "generation.pipeline={run}"),
    "evaluate any": ("evaluate", "evaluation.student={run}"),
}
SAVING = ("e2e", "preprocess", "pretrain", "distill", "export")
# A typed key, the commands that obey it, and what all the others say.
TABLE = [
    ("stage2.steps=6", SAVING, "does not read it"),
    ("stage2.student.lr=0.5", SAVING, "does not read it"),
    ("oracle.tolerance=rerun", SAVING, "does not read it"),
    ("export.lora_rank=2", SAVING, "does not read it"),
    ("model.dtype=bfloat16", COMMANDS, ""),
    ("method.student_steps=2", COMMANDS, ""),
    ("generation.seed=9", COMMANDS, ""),
    ("generation.prompt=kite", COMMANDS.keys() - {"evaluate any"}, "does not read it"),
    ("evaluation.max_prompts=3", (*SAVING, "evaluate", "evaluate any"), "does not read it"),
    ("evaluation.prompts=held_out", (*SAVING, "evaluate"), "does not read it"),
    ("data.prune=true", ("e2e", "preprocess"), "would have no effect"),
    ("export.checkpoint=best", ("e2e", "export"), "would have no effect"),
    ("oracle.write_reference=true", ("e2e",), "would have no effect"),
    ("generation.seeds=2", ("generate", "generate any"), "is for `python -m workflows.generate`"),
    ("evaluation.teacher=other", ("evaluate", "evaluate any"), "is for `python -m workflows.evaluate`"),
]


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(("typed", "obeying", "reason"), TABLE, ids=[row[0] for row in TABLE])
def test_a_typed_key_reaches_the_command_or_is_refused(finished_run, command, typed, obeying, reason):
    entry, *pointing = (each.format(run=finished_run) for each in COMMANDS[command])
    key, _, value = typed.partition("=")
    if key == "oracle.write_reference" and command in obeying:
        pointing.append("oracle.reference=golden.mp4")
    outcome = tiny.call(entry, [*pointing, typed, "--cfg", "job"])
    if command in obeying:
        assert outcome.status == 0, outcome.err
        assert flatten(yaml.safe_load(outcome.out))[key] == yaml.safe_load(value)
    else:
        assert (outcome.status, key in outcome.err, reason in outcome.err) == (2, True, True), outcome.err


@pytest.mark.parametrize("command", ["generate", "evaluate", "benchmark"])
def test_the_keys_that_made_a_run_can_be_given_to_any_of_its_commands(tiny_base, finished_run, command):
    outcome = tiny.run(command, tiny_base, finished_run, "--cfg=job")
    assert (outcome.status, outcome.err) == (0, "")


def test_a_key_of_a_part_that_is_off_is_named(tiny_base, tmp_path):
    outcome = tiny.run("e2e", tiny_base, tmp_path, "validation.seeds=9", "--cfg=job")
    assert (outcome.status, "no effect: validation.seeds" in outcome.err) == (0, True)


@pytest.mark.parametrize(
    ("command", "own", "not_own"),
    [("evaluate", "evaluation.student", "stage2.steps"), ("memory", "cost.gpu", "oracle.reference")],
)
def test_help_lists_the_commands_own_keys(command, own, not_own):
    shown = cli.parser(command, None).format_help()
    assert own in shown and not_own not in shown
