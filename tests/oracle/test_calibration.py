import json

import numpy as np
import pytest
from PIL import Image

import oracle
from oracle.golden import DegenerateClip, load_golden, record
from oracle.goldens import defects
from oracle.video import write_video
from tests.oracle.clips import encode, failed, pan


def snapshot(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def rerun(frames, seed):
    """Smooth errors of colour and texture that drift over the clip, as another training run leaves."""
    rng = np.random.default_rng(seed)

    def field(cells, levels):
        planes = rng.normal(0, levels, (3, cells, cells)).astype(np.float32)
        return np.dstack([Image.fromarray(plane).resize((176, 176), Image.Resampling.BICUBIC) for plane in planes])

    start, end = (field(6, 4) + field(30, 5) for _ in range(2))
    drift = np.linspace(0, 1, len(frames))[:, None, None, None]
    return np.clip(frames + start * (1 - drift) + end * drift + rng.normal(0, 1.5, 3), 0, 255).astype(np.uint8)


def test_the_floor_lies_between_the_good_and_the_bad(calibrated):
    text = calibrated.with_suffix(".json").read_text()
    seen, floor = json.loads(text)["calibration"], json.loads(text)["limits"]["ms_ssim"]
    assert max(seen["bad_ms_ssim"].values()) < floor < min(seen["good_ms_ssim"].values())
    assert set(seen["exposed"]) == {defect.name for defect in defects.LIBRARY}
    assert oracle.check(calibrated, calibrated)["ms_ssim"].limit == floor


def test_reruns_widen_the_gate_and_it_says_what_that_costs(own, frames, tmp_path):
    clips = [encode(tmp_path / f"{seed}.mp4", rerun(frames, seed)) for seed in range(12)]
    assert not oracle.check(clips[-1], own).passed
    calibration = oracle.calibrate(own, good=clips[:4])
    assert [failed(oracle.check(clip, own)) for clip in clips] == [set()] * 12
    assert {"solid", "frozen", "cut", "repeated frame", "mirrored"} <= calibration.exposed.keys()
    assert "colour cast" in calibration.blind
    assert f"cannot expose: {calibration.blind[0]}" in calibration.table()
    assert load_golden(own).provenance == {"prompt": "an astronaut"}
    assert str(tmp_path) not in own.with_suffix(".json").read_text()


def test_a_grey_golden_admits_that_it_cannot_expose_colour(tmp_path):
    write_video(tmp_path / "a.mp4", pan("camera", size=(75, 51)), 24)
    assert {"grey", "red and blue swapped"} <= set(oracle.calibrate(tmp_path / "a.mp4").blind)


def test_a_bad_clip_that_would_pass_tightens_a_limit(own, frames, tmp_path):
    good = encode(tmp_path / "good.mkv", defects.add(frames, 8), "ffv1", "bgr0")
    bad = encode(tmp_path / "bad.mkv", defects.add(frames, 13), "ffv1", "bgr0")
    calibration = oracle.calibrate(own, good=[good], bad=[bad, encode(tmp_path / "short.mp4", frames[:3])])
    assert oracle.check(good, own).passed
    assert not oracle.check(bad, own).passed
    assert "tightened" in calibration.notes[-1]
    assert calibration.exposed["bad clip 2 (short.mp4)"] == ["geometry"]


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        ("bad", lambda frames: frames),
        ("good", lambda frames: [frames[0]] * 17),
        ("good", lambda frames: pan("coffee")),
        ("good", lambda frames: frames[:9]),
        ("good", lambda frames: [*frames[:16], frames[0] * 0]),
    ],
)
def test_overlap_is_refused_and_changes_nothing(kind, change, own, frames, tmp_path):
    before = snapshot(own.parent)
    with pytest.raises(DegenerateClip, match=f"{kind} clip"):
        oracle.calibrate(own, **{kind: [encode(tmp_path / "a.mp4", change(frames))]})
    assert snapshot(own.parent) == before


