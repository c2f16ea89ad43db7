"""Preprocessed rows, read lazily: our shards, or Parquet as FastVideo wrote it."""

import hashlib
import logging
import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from workflows.core.errors import Refusal, RunError
from workflows.core.geometry import Geometry
from workflows.datasets.folder import INDEX, Index, read_index, split_parquet
from workflows.datasets.schema import LATENT, from_cells, schema_with, tensor_fields

log = logging.getLogger(__name__)

MIB = 2**20
CACHE_BYTES = 16 * MIB
SLOW_GROUP_BYTES = 256 * MIB
HASH_WHOLE_BYTES = 256 * MIB
SAMPLES, SAMPLE_BYTES = 16, 4096
GEOMETRY_COLUMNS = ("height", "width", "num_frames", "fps")
READ_ERRORS = (OSError, ValueError, pa.ArrowException)
# Every video VAE that FastVideo preprocesses with turns 4k + 1 frames into k + 1.
FRAMES_PER_LATENT = 4


class Row(NamedTuple):
    id: str
    caption: str
    latent: Tensor  # [C, T, H, W], float32, as the VAE gave it
    condition: dict[str, Tensor]


@dataclass
class Bucket:
    """The rows whose latents have one shape."""

    geometry: Geometry
    latent: tuple[int, ...]
    rows: list[int] = field(default_factory=list)
    condition: set[tuple[str, tuple[int, ...]]] = field(default_factory=set)
    """Each column's shapes, without the first axis."""


class Group(NamedTuple):
    """A Parquet row group, the least that can be read."""

    file: Path
    number: int
    first_row: int


