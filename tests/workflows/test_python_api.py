"""`import distillgate`, as a notebook uses it."""

import logging
import os
import random
import re
import signal
import warnings

import distillgate
import numpy as np
import pytest
import torch
import yaml

from oracle.video import read_video
from tests.workflows import tiny

KEYS = {key: yaml.safe_load(value) for key, _, value in (each.partition("=") for each in tiny.SMALL[1:])}
BRIEF = {"evaluation": {"teacher_steps": 2, "max_prompts": 1, "samples_per_clip": 2, "teacher_guidance": [1.0]}}


def state_of_the_process():
    loggers = [logging.getLogger(name) for name in ("", "workflows", "oracle", "diffusers", "transformers", "torch")]
    return {
        "loggers": [(list(each.handlers), list(each.filters), each.level, each.propagate) for each in loggers],
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)],
        "environment": dict(os.environ),
        "warnings": list(warnings.filters),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "precision": torch.get_float32_matmul_precision(),
        "gradients": torch.is_grad_enabled(),
        "generators": (random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().tolist()),
    }


def test_two_calls_give_the_commands_student_and_leave_the_process_as_it_was(tiny_base, finished_run, tmp_path):
    for name in ("first", "second"):
        keys = KEYS | {"model.init_from": tiny_base, "root": tmp_path / name, "deterministic": name == "second"}
        with torch.no_grad():
            before = state_of_the_process()
            run = distillgate.distil("kandinsky5", keys)
            assert state_of_the_process() == before
        assert (run.passed, run.verdict, run.student, run.lora) == (True, "pass", tmp_path / name / "student", None)
        assert run.report.is_file() and run.summary["stage2"]["student_updates"] == 2
        assert tiny.largest_difference(tiny.weights(run.root), tiny.weights(finished_run)) == 0


def test_generate_takes_text_as_it_is_and_returns_the_videos_in_order(finished_run, tmp_path):
    prompt = "A kite, ${high} # 'up'"
    keys = {"generation": {"prompt": prompt, "seeds": [7, 3], "output_dir": tmp_path / "videos"}}
    made = distillgate.generate(finished_run, keys)
    assert [video.name[-6:] for video in made.videos] == ["-0.mp4", "-1.mp4"]
    assert [read_video(video).shape for video in made.videos] == [(5, 32, 48, 3)] * 2
    assert "A kite, ${high} #" in made.page.read_text() and made.model == str(finished_run / "student")


def test_evaluate_ranks_students_and_finds_equal_weights(finished_run, tmp_path):
    students = [finished_run / "student", finished_run / "stage2" / "checkpoint-4"]
    compared = distillgate.evaluate(students, BRIEF | {"root": tmp_path, "evaluation.gate": False})
    assert {compared.best, *compared.tied} == set(compared.good) == set(map(str, students))
    assert compared.passed and compared.report.is_file()


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: distillgate.distil("kandinsky5", {"stage1.stepz": 1}), "Did you mean stage1.steps?"),
        (lambda: distillgate.distil("kandinsky5", {"stage1.steps": "many"}), "stage1.steps"),
        (lambda: distillgate.distil("kandinsky5", ["scale=toy"]), "must be a dict"),
        (lambda: distillgate.distil("kandinsky6"), "kandinsky5"),
        (lambda: distillgate.generate(None), "needs a model"),
        (lambda: distillgate.generate("a", {"generation.pipeline": "b"}), "given twice"),
        (lambda: distillgate.evaluate([]), "empty list"),
    ],
)
def test_bad_input_is_a_refusal_that_writes_nothing(call, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(distillgate.Refusal, match=re.escape(cause)):
        call()
    assert os.listdir() == []
