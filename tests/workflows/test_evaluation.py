import json
import re
import shutil

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from oracle.video import read_video, write_video
from tests.workflows import tiny
from workflows.core.errors import Refusal, RunError
from workflows.core.geometry import Geometry
from workflows.datasets.sample import film
from workflows.evaluation.features import (
    SIGLIP,
    FeatureModel,
    PromptModel,
    kernel_distance,
    subject_consistency,
    with_motion,
)
from workflows.evaluation.rows import row
from workflows.evaluation.samples import Measurer, recall, to_pixels
from workflows.methods.correction import SIGMA, correction
from workflows.methods.flow import schedule
from workflows.models.schedulers import multistep_scheduler
from workflows.sampling.sampler import Sampler
from workflows.stages import evaluator

pytestmark = pytest.mark.slow


def pan(photograph="coffee", distance=0.04):
    return film(photograph, (0.4, 0.5, 0.8), (0.4 + distance, 0.5, 0.8), Geometry(96, 96, 5, 12))


def figures(videos, teachers, clips=None):
    clips = {"p": clips or {}}
    ours, theirs = (
        {"p": [Measurer()(video, "p", clips=list(clips.get("p", {}).values())) for video in each]}
        for each in (videos, teachers)
    )
    return row(ours, theirs, clips)


def test_half_the_speed_shows_in_the_motion_ratio():
    assert figures([pan(distance=0.02)], [pan()])["motion_ratio"] == pytest.approx(0.5, abs=0.05)


def test_more_chroma_shows_in_the_saturation_ratio():
    pale = pan() // 4 + 96
    grey = pale.mean(-1, keepdims=True)
    vivid = (grey + 1.8 * (pale - grey)).round().astype(np.uint8)
    assert figures([vivid], [pale])["saturation_ratio"] == pytest.approx(1.8, abs=0.02)


def test_a_dropped_clip_shows_in_coverage_and_diversity():
    clips = {"coffee": pan(), "cat": pan("chelsea")}
    both, one = (figures(each, clips.values(), clips) for each in (clips.values(), [pan(), pan()]))
    assert [one[key] for key in ("fidelity", "coverage", "diversity")] == pytest.approx([1, 0.5, 0], abs=1e-5)
    assert (both["coverage"], both["diversity"] > 0.5) == (1, True)


def test_a_figure_that_does_not_apply_is_null_with_its_reason():
    found = figures([pan()], [np.zeros_like(pan())])
    absent = {name for name, value in found.items() if value is None}
    assert absent == found["reasons"].keys()
    assert {"fidelity", "coverage", "diversity", "motion_ratio", "kernel_distance"} <= absent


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
    # This teacher has memorised nothing, so nearness to the clips chooses nothing.
    assert (teacher["guidance"], teacher["tried"], len(baseline["tried"])) == (2, {}, 9)
    assert baseline["tried"][baseline["sampler"]] == max(baseline["tried"].values())
    assert "cannot prove it good" in outcome.out.partition("== ")[0] and "good" not in outcome.summary["proves"]
    assert {
        "re-noising, shift 5, guidance 1",
        "re-noising, shift 10, guidance 1",
        "UniPC, shift 10, guidance 1",
    } <= baseline["tried"].keys()
    student, judged = (read_video(copied_run / name) for name in ("evaluation/student.mp4", "generated/video.mp4"))
    assert np.abs(student.astype(int) - judged).mean() < 1
    assert (copied_run / "report.html").read_text().count("<video") == 8


def test_the_correction_has_its_closed_form_value_and_skips_the_given_frames():
    def teacher(noisy, sigma, conditions):
        """Of data that is all zero, and so is right to predict that."""
        return noisy / sigma.view(-1, 1, 1, 1, 1)

    latents = torch.full((1, 2, 4, 5, 3), 0.5)
    latents[0, 0], latents[0, 1, 2, 2] = 9, 2
    (found,) = correction(teacher, latents, torch.randn_like(latents), [{}], given_frames=1)
    assert found == pytest.approx({"correction": 4, "local_correction": 16}, rel=1e-4)


def test_the_noise_cancels_in_the_correction():
    latents = torch.ones(1, 1, 4, 5, 3)
    (found,) = correction(lambda noisy, *_: torch.zeros_like(noisy), latents, torch.randn_like(latents), [{}])
    assert found["correction"] == pytest.approx(SIGMA**2, rel=1e-4)


@pytest.mark.parametrize("shift", [1.0, 5.0])
def test_the_multistep_baseline_calls_the_teacher_at_the_students_sigmas(shift):
    scheduler = multistep_scheduler(shift)
    scheduler.set_timesteps(4)
    assert scheduler.sigmas[:-1].tolist() == pytest.approx(schedule(4, shift), abs=2e-3)


