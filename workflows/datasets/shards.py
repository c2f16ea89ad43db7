"""Parquet shards that are their own cache.

Each shard's footer holds the content keys of its rows, so a tensor is stored once and found again by its key.
A tensor that no shard holds, as it is new or no row uses it now, lies in a file of its own.
"""

import hashlib
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from oracle.files import atomic_path
from workflows.core.errors import RunError
from workflows.core.geometry import Geometry
from workflows.datasets.folder import FORMAT_VERSION, SHARD_NAME, WORK, split_parquet
from workflows.datasets.schema import Array, from_cells, schema_with, tensor_fields, to_cells

log = logging.getLogger(__name__)

FOOTER_KEY = b"distillgate"
MIN_ROWS, MAX_ROWS, CUT_ODDS = 16, 64, 16
LEFTOVER = re.compile(r"shard\.partial|\.tmp-[0-9a-f]+\.(npy|partial)")


class PlannedRow(NamedTuple):
    id: str
    caption: str
    latent_key: str
    text_key: str
    geometry: Geometry


class Columns(NamedTuple):
    """The tensors of a row, by where they come from. The first of each is cached under the row's own key."""

    of_clip: Sequence[str]
    of_caption: Sequence[str]

    def keys(self, row: PlannedRow) -> dict[str, str]:
        return keyed(self.of_clip, row.latent_key) | keyed(self.of_caption, row.text_key)


def keyed(columns: Sequence[str], key: str) -> dict[str, str]:
    return {column: content_key(key, column) if index else key for index, column in enumerate(columns)}


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def plan_shards(rows: Sequence[PlannedRow]) -> dict[str, list[PlannedRow]]:
    """File name -> rows, sorted by id. Ids decide where shards end, so a new clip changes only the shards near it."""
    groups: list[list[PlannedRow]] = [[]]
    for row in sorted(rows, key=lambda row: row.id):
        group = groups[-1]
        group.append(row)
        if len(group) == MAX_ROWS or (len(group) >= MIN_ROWS and int(content_key(row.id), 16) % CUT_ODDS == 0):
            groups.append([])
    # A latent's key covers its geometry.
    digests = (content_key(*(row[:4] for row in group))[:16] for group in groups)
    return {f"data_{n:05d}-{digest}.parquet": groups[n] for n, digest in enumerate(digests) if groups[n]}


def save_pending(out: Path, key: str, array: Array) -> None:
    with atomic_path(out / WORK / f"{key}.npy") as temporary, temporary.open("wb") as file:
        np.save(file, array, allow_pickle=False)


