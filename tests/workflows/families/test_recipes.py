"""Each recipe at `scale=toy`, shortened. `make studies` runs them in full."""

import re
import shutil
from dataclasses import replace
from functools import cache
from itertools import islice
from unittest import mock

import numpy as np
import pytest

from oracle.metrics import ms_ssim
from oracle.video import read_video, write_video
from tests.benchmarks import verdicts
from tests.workflows import rig, tiny
from workflows.core.folder import RunFolder
from workflows.datasets.sample import SAMPLES

pytestmark = pytest.mark.slow

# So short a run of Wan does not yet start at its image.
STATUS = {"wan": 0, "wan_i2v": 1, "kandinsky5_i2v": 0, "wan_a14b_i2v": 1}
RECIPES = list(STATUS)
SHORT = (
    *("scale=toy", "oracle.reference=null", "wandb.mode=disabled", "model.mini.width=64", "model.mini.blocks=2"),
    *(f"stage{n}.{key}" for n in (1, 2) for key in ("steps=8", "global_batch=2", "micro_batch=2")),
    *("validation.every=2", "validation.prompts=2", "validation.seeds=1", "validation.patience=0"),
    *("evaluation.max_prompts=2", "evaluation.samples_per_clip=1", "evaluation.teacher_steps=3", "export.lora_rank=2"),
)


@pytest.fixture(scope="module")
def run_of(tmp_path_factory):
    def few(name):
        world = SAMPLES[name]
        return replace(
            world, captions=dict(islice(world.captions.items(), 6)), clips=lambda x: islice(world.clips(x), 6)
        )

    @cache
    def made(recipe):
        root = tmp_path_factory.mktemp(recipe) / "run"
        outcome = tiny.call("e2e", [f"+recipe={recipe}", f"root={root}", *SHORT], root)
        assert outcome.status == STATUS[recipe] and outcome.summary["oracle"], outcome.out + outcome.err
        return outcome

    with mock.patch.dict(SAMPLES, dots=few("dots"), changing_dots=few("changing_dots")):
        yield made


def frames_by_card(root, folder, monkeypatch):
    monkeypatch.chdir(root.parent)
    code, names = re.search(r"(?s)```python\n(.*?)```", (root / folder / "README.md").read_text())[1], {}
    assert {*re.findall(r"(?m)^(?:from|import) (\w+)", code)} == {"torch", "diffusers"}
    exec(code, names)
    frames = np.stack(names["frames"])
    return frames if frames.dtype == np.uint8 else (frames * 255).round().astype(np.uint8)


@pytest.mark.parametrize("recipe", RECIPES)
def test_stock_diffusers_alone_gives_the_judged_video(run_of, recipe, tmp_path, monkeypatch):
    outcome = run_of(recipe)
    write_video(tmp_path / "stock.mp4", frames := frames_by_card(outcome.root, "student", monkeypatch), 8)
    assert np.array_equal(read_video(tmp_path / "stock.mp4"), read_video(outcome.root / "generated/video.mp4"))
    adapted = frames_by_card(outcome.root, "lora", monkeypatch)
    assert ms_ssim(adapted, frames).mean() == pytest.approx(outcome.summary["adapter"]["ms_ssim"], abs=1e-3)


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_verdict_asks_about_the_image_only_where_there_is_one(run_of, recipe):
    summary = run_of(recipe).summary
    asked = {check["name"] for check in summary["oracle"]["checks"]} & {"starts_at_image", "moves"}
    assert len(asked) == 2 * recipe.endswith("i2v")
    assert summary["evaluation"]["teacher"]["sampler"].startswith("UniPC" if "wan" in recipe else "Euler")


# A14B draws its first frame itself, which a tiny one has not learnt. `make studies` asks this of the toy one.
@pytest.mark.parametrize("recipe", ["wan_i2v", "kandinsky5_i2v"])
def test_a_student_that_copies_its_first_frame_goes_red(run_of, recipe):
    outcome = run_of(recipe)
    assert "copy of one frame" not in outcome.out
    fault = verdicts.student_samples(verdicts.copies_first_frame)
    case = verdicts.Case("it is a copy of one frame", keys=("evaluation.enabled=false",), fault=fault)
    status, why = verdicts.attempt(outcome.root, case)
    assert status == 1 and case.reason in why, why


def test_a_root_is_not_continued_by_another_familys_recipe(run_of, tmp_path):
    root = shutil.copytree(run_of("wan").root, tmp_path / "run")
    outcome = tiny.call("e2e", ["+recipe=kandinsky5", f"root={root}", "resume=true"])
    assert outcome.status == 2 and "holds a wan run" in outcome.err


def test_a_recipes_numbers_for_a_scale_give_way_to_the_users():
    assert rig.configure("+recipe=kandinsky5_i2v", "scale=toy").video.num_frames == 17
    assert rig.configure("+recipe=kandinsky5_i2v", "scale=full").video.num_frames == 121
    assert rig.configure("+recipe=kandinsky5_i2v", "scale=toy", "video.num_frames=9").video.num_frames == 9


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_fresh_run_takes_nothing_of_the_last_one_for_the_users(run_of, recipe, tmp_path):
    root = shutil.copytree(run_of(recipe).root, tmp_path / "run")
    with RunFolder(root).claim("toy", clear=True):
        assert not (root / "kept").exists() and not (root / "generated").exists()
