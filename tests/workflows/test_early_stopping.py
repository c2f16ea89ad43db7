"""Validation in stage 2: it stops a run that diverges, and keeps the best student."""

import json
import shutil

import pytest

from tests.workflows import tiny
from workflows.stages.validation_samples import ValidationSamples
from workflows.training.tracking import read_metrics

pytestmark = pytest.mark.slow

WATCHED = (*tiny.TRAINED, "validation.every=10", "checkpoint.every=10")


@pytest.fixture
def root(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_a_run_that_diverges_is_stopped_early_with_its_reason(tiny_base, root):
    for part in ("stage2", "student"):
        shutil.rmtree(root / part)
    wild = (*WATCHED, "stage2.steps=200", "stage2.student.lr=0.1", "stage2.critic.lr=0.1", "resume=true")
    outcome = tiny.run("e2e", tiny_base, root, *wild)
    assert (outcome.status, outcome.summary["verdict"], outcome.summary["proves"]) == (1, "fail", [])
    assert "Stage 2 was stopped at step" in outcome.err and "Its videos are" in (root / "report.html").read_text()
    assert max(record["step"] for record in read_metrics(root) if record["stage"] == "stage2") <= 50
    assert outcome.summary["advice"]["key"] == "stage2.student.lr"


def test_validation_changes_no_weight_and_its_best_student_can_be_the_export(tiny_base, trained_run, root):
    assert tiny.run("distill", tiny_base, root, *WATCHED).status == 0
    assert tiny.run("export", tiny_base, root, *WATCHED).status == 0
    assert tiny.largest_difference(tiny.weights(root), tiny.weights(trained_run)) == 0

    looks = json.loads((root / "stage2/validation/watch.json").read_text())["looks"]
    best = max(looks, key=lambda look: (look["is_usable"], -len(look["failing"]), look["merit"]))["step"]
    assert [look["step"] for look in looks] == [10, 20, 30, 40]
    assert [path.name for path in (root / "stage2/best").iterdir()] == [f"checkpoint-{best}"]
    tiny.finish("e2e", tiny_base, root, *WATCHED, "resume=true", "export.checkpoint=best")
    assert json.loads((root / "manifests/export.json").read_text())["result"]["step"] == best

    shutil.rmtree(root / "stage2/checkpoint-40")
    assert tiny.run("distill", tiny_base, root, *WATCHED, "resume=true").status == 0
    assert json.loads((root / "stage2/validation/watch.json").read_text())["looks"] == looks


@pytest.mark.parametrize("exported", ["ema", "student"])
def test_validation_samples_the_weights_that_are_exported(tiny_base, root, exported, monkeypatch):
    real, seen = ValidationSamples.of_student, []

    def sample(validation, *given):
        seen.append({name: x.clone() for name, x in validation.roles["student"].transformer.state_dict().items()})
        return real(validation, *given)

    monkeypatch.setattr(ValidationSamples, "of_student", sample)
    keys = (*WATCHED, "stage2.steps=12", f"export.weights={exported}")
    for command in ("distill", "export"):
        assert tiny.run(command, tiny_base, root, *keys).status == 0
    assert tiny.largest_difference(seen[-1], tiny.weights(root)) == 0
    assert any("validation/correction_to_teacher" in record for record in read_metrics(root))


@pytest.mark.parametrize("entry", ["e2e", "export"])
def test_a_best_student_needs_validation(tiny_base, root, entry):
    outcome = tiny.run(entry, tiny_base, root, *tiny.TRAINED, "resume=true", "export.checkpoint=best")
    assert (outcome.status, "validation.every" in outcome.err) == (2, True)
