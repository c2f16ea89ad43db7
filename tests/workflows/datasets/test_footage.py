"""Buckets, windows, the account, and the layouts that are not a text file."""

import json
import logging
import tarfile
from dataclasses import replace

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from PIL import Image

from oracle.video import read_video
from tests.workflows.datasets.helpers import GEOMETRY, greys, make_dataset, noise, open_store, rows_of, run, write_clip
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets import cuts, text
from workflows.datasets.manifests import read_dataset
from workflows.datasets.prompts import read_prompts
from workflows.datasets.windows import Cutting, Window, cut

WIDE, TALL, LONG = GEOMETRY, Geometry(32, 16, 5, 24), replace(GEOMETRY, num_frames=9)


@pytest.fixture
def raw(tmp_path):
    return tmp_path / "raw"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def captioned(path, frames, fps=24):
    path.parent.mkdir(exist_ok=True)
    write_clip(path, frames, fps) if path.suffix == ".mov" else Image.fromarray(frames[0]).save(path)
    path.with_suffix(".txt").write_text(path.stem)
    return path


def buckets_of(out):
    store = open_store(out)
    return {name: bucket.geometry for name, bucket in zip(store.ids, store.bucket_of, strict=True)}


def test_each_clip_goes_to_the_nearest_bucket_in_shape_and_length(raw, out):
    for name, shape in {
        "long.mov": (12, 20, 36),
        "short.mov": (6,),
        "tall.mov": (12, 64, 36),
        "a.png": (1, 50, 30),
    }.items():
        captioned(raw / name, noise(0, *shape))
    captioned(raw / "blink.mov", noise(0, 3))
    account, _ = run(raw, out, buckets=(WIDE, TALL, LONG))
    assert buckets_of(out) == {
        "a.png": replace(TALL, num_frames=1),
        "long.mov": LONG,
        "short.mov": WIDE,
        "tall.mov": TALL,
    }
    assert [(skip.id, skip.reason[:9]) for skip in account.skipped] == [("blink.mov", "too short")]
    assert run(raw, out, buckets=(WIDE, TALL, LONG))[1].opened == []


def test_a_portrait_keeps_its_head_in_a_portrait_bucket_and_the_account_says_so_without(raw, out):
    frames = greys([0] * 5, 32, 16)
    frames[:, :4] = 255
    captioned(raw / "portrait.mov", frames)
    account, encoders = run(raw, out)
    assert (account.cropped_share, encoders.clips[0].max()) == (0.75, -1) and "data.buckets" in account.notes[0]
    account, encoders = run(raw, out, buckets=(WIDE, TALL))
    assert (account.cropped_share, encoders.clips[0][:, :, :4].min(), account.notes) == (0, 1, [])


def test_a_photograph_is_turned_upright(raw, out):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(noise(0)[0]).save(captioned(raw / "a.jpg", noise(0)), exif=exif)
    run(raw, out, buckets=(WIDE, TALL))
    assert buckets_of(out) == {"a.jpg": replace(TALL, num_frames=1)}


def test_a_minute_gives_several_samples_in_one_pass(raw, out, monkeypatch):
    slow = replace(GEOMETRY, fps=4)
    path = captioned(raw / "minute.mov", greys(range(240)), fps=4)
    account, _ = run(raw, out, slow)
    assert (account.samples, account.seconds, account.unused_seconds) == (1, 60, 58.75)
    assert "data.windows=48" in account.notes[0]
    account, encoders = run(raw, out, slow, windows=4)
    assert open_store(out).ids == ["minute.mov", "minute.mov@120", "minute.mov@180", "minute.mov@60"]
    assert [round(float(clip[0, 0, 0, 0] + 1) * 127.5) for clip in encoders.clips] == [60, 120, 180]
    assert run(raw, out, slow, windows=48)[0].unused_seconds == 0

    opened, real = [], av.open
    monkeypatch.setattr(av, "open", lambda *given, **named: opened.append(given) or real(*given, **named))
    assert (len(list(cut(path, Cutting(slow, windows=6)))), len(opened)) == (7, 1)


def test_no_window_crosses_a_cut(raw):
    scenes = [20] * 3 + [200] * 7 + [90] * 4 + [160] * 11
    path = captioned(raw / "a.mov", greys(np.array(scenes) + np.arange(25)))
    assert [each.start for each in cut(path, Cutting(GEOMETRY, windows=9)) if isinstance(each, Window)] == [3, 14, 19]
    assert list(cut(path, Cutting(GEOMETRY, (WIDE, replace(WIDE, num_frames=13)), 9)))[-1].geometry == WIDE


def test_a_clip_of_only_short_scenes_says_so(raw, out):
    captioned(raw / "a.mov", greys([20, 21, 22, 200, 201, 202] * 3))
    with pytest.raises(Refusal, match="no scene between its cuts lasts 5 frames"):
        run(raw, out, windows=2)


