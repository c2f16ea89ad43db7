import json

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from oracle.video import read_video, write_video
from tests.workflows import tiny
from workflows.core.errors import Refusal, RunError
from workflows.core.geometry import Geometry
from workflows.datasets.sample import film
from workflows.evaluation.features import FeatureModel, kernel_distance, subject_consistency, with_motion
from workflows.evaluation.measures import to_pixels
from workflows.evaluation.rows import Scores, conclusion

pytestmark = pytest.mark.slow


def pan(photograph="coffee", distance=0.04):
    return film(photograph, (0.4, 0.5, 0.8), (0.4 + distance, 0.5, 0.8), Geometry(96, 96, 5, 12))


def scores(*videos, clips=None):
    made = Scores({"p": clips or {}})
    for video in videos:
        made.add("p", video)
    return made


def test_half_the_speed_shows_in_the_motion_ratio():
    assert scores(pan(distance=0.02)).row(scores(pan()))["motion_ratio"] == pytest.approx(0.5, abs=0.05)


def test_more_chroma_shows_in_the_saturation_ratio():
    pale = pan() // 4 + 96
    grey = pale.mean(-1, keepdims=True)
    vivid = (grey + 1.8 * (pale - grey)).round().astype(np.uint8)
    assert scores(vivid).row(scores(pale))["saturation_ratio"] == pytest.approx(1.8, abs=0.02)


def test_a_dropped_clip_shows_in_coverage_and_diversity():
    clips = {"coffee": pan(), "cat": pan("chelsea")}
    both, one = scores(pan(), pan("chelsea"), clips=clips), scores(pan(), pan(), clips=clips)
    assert [one.row(both)[key] for key in ("fidelity", "coverage", "diversity")] == pytest.approx([1, 0.5, 0], abs=1e-5)
    assert (both.row(both)["coverage"], both.row(both)["diversity"] > 0.5) == (1, True)


def test_a_figure_that_does_not_apply_is_null_with_its_reason():
    row = scores(pan()).row(scores(np.zeros_like(pan())))
    absent = {name for name, value in row.items() if value is None}
    assert absent == row["reasons"].keys()
    assert {"fidelity", "coverage", "diversity", "motion_ratio", "kernel_distance"} <= absent


@pytest.mark.parametrize(
    ("fidelity", "coverage", "worked"), [(0.85, 1, True), (0.80, 1, False), (0.83, 1, False), (0.9, 0.75, False)]
)
def test_the_conclusion(fidelity, coverage, worked):
    rows = {
        "teacher": {"fidelity": 0.85, "coverage": 1, "model_calls": 50},
        "teacher_few_step": {"fidelity": 0.80},
        "student": {"fidelity": fidelity, "coverage": coverage, "model_calls": 4},
    }
    assert conclusion(rows)["worked"] is worked


def test_pixels_are_clamped_and_nan_is_an_error():
    assert to_pixels(torch.tensor([1.01, -0.2, 0.5]), "v").tolist() == [255, 0, 128]
    with pytest.raises(RunError, match="NaN"):
        to_pixels(torch.tensor([float("nan")]), "v")


def test_the_stage_counts_calls_and_takes_the_best_of_each_baseline(tiny_base, copied_run):
    outcome = tiny.finish(
        "e2e", tiny_base, copied_run, "resume=true", "evaluation.enabled=true", "evaluation.teacher_guidance=[2,3]"
    )
    rows = outcome.summary["evaluation"]
    assert {name: row["model_calls"] for name, row in rows.items()} == {
        "teacher": 12,
        "teacher_few_step": 4,
        "student": 4,
    }
    teacher, baseline = rows["teacher"], rows["teacher_few_step"]
    assert teacher["sampler"] == max(teacher["tried"], key=teacher["tried"].get)
    assert (len(baseline["tried"]), baseline["fidelity"]) == (8, max(baseline["tried"].values()))
    assert {"re-noising, shift 5, guidance 1", "re-noising, shift 10, guidance 1"} <= baseline["tried"].keys()
    student, judged = (read_video(copied_run / name) for name in ("evaluation/student.mp4", "generated/video.mp4"))
    assert np.abs(student.astype(int) - judged).mean() < 1
    assert (copied_run / "report.html").read_text().count("<video") == 4


def test_prompts_from_a_file_have_no_fidelity(tiny_base, copied_run, tmp_path):
    (tmp_path / "prompts.txt").write_text("Кот, #1 ${x}\r\n", encoding="utf-16")
    outcome = tiny.run("evaluate", tiny_base, copied_run, f"evaluation.prompt_file={tmp_path / 'prompts.txt'}")
    manifest = json.loads((copied_run / "manifests" / "evaluate.json").read_text())
    assert (outcome.status, manifest["inputs"]["prompts"]) == (0, ["Кот, #1 ${x}"])
    assert (manifest["result"]["rows"]["student"]["fidelity"], manifest["result"]["distillation"]["worked"]) == (
        None,
        None,
    )


def test_the_feature_measures_run_in_the_stage(tiny_base, copied_run, tmp_path):
    folder = tiny.feature_model(tmp_path / "features")
    assert tiny.run("evaluate", tiny_base, copied_run, f"evaluation.feature_model={folder}").status == 0
    rows = json.loads((copied_run / "manifests" / "evaluate.json").read_text())["result"]["rows"]
    distances = [rows[name]["kernel_distance"] for name in ("student", "teacher_few_step")]
    assert min(distances) > 1e-9 and distances[0] != distances[1]
    assert 0 < rows["student"]["subject_consistency"] <= 1


def test_the_feature_measures_have_their_closed_form_values():
    one, other = torch.eye(2, dtype=torch.float64).split(1)
    assert kernel_distance(one, other) == pytest.approx(2 - 2 * np.exp(-1 / 0.7**2))
    assert subject_consistency(torch.cat([one, other, other])) == 0.25


def test_the_feature_measures_rank_harmless_copies_first(real_clips, tmp_path):
    try:
        model = FeatureModel("facebook/dinov2-small")
    except Refusal as error:
        pytest.skip(str(error))
    clips = [read_video(path)[:49].copy() for path in sorted((real_clips / "videos").glob("*.mp4"))]
    sparse = [clip[:: len(clip) // 6] for clip in clips]
    for clip, few, foreign in zip(clips, sparse, [*sparse[1:], sparse[0]], strict=True):
        write_video(tmp_path / "copy.mp4", clip, 24, crf=18)
        harmless = read_video(tmp_path / "copy.mp4")[:: len(clip) // 6], few.clip(0, 254) + 1
        original, strange = model(few), model(foreign)
        bad = model(gaussian_filter(few, (0, 3, 3, 0))), original[:1].repeat(len(few), 1), strange
        distances = [
            kernel_distance(with_motion(copy), with_motion(original)) for copy in (*map(model, harmless), *bad)
        ]
        assert max(distances[:2]) < min(distances[2:]), distances
        assert subject_consistency(original) > subject_consistency(torch.cat([original[:3], strange[3:]]))
