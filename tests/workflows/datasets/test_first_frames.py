"""An image-to-video model on clips, some of which give no sample."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage.io import imsave

from tests.workflows import rig, tiny
from tests.workflows.datasets.helpers import ALONE, CountingEncoders, noise, open_store, write_clip
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets import images
from workflows.datasets.manifests import STILL, Skipped, read_dataset
from workflows.datasets.preprocess import preprocess
from workflows.datasets.windows import Cutting, require_first_frame

KEYS = ("scale=mini", "video.num_frames=5", "data.buckets=[48x32,32x48]")


@pytest.fixture
def raw(tmp_path, monkeypatch):
    """One good clip, one that is too short, and a still."""
    monkeypatch.chdir(tmp_path)
    write_clip(Path("raw/walk.mov"), noise(0, 12))
    write_clip(Path("raw/blink.mov"), noise(1, 2))
    Image.fromarray(noise(2)[0]).save("raw/photo.png")
    for name in ("walk", "blink", "photo"):
        Path(f"raw/{name}.txt").write_text(f"A {name}.")
    return tmp_path / "raw"


def cutting(recipe):
    return Cutting.of(rig.configure(f"+recipe={recipe}", *KEYS))


def test_a_still_is_skipped_and_named_even_if_another_model_kept_it(raw):
    dataset, out = read_dataset(raw, stills=True), Path("out")
    preprocess(dataset, out, cutting("wan"), CountingEncoders(), ALONE)
    assert open_store(out).ids == ["photo.png", "walk.mov"]
    summary = preprocess(dataset, out, cutting("wan_i2v"), CountingEncoders(), ALONE)
    assert open_store(out).ids == ["walk.mov"]
    assert Skipped("photo.png", STILL) in summary.skipped and summary.clips_encoded == 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["generation.prompt=A blink."], "blink.mov: too short"),
        (["generation.prompt=A photo."], "photo.png: it is a still"),
        (["generation.prompt_file=both.txt", "generation.prompt_count=2"], "blink.mov: too short"),
        (["evaluation.enabled=true", "evaluation.prompt_file=raw/blink.txt"], "Give evaluation.prompt_file a column"),
    ],
)
def test_a_prompt_whose_clips_are_all_skipped_is_refused_before_any_work(raw, keys, cause):
    Path("both.txt").write_text("A walk.\nA blink.\n")
    keys = ["+recipe=wan_i2v", "data.raw_dir=raw", *KEYS, *keys]
    outcome = tiny.run("e2e", None, "run", *keys, without=["model.init_from"])
    assert outcome.status == 2 and cause in outcome.err, outcome.err
    assert not Path("run").exists()


@pytest.mark.parametrize("captions", [["A walk."], ["A photo.", "A walk."]])
def test_one_usable_clip_is_enough(raw, captions):
    (raw / "blink.txt").write_text("A walk.")
    require_first_frame(read_dataset(raw, stills=True), cutting("wan_i2v"), captions, "")


@pytest.mark.parametrize("colour", [False, True])
def test_a_tiff_of_floats_gives_its_picture_or_a_refusal(tmp_path, colour):
    levels = np.tile(np.linspace(0, 255, 48).round(), (32, 1))
    picture = np.stack([levels] * 3, axis=-1)
    floats = ((picture if colour else levels) / 255).astype(np.float32)
    imsave(tmp_path / "start.tiff", floats, check_contrast=False)
    if colour:
        with pytest.raises(Refusal, match=r"start\.tiff"):
            images.load(str(tmp_path / "start.tiff"), Geometry(32, 48, 5, 12))
    else:
        assert np.array_equal(images.load(str(tmp_path / "start.tiff"), Geometry(32, 48, 5, 12)), picture)
