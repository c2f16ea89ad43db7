import csv
import json
import os
import signal

import pytest

from tests.workflows import tiny
from workflows.core import records
from workflows.core.errors import Refusal
from workflows.driver.sweep import grid, report, runner
from workflows.stages import export
from workflows.stages.evaluator import Evaluator

KEYS = (*tiny.TRAINED, "stage1.steps=150", "stage2.steps=6", "evaluation.enabled=true", "evaluation.max_prompts=2")


def sweep(base, root, *keys):
    return tiny.call("e2e", ["-m", *tiny.overrides(base, root, *keys)])


def test_a_grid_is_hydras():
    points = grid.points(["+recipe=wan,kandinsky5", "video.fps=8", "seed=range(0,2)", "generation.prompt='a, b'"])
    assert [list(point.swept.values()) for point in points] == [
        ["wan", "0"],
        ["wan", "1"],
        ["kandinsky5", "0"],
        ["kandinsky5", "1"],
    ]
    assert points[1].overrides == ["+recipe=wan", "video.fps=8", "seed=1", "generation.prompt='a, b'"]
    assert [point.overrides for point in grid.points(["k=[1,2],[3]"])] == [["k=[1,2]"], ["k=[3]"]]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["seed=range(0,1000000000000)"], "more than 64 runs"),
        (["seed=range(0,9)", "stage2.steps=range(10,19)"], "more than 64 runs"),
        (["stage2.student.lr=interval(0,1)"], "does not list its values"),
        (["seed=range(3,3)"], "has no values"),
        (["seed=1,1"], "a value twice"),
        (["seed=1,2", "seed=3"], "given twice"),
        (["root=a,b"], "cannot be swept"),
        (["seed=1,,2"], "Cannot read"),
    ],
)
def test_a_bad_grid_is_refused(overrides, words):
    with pytest.raises(Refusal, match=words):
        grid.points(overrides)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("stage2.student.lr=1e-4,-1", "Run 1 stage2.student.lr=-1"),
        ("stage2.studnet.lr=1,2", "Did you mean stage2.student.lr"),
        ("video.height=32,33", "Run 1 video.height=33"),
        ("resume=false", "always resumes"),
    ],
)
def test_a_bad_key_in_any_run_is_refused_before_the_first(tiny_base, tmp_path, key, words):
    outcome = sweep(tiny_base, tmp_path / "sweep", key)
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert not (tmp_path / "sweep").exists()


def test_a_runs_root_is_no_sweeps_and_a_list_without_the_flag_names_it(tiny_base, copied_run):
    assert "is not a sweep's" in sweep(tiny_base, copied_run, "seed=0,1").err
    assert "flag -m" in tiny.run("e2e", tiny_base, copied_run, "seed=0,1").err


def test_a_sweeps_root_alone_asks_for_the_whole_command(tmp_path):
    (tmp_path / runner.MARKER).touch()
    records.write_record(tmp_path / runner.RECORD, {"runs": [{"seed": "0"}]})
    assert "give its whole command again" in tiny.call("e2e", ["-m", f"root={tmp_path}"]).err


@pytest.mark.parametrize("text", ["=1+1", "+x", "-x", "@x", " =x"])
def test_a_cell_is_never_a_formula(text):
    assert report._as_text(text) == f"'{text}" and report._as_text(-0.5) == -0.5


@pytest.mark.slow
def test_runs_share_their_teacher_outlive_each_other_and_resume(tiny_base, tmp_path, monkeypatch):
    root, drawn, exports = tmp_path / "sweep", [], []
    keys = (*KEYS, "evaluation.gate=false", "stage2.student.lr=1e-12,1e12,1e-4,1.1e-4", "wandb.project='<b>x'")
    draw, write = Evaluator._draw, export.run

    def counted(evaluator, candidate, batch):
        drawn.append((evaluator.job.run.root.name, evaluator.sampler.model.name))
        return draw(evaluator, candidate, batch)

    def stopped_once(job):
        exports.append(job.run.root.name)
        if exports == ["0", "2"]:
            os.kill(os.getpid(), signal.SIGTERM)
        return write(job)

    monkeypatch.setattr(Evaluator, "_draw", counted)
    monkeypatch.setattr(export, "run", stopped_once)
    first = sweep(tiny_base, root, *keys)
    assert first.status == 3 and "The same command resumes the sweep" in first.err, first.err
    second = sweep(tiny_base, root, *keys)
    assert second.status == 0, second.out + second.err
    assert exports == ["0", "2", "2", "3"]
    assert (first.out + second.out).count("== pretrain\n") == 1
    assert {run for run, model in drawn if model == "the teacher"} == {"0"}

    with (root / "sweep.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["verdict"] for row in rows] == ["pass", "pass", "fail", "error"]
    assert [row["ties_with_best"] for row in rows] == ["", "yes", "", ""]
    assert (rows[2]["run"], rows[2]["stage2.student.lr"]) == ("0", "1e-12") and "not finite" in rows[3]["why"]
    assert (root / "sweep.html").read_text().count("<video") >= 3

    alone = tiny.run("e2e", tiny_base, tmp_path / "alone", *keys, "stage2.student.lr=1.1e-4")
    assert tiny.largest_difference(tiny.weights(alone.root), tiny.weights(root / "3")) == 0
    assert alone.summary["distillation"] == json.loads((root / "3/summary.json").read_text())["distillation"]


@pytest.mark.slow
def test_swept_captions_stay_text(tiny_base, tmp_path):
    sweep(tiny_base, tmp_path, "generation.prompt='<script>a</script>','=cmd|x'")
    page = (tmp_path / "sweep.html").read_text()
    assert "&lt;script&gt;a" in page and "<script>a" not in page
    with (tmp_path / "sweep.csv").open() as file:
        assert {row["generation.prompt"] for row in csv.DictReader(file)} == {"'<script>a</script>'", "'=cmd|x'"}
