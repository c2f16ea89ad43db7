import dataclasses
import json

import numpy as np
import pytest

import oracle
from oracle.goldens import defects
from oracle.judge.checks import EXACT_CHECKS
from oracle.measure import pixels
from tests.benchmarks import oracle_unseen
from tests.oracle.clips import encode, failed, pan

CORE = ["geometry", "luma_std", "temporal_diff", "ms_ssim"]
DEFECTS = {defect.name: defect for defect in defects.LIBRARY + oracle_unseen.DEFECTS}
CAUGHT_BY = {
    "solid": "luma_std",
    "frozen": "temporal_diff",
    "cut": "geometry",
    "mirrored": "ms_ssim",
    "garbage frame": "worst_frame",
    "repeated frame": "timing",
    "ghosting": "ghost",
    "swapped frames": "motion",
    "flicker": "flicker",
    "brighter": "brightness",
    "colour cast": "tint",
    "range squeezed": "contrast",
    "oversaturated": "saturation",
    "vignette": "shading",
    "red and blue swapped": "colour",
    "blotch in one frame": "patch",
    "dead pixels": "speck",
    "displaced": "shift",
    "blur": "blur",
    "oversharpened": "sharpen",
    "noise": "noise",
    "tile offsets": "tile",
    "frozen patch": "frozen_patch",
    "local blur": "smudge",
    "seams": "seam",
    "checkerboard": "pattern",
    "banding": "tone",
}


@pytest.fixture
def judge(tmp_path):
    return lambda frames, golden=None, **expected: oracle.check(encode(tmp_path / "c.mp4", frames), golden, **expected)


@pytest.mark.parametrize("name", DEFECTS)
def test_each_defect_fails_and_by_the_check_meant_for_it(name, frames, calibrated, judge):
    failures = failed(judge(DEFECTS[name].clip(frames, seed=7), calibrated))
    assert failures
    assert name not in CAUGHT_BY or CAUGHT_BY[name] in failures


def test_every_check_has_a_defect_that_trips_it():
    assert set(CAUGHT_BY.values()) == {*CORE, *(check.name for check in EXACT_CHECKS)}


@pytest.mark.parametrize("name", oracle_unseen.HARMLESS)
def test_harmless_copies_pass_with_and_without_a_sidecar(name, frames, golden, calibrated, tmp_path):
    copy = oracle_unseen.HARMLESS[name](frames, np.random.default_rng(3))
    clip = encode(tmp_path / "a.mkv", copy, "ffv1", "bgr0")
    assert failed(oracle.check(clip, calibrated)) == failed(oracle.check(clip, golden)) == set()
    assert oracle.check(clip, golden, tolerance="exact")


def test_without_a_sidecar_fastvideos_limits_apply_at_exact(golden):
    result = oracle.check(golden, golden, tolerance="exact")
    assert [result[name].limit for name in CORE[1:]] == [2.0, 0.2, 0.95]
    assert result["ms_ssim"].value == 1
    assert "FastVideo's limits" in result.table()


def test_a_cut_clip_fails_on_its_length_alone(frames, calibrated, judge):
    result = judge(frames[:9], calibrated)
    assert failed(result) == {"geometry"}
    assert result["geometry"].detail == "9 frames, not 17"
    assert judge([*frames, frames[0]], calibrated)["geometry"].detail == "18 frames, not 17"


def test_the_core_checks_are_always_reported_as_strict_json(frames, golden, judge, tmp_path):
    (tmp_path / "junk.mp4").write_text("junk")
    results = [judge(frames), judge(frames[:1], golden), judge(frames[:, :100], golden), judge(frames[:1])]
    results.append(oracle.check(tmp_path / "junk.mp4", golden))
    assert [bool(result) for result in results] == [True, False, False, False, False]
    for result in results:
        checks = json.loads(json.dumps(result.to_dict(), allow_nan=False))["checks"]
        assert [check["name"] for check in checks[1:5]] == CORE
        assert all({"name", "passed", "value", "limit", "frame"} <= check.keys() for check in checks)


def test_a_nan_score_fails(golden, monkeypatch):
    scan = pixels.Scanner.scan

    def poisoned(*arguments):
        pictures, difference = scan(*arguments)
        return pictures, dataclasses.replace(difference, ms_ssim=np.nan)

    monkeypatch.setattr(pixels.Scanner, "scan", poisoned)
    assert failed(oracle.check(golden, golden)) == {"ms_ssim"}
    result = oracle.check(golden, golden, tolerance="exact")
    assert failed(result) == {"ms_ssim", "worst_frame"}
    assert "NaN" not in json.dumps(result.to_dict())