class Store:
    def __init__(self, folder: Path, condition_keys: Sequence[str]) -> None:
        self.folder, self._tensors = Path(folder), (LATENT, *condition_keys)
        self._files, index = _finished_files(self.folder)
        self.encoder_keys = (index.video_key, index.text_key) if index else None
        self.ids: list[str] = []
        self.captions: list[str] = []
        self.buckets: dict[tuple[int, ...], Bucket] = {}
        self.bucket_of: list[Bucket] = []
        self._groups: list[Group] = []
        self._largest_group = 1
        # Only the last stays open: a parsed footer takes about a megabyte, and a quarter of a millisecond to read.
        self._file = lru_cache(1)(partial(pq.ParquetFile, pre_buffer=False, page_checksum_verification=True))
        for file in self._files:
            try:
                self._describe(file)
            except READ_ERRORS as error:
                raise Refusal(f"{file} is not readable Parquet ({error}). Delete it and preprocess again.") from error
        if not self.ids:
            raise Refusal(f"The Parquet files in {folder} have no rows. Preprocess a dataset into another folder.")
        if self._largest_group > SLOW_GROUP_BYTES:
            log.warning("Reading a row of %s reads its whole group. Smaller row groups would train faster.", folder)
        self._table = lru_cache(max(CACHE_BYTES // self._largest_group, 1))(self._read)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> Row:
        """The tensors are the caller's own: changing them changes no later read."""
        index = range(len(self))[index]
        group = self._groups[bisect_right(self._groups, index, key=lambda group: group.first_row) - 1]
        try:
            table = self._table(group)
            tensors = {p: torch.from_numpy(from_cells(table, index - group.first_row, p)) for p in self._tensors}
        except READ_ERRORS as error:
            raise RunError(
                f"The sample {self.ids[index]} cannot be read from {group.file} ({error}). "
                "Delete that file if it is still there, and preprocess again."
            ) from error
        return Row(self.ids[index], self.captions[index], tensors.pop(LATENT), tensors)

    def fingerprint(self) -> str:
        """A hash of the files' content, wherever they lie.

        Of a large store it reads the footers, where our shards carry a hash of their tensors, and evenly spaced blocks.
        """
        digest = hashlib.sha256(repr((self.ids, self.captions)).encode("utf-8", "backslashreplace"))
        is_small = sum(file.stat().st_size for file in self._files) <= HASH_WHOLE_BYTES
        for path in self._files:
            with path.open("rb") as file:
                if is_small:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
                    continue
                size = file.seek(-8, os.SEEK_END)
                file.seek(size - int.from_bytes(file.read(4), "little"))
                digest.update(file.read())
                for sample in range(SAMPLES):
                    file.seek(size * sample // SAMPLES)
                    digest.update(file.read(SAMPLE_BYTES))
        return digest.hexdigest()

    def _describe(self, path: Path) -> None:
        file = self._file(path)
        described = ["id", "caption", *(f"{column}_shape" for column in self._tensors), *GEOMETRY_COLUMNS]
        _check_schema(path, file.schema_arrow, schema_with(self._tensors), described + self._tensor_columns)
        first_row = len(self.ids)
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if group.num_rows:
                self._groups.append(Group(path, number, first_row))
                first_row += group.num_rows
                self._largest_group = max(self._largest_group, group.total_byte_size)
        for number, row in enumerate(file.read(described, use_threads=False).to_pylist()):
            name = row["id"] or f"{path.name} row {number}"
            shapes = {column: tuple(row[f"{column}_shape"] or [0]) for column in self._tensors}
            latent = shapes.pop(LATENT)
            faults = (
                [f"a latent of shape {list(latent)}, not [C, T, H, W]"] if len(latent) != 4 or not all(latent) else []
            )
            faults += [f"no {column}" for column, shape in shapes.items() if not all(shape)]
            faults += [f"no {column}" for column in GEOMETRY_COLUMNS if row[column] is None]
            if faults:
                raise Refusal(f"{path}: the sample {name} has {faults[0]}. Preprocess the clips into another folder.")
            geometry = Geometry(*(row[column] for column in GEOMETRY_COLUMNS))
            geometry = geometry if self.encoder_keys else _as_meant(geometry, latent)
            bucket = self.buckets.setdefault(latent, Bucket(geometry, latent))
            bucket.rows.append(len(self.ids))
            bucket.condition |= {(column, shape[1:]) for column, shape in shapes.items()}
            self.bucket_of.append(bucket)
            self.ids.append(str(name))
            self.captions.append(row["caption"] or "")

    @property
    def _tensor_columns(self) -> list[str]:
        return [name for prefix in self._tensors for name in tensor_fields(prefix)]

    def _read(self, group: Group) -> pa.Table:
        return self._file(group.file).read_row_group(group.number, self._tensor_columns, use_threads=False)


def _finished_files(folder: Path) -> tuple[list[Path], Index | None]:
    """The files in the order of their rows, and our index if they are ours."""
    way_out = "Run `python -m workflows.preprocess` with the same recipe and keys"
    index = read_index(folder)
    ours, foreign = split_parquet(folder)
    if ours and foreign:
        raise Refusal(f"{folder} holds both our shards and other Parquet, such as {foreign[0]}. Move one kind away.")
    if foreign:
        for inner in {file.parent for file in foreign} - {folder}:
            if (inner / INDEX).exists():
                _finished_files(inner)
        return foreign, None
    if index is None:
        raise Refusal(f"{folder} holds no preprocessed data. {way_out}.")
    if not index.finished:
        raise Refusal(f"Preprocessing into {folder} has not finished. {way_out}: it continues where it stopped.")
    files = [folder / name for name in index.shards]
    if lost := set(files) - set(ours):
        raise Refusal(f"The shard {min(lost)} is missing. {way_out}: it makes only that one again.")
    return files, index


def _check_schema(path: Path, schema: pa.Schema, wanted: pa.Schema, columns: list[str]) -> None:
    def kind(arrow_type: Any) -> str:
        """Tools that copy Parquet change widths, as from binary to large_binary, but not kinds."""
        if pa.types.is_dictionary(arrow_type):
            return kind(arrow_type.value_type)
        if hasattr(arrow_type, "value_type"):
            return f"list of {kind(arrow_type.value_type)}"
        if pa.types.is_integer(arrow_type) or pa.types.is_floating(arrow_type):
            return "number"
        return str(arrow_type).removeprefix("large_").removesuffix("_view")

    wrong = [
        f"{name} ({kind(wanted.field(name).type)})"
        for name in dict.fromkeys(columns)
        if schema.names.count(name) != 1 or kind(schema.field(name).type) != kind(wanted.field(name).type)
    ]
    if wrong:
        raise Refusal(
            f"{path} does not have this model's schema: it lacks the columns {', '.join(wrong)}. "
            "Move it away, or preprocess the raw clips into another folder."
        )


def _as_meant(geometry: Geometry, latent: Sequence[int]) -> Geometry:
    """FastVideo's general preprocessing swaps width and height, and counts latent frames. The latent tells."""
    _, frames, rows, columns = latent
    height, width = geometry.height, geometry.width
    if height * columns != width * rows and width * columns == height * rows:
        height, width = width, height
    num_frames = (frames - 1) * FRAMES_PER_LATENT + 1 if geometry.num_frames == frames else geometry.num_frames
    return Geometry(height, width, num_frames, geometry.fps)
