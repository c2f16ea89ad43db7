"""`model.transformer` and `model.loras`, through each command that loads a model."""

import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.workflows import tiny
from tests.workflows.test_named_models import BRIEF, generate, video
from workflows import models
from workflows.core.folder import RunFolder
from workflows.models import hub, source

LAYER = "visual_transformer_blocks.0.feed_forward.out_layer"
WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
AS_A_TEACHER = (*BRIEF, "video.height=32", "video.width=48", "video.num_frames=5", "scale=mini")


@pytest.fixture(scope="module")
def files(finished_run, tiny_base, tmp_path_factory):
    """A fine-tune in one file, a style, a pipeline with no transformer, and their merge as a whole pipeline."""
    folder = tmp_path_factory.mktemp("files")
    tuned = {name: weight.half() for name, weight in tiny.weights(finished_run, "teacher").items()}
    save_file({f"model.diffusion_model.{name}": x for name, x in tuned.items()}, folder / "tuned.safetensors")
    up, down = torch.randn(2, 64, 2, generator=torch.Generator().manual_seed(0))
    key = "lora_unet_" + LAYER.replace(".", "_")
    style = {f"{key}.lora_up.weight": up.clone(), f"{key}.lora_down.weight": down.T.contiguous()}
    save_file(style | {f"{key}.alpha": torch.tensor(1.0)}, folder / "style.safetensors")

    merged = {name: weight.float() for name, weight in tuned.items()}
    merged[f"{LAYER}.weight"] += 0.25 * (0.5 * (up @ down.T))
    save_file(merged, shutil.copytree(tiny_base, folder / "merged") / WEIGHTS)
    (shutil.copytree(tiny_base, folder / "hollow") / WEIGHTS).unlink()
    return SimpleNamespace(
        folder=folder,
        merged=folder / "merged",
        hollow=folder / "hollow",
        transformer=f"model.transformer={folder / 'tuned.safetensors'}",
        loras=f"model.loras=[{folder / 'style.safetensors'}:0.25]",
    )


@pytest.fixture(scope="module")
def root(files, tmp_path_factory):
    keys = (files.transformer, files.loras, "stage1.steps=0", "model.lora_rank=4", "stage2.student.lr=1e-2")
    return tiny.finish("e2e", files.hollow, tmp_path_factory.mktemp("overlay") / "run", *keys).root


def test_the_teacher_is_the_merge_and_the_card_says_what_lies_beneath(root, files):
    assert tiny.largest_difference(tiny.weights(root, "teacher"), tiny.weights(files.merged, "")) == 0
    assert "tuned.safetensors and style.safetensors:0.25" in (root / "lora/README.md").read_text()
    assert RunFolder(root).result("export")["adapter"]["rank"] == 4


def test_generate_samples_the_merge(files, tmp_path):
    laid_over = video(files.hollow, tmp_path / "files", files.transformer, files.loras, *AS_A_TEACHER)
    assert laid_over == video(files.merged, tmp_path / "whole", *AS_A_TEACHER)
    assert laid_over != video(files.hollow, tmp_path / "plain", files.transformer, *AS_A_TEACHER)


@pytest.mark.parametrize("model", ["student", "lora", "stage2/checkpoint-4"])
def test_files_that_a_run_holds_are_not_merged_twice(root, files, model, tmp_path):
    again = video(root / model, tmp_path / "again", files.transformer, files.loras)
    assert again == video(root / model, tmp_path / "plain")
    outcome = generate(root / model, tmp_path / "other", files.loras.replace(":0.25", ""))
    assert outcome.status == 2 and "already holds style.safetensors:0.25" in outcome.err


@pytest.mark.parametrize("model", ["student", "stage2/checkpoint-4"])
def test_a_style_goes_over_any_student(finished_run, files, model, tmp_path):
    assert video(finished_run / model, tmp_path / "a", files.loras) != video(finished_run / model, tmp_path / "b")


def test_another_file_of_the_same_name_is_merged(root, files, tmp_path):
    style = load_file(files.folder / "style.safetensors")
    save_file({key: -x if "up" in key else x for key, x in style.items()}, tmp_path / "style.safetensors")
    other = f"model.loras=[{tmp_path / 'style.safetensors'}:0.25]"
    assert video(root, tmp_path / "other", other) != video(root, tmp_path / "plain")


def test_an_adapter_away_from_its_run_needs_its_files_or_warns(root, files, tiny_base, tmp_path):
    adapter = shutil.copy(RunFolder(root).adapter, tmp_path / "speed.safetensors")
    with_them = video(adapter, tmp_path / "with", f"model.init_from={files.hollow}", files.transformer, files.loras)
    assert with_them == video(root / "lora", tmp_path / "own")
    without = generate(adapter, tmp_path / "without", f"model.init_from={tiny_base}")
    assert "was trained over tuned.safetensors and style.safetensors:0.25" in without.err


def test_one_command_judges_an_adapter_over_other_files(root, files, tmp_path):
    adapter = shutil.copy(RunFolder(root).adapter, tmp_path / "speed.safetensors")

    def judged(teacher, *keys):
        folder = tmp_path / teacher.name
        named = (f"evaluation.teacher={teacher}", f"evaluation.student={adapter}", f"root={folder}", "device=cpu")
        outcome = tiny.call("evaluate", [*named, "evaluation.max_prompts=1", "evaluation.samples_per_clip=2", *keys])
        assert outcome.status in (0, 1), outcome.err
        rows = json.loads((folder / "comparison/summary.json").read_text())["evaluation"]
        return {name: (row["correction"], row["diversity"]) for name, row in rows.items()}

    assert judged(files.hollow, files.transformer, files.loras, *BRIEF) == judged(files.merged, *BRIEF)


def test_a_root_is_not_continued_with_other_files(root, files, tmp_path):
    copy = shutil.copytree(root, tmp_path / "run")
    outcome = tiny.call("e2e", [f"root={copy}", "resume=true", "model.loras=[]"])
    assert outcome.status == 2 and "model.loras" in outcome.err


def test_bad_files_are_refused_before_the_root_is_made(files, tiny_base, tmp_path):
    style, tuned = files.folder / "style.safetensors", files.folder / "tuned.safetensors"
    for keys, cause in (
        ([f"model.transformer={style}"], "Give an adapter in model.loras"),
        ([f"model.loras=[{tuned}]"], "loads no weight"),
        (["model.loras=[absent.safetensors]", "model.init_from=some/hub-model"], "does not exist"),
        ([files.loras, "model.init_from=null"], "must go over a pipeline"),
        ([f"model.init_from={tuned}"], "give the file as model.transformer"),
    ):
        outcome = tiny.run("e2e", tiny_base, tmp_path / "run", *keys)
        assert (outcome.status, cause in outcome.err, (tmp_path / "run").exists()) == (2, True, False), outcome.err


def test_the_hubs_own_transformer_is_not_downloaded(tiny_base, monkeypatch):
    asked = []
    monkeypatch.setattr(hub, "reach", lambda *_: (tiny_base, None))
    monkeypatch.setattr(hub, "download", lambda _, patterns: asked.extend(patterns) or tiny_base)
    source.fetch("some/model", models.outline("kandinsky5"), replaced=["transformer"])
    assert [pattern for pattern in asked if pattern.startswith("transformer/")] == ["transformer/config.json"]
    assert "vae/*.safetensors" in asked