class Cache:
    """The tensors that `out` holds, by key. `sizes` are those of the shards when they were written, where known."""

    def __init__(self, out: Path, sizes: dict[str, int], columns: Columns) -> None:
        self.out, self.columns = out, columns
        self._shards: dict[Path, list[list[str]]] = {}
        self._damaged = []
        self._open: tuple[Path, pq.ParquetFile] | None = None
        for file in split_parquet(out)[0]:
            keys = _footer_keys(file)
            if keys is None or sizes.get(file.name) not in (None, file.stat().st_size):
                self._damaged.append(file)
            else:
                self._shards[file] = keys
        self._places = self._locate()
        self.find_pending()

    def find_pending(self) -> None:
        self._pending = {file.stem for file in (self.out / WORK).glob("[0-9a-f]" * 32 + ".npy")}

    def keys(self) -> set[str]:
        return self._places.keys() | self._pending

    def __contains__(self, key: str) -> bool:
        return key in self._places or key in self._pending

    def holds(self, plan: dict[str, list[PlannedRow]]) -> bool:
        return not self._damaged and {file.name for file in self._shards} == set(plan)

    def pack(self, plan: dict[str, list[PlannedRow]]) -> None:
        """Make the shards those of `plan`. A tensor's old copy goes right after its last use.

        One that `plan` has no use for is set aside first.
        """
        for file in self._damaged:
            log.warning("%s was damaged or altered, so its rows were made again.", file)
            file.unlink()
        reusable = {_digest(file.name): file for file in self._shards}
        for name in plan:
            if (same := reusable.get(_digest(name))) and self.out / name not in self._shards:
                self._shards[same.replace(self.out / name)] = self._shards.pop(same)
        self._places = self._locate()
        to_write = {name: rows for name, rows in plan.items() if self.out / name not in self._shards}
        uses = Counter(key for rows in to_write.values() for key in self._keys(rows))
        stale = {file for file in self._shards if file.name not in plan}
        file_uses = Counter(self._places[key][0] for key in uses.elements() if key in self._places)
        wanted = {key for rows in plan.values() for key in self._keys(rows)}
        for file in sorted(stale):
            self._set_aside(file, wanted)
        for file in stale - file_uses.keys():
            file.unlink()
        for name, rows in to_write.items():
            self._write(self.out / name, rows)
            for key in self._keys(rows):
                uses[key] -= 1
                if key in self._places:
                    file = self._places[key][0]
                    file_uses[file] -= 1
                    if file in stale and not file_uses[file]:
                        file.unlink()
                elif not uses[key]:
                    (self.out / WORK / f"{key}.npy").unlink()
        self._open = None
        for file in list((self.out / WORK).iterdir()):
            if LEFTOVER.fullmatch(file.name) or (file.suffix == ".npy" and file.stem in wanted):
                file.unlink()

    def spare(self) -> list[Path]:
        """After `pack`, the tensors that no row uses."""
        self.find_pending()
        return [self.out / WORK / f"{key}.npy" for key in self._pending]

    def _set_aside(self, file: Path, wanted: set[str]) -> None:
        # The shard may be of another family, with other columns.
        columns = [name.removesuffix("_bytes") for name in pq.read_schema(file).names if name.endswith("_bytes")]
        for keys in self._shards[file]:
            for key, column in zip(keys, columns, strict=True):
                if key not in wanted and key not in self._pending:
                    save_pending(self.out, key, self._load(key, column))
                    self._pending.add(key)

    def _keys(self, rows: list[PlannedRow]) -> list[str]:
        return [key for row in rows for key in self.columns.keys(row).values()]

    def _locate(self) -> dict[str, tuple[Path, int]]:
        return {
            key: (file, row) for file, rows in self._shards.items() for row, keys in enumerate(rows) for key in keys
        }

    def _load(self, key: str, prefix: str) -> Array:
        file, row = self._places.get(key, (self.out / WORK / f"{key}.npy", None))
        try:
            if row is None:
                return np.load(file, allow_pickle=False)
            if self._open is None or self._open[0] != file:
                self._open = file, pq.ParquetFile(file, page_checksum_verification=True)
            return from_cells(
                self._open[1].read_row_group(row, list(tensor_fields(prefix)), use_threads=False), 0, prefix
            )
        except (OSError, EOFError, ValueError, pa.ArrowException) as error:
            raise RunError(f"{file} is damaged ({error}). Delete it and preprocess again.") from error

    def _write(self, file: Path, rows: list[PlannedRow]) -> None:
        footer: dict[str, object] = {"version": FORMAT_VERSION, "keys": [self._keys([row]) for row in rows]}
        values, schema = hashlib.sha256(), schema_with(self.columns.keys(rows[0]))
        # Not named .parquet until it is whole: other loaders take every such file, hidden or not.
        partial = self.out / WORK / "shard.partial"
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        with (
            atomic_path(partial) as temporary,
            pq.ParquetWriter(temporary, schema, write_page_checksum=True, **options) as writer,
        ):
            for row in rows:
                geometry = row.geometry
                cells: dict[str, Any] = {
                    "id": row.id,
                    "file_name": row.id,
                    "caption": row.caption,
                    "media_type": "video" if geometry.num_frames > 1 else "image",
                    "width": geometry.width,
                    "height": geometry.height,
                    "num_frames": geometry.num_frames,
                    "duration_sec": geometry.num_frames / geometry.fps,
                    "fps": float(geometry.fps),
                }
                for column, key in self.columns.keys(row).items():
                    cells |= to_cells(column, self._load(key, column))
                    values.update(cells[f"{column}_bytes"])
                # A row group for each row: reading one sample reads nothing else.
                writer.write_table(pa.Table.from_pylist([cells], schema))
            writer.add_key_value_metadata({FOOTER_KEY: json.dumps(footer | {"sha256": values.hexdigest()})})
        partial.replace(file)


def _digest(name: str) -> str:
    match = SHARD_NAME.fullmatch(name)
    return match["digest"] if match else name


def _footer_keys(file: Path) -> list[list[str]] | None:
    try:
        metadata = pq.read_metadata(file)
        keys = json.loads(metadata.metadata[FOOTER_KEY])["keys"]
    except (OSError, ValueError, KeyError, TypeError, pa.ArrowException):
        return None
    return keys if metadata.num_rows == metadata.num_row_groups == len(keys) else None
