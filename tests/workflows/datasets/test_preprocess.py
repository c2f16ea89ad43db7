import errno
import json
import logging
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.workflows.datasets import helpers
from tests.workflows.datasets.helpers import (
    ALONE,
    GEOMETRY,
    TEXT,
    geometries,
    greys,
    make_dataset,
    noise,
    open_store,
    rows_of,
    run,
    snapshot,
    write_clip,
)
from workflows.core.errors import Refusal, RunError
from workflows.datasets import shards
from workflows.datasets.folder import INDEX, WORK
from workflows.datasets.manifests import read_dataset
from workflows.datasets.preprocess import check_output, preprocess
from workflows.datasets.windows import Cutting


@pytest.fixture
def raw(tmp_path):
    return make_dataset(tmp_path / "raw")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "MAX_ROWS", 2)


def parquet(folder):
    return snapshot(folder, "**/*.parquet")


def assert_as_if_fresh(raw, out):
    fresh = out.with_name(f"fresh{len(os.listdir(out.parent))}")
    run(raw, fresh)
    assert run(raw, out, prune=True)[1].opened == []
    assert parquet(out) == parquet(fresh)
    assert open_store(out).fingerprint() == open_store(fresh).fingerprint()
    assert set(os.listdir(out / WORK)) <= {"lock"}


def test_the_parquet_is_fastvideos(raw, out):
    run(raw, out)
    (file,) = out.rglob("*.parquet")
    table = pq.read_table(file)
    pixels = torch.from_numpy(noise(1)).permute(3, 0, 1, 2) / 127.5 - 1
    assert list(table.to_pylist()[1].items()) == [
        ("id", "clip01.mov"),
        ("vae_latent_bytes", helpers.encode_clip(pixels).numpy().tobytes()),
        ("vae_latent_shape", [3, 2, 2, 4]),
        ("vae_latent_dtype", "float32"),
        ("text_embedding_bytes", helpers.encode_caption("caption 1").numpy().tobytes()),
        ("text_embedding_shape", [10, 6]),
        ("text_embedding_dtype", "float32"),
        ("file_name", "clip01.mov"),
        ("caption", "caption 1"),
        ("media_type", "video"),
        ("width", 32),
        ("height", 16),
        ("num_frames", 5),
        ("duration_sec", 5 / 24),
        ("fps", 24.0),
    ]
    prompts = json.loads((out / "validation_prompts.json").read_text())
    assert prompts == {"data": [{"caption": f"caption {number}"} for number in range(3)]}


def test_the_vae_sees_black_grey_and_white_as_minus_one_zero_and_one(raw, out):
    for number, level in enumerate([0, 128, 255]):
        write_clip(raw / f"clip{number:02d}.mov", greys([level] * 5, 32, 48), codec="libx264", pixels="yuv420p")
    _, encoders = run(raw, out)
    for clip, expected in zip(encoders.clips, [-1, 0, 1], strict=True):
        torch.testing.assert_close(clip, torch.full((3, 5, 16, 32), float(expected)), atol=0.012, rtol=0)


def test_a_short_clip_is_skipped_and_the_next_keeps_its_own_caption(raw, out, caplog):
    write_clip(raw / "clip01.mov", noise(1, 4))
    write_clip(raw / "silent.mov", noise(7))
    with caplog.at_level(logging.INFO):
        account, encoders = run(raw, out)
    assert (account.found, account.kept) == (4, 2)
    assert [(skip["id"], skip["reason"][:9]) for skip in asdict(account)["skipped"]] == [
        ("clip01.mov", "too short"),
        ("silent.mov", "no captio"),
    ]
    assert "4 found = 2 kept + 2 skipped" in caplog.text and "clip01.mov: too short" in caplog.text
    assert encoders.captions == ["caption 0", "caption 2"]
    row = open_store(out)[1]
    assert (row.id, row.caption) == ("clip02.mov", "caption 2")
    assert torch.equal(row.latent, helpers.encode_clip(torch.from_numpy(noise(2)).permute(3, 0, 1, 2) / 127.5 - 1))
    assert torch.equal(row.condition[TEXT], helpers.encode_caption("caption 2"))


def test_a_second_run_decodes_encodes_and_rewrites_nothing(raw, out, monkeypatch):
    (raw / "clip01.mov").write_bytes(b"junk")
    first, _ = run(raw, out)
    written = {file: file.stat().st_mtime_ns for file in out.glob("*.p*")}
    moved = raw.rename(raw.with_name("moved"))
    os.utime(moved / "clip00.mov", (0, 0))
    monkeypatch.setattr("av.open", None)
    second, encoders = run(moved, out)
    assert encoders.opened == []
    assert second == replace(first, clips_encoded=0, captions_encoded=0, clips_cached=2, captions_cached=2)
    assert {file: file.stat().st_mtime_ns for file in out.glob("*.p*")} == written


