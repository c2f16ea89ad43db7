"""With no golden: what scenes do passes, and what broken generators do fails."""

import numpy as np
import pytest

import oracle
from oracle.golden import DegenerateClip, record
from oracle.goldens import defects
from tests.oracle.clips import encode, failed, pan

FRAMES = pan(frames=40, size=(96, 96))
TIMES = np.arange(40)


def lit(gains):
    return (FRAMES * np.reshape(gains, (40, 1, 1, 1))).clip(0, 255).astype(np.uint8)


def dithered():
    bayer = np.tile([[-24, 12], [24, -12]], (48, 48))[..., None]
    return (FRAMES // 2 + 24 + bayer).astype(np.uint8)


SCENES = {
    "a calm moment": lambda: FRAMES[np.where((TIMES > 10) & (TIMES < 17), 10, TIMES)],
    "a fade from black": lambda: lit(np.clip((TIMES - 3) / 8, 0, 1)),
    "a fade to black": lambda: lit(np.clip((33 - TIMES) / 8, 0, 1)),
    "a flashlight": lambda: lit(np.where(np.isin(TIMES, [8, 9, 20, 23, 24]), 1.2, 0.3)),
    "a swinging camera": lambda: FRAMES[np.abs(TIMES * 9 % 78 - 39)],
    "dither": dithered,
}
FAULTS = {
    "a frozen tail": (lambda: FRAMES[np.minimum(TIMES, 32)], "temporal_diff"),
    "a frozen tail under noise": (
        lambda: defects.noisy(FRAMES[np.minimum(TIMES, 30)], 2, np.random.default_rng(0)),
        "frozen_tail",
    ),
    "frozen for most of the time": (lambda: FRAMES[np.maximum(TIMES, 25)], "temporal_diff"),
    "a cut to black": (lambda: lit(TIMES < 34), "luma_std"),
    "black for most of the time": (lambda: lit(np.clip((12 - TIMES) / 8, 0, 1)), "luma_std"),
    "a fade to grey": (
        lambda: lit(g := np.clip((33 - TIMES) / 8, 0, 1)) + np.uint8(128 * (1 - g))[:, None, None, None],
        "luma_std",
    ),
    "a strobe throughout": (lambda: lit(np.where(TIMES % 2, 1, 0.3)), "flashing"),
}


@pytest.mark.parametrize("name", SCENES)
def test_a_scene_passes_and_can_be_recorded(name, tmp_path):
    clip = encode(tmp_path / "a.mp4", SCENES[name]())
    assert failed(oracle.check(clip)) == set()
    record(clip, tmp_path / "golden.mp4", {})
    assert oracle.check(clip, tmp_path / "golden.mp4")


@pytest.mark.parametrize("options", [{}, {"crf": "26", "g": "6"}], ids=["fine", "rough"])
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_and_is_not_recorded(name, options, tmp_path):
    make, check = FAULTS[name]
    clip = encode(tmp_path / "a.mp4", make(), **options)
    assert check in failed(oracle.check(clip))
    with pytest.raises(DegenerateClip):
        record(clip, tmp_path / "golden.mp4", {})


def test_recording_warns_about_haze_and_noise_only(tmp_path):
    clips = {
        "": FRAMES[:9],
        "hazy": FRAMES[:9] // 8 + 100,
        "noisy": defects.noisy(FRAMES[:9], 55, np.random.default_rng(0)),
    }
    for word, frames in clips.items():
        summary = record(encode(tmp_path / "a.mp4", frames), tmp_path / f"{word}golden.mp4", {}).summary()
        assert summary.count("Warning") == bool(word) and word in summary
