"""The protocols hold for a family that is not Kandinsky's."""

from statistics import fmean

import pytest
import torch

from oracle.video import read_video
from tests.workflows import tiny
from workflows import models
from workflows.core.geometry import Geometry
from workflows.datasets.sample import SAMPLES
from workflows.training.batches import Batches
from workflows.training.tracking import read_metrics

WIDE, TALL = Geometry(32, 48, 5, 12), Geometry(36, 20, 3, 12)
SKETCH = ("model.family=sketch", "model.mini.width=16", "model.mini.blocks=2", "stage1.rival_clips=0")


@pytest.fixture
def batches(tmp_path, monkeypatch):
    """Registers the family and encodes both geometries. Returns the list that training's batches are added to."""
    monkeypatch.setitem(models.FAMILIES, "sketch", "tests.workflows.sketch")
    monkeypatch.chdir(tmp_path)
    SAMPLES["photos"].write(tmp_path / "clips", WIDE)
    for name, video in {"wide": WIDE, "tall": TALL}.items():
        size = f"video.height={video.height}", f"video.width={video.width}", f"video.num_frames={video.num_frames}"
        places = "data.raw_dir=clips", f"data.preprocessed_dir=rows/{name}"
        outcome = tiny.run("preprocess", "null", name, *SKETCH, *size, *places)
        assert outcome.status == 0, outcome.err
    seen, at = [], Batches.at
    monkeypatch.setattr(Batches, "at", lambda *given: seen.extend(made := at(*given)) or made)
    return seen


def test_another_family_goes_through_the_whole_chain_on_two_geometries(batches):
    keys = ("stage1.steps=80", "stage2.steps=10", "stage1.global_batch=2", "stage1.micro_batch=2")
    keys += ("method.teacher_guidance=2", "method.gan_weight=0.1", "validation.every=50", "evaluation.enabled=true")
    outcome = tiny.finish("e2e", "null", "run", *SKETCH, "data.preprocessed_dir=rows", *keys, status=1)
    assert outcome.summary["proves"] == ["trained"] and outcome.err.count("The raw clips are not here") == 1

    assert {batch.geometry for batch in batches[:80]} == {batch.geometry for batch in batches[80:]} == {WIDE, TALL}
    for batch in batches:
        for latent, condition, negative in zip(batch.latents, batch.conditions, batch.negatives, strict=True):
            # Stored, the channels lie around 50, 0 and -9. Scaled one by one, the first frame is the image again.
            torch.testing.assert_close(latent[0], condition["first_frame"], atol=1e-4, rtol=0)
            assert negative["first_frame"] is condition["first_frame"]
            assert len(negative["letters"]) < len(condition["letters"])
    losses = [row["teacher/loss"] for row in read_metrics(outcome.root) if "teacher/loss" in row]
    assert fmean(losses[-20:]) < 0.6 * fmean(losses[:20])
    assert (outcome.summary["stage2"]["student_updates"], len(outcome.summary["evaluation"])) == (5, 3)
    assert read_video("run/generated/video.mp4").shape == (5, 32, 48, 3)
    assert tiny.call("generate", ["root=run"]).status == 0


def test_rows_larger_than_the_estimate_is_for_are_refused(batches):
    small = "video.height=36", "video.width=20", "video.num_frames=3"
    outcome = tiny.run("pretrain", "null", "run", *SKETCH, "data.preprocessed_dir=rows", *small)
    assert (outcome.status, str(WIDE) in outcome.err) == (2, True)
