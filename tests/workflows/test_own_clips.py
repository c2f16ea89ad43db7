"""`make demo CLIPS=FOLDER`: a small model that is built for the user's own clips."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from diffusers import AutoencoderKLWan

from oracle.video import write_video
from tests.workflows import tiny
from workflows.core import records
from workflows.datasets import own
from workflows.datasets.sample import stock_footage
from workflows.models.wan.mini.codec import fit_codec

SHORT = (
    *(
        "scale=toy",
        "data.sample=own",
        "wandb.mode=disabled",
        "evaluation.feature_model=null",
        "video.height=32",
        "video.width=32",
    ),
    *("model.mini.width=64", "model.mini.blocks=1", "evaluation.samples_per_clip=1", "evaluation.teacher_steps=2"),
    *(f"stage{n}.{key}" for n in (1, 2) for key in ("steps=2", "global_batch=2", "micro_batch=2")),
)
CAPTION = "Stripes glide, <b>slowly</b>, à gauche: 風 ${x}"


def stripes(seed):
    """Finer than a VAE that was fitted to photographs can keep."""
    phase = np.arange(32) * 1.6 + seed + np.arange(12)[:, None, None] * 0.05 + np.zeros((32, 1))
    return (128 + np.sin(phase)[..., None] * [90, 90, 90] + [9 * seed, 0, -9 * seed]).astype(np.uint8)


def folder_of(folder, seeds):
    folder.mkdir()
    for seed in seeds:
        write_video(folder / f"{seed}.mp4", stripes(seed), 12)
        (folder / f"{seed}.txt").write_text(CAPTION, encoding="utf-8")
    return folder


def run(clips, root, *keys, recipe="wan", command="e2e"):
    return tiny.call(command, [f"+recipe={recipe}", f"root={root}", f"data.raw_dir='{clips}'", *SHORT, *keys], root)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    clips = folder_of(folder / "my clips", range(2))
    (clips / "cut.mp4").write_bytes(b"no video")
    (clips / "cut.txt").write_text(CAPTION, encoding="utf-8")
    outcome = run(clips, folder / "run")
    assert outcome.status in (0, 1) and outcome.summary["evaluation"], outcome.out + outcome.err
    return outcome


def test_two_clips_of_one_caption_run_and_say_what_they_cannot_show(finished):
    assert "only one caption" in finished.out and "No caption has 8 clips" in finished.out
    assert finished.summary["distillation"]["good"] is not True
    plan = json.loads((finished.root / "plan.json").read_text())
    assert [prompt for prompt, _ in plan["evaluation_requests"]] == [CAPTION]


def test_enough_clips_of_several_captions_need_no_note():
    assert own.limits(["a"] * 8 + ["b"]) == []


def test_the_vae_keeps_more_of_the_clips_than_one_that_is_fitted_to_photographs(finished):
    def as_tensor(clips):
        return torch.from_numpy(clips).permute(0, 4, 1, 2, 3) / 127.5 - 1

    @torch.no_grad()
    def loss(vae):
        clip = as_tensor(stripes(1)[None, :9])
        return (vae.decode(vae.encode(clip).latent_dist.mode()).sample - clip).square().mean()

    general = fit_codec(as_tensor(stock_footage()[::2, :, :48, :48]))
    assert loss(AutoencoderKLWan.from_pretrained(finished.root / "base/vae")) < 0.6 * loss(general)


def test_other_clips_get_another_vae_and_the_same_clips_keep_theirs(finished, tmp_path):
    root = shutil.copytree(finished.root, tmp_path / "run")
    before = records.digest(root / "base/vae")
    for clips, is_same in ((finished.root.with_name("my clips"), True), (folder_of(tmp_path / "other", [3]), False)):
        outcome = run(clips, root, command="preprocess")
        assert outcome.status == 0, outcome.err
        assert (records.digest(root / "base/vae") == before) == is_same


def test_kandinskys_tokenizers_take_any_words(finished, tmp_path):
    outcome = run(finished.root.with_name("my clips"), tmp_path / "run", recipe="kandinsky5", command="preprocess")
    assert outcome.status == 0, outcome.err


def test_the_clips_must_be_named_and_be_there(tmp_path):
    outcome = tiny.call("e2e", ["+recipe=wan", f"root={tmp_path / 'run'}", *SHORT])
    assert outcome.status == 2 and "Name their folder with data.raw_dir" in outcome.err
    outcome = run(tmp_path / "absent", tmp_path / "run")
    assert outcome.status == 2 and "absent" in outcome.err and not (tmp_path / "run").exists()


def test_make_hands_over_the_folders_name_as_text():
    name = "my 'clips', $(x) ${y}"
    command = ["make", "--silent", "--old-file=install", "demo", f"CLIPS={name}", "ARGS=--cfg job"]
    done = subprocess.run(
        [*command, f"BIN={Path(sys.executable).parent}"], cwd=tiny.REPOSITORY, capture_output=True, text=True
    )
    config = yaml.safe_load(done.stdout)
    assert (config["data"]["raw_dir"], config["root"], config["data"]["sample"]) == (name, "data/wan_clips", "own")
