"""From a pipeline and a prompt file to an adapter, and `generate` and `evaluate` on any model."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from oracle.metrics import ms_ssim
from oracle.video import read_video, write_video
from tests.workflows import rig, tiny
from workflows import models
from workflows.core import sampling_record
from workflows.core.folder import RunFolder
from workflows.models import adapters
from workflows.sampling.gallery import stems
from workflows.stages.evaluator import Evaluator

PROMPTS = ["A kite rises.", "風が吹く", "a/b: <c>", "A dog runs.", "Rain falls.", "A bell swings."]
FAMILY = models.family("kandinsky5")
EVALUATE = ("evaluation.teacher_steps=3", "evaluation.samples_per_clip=2", "evaluation.teacher_guidance=[1.0]")


@pytest.fixture(scope="module")
def prompt_file(tmp_path_factory):
    (file := tmp_path_factory.mktemp("prompts") / "prompts.json").write_text(json.dumps(PROMPTS))
    return file


@pytest.fixture(scope="module")
def lora_run(finished_run, prompt_file, tmp_path_factory):
    keys = ("stage1.steps=0", f"data.prompts={prompt_file}", "model.lora_rank=4", "stage2.student.lr=1e-2")
    keys += ("checkpoint.every=2", "validation.every=2", "validation.patience=0", "oracle.reference=auto")
    keys += ("validation.prompts=2", "validation.seeds=1", "method.teacher_guidance=2")
    return tiny.finish("e2e", finished_run / "teacher", tmp_path_factory.mktemp("lora") / "run", *keys)


def merged(base, file):
    adapters.attach(FAMILY, transformer := rig.load_transformer(base, torch.float32), file)
    adapters.merge(transformer)
    return transformer.state_dict()


def pixels(scope):
    return np.stack(scope["frames"])


def card_code(root):
    return re.search(r"(?s)```python\n(.*?)```", (root / "lora" / "README.md").read_text())[1]


def test_prompts_alone_need_no_clips_and_nothing_of_stage_1(lora_run, finished_run):
    root = lora_run.root
    assert not any((root / name).exists() for name in ("raw", "stage1")) and not [*root.rglob("*.parquet")]
    assert tiny.largest_difference(tiny.weights(root, "teacher"), tiny.weights(finished_run, "teacher")) == 0
    assert "memory for stage1" not in lora_run.out and "Prompts: 6 encoded, 0 cached." in lora_run.out
    summary = lora_run.summary
    assert (summary["stage1"], summary["generation"]["prompt"], summary["golden"]) == ({"updates": 0}, PROMPTS[0], None)


def test_a_resume_encodes_nothing_and_refuses_other_prompts(lora_run, tmp_path):
    root = shutil.copytree(lora_run.root, tmp_path / "run")
    (root / "lora" / "pytorch_lora_weights.safetensors").unlink()
    out = tiny.call("e2e", [f"root={root}", "resume=true"]).out
    assert "Prompts: 0 encoded, 6 cached." in out and "distill: already finished" in out
    assert RunFolder(root).adapter.exists()
    (other := tmp_path / "other.txt").write_text("A cat.")
    refused = tiny.call("e2e", [f"root={root}", "resume=true", f"data.prompts={other}"])
    assert (refused.status, "or the prompts" in refused.err) == (2, True)


def test_distill_alone_starts_from_a_pipeline(finished_run, prompt_file, tmp_path):
    outcome = tiny.run("distill", finished_run / "teacher", tmp_path, "stage1.steps=0", f"data.prompts={prompt_file}")
    assert outcome.status == 0 and RunFolder(tmp_path).result("distill")["counts"]["student_updates"] == 2


@pytest.mark.slow
def test_stock_diffusers_alone_gives_the_judged_video_from_the_adapter(lora_run, tmp_path):
    ending = f"import numpy, sys\nnumpy.save({str(tmp_path / 'frames')!r}, numpy.stack(frames))\n"
    ending += "sys.exit(any(name.startswith(('workflows', 'oracle.video')) for name in sys.modules))"
    subprocess.run([sys.executable, "-c", card_code(lora_run.root) + ending], cwd=tmp_path, check=True)
    write_video(tmp_path / "video.mp4", np.load(tmp_path / "frames.npy"), 12)
    assert np.array_equal(read_video(tmp_path / "video.mp4"), read_video(RunFolder(lora_run.root).video))
    assert lora_run.summary["adapter"]["ms_ssim"] == pytest.approx(1)


def test_the_adapter_holds_stage_1s_change_too(tiny_base, tmp_path):
    root = tiny.finish("e2e", tiny_base, tmp_path, "model.lora_rank=2", "stage2.student.lr=1e-2").root
    student = tiny.weights(root)
    assert tiny.largest_difference(tiny.weights(root, "teacher"), tiny.weights(root, "base")) > 1e-4
    assert tiny.largest_difference(merged(tiny_base, RunFolder(root).adapter), student) < 1e-6
    assert RunFolder(root).result("export")["adapter"]["rank"] == 4


def test_an_extracted_adapter_scores_what_it_states(copied_run, tiny_base, monkeypatch):
    run, found = RunFolder(copied_run), {}
    for rank in (128, 1):
        assert tiny.call("export", [f"root={copied_run}", f"export.lora_rank={rank}"]).status == 0
        found[rank] = run.result("export")["adapter"]
        if rank == 128:  # Past every layer's own, so the ranks in the file are mixed.
            ours, student = merged(tiny_base, run.adapter), tiny.weights(copied_run)
            matrices = {name: weight for name, weight in student.items() if weight.ndim == 2}
            assert tiny.largest_difference({name: ours[name] for name in matrices}, matrices) < 1e-5
    assert found[128]["distance_left"] < found[1]["distance_left"] < 1
    monkeypatch.chdir(copied_run)
    videos = []
    for code in (card_code(copied_run), card_code(copied_run).replace("pipe.fuse_lora()", "")):
        exec(code, scope := {})
        videos.append(pixels(scope))
    exec(re.search(r"(?s)```python\n(.*?)```", Path("student/README.md").read_text())[1], scope := {})
    scores = [ms_ssim(video, pixels(scope)).mean() for video in videos]
    assert scores == pytest.approx([found[1]["ms_ssim"]] * 2, abs=5e-5) and found[1]["ms_ssim"] < 0.9998

    assert tiny.call("export", [f"root={copied_run}", "export.lora_rank=0"]).status == 0
    assert not run.adapter.exists()


@pytest.mark.parametrize(
    ("content", "keys", "cause"),
    [
        ("", (), "holds no prompt"),
        ("a\n" + "word " * 200, (), "limit of 512"),
        ("a", ("method.gan_weight=0.1",), "needs real clips"),
        ("a", ("model.init_from=null",), "Name a trained pipeline"),
        ("a", ("stage1.steps=3", "data.raw_dir=nowhere"), "set stage1.steps=0"),
        ("a", ("generation.seeds=3",), "is for `python -m workflows.generate`"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_before_any_work(tiny_base, tmp_path, content, keys, cause):
    (file := tmp_path / "prompts.txt").write_text(content)
    outcome = tiny.run("e2e", tiny_base, tmp_path / "run", "stage1.steps=0", f"data.prompts={file}", *keys)
    assert (outcome.status, cause in outcome.err, outcome.root.exists()) == (2, True, False), outcome.err


def generate(model, folder, *keys):
    return tiny.call("generate", [f"generation.pipeline={model}", f"generation.output_dir={folder}", *keys])


def test_generate_resumes_and_keeps_only_videos_in_its_folder(lora_run, prompt_file, tmp_path):
    student, folder = shutil.copytree(lora_run.root / "student", tmp_path / "student"), tmp_path / "videos"
    keys = (f"generation.prompt_file={prompt_file}", "generation.seeds=2")
    outcome = generate(student, folder, *keys)
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, f"Videos: 12 in {folder}")
    names = json.loads((tmp_path / "videos.prompts.json").read_text())
    assert set(names) == {path.name for path in folder.iterdir()} >= {"A kite rises.-1.mp4", "風が吹く-0.mp4"}
    assert (folder / "A kite rises.-0.mp4").read_bytes() == RunFolder(lora_run.root).video.read_bytes()
    assert "a/b: &lt;c&gt;" in (tmp_path / "videos.html").read_text()

    before = tiny.snapshot(folder)
    (folder / "Rain falls.-1.mp4").unlink()
    assert "11 of 12 videos are there already" in generate(student, folder, *keys).out
    refused = generate(student, folder, keys[0], "generation.seeds=[5]")
    assert (refused.status, "another seed" in refused.err, tiny.snapshot(folder)) == (2, True, before)


@pytest.mark.parametrize("model", [".", "lora", "stage2/checkpoint-4"])
def test_a_run_an_adapter_and_a_checkpoint_give_the_same_video(lora_run, tmp_path, model):
    assert generate(lora_run.root / model, tmp_path / "out", f"generation.prompt={PROMPTS[0]}").status == 0
    assert (tmp_path / "out" / "A kite rises.-0.mp4").read_bytes() == RunFolder(lora_run.root).video.read_bytes()


def test_a_teacher_is_sampled_as_one_at_any_size(tiny_base, tmp_path):
    keys = ("generation.prompt=a", "video.height=48", "video.width=16", "video.num_frames=9", EVALUATE[0])
    assert "3 steps" in generate(tiny_base, tmp_path / "out", *keys, "device=cpu").out
    assert read_video(tmp_path / "out" / "a-0.mp4").shape == (9, 48, 16, 3)


def test_a_file_of_the_users_is_never_replaced(finished_run, tmp_path):
    for name in ("out/a-0.mp4", "other.json"):
        (file := tmp_path / name).parent.mkdir(exist_ok=True)
        file.write_text("mine")
        outcome = generate(finished_run, tmp_path / re.split("[/.]", name)[0], "generation.prompt=a")
        assert (outcome.status, "not ours" in outcome.err, file.read_text()) == (2, True, "mine")


@seed(0)
@settings(deadline=None, database=None)
@given(
    st.lists(st.text(min_size=1) | st.sampled_from(["A", "a", "é", "e\u0301", "..", "語" * 200, "語" * 201, "nul.x"]))
)
def test_any_prompts_give_safe_and_distinct_names(prompts):
    names = list(stems(prompts, keeps_case=False).values())
    assert len({name.casefold() for name in names}) == len(set(prompts))
    assert all(len(name.encode()) <= 240 and not re.search(r"[/\\\0\n:]|^[.-]", name) for name in names)


def test_evaluate_samples_the_teacher_once_for_any_number_of_students(lora_run, prompt_file, tmp_path, monkeypatch):
    drawn, real = [], Evaluator._draw
    monkeypatch.setattr(Evaluator, "_draw", lambda *given: drawn.append(given[1:]) or real(*given))
    keys = (f"root={tmp_path}", f"evaluation.prompt_file={prompt_file}", "evaluation.max_prompts=2", *EVALUATE)
    keys += ("evaluation.gate=false",)
    outcome = tiny.call("evaluate", [f"evaluation.student=[{lora_run.root}/stage2,{lora_run.root}/lora]", *keys])
    summary = json.loads((tmp_path / "comparison" / "summary.json").read_text())
    assert (outcome.status, len(summary["students"])) == (0, 4) and f"Best: {summary['best']}" in outcome.out
    ways = [(candidate.model, candidate.name, candidate.steps, *rest) for candidate, *rest in drawn]
    assert len(ways) == len(set(ways))
    rows = {row["title"]: row for row in summary["evaluation"].values()}
    first, last, adapter = (
        next(row["edges_ratio"] for title, row in rows.items() if title.endswith(end))
        for end in ("stage2/checkpoint-2", "stage2/checkpoint-4", ".safetensors")
    )
    assert first != last == adapter

    drawn.clear()
    assert tiny.call("evaluate", [f"evaluation.student={lora_run.root}", *keys]).status == 0
    assert {candidate.name for candidate, *_ in drawn} == {"the export's scheduler"}


def test_a_students_steps_are_never_guessed(finished_run, tmp_path):
    student = shutil.copytree(finished_run / "student", tmp_path / "student")
    (student / "sampling.json").unlink()
    assert sampling_record.of_pipeline(student).steps == 4  # From the card, as in the first release.
    (student / "README.md").unlink()
    keys = [f"evaluation.teacher={finished_run}", f"evaluation.student={student}", f"root={tmp_path / 'out'}"]
    for refused in (tiny.call("evaluate", keys), generate(student, tmp_path / "videos", "generation.prompt=a")):
        assert (refused.status, "method.student_steps" in refused.err) == (2, True)
    tiny.call("evaluate", [*keys, *EVALUATE, "evaluation.max_prompts=1", "method.student_steps=2"])
    summary = json.loads((tmp_path / "out" / "comparison" / "summary.json").read_text())
    assert summary["evaluation"]["student-1"]["model_calls"] == 2


def test_a_student_of_another_family_is_named(finished_run, tmp_path):
    student = shutil.copytree(finished_run / "student", tmp_path / "student")
    (student / "model_index.json").write_text(json.dumps({"_class_name": "LTXPipeline"}))
    outcome = tiny.call("evaluate", [f"evaluation.teacher={finished_run}", f"evaluation.student={student}"])
    assert (outcome.status, "another family" in outcome.err, "LTXPipeline" in outcome.err) == (2, True, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda name, x: (name.replace("transformer.", "unet.", 1), x), "loads no weight"),
        (lambda name, x: (name, x * ("lora_A" in name)), "changes no weight"),
        (lambda name, x: (name.replace("blocks.1.", "blocks.9."), x), "loads only"),
    ],
)
def test_an_adapter_that_would_do_nothing_is_named(lora_run, tmp_path, change, cause):
    tensors = load_file(RunFolder(lora_run.root).adapter)
    save_file(dict(change(*each) for each in tensors.items()), file := tmp_path / "theirs.safetensors")
    keys = (f"model.init_from={lora_run.root}/base", "generation.prompt=a", "device=cpu")
    outcome = generate(file, tmp_path / "out", *keys, "method.student_steps=4", "method.schedule_shift=1")
    assert (outcome.status, cause in outcome.err, (tmp_path / "out").exists()) == (2, True, False), outcome.err