def test_a_sample_with_a_nan_is_a_named_fault_and_is_shown_first(tiny_base, copied_run, monkeypatch):
    real = Sampler.sample

    def sample(sampler, prompt, image, seeds, solver=None):
        drawn = real(sampler, prompt, image, seeds, solver)
        if sampler.model.name == "the student" and 2 in seeds:
            drawn.latents[seeds.index(2), 0] = float("nan")
        return drawn

    monkeypatch.setattr(Sampler, "sample", sample)
    outcome = tiny.finish("e2e", tiny_base, copied_run, "resume=true", "evaluation.enabled=true", status=1)
    found = outcome.summary["distillation"]
    assert found["good"] is False and "1 NaN" in found["findings"][0]
    assert (found["worst"][0]["seed"], found["worst"][0]["why"]) == (2, "broken: NaN")


def test_an_adapter_that_lost_the_student_turns_the_run_red(tiny_base, trained_run, tmp_path):
    root = shutil.copytree(trained_run, tmp_path / "run")
    keys = (*tiny.TRAINED, "resume=true", "evaluation.enabled=true", "evaluation.samples_per_clip=2")
    outcome = tiny.finish("e2e", tiny_base, root, *keys, "export.lora_rank=1", status=1)
    assert (outcome.summary["adapter"]["good"], outcome.summary["distillation"]["good"]) == (False, None)
    assert "For the adapter, NO." in outcome.out and "export.lora_rank=4" in outcome.out
    assert outcome.summary["evaluation"]["teacher"]["correction"] == pytest.approx(1)


def test_a_batch_samples_what_each_seed_does_alone(tiny_base, copied_run, monkeypatch):
    def motions():
        keys = ("evaluation.samples_per_clip=4", "evaluation.max_prompts=1", "evaluation.teacher_guidance=[2]")
        assert tiny.run("evaluate", tiny_base, copied_run, *keys).status == 0
        stored = [recall(path) for path in (copied_run / "evaluation/samples").iterdir()]
        return len(stored), sorted(
            float(sample["motion"]) for batch in stored for sample in batch if "motion" in sample
        )

    together = motions()
    monkeypatch.setattr(evaluator, "TOKENS_TOGETHER", 1)
    alone = motions()
    assert together[0] < alone[0] and together[1] == pytest.approx(alone[1], rel=0.02)


def test_a_broken_evaluation_resumes_and_costs_no_more_than_it_said(tiny_base, copied_run, monkeypatch):
    real, drawn = evaluator.Evaluator._draw, []

    def draw(evaluation, candidate, batch):
        if len(drawn) == 5:
            drawn.append(None)
            raise KeyboardInterrupt
        drawn.extend((candidate.name, candidate.steps, seed) for seed in batch.seeds)
        return real(evaluation, candidate, batch)

    monkeypatch.setattr(evaluator.Evaluator, "_draw", draw)
    assert tiny.run("evaluate", tiny_base, copied_run).status == 3
    outcome = tiny.run("evaluate", tiny_base, copied_run)
    assert (outcome.status, len(set(drawn))) == (0, len(drawn))
    assert len(drawn) - 1 <= int(re.search(r"(\d+) decoded clips", outcome.out)[1])


def test_a_real_model_is_asked_on_our_held_out_prompts(tiny_base, copied_run):
    keys = ("evaluation.prompts=held_out", "evaluation.max_prompts=16", "evaluation.samples_per_clip=2")
    outcome = tiny.run("evaluate", tiny_base, copied_run, *keys, "evaluation.teacher_guidance=[1]")
    result = json.loads((copied_run / "manifests" / "evaluate.json").read_text())["result"]
    assert ("32 samples of 16 prompts" in outcome.out, "cannot prove" in outcome.out) == (True, False)
    assert {"edges", "motion", "saturation", "colour_distance"} <= result["distillation"]["measures"].keys()


@pytest.mark.parametrize("key", ["feature_model", "prompt_model"])
def test_a_model_that_will_not_load_is_refused_before_training(tiny_base, tmp_path, key):
    outcome = tiny.run("e2e", tiny_base, tmp_path / "run", "evaluation.enabled=true", f"evaluation.{key}={tiny_base}")
    assert (outcome.status, f"evaluation.{key}" in outcome.err, outcome.root.exists()) == (2, True, False)


def test_prompt_match_prefers_a_videos_own_prompt():
    try:
        model = PromptModel(SIGLIP)
    except Refusal as error:
        pytest.skip(str(error))
    own, other = (model(pan("chelsea"), prompt) for prompt in ("A tabby cat.", "A cup of coffee. " * 40))
    assert own - other > 3.5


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


@pytest.mark.long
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