@pytest.mark.parametrize(("black", "first"), [(slice(1, None), 1), (slice(11, 12), 11)])
def test_a_black_frame_is_named(black, first, frames, golden, judge):
    frames[black] = 0
    for result in (judge(frames), judge(frames, golden)):
        assert (result["luma_std"].passed, result["luma_std"].frame) == (False, first)


def test_a_local_fault_names_its_frame_and_region(frames, calibrated, judge):
    frames[6, 32:48, 120:136] ^= 128
    result = judge(frames, calibrated)
    for check in (result["patch"], result["speck"], result["tile"]):
        x, y, width, height = check.region
        assert check.frame == 6
        assert x < 136 and x + width > 120 and y < 48 and y + height > 32


def test_a_fault_late_in_a_long_clip_is_not_averaged_away(judge, tmp_path):
    frames = pan(frames=130, size=(64, 64))
    golden = encode(tmp_path / "golden.mp4", frames)
    frames[100:, :, 32] = defects.add(frames[100:, :, 32], 9)
    for seam in (judge(frames, golden, tolerance="exact")["seam"], judge(frames, golden)["line"]):
        assert not seam.passed
        assert seam.frame >= 100 and seam.region.x in (31, 32)


def test_chroma_alone_fails_without_calibration(frames, golden, judge):
    assert "saturation" in failed(judge(defects.chroma(frames, 1.8), golden))


@pytest.mark.parametrize("hold", [1, 2, 3])
def test_two_pictures_flashing_fail_without_a_golden(hold, frames, judge):
    other = pan("coffee")
    assert "flashing" in failed(judge([(frames, other)[t // hold % 2][t] for t in range(17)]))


def test_noise_fails_without_a_golden(frames, judge):
    rng = np.random.default_rng(0)
    assert "static" in failed(judge(rng.integers(0, 256, frames.shape, np.uint8)))
    latents = rng.integers(0, 256, (17, 11, 11, 3), np.uint8)
    assert "churn" in failed(judge(latents.repeat(16, 1).repeat(16, 2)))


def test_noise_does_not_hide_a_frozen_clip(frames, tmp_path):
    grainy = defects.noisy([frames[0]] * 17, 2, np.random.default_rng(0))
    assert failed(oracle.check(encode(tmp_path / "a.mkv", grainy, "ffv1", "bgr0"))) == {"movement", "frozen_tail"}


def test_scene_cuts_fast_pans_and_fine_texture_pass_without_a_golden(judge):
    shots = [pan(photo, 8, travel=0.28) for photo in ("astronaut", "coffee", "astronaut", "rocket", "chelsea")]
    assert failed(judge(np.concatenate([*shots, pan("grass", 8, travel=0.05)]))) == set()


def test_real_generations_pass_without_a_golden(real_clips):
    for name in ("videos/cat.mp4", "videos/dog.mp4", "golden/fastvideo_kandinsky5.mp4"):
        assert failed(oracle.check(real_clips / name)) == set()


def test_a_pause_or_a_black_frame_that_the_golden_has_is_no_fault(frames, judge, tmp_path):
    frames[5:9] = frames[5]
    frames[0] = 0
    golden = encode(tmp_path / "golden.mp4", frames)
    assert failed(judge(frames)) == {"luma_std"}
    assert failed(judge(frames, golden)) == set()
    frames[13] = frames[12]
    stall = judge(frames, golden)["temporal_diff"]
    assert (stall.passed, stall.frame) == (False, 13)


def test_a_calm_golden_passes_and_still_exposes_a_frozen_clip(frames, judge, tmp_path):
    calm = np.stack([frames[0]] * 17)
    calm[:, 80:92, 80:92] = frames[:, 80:92, 80:92]
    golden = encode(tmp_path / "golden.mp4", calm)
    assert failed(judge(calm, golden)) == set()
    assert "temporal_diff" in failed(judge([calm[0]] * 17, golden))


@pytest.mark.parametrize("name", ["solid", "frozen"])
def test_a_degenerate_golden_passes_nothing(name, frames, tmp_path):
    encode(tmp_path / "a.mp4", DEFECTS[name].clip(frames), crf="28", g="6")
    with pytest.raises(oracle.OracleError, match=f"unusable.*{name}"):
        oracle.check(tmp_path / "a.mp4", tmp_path / "a.mp4")


def test_the_assertion_helper(frames, golden, tmp_path):
    assert oracle.assert_video(golden, golden, frames=17).passed
    with pytest.raises(AssertionError, match=r"ms_ssim +FAIL"):
        oracle.assert_video(encode(tmp_path / "a.mp4", frames[::-1]), golden, report=tmp_path / "a.html")
    assert "FAIL" in (tmp_path / "a.html").read_text()