def test_cuts_between_real_clips_are_found_and_none_within_them(real_clips):
    clips = [[*map(cuts.thumbnail, read_video(path)[::2])] for path in sorted(real_clips.glob("videos/*.mp4"))]
    assert [cuts.last_cut(clip) for clip in clips] == [0] * 5
    assert {cuts.last_cut(one + other) - len(one) for one in clips for other in clips if one is not other} == {0}


def test_the_windows_before_damage_are_kept(raw, out):
    path = captioned(raw / "a.mov", greys(range(20)))
    content = bytearray(path.read_bytes())
    start = [index for index in range(len(content)) if content[index : index + 4] == b"IDAT"][12]
    content[start : start + 30] = bytes(30)
    path.write_bytes(content)
    account, _ = run(raw, out, windows=4)
    assert account.samples == 2 and "a.mov is used only in part" in account.notes[0]


def test_every_captioned_file_is_kept_or_skipped_with_its_reason(raw, out):
    make_dataset(raw, 1)
    captioned(raw / "a.png", noise(1))
    Image.fromarray(noise(0)[0]).save(raw / "clip00.jpg")
    for name in ("phone.heic", "phone.txt", "broken.png", "broken.txt"):
        (raw / name).write_text("x")
    fingerprint = read_dataset(make_dataset(raw.with_name("plain"), 1)).fingerprint()
    assert read_dataset(raw).fingerprint() == fingerprint
    reasons = {skip.id: skip.reason for skip in run(raw, out)[0].skipped}
    assert (
        "data.buckets" in reasons["a.png"]
        and "clip00.mov" in reasons["clip00.jpg"]
        and ".heic" in reasons["phone.heic"]
    )
    account, _ = run(raw, out, buckets=(WIDE,))
    assert (account.found, account.kept, account.skipped[0].id) == (5, 2, "broken.png")


def as_openvid(raw, names):
    (raw / "data/train").mkdir(parents=True)
    (raw / "video").mkdir()
    for name in names:
        (raw / name).rename(raw / "video" / name)
    (raw / "data/train/x.csv").write_text("video,caption,fps\n" + "".join(f"{n},{c},24\n" for n, c in names.items()))


def as_parquet(raw, names):
    columns = {"file_name": list(names), "caption": [[each, "other"] for each in names.values()], "score": [1, 2, 3]}
    pq.write_table(pa.table(columns), raw / "metadata.parquet")


def as_shards(raw, names, suffix=".txt"):
    for number, (name, caption) in enumerate(names.items()):
        (beside := (raw / name).with_suffix(suffix)).write_text(
            caption if suffix == ".txt" else json.dumps({"caption": caption})
        )
        with tarfile.open(raw / f"{number // 2:05}.tar", "a") as shard:
            for file in (raw / name, beside):
                shard.add(file, f"./{file.name}")
                file.unlink()
    pq.write_table(pa.table({"url": ["x"], "key": ["0"]}), raw / "00000.parquet")


def as_json_shards(raw, names):
    as_shards(raw, names, ".json")


def as_frames(raw, names, listed=True):
    for number, name in enumerate(names):
        (raw / name).unlink()
        (raw / name[:-4]).mkdir()
        for index, frame in enumerate(noise(number), 8):
            Image.fromarray(frame).save(raw / name[:-4] / f"{index}.png")
        if not listed:
            (raw / name).with_suffix(".txt").write_text(names[name])
    if listed:
        (raw / "mine.jsonl").write_text(
            "\n".join(json.dumps({"video_path": n[:-4], "caption": c}) for n, c in names.items())
        )


def as_captioned_frames(raw, names):
    as_frames(raw, names, listed=False)


@pytest.mark.parametrize("layout", [as_openvid, as_parquet, as_shards, as_json_shards, as_frames, as_captioned_frames])
def test_every_layout_gives_the_same_rows(raw, out, tmp_path, layout):
    run(make_dataset(raw), tmp_path / "plain")
    for file in raw.glob("*.txt"):
        file.unlink()
    layout(raw, {f"clip0{number}.mov": f"caption {number}" for number in range(3)})
    assert run(raw, out)[0].skipped == []
    assert [row[1:] for row in rows_of(out)] == [row[1:] for row in rows_of(tmp_path / "plain")]
    for named in (*raw.glob("metadata.*"), *raw.glob("data/train/*"), *raw.glob("00000.tar")):
        assert len(read_dataset(named).entries) == 3 - (named.suffix == ".tar")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("clips.tar.gz", "x", "Unpack it"),
        ("00000.tar", "x", "not a whole, uncompressed tar"),
        ("metadata.parquet", "x", "not readable Parquet"),
        ("metadata.csv", "video,text\nempty,a", "a folder that holds no frames"),
        ("metadata.csv", "video,text\nhttps://example.com/a.mp4,a", "nothing is downloaded"),
    ],
)
def test_a_refusal_gives_the_true_reason(raw, name, content, cause):
    (raw / "empty").mkdir(parents=True)
    (raw / name).write_text(content)
    with pytest.raises(Refusal, match=cause):
        read_dataset(raw)


