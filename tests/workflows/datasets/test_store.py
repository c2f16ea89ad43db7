import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.workflows.datasets.helpers import GEOMETRY, TEXT, geometries, make_dataset, open_store, rows_of, run
from workflows.core.errors import Refusal, RunError
from workflows.core.geometry import Geometry
from workflows.datasets import store as store_module
from workflows.datasets.folder import INDEX, is_foreign

SHAPE = (16, 2, 4, 6)


def latent(number):
    return np.full(SHAPE, number, np.float32)


def fastvideo_row(number, **changes):
    return {
        "id": f"{number}.mp4",
        "vae_latent_bytes": latent(number).tobytes(),
        "vae_latent_shape": list(SHAPE),
        "vae_latent_dtype": "float32",
        "text_embedding_bytes": np.full((number + 2, 8), -number, np.float32).tobytes(),
        "text_embedding_shape": [number + 2, 8],
        "text_embedding_dtype": "float32",
        "file_name": f"{number}.mp4",
        "caption": f"caption {number}",
        "media_type": "video",
        "width": 48,
        "height": 32,
        "num_frames": 5,
        "duration_sec": 5 / 24,
        "fps": 24.0,
    } | changes


def write(path, rows, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path, **options)


@pytest.fixture
def ours(tmp_path):
    run(make_dataset(tmp_path / "raw"), tmp_path / "out")
    return tmp_path / "out"


def test_fastvideos_parquet_is_read_as_it_is(tmp_path):
    write(tmp_path / "worker_0/data_chunk_0.parquet", [fastvideo_row(n) for n in range(5)], row_group_size=2)
    write(tmp_path / "worker_1/data_chunk_0.parquet", [fastvideo_row(n) for n in range(5, 8)], compression="zstd")
    (tmp_path / "worker_0/._data_chunk_0.parquet").write_bytes(b"\0\5\26\7")
    store = open_store(tmp_path)
    assert is_foreign(tmp_path) and store.encoder_keys is None
    assert (len(store), geometries(tmp_path)) == (8, [Geometry(32, 48, 5, 24)])
    assert store.buckets[SHAPE].condition == {(TEXT, (8,))}
    for number in (7, 0, 4, 3, 5):
        row = store[number]
        assert (row.id, row.caption) == (f"{number}.mp4", f"caption {number}")
        assert np.array_equal(row.latent, latent(number))
        assert torch.equal(row.condition[TEXT], torch.full((number + 2, 8), -float(number)))
    with pytest.raises(IndexError):
        store[8]


def test_swapped_sides_and_latent_frame_counts_are_understood(tmp_path):
    write(tmp_path / "a.parquet", [fastvideo_row(0), fastvideo_row(1, width=32, height=48, num_frames=2)])
    assert geometries(tmp_path) == [Geometry(32, 48, 5, 24)]


@pytest.mark.parametrize(
    ("stored", "named"), [(torch.float32, "bfloat16"), (torch.bfloat16, "torch.bfloat16"), (torch.float16, "float16")]
)
def test_the_byte_count_decides_the_dtype(tmp_path, stored, named):
    data = torch.full(SHAPE, 1.5, dtype=stored).view(torch.uint8).numpy().tobytes()
    write(tmp_path / "a.parquet", [fastvideo_row(0, vae_latent_bytes=data, vae_latent_dtype=named)])
    assert torch.equal(open_store(tmp_path)[0].latent, torch.full(SHAPE, 1.5))


def test_our_own_store(ours, tmp_path):
    store = open_store(ours)
    assert not is_foreign(ours) and not is_foreign(tmp_path / "nowhere")
    assert (store.encoder_keys, geometries(ours), set(store.buckets)) == (("vae", "text"), [GEOMETRY], {(3, 2, 2, 4)})
    assert store.captions == ["caption 0", "caption 1", "caption 2"]
    store[0].latent.zero_()
    assert store[0].latent.any()


def test_our_shards_can_be_copied_out_alone(ours, tmp_path):
    shutil.copytree(ours, tmp_path / "copy", ignore=shutil.ignore_patterns(INDEX))
    assert rows_of(tmp_path / "copy") == rows_of(ours)