def test_a_stale_sidecar_is_refused_and_its_provenance_not_inherited(own):
    write_video(own, pan("coffee", size=(64, 64)), 24)
    for use in (load_golden, lambda path: oracle.check(path, path)):
        with pytest.raises(oracle.OracleError, match="stale"):
            use(own)
    oracle.calibrate(own)
    assert load_golden(own).provenance is None


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2"),
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: text.replace('"blur":', '"blurr":'), "unknown limits: blurr"),
        (lambda text: text.replace('"pause": 0.5', '"pause": NaN'), "must be a number"),
        (lambda text: text.replace('"pause": 0.5', '"pause": "0,5"'), "must be a number"),
        (lambda text: "[]", "it is not one"),
    ],
)
def test_a_damaged_sidecar_is_refused(edit, message, own):
    path = own.with_suffix(".json")
    path.write_text(edit(path.read_text()))
    with pytest.raises(oracle.OracleError, match=message):
        load_golden(own)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_sidecar_edited_on_windows_is_obeyed(encoding, own):
    data = json.loads(own.with_suffix(".json").read_text())
    data["limits"]["blur"] = 3
    own.with_suffix(".json").write_text(json.dumps(data, indent=1), encoding, newline="\r\n")
    assert oracle.check(own, own)["blur"].limit == 3


def test_someone_elses_json_is_never_overwritten(own, golden):
    own.with_suffix(".json").write_text('{"caption": "mine"}')
    before = snapshot(own.parent)
    for write in (lambda: oracle.calibrate(own), lambda: record(golden, own, {})):
        with pytest.raises(oracle.OracleError, match="it is not one"):
            write()
    assert snapshot(own.parent) == before


def test_loading_a_golden_without_a_sidecar(golden, frames, tmp_path):
    assert (load_golden(golden).provenance, load_golden(golden).geometry.frames) == (None, 17)
    (tmp_path / "lfs.mp4").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    encode(tmp_path / "solid.mp4", frames * 0)
    for name, message in {"lfs.mp4": "git lfs pull", "solid.mp4": "solid", "none.mp4": "does not exist"}.items():
        with pytest.raises(oracle.OracleError, match=message):
            load_golden(tmp_path / name)


def test_recording_keeps_the_previous_golden_for_review(own, tmp_path):
    before = snapshot(own.parent)
    clip = encode(tmp_path / "new.mp4", pan("coffee", size=(96, 64)))
    record(clip, own, {"seed": 3})
    after = snapshot(own.parent)
    assert after["video.mp4"] == clip.read_bytes()
    assert (after["video.previous.mp4"], after["video.previous.json"]) == (before["video.mp4"], before["video.json"])
    assert len(after) == 5
    assert load_golden(own).provenance == {"seed": 3}
    with Image.open(own.with_name("video.review.png")) as sheet:
        assert sheet.width > 2 * 176


def test_a_pause_can_be_recorded_in_a_new_folder(tmp_path):
    frames = pan(size=(64, 64))
    frames[4:8] = frames[4]
    record(encode(tmp_path / "a.mp4", frames), tmp_path / "new" / "video.mp4", {})
    assert snapshot(tmp_path / "new").keys() == {"video.mp4", "video.json"}


@pytest.mark.parametrize(
    "change",
    [
        lambda frames: frames * 0 + 90,
        lambda frames: [frames[0]] * 17,
        lambda frames: [*frames[:3]] + [frames[3]] * 14,
        lambda frames: [*frames[:16], frames[0] * 0],
        lambda frames: frames[:1],
        lambda frames: np.random.default_rng(0).integers(0, 256, frames.shape, np.uint8),
    ],
    ids=["solid", "frozen", "mostly frozen", "black frame", "one frame", "noise"],
)
def test_a_degenerate_clip_is_not_recorded(change, own, frames, tmp_path):
    before = snapshot(own.parent)
    with pytest.raises(DegenerateClip, match="not recorded"):
        record(encode(tmp_path / "a.mp4", change(frames)), own, {})
    assert snapshot(own.parent) == before