def test_what_a_manifest_passes_over_is_in_the_account(raw, out):
    make_dataset(raw)
    (raw / "metadata.json").write_text(json.dumps([{"path": "clip00.mov", "cap": "caption 0", "cut": [2, 4]}]))
    (raw / "more.zip").touch()
    account, _ = run(raw, out)
    assert [skip.id for skip in account.skipped if "does not list it" in skip.reason] == ["clip01.mov", "clip02.mov"]
    assert "cut (1 row) is not applied" in str(account) and "more.zip" in str(account)


@pytest.mark.parametrize("name", ["clip00.txt", "metadata.csv", "metadata.jsonl"])
def test_a_caption_past_the_limit_is_one_line_that_names_the_clip(raw, name):
    caption = "word " * 200_000
    forms = {
        "txt": caption,
        "csv": f"video,text\nclip00.mov,{caption}",
        "jsonl": json.dumps({"video": "clip00.mov", "text": caption}),
    }
    (make_dataset(raw, 1) / name).write_text(forms[name.partition(".")[2]])
    with pytest.raises(Refusal, match=r"clip00\.mov has 999,999 characters, and the limit is 100,000") as refusal:
        read_dataset(raw)
    assert len(str(refusal.value).replace(str(raw), "")) < 150


def test_a_manifest_past_the_limit_is_refused_unread(raw):
    with (make_dataset(raw, 1) / "metadata.csv").open("wb") as file:
        file.truncate(text.MAX_BYTES + 1)
    with pytest.raises(Refusal, match="the limit for a list"):
        read_dataset(raw)


FORMS = {
    "csv": ("video,text\nclip00.mov,a{}b", 'video,text\nclip00.mov,"a"{}b', "video,words\nclip00.mov,a{}1", "{}"),
    "json": ('{{"video": "clip00.mov", "text": "a{}b"}}', "{}"),
}


@pytest.mark.parametrize("unit", [" ", "\n", ",", '"', '" ', "[", "['a'", "\\", "a.", "/", "{}", "\ufeff", "\r", "'a"])
def test_long_repetitions_give_rows_or_a_short_refusal(raw, unit):
    """With a pattern that backtracks, each of these would take minutes."""
    make_dataset(raw, 1)
    for suffix, form in ((suffix, form) for suffix, forms in FORMS.items() for form in forms):
        (file := raw / f"metadata.{suffix}").write_text(form.format(unit * (60_000 // len(unit))))
        for read in (lambda file: read_dataset(file).entries, read_prompts):
            try:
                assert read(file)
            except Refusal as refusal:
                assert len(str(refusal)) < 10_000


PIECES = [*(each.encode() for each in '[]{}:,;"\t\n\r \\/é1'), b"clip00.mov", b"video", b"text", b"..", b"\xff", b"\0"]
PIECES += [b"video,text\n", b'{"video":', b',"text":', b'"clip00.mov"', b'"\\ud800"', b'"\\u0000"', b"null", b"x" * 300]


@seed(0)
@settings(max_examples=400, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join) | st.binary(),
    st.sampled_from(["csv", "json", "parquet"]),
)
def test_any_bytes_give_rows_or_a_refusal(raw, content, suffix):
    raw.mkdir(exist_ok=True)
    (raw / "clip00.mov").touch()
    (file := raw / f"metadata.{suffix}").write_bytes(content)
    try:
        dataset = read_dataset(file)
    except Refusal as refusal:
        assert file.name in str(refusal)
    else:
        assert dataset.entries and all(entry.caption and entry.path.exists() for entry in dataset.entries)


@pytest.mark.parametrize(
    "slip", [{"geometry": TALL}, {"video_key": "other"}, {"text_key": "other"}, {"buckets": (TALL,)}]
)
def test_encoded_work_survives_a_slip_until_it_is_pruned(raw, out, slip, caplog):
    run(make_dataset(raw), out)
    before = rows_of(out)
    with caplog.at_level(logging.INFO):
        run(raw, out, **slip)
    assert "The cache keeps 3 encoded tensors" in caplog.text and "data.prune=true" in caplog.text
    assert (run(raw, out, prune=True)[1].opened, rows_of(out)) == ([], before)
    assert len(run(raw, out, **slip)[1].opened) == 1


def test_a_dataset_that_was_only_partly_there_is_not_encoded_again(raw, out, tmp_path):
    run(make_dataset(raw), out)
    away = (raw / "clip01.mov").rename(tmp_path / "away.mov")
    assert run(raw, out)[0].kept == 2
    away.rename(raw / "clip01.mov")
    assert (run(raw, out)[1].opened, len(open_store(out))) == ([], 3)