def test_only_an_edited_caption_is_encoded_and_then_only_the_latents_of_a_new_size(raw, out):
    run(raw, out)
    (raw / "clip01.txt").write_text("edited")
    _, encoders = run(raw, out)
    assert (encoders.opened, encoders.captions) == (["text"], ["edited"])
    assert_as_if_fresh(raw, out)
    _, encoders = run(raw, out, replace(GEOMETRY, width=16))
    assert (encoders.opened, len(encoders.clips)) == (["video"], 3)
    assert geometries(out) == [replace(GEOMETRY, width=16)]


@pytest.mark.parametrize("encoder", ["video", "text"])
def test_a_new_encoder_encodes_what_depends_on_it(raw, out, encoder):
    run(raw, out)
    _, encoders = run(raw, out, **{f"{encoder}_key": "new"})
    assert (encoders.opened, len(encoders.clips + encoders.captions)) == ([encoder], 3)
    assert open_store(out).encoder_keys[encoder == "text"] == "new"


def test_a_clip_replaced_under_the_same_name_and_date_is_encoded_again(raw, out):
    run(raw, out)
    before = (raw / "clip01.mov").stat()
    write_clip(raw / "clip01.mov", noise(9))
    os.utime(raw / "clip01.mov", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert run(raw, out)[0].clips_encoded == 1
    assert_as_if_fresh(raw, out)


def test_removing_renaming_and_copying_clips_encodes_nothing_and_leaves_no_stale_row(tmp_path, out, small_shards):
    raw = make_dataset(tmp_path / "raw", 7)
    run(raw, out)
    (raw / "clip01.mov").unlink()
    for suffix in (".mov", ".txt"):
        (raw / f"clip00{suffix}").rename(raw / f"z{suffix}")
        (raw / f"a{suffix}").write_bytes((raw / f"clip06{suffix}").read_bytes())
    assert run(raw, out)[1].opened == []
    assert open_store(out).ids == ["a.mov", *(f"clip0{number}.mov" for number in range(2, 7)), "z.mov"]
    assert_as_if_fresh(raw, out)


def test_a_new_clip_changes_few_shards():
    def contents(ids):
        return {
            name.split("-")[1] for name in shards.plan_shards([shards.PlannedRow(i, "", "", "", GEOMETRY) for i in ids])
        }

    ids = [f"{number:04d}.mp4" for number in range(1000)]
    assert len(contents(ids)) > 15
    assert len(contents(["0.mp4", *ids]) - contents(ids)) <= 2


@pytest.mark.parametrize("harm", ["delete", "cut", "index"])
def test_only_what_was_damaged_is_made_again(raw, out, small_shards, harm):
    run(raw, out)
    file = out / INDEX if harm == "index" else max(out.glob("*.parquet"))
    file.unlink() if harm == "delete" else file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(Refusal, match="preprocess"):
        open_store(out)
    assert run(raw, out)[0].clips_encoded == (0 if harm == "index" else 1)
    assert_as_if_fresh(raw, out)


def test_the_contact_sheet_shows_each_kept_clip(raw, out):
    for number, level in enumerate([30, 90, 150]):
        write_clip(raw / f"clip{number:02d}.mov", greys(range(level, level + 5 - (number == 1))))
    run(raw, out)
    with Image.open(out / "contact_sheet.png") as sheet:
        large_areas = {colour[0] for count, colour in sheet.getcolors(10**6) if count > 10_000}
    assert large_areas == {*range(30, 35), *range(150, 155), 255}


def test_nothing_usable_is_refused_and_the_earlier_data_stays(raw, out):
    run(raw, out)
    before = snapshot(out)
    with pytest.raises(Refusal, match="too short"):
        run(raw, out, replace(GEOMETRY, num_frames=9))
    assert snapshot(out) == before


def test_the_users_files_in_the_output_folder_stay(raw, out):
    theirs = {"notes.txt": b"mine", "sub/data.npy": b"mine", ".tmp-notes": b"mine"}
    (out / "sub").mkdir(parents=True)
    for name, content in theirs.items():
        (out / name).write_bytes(content)
    run(raw, out)
    run(raw, out, video_key="new")
    assert theirs.items() <= snapshot(out).items()


@pytest.mark.parametrize(
    ("place", "file", "message"),
    [
        ("raw", None, "inside the raw dataset"),
        ("link/out", None, "inside the raw dataset"),
        ("out", "out", "is a file"),
        ("out/deeper", "out", "is a file"),
        ("out", "out/worker_0/data_00000.parquet", "did not write"),
        ("out", "out/validation_prompts.json", "not ours"),
    ],
)
def test_an_unsafe_output_is_refused_and_nothing_changes(raw, tmp_path, place, file, message):
    (tmp_path / "link").symlink_to(raw)
    if file:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text("theirs")
    before = sorted(tmp_path.rglob("*")), snapshot(tmp_path)
    for attempt in (lambda: check_output(tmp_path / place, raw), lambda: run(raw, tmp_path / place)):
        with pytest.raises(Refusal, match=message):
            attempt()
    assert (sorted(tmp_path.rglob("*")), snapshot(tmp_path)) == before


def test_a_manifest_given_as_the_dataset_protects_its_folder(raw):
    (raw / "metadata.csv").write_text("file_name,text\nclip00.mov,a")
    with pytest.raises(Refusal, match="inside the raw dataset"):
        check_output(raw / "out", raw / "metadata.csv")


def test_two_runs_cannot_write_one_folder(raw, out):
    started, may_finish = threading.Event(), threading.Event()

    class Waiting(helpers.CountingEncoders):
        def text(self):
            started.set()
            may_finish.wait(30)
            return super().text()

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(preprocess, read_dataset(raw), out, Cutting(GEOMETRY), Waiting(), ALONE)
        started.wait(30)
        try:
            with pytest.raises(Refusal, match="Another run"):
                run(raw, out)
        finally:
            may_finish.set()
        assert first.result().kept == 3


def test_a_nan_from_the_encoder_names_the_clip_and_is_not_cached(raw, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(helpers, "encode_clip", lambda pixels: pixels * torch.nan)
        with pytest.raises(RunError, match=r"NaN .* clip00\.mov"):
            run(raw, out)
    assert run(raw, out)[0].clips_encoded == 3


def test_a_full_disk_is_named_and_loses_no_work(raw, out, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetWriter, "write_table", full)
        with pytest.raises(RunError, match="No space left"):
            run(raw, out)
    assert run(raw, out)[1].opened == []
    assert_as_if_fresh(raw, out)


def exit_codes(context, target, *calls):
    children = [context.Process(target=target, args=arguments, daemon=True) for arguments in calls]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    return [child.exitcode for child in children]


def run_until_killed(raw, out, changes_allowed):
    """SIGKILL just before a file is moved or deleted: between two such moments, nothing that a reader sees changes."""
    shards.MAX_ROWS = 2

    def count(event, arguments):
        nonlocal changes_allowed
        if event in ("os.rename", "os.remove") and os.path.exists(arguments[0]):
            changes_allowed -= 1
            if changes_allowed < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    run(raw, out)


@pytest.mark.parametrize("is_update", [False, True])
@pytest.mark.slow
def test_sigkill_at_every_moment_resumes_to_the_same_rows(raw, tmp_path, processes, small_shards, is_update):
    old = make_dataset(tmp_path / "old", 5)
    (old / "clip00.mov").unlink()
    (old / "clip02.txt").write_text("since edited")
    run(raw, tmp_path / "unbroken")
    run(old, tmp_path / "before")
    encoded = []
    for moment in range(100):
        out = tmp_path / f"out{moment}"
        if is_update:
            run(old, out)
        (code,) = exit_codes(processes, run_until_killed, (raw, out, moment))
        if code == 0:
            break
        assert code == -signal.SIGKILL
        if is_update and moment == 0:
            assert rows_of(out) == rows_of(tmp_path / "before")
        else:
            with pytest.raises(Refusal):
                open_store(out)
        _, encoders = run(raw, out, prune=True)
        encoded.append(len(encoders.clips + encoders.captions))
        assert parquet(out) == parquet(tmp_path / "unbroken")
        assert open_store(out).fingerprint() == open_store(tmp_path / "unbroken").fingerprint()
        assert set(os.listdir(out / WORK)) <= {"lock"}
    work = 3 if is_update else 6
    assert code == 0 and encoded == [work, *range(work, 0, -1)] + [0] * (len(encoded) - work - 1)


def run_as_rank(rank, rendezvous, raw, out, fails):
    torch.distributed.init_process_group("gloo", init_method=f"file://{rendezvous}", rank=rank, world_size=2)
    if fails and rank == 1:
        helpers.encode_clip = lambda pixels: pixels * torch.nan
    try:
        account, encoders = run(raw, out, world=replace(ALONE, rank=rank, size=2))
        report = [account.kept, len(encoders.clips), len(encoders.captions)]
    except RunError as error:
        report = str(error)
    Path(f"{rendezvous}.{rank}").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


def on_two_ranks(processes, raw, out, fails=False):
    rendezvous = out.with_name("rendezvous")
    assert exit_codes(processes, run_as_rank, *[(rank, rendezvous, raw, out, fails) for rank in (0, 1)]) == [0, 0]
    return [json.loads(Path(f"{rendezvous}.{rank}").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize(("clips", "reports"), [(5, [[5, 3, 3], [5, 2, 2]]), (1, [[1, 1, 1], [1, 0, 0]])])
@pytest.mark.slow
def test_two_ranks_share_the_work_and_write_the_same_rows(tmp_path, out, processes, clips, reports):
    raw = make_dataset(tmp_path / "raw", clips)
    assert on_two_ranks(processes, raw, out) == reports
    assert_as_if_fresh(raw, out)


@pytest.mark.slow
def test_one_ranks_error_reaches_the_other(raw, out, processes):
    first, second = on_two_ranks(processes, raw, out, fails=True)
    assert first == second and "clip01.mov" in first
