"""`generate` and `evaluate` sample the model that the user named, in the way that the user asked."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.workflows import tiny
from workflows.core.folder import RunFolder
from workflows.sampling.gallery import Gallery

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
BRIEF = ("evaluation.teacher_steps=2", "evaluation.teacher_guidance=[1.0]")


def generate(model, folder, *keys):
    named = (f"generation.pipeline={model}", f"generation.output_dir={folder}")
    return tiny.call("generate", [*named, "generation.prompt=kite", "device=cpu", *keys])


def video(model, folder, *keys):
    outcome = generate(model, folder, *keys)
    assert outcome.status == 0, outcome.err
    return (folder / "kite-0.mp4").read_bytes()


@pytest.fixture(scope="module")
def run_with_adapter(finished_run, tmp_path_factory):
    root = shutil.copytree(finished_run, tmp_path_factory.mktemp("adapter") / "run")
    assert tiny.call("export", [f"root={root}", "export.lora_rank=4"]).status == 0
    return root


@pytest.fixture
def foreign_student(finished_run, tmp_path):
    """Nothing says how it was trained."""
    student = shutil.copytree(finished_run / "student", tmp_path / "foreign")
    (student / "sampling.json").unlink()
    (student / "README.md").unlink()
    return student


def test_an_adapter_goes_over_the_pipeline_that_is_named(run_with_adapter, tmp_path):
    adapter, other = run_with_adapter / "lora", run_with_adapter / "teacher"
    over_own = generate(adapter, tmp_path / "own")
    over_other = generate(adapter, tmp_path / "other", f"model.init_from={other}")
    assert f"over {run_with_adapter / 'base'}" in over_own.out and f"over {other}" in over_other.out
    assert (tmp_path / "own/kite-0.mp4").read_bytes() != (tmp_path / "other/kite-0.mp4").read_bytes()


def test_our_student_takes_the_steps_that_are_typed(finished_run, tmp_path):
    outcome = generate(finished_run, tmp_path / "eight", "method.student_steps=8")
    assert "8 steps" in outcome.out and "trained with method.student_steps=4" in outcome.err
    assert (tmp_path / "eight/kite-0.mp4").read_bytes() != video(finished_run, tmp_path / "four")


def test_another_tools_student_takes_the_shift_that_is_typed(foreign_student, tmp_path):
    keys = ("method.student_steps=4", "video.height=32", "video.width=48", "video.num_frames=5")
    one, five = (video(foreign_student, tmp_path / str(n), *keys, f"method.schedule_shift={n}") for n in (1, 5))
    assert one != five


@pytest.mark.parametrize(
    ("model", "key", "reason"),
    [
        ("student", "evaluation.teacher_steps=9", "is a student"),
        ("student", "generation.negative_prompt=blur", "no guidance"),
        ("student", "export.weights=student", "no checkpoint is named"),
        ("student", "model.init_from=other", "is a whole pipeline"),
        ("teacher", "method.schedule_shift=3", "sampled as a teacher"),
    ],
)
def test_a_key_that_the_model_has_no_use_for_is_refused(finished_run, tmp_path, model, key, reason):
    outcome = generate(finished_run / model, tmp_path / "out", key)
    assert (outcome.status, reason in outcome.err, (tmp_path / "out").exists()) == (2, True, False), outcome.err


def test_a_root_whose_student_is_out_of_date_is_refused(copied_run, tmp_path):
    assert tiny.call("distill", [f"root={copied_run}", "stage2.steps=6"]).status == 0
    refused = generate(copied_run, tmp_path / "out")
    assert (refused.status, "out of date" in refused.err) == (2, True)
    by_name = generate(copied_run / "student", tmp_path / "out")
    assert (by_name.status, "out of date" in by_name.err) == (0, True)


def test_a_folder_that_another_command_is_filling_is_refused(finished_run, tmp_path):
    with Gallery(tmp_path / "out").claim():
        outcome = generate(finished_run, tmp_path / "out")
    assert (outcome.status, list(tmp_path.glob("out/*.mp4"))) == (2, []), outcome.err


def test_prompts_that_differ_in_case_keep_their_names(finished_run, tmp_path):
    if not Gallery(tmp_path).keeps_case():
        pytest.skip("this disk cannot hold both names")
    (file := tmp_path / "prompts.txt").write_text("a green valley\nA green valley\n")
    keys = [f"generation.pipeline={finished_run}", f"generation.prompt_file={file}"]
    assert tiny.call("generate", [*keys, f"generation.output_dir={tmp_path / 'out'}"]).status == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "A green valley-0.mp4",
        "a green valley-0.mp4",
    ]


def test_the_activation_trace_follows_any_model(finished_run, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTILLGATE_TRACE_ACTIVATIONS", "1")
    monkeypatch.setenv("DISTILLGATE_TRACE_OUTPUT", str(tmp_path / "trace.jsonl"))
    video(finished_run, tmp_path / "out")
    assert {json.loads(line)["step"] for line in (tmp_path / "trace.jsonl").read_text().splitlines()} == {0, 1, 2, 3}


def test_several_tasks_of_srun_are_refused(finished_run, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    outcome = generate(finished_run, tmp_path / "out")
    assert (outcome.status, "torchrun" in outcome.err) == (2, True), outcome.err


def test_the_baseline_follows_stage_1s_shift(finished_run, tmp_path):
    tried = []
    for shift in (3, 7):
        keys = [f"evaluation.student={finished_run}", f"root={tmp_path}", "evaluation.gate=false", *BRIEF]
        assert tiny.call("evaluate", [*keys, "evaluation.max_prompts=1", f"stage1.shift={shift}"]).status == 0
        summary = json.loads((tmp_path / "comparison" / "summary.json").read_text())
        tried.append(set(summary["evaluation"]["teacher-4"]["tried"]))
    assert tried[0] != tried[1]


def test_a_comparison_is_sorted_and_shows_equal_weights_once(finished_run, tmp_path):
    twin = shutil.copytree(finished_run / "student", tmp_path / "twin")
    spoilt = shutil.copytree(finished_run / "student", tmp_path / "spoilt")
    save_file({name: weight * 0.1 for name, weight in load_file(spoilt / WEIGHTS).items()}, spoilt / WEIGHTS)
    students = f"evaluation.student=[{spoilt},{finished_run / 'student'},{twin}]"
    keys = [f"evaluation.teacher={finished_run}", f"root={tmp_path / 'out'}", "evaluation.gate=false", *BRIEF]
    assert tiny.call("evaluate", [students, *keys, "evaluation.max_prompts=6"]).status == 0
    found = json.loads((tmp_path / "out/comparison/summary.json").read_text())["students"]
    assert list(found) == [str(finished_run / "student"), str(twin), str(spoilt)]
    assert [each["same_as"] for each in found.values()] == [None, str(finished_run / "student"), None]


def test_the_benchmark_times_a_student_at_its_own_steps(copied_run, tmp_path):
    keys = ["method.student_steps=2", "stage2.steps=2", "method.regression_steps=0"]
    assert tiny.call("distill", [f"root={copied_run}", *keys]).status == 0
    assert tiny.call("export", [f"root={copied_run}"]).status == 0
    student = RunFolder(copied_run) / "student"
    outcome = tiny.call("benchmark", [*tiny.SMALL[:6], f"model.init_from={student}", f"root={tmp_path / 'out'}"])
    assert outcome.status == 0, outcome.err
    assert json.loads((tmp_path / "out/benchmark/summary.json").read_text())["model_calls"] == 2