def test_reading_is_lazy_and_the_cache_is_bounded(tmp_path, monkeypatch):
    for file in range(10):
        write(tmp_path / f"{file}.parquet", [fastvideo_row(n) for n in range(10)], row_group_size=1)
    monkeypatch.setattr(store_module, "CACHE_BYTES", 10 * latent(0).nbytes)
    reads, read = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", lambda *a, **k: reads.append(a[1]) or read(*a, **k))
    store = open_store(tmp_path)
    assert [store[index].id for index in (13, 97, 13, 97)] == ["3.mp4", "7.mp4"] * 2
    assert reads == [3, 7]
    before = pa.total_allocated_bytes()
    assert sum(1 for _ in store) == 100
    assert pa.total_allocated_bytes() - before < 20 * latent(0).nbytes


@pytest.mark.parametrize("hashed_whole", [0, 2**30])
def test_the_fingerprint_follows_the_rows_and_not_the_place(ours, tmp_path, monkeypatch, hashed_whole):
    monkeypatch.setattr(store_module, "HASH_WHOLE_BYTES", hashed_whole)
    first = open_store(ours).fingerprint()
    assert open_store(shutil.copytree(ours, tmp_path / "copy", copy_function=shutil.copy)).fingerprint() == first
    (tmp_path / "raw/clip00.mov").write_bytes((tmp_path / "raw/clip01.mov").read_bytes())
    run(tmp_path / "raw", ours)
    assert open_store(ours).fingerprint() != first


def test_a_stored_nan_reaches_the_caller_with_its_id_and_changes_the_fingerprint(ours):
    before = open_store(ours).fingerprint()
    (file,) = ours.glob("*.parquet")
    rows = pq.read_table(file).to_pylist()
    rows[1]["vae_latent_bytes"] = np.float32("nan").tobytes() + rows[1]["vae_latent_bytes"][4:]
    write(file, rows)
    assert [row.id for row in open_store(ours) if row.latent.isnan().any()] == ["clip01.mov"]
    assert open_store(ours).fingerprint() != before


def test_a_flipped_bit_is_an_error_that_names_the_sample(ours):
    (file,) = ours.glob("*.parquet")
    data = bytearray(file.read_bytes())
    data[data.index(open_store(ours)[1].latent.numpy().tobytes())] ^= 1
    file.write_bytes(data)
    with pytest.raises(RunError, match=r"sample clip01\.mov"):
        open_store(ours)[1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"id": "a", "caption": "b"}], "lacks the columns vae_latent_shape"),
        ([fastvideo_row(0, vae_latent_bytes="text")], r"vae_latent_bytes \(binary\)"),
        ([fastvideo_row(0, vae_latent_shape=[16, 4, 6])], r"0.mp4 has a latent of shape \[16, 4, 6\]"),
        ([fastvideo_row(0), fastvideo_row(1, fps=None)], "1.mp4 has no fps"),
    ],
)
def test_another_schema_is_refused(tmp_path, rows, message):
    write(tmp_path / "a.parquet", rows)
    with pytest.raises(Refusal, match=message):
        open_store(tmp_path)


def test_a_folder_without_rows_is_refused(tmp_path):
    with pytest.raises(Refusal, match="holds no preprocessed data"):
        open_store(tmp_path / "nowhere")
    pq.write_table(pa.Table.from_pylist([fastvideo_row(0)]).slice(0, 0), tmp_path / "a.parquet")
    with pytest.raises(Refusal, match="have no rows"):
        open_store(tmp_path)
    (tmp_path / "a.parquet").write_text("junk")
    with pytest.raises(Refusal, match=r"a\.parquet is not readable Parquet"):
        open_store(tmp_path)


@pytest.mark.parametrize(("change", "message"), [({"finished": False}, "not finished"), ({"version": 2}, "version 2")])
def test_unfinished_or_newer_data_is_refused_from_above_too(ours, change, message):
    (ours / INDEX).write_text(json.dumps(json.loads((ours / INDEX).read_text()) | change))
    for folder in (ours, ours.parent):
        with pytest.raises(Refusal, match=message):
            open_store(folder)


def test_a_mix_of_ours_and_others_is_refused(ours):
    write(ours / "extra.parquet", [fastvideo_row(0)])
    with pytest.raises(Refusal, match=r"extra\.parquet"):
        open_store(ours)
