"""The `rerun` tolerance: content may differ from place to place, and nothing else may."""

import json

import numpy as np
import pytest
from scipy import ndimage

import oracle
from oracle.goldens import defects
from oracle.goldens.harmless import reencoded
from oracle.judge import rerun
from tests.benchmarks import oracle_unseen
from tests.oracle.clips import encode, failed, pan

DEFECTS = {defect.name: defect for defect in defects.LIBRARY + oracle_unseen.DEFECTS}
# These hold however far the content has drifted.
DESPITE_DRIFT = {
    "brighter": ("brightness", 2),
    "colour cast": ("tint", 1.5),
    "range squeezed": ("contrast", 1),
    "oversaturated": ("saturation", 1),
    "red and blue swapped": ("hue", 1),
    "blur": ("blur", 1),
    "oversharpened": ("sharpen", 1),
    "noise": ("noise", 4),
    "flicker": ("flicker", 1),
    "black frame": ("flash", 1),
    "half speed": ("pace", 0.3),
    "repeated frame": ("jolt", 1),
    "reversed": ("course", 1),
    "seams": ("line", 2),
    "checkerboard": ("pattern", 2),
    "mirrored": ("ms_ssim", 1),
}
WITHOUT_DRIFT = {
    "swapped frames": ("ghost", 1),
    "displaced": ("displacement", 1),
    "banding": ("banding", 1.5),
    "blotch in one frame": ("patch", 2),
    "dead pixels": ("speck", 1),
    "frozen patch": ("tile", 1),
    "garbage frame": ("smudge", 1),
}


def drifted(frames, seed=0):
    """Things lie a few pixels elsewhere, each its own way, as in a rerun on another GPU."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, *frames.shape[1:3])), (0, 8, 8))
    places = np.indices(frames.shape[1:3]) + 1.5 * field / field.std()
    rows, columns = places.round().astype(int).clip(0, frames.shape[1] - 1)
    return frames[:, rows, columns]


def test_a_rerun_passes_with_no_sidecar_and_exact_says_that_it_would(frames, golden, calibrated):
    clip = drifted(frames)
    result = oracle.check(clip, golden)
    assert (failed(result), result.tolerance, result["ms_ssim"].value < 0.95) == (set(), "rerun", True)
    assert "it misses a blotch" in result.table()
    strict = oracle.check(clip, calibrated)
    assert (strict.passed, strict.tolerance, strict.passes_as_rerun) == (False, "exact", True)
    assert oracle.check(clip, calibrated, tolerance="rerun")
    assert not oracle.check(defects.add(clip, 20), calibrated).passes_as_rerun


@pytest.mark.parametrize("name", DESPITE_DRIFT | WITHOUT_DRIFT)
def test_each_fault_trips_its_check(name, frames, golden):
    check, scale = (DESPITE_DRIFT | WITHOUT_DRIFT)[name]
    base = drifted(frames) if name in DESPITE_DRIFT else frames
    assert check in failed(oracle.check(list(DEFECTS[name].clip(base, 7, scale)), golden))


def test_every_check_has_such_a_fault():
    tripped = {check for check, _ in (DESPITE_DRIFT | WITHOUT_DRIFT).values()}
    assert tripped == {"ms_ssim", *(each.name for each in rerun.RERUN_CHECKS)}


def grey_scene(radius=14, lower=0):
    """A pan over a photograph that has lost nearly all its colour, in which one red ball rolls."""
    frames = np.stack(list(defects.chroma(pan("coffee"), 0.06)))
    rows, columns = np.indices(frames.shape[1:3])
    for index, frame in enumerate(frames):
        frame[np.hypot(rows - 120 - lower, columns - 40 - 5 * index) < radius] = (200, 50, 40)
    return frames


def test_a_rerun_of_a_nearly_grey_scene_passes_though_its_one_coloured_thing_differs(monkeypatch):
    golden, again = grey_scene(), drifted(grey_scene(radius=16.7, lower=3))
    assert failed(oracle.check(again, golden)) == set()
    monkeypatch.setattr(rerun, "GREY_LEEWAY", 1)
    assert failed(oracle.check(again, golden)) == {"saturation"}


@pytest.mark.parametrize(
    ("name", "check"), [("red and blue swapped", "hue"), ("colour cast", "tint"), ("grey", "saturation")]
)
def test_a_colour_fault_in_a_nearly_grey_scene_still_fails(name, check):
    assert check in failed(oracle.check(list(DEFECTS[name].clip(drifted(grey_scene()))), grey_scene()))


@pytest.mark.parametrize("photo", ["coffee", "chelsea", "rocket"])
@pytest.mark.parametrize("colour", [0.1, 0.3, 1.0])
def test_a_ten_bit_copy_passes_against_an_eight_bit_one(photo, colour):
    pale = list(defects.chroma(pan(photo), colour))
    eight, ten = (list(reencoded(pale, pix_fmt=depth, crf="16")) for depth in ("yuv420p", "yuv420p10le"))
    assert failed(oracle.check(ten, eight)) == failed(oracle.check(eight, ten)) == set()


def test_the_floor_lies_above_the_goldens_own_solid_or_frozen_copy(frames, golden):
    copies = [oracle.check(list(DEFECTS[name].clip(frames)), golden) for name in ("solid", "frozen")]
    assert not any(copies)
    lowest = min(copies, key=lambda result: result["ms_ssim"].value)["ms_ssim"]
    assert lowest.value < lowest.limit < 0.5


def test_a_sidecar_keeps_the_tolerance_and_good_clips_widen_only_what_they_move(own, frames):
    before = oracle.calibrate(own, tolerance="rerun")
    bright = defects.add(frames, 5)
    assert failed(oracle.check(bright, own)) == {"brightness"}
    after = oracle.calibrate(own, good=[bright], bad=[defects.add(frames, 8)], tolerance="rerun")
    assert {name for name in after.limits if after.limits[name] != before.limits[name]} == {"brightness"}
    assert oracle.check(bright, own).tolerance == "rerun" and oracle.check(bright, own)
    assert not oracle.check(defects.add(frames, 8), own)


def test_at_exact_too_good_clips_leave_other_limits_alone(own, frames, tmp_path):
    before = json.loads(own.with_suffix(".json").read_text())["limits"]
    frames[:, 40:56, 40:56] = frames[:, 44:60, 44:60]
    after = oracle.calibrate(own, good=[encode(tmp_path / "a.mkv", frames, "ffv1", "bgr0")]).limits
    assert after["patch"] > 2 * before["patch"]
    assert [after[name] for name in ("brightness", "tint", "blur")] == [
        before[x] for x in ("brightness", "tint", "blur")
    ]


def test_an_unknown_tolerance_is_refused(own):
    with pytest.raises(oracle.OracleError, match="exact or rerun"):
        oracle.check(own, own, tolerance="loose")
    own.with_suffix(".json").write_text(own.with_suffix(".json").read_text().replace('"exact"', '["exact"]'))
    with pytest.raises(oracle.OracleError, match="exact or rerun"):
        oracle.check(own, own)
