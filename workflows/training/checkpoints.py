"""`checkpoint-STEP` folders, through torch.distributed.checkpoint. They hold safetensors and JSON, and no pickle."""

import logging
import re
import warnings
import zlib
from collections import ChainMap
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from workflows.core import records
from workflows.core.errors import RunError
from workflows.runtime.world import World

log = logging.getLogger(__name__)

MANIFEST = "checkpoint.json"
# The writer holds a whole file in host memory, twice.
FILE_BYTES = 2**30
FILES_AT_ONCE = 8


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    updates: dict[str, int]

    def load(self, state: dict[str, Tensor], world: World | None = None) -> None:
        """Fill `state` in place, however many ranks saved it. Without a world, this process reads alone."""
        with _explained(f"{self.folder} does not fit this run's model and settings"):
            dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(self.folder)), **_rank_options(world))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each whole tensor, from the headers."""
        stored = dcp.HuggingFaceStorageReader(str(self.folder)).read_metadata().state_dict_metadata
        return {name: tuple(getattr(entry, "size", ())) for name, entry in stored.items()}


def read(folder: Path) -> Checkpoint | None:
    """None unless every file is there, with the checksum that it was saved with."""
    manifest = records.read_record(folder / MANIFEST)
    if manifest is None or manifest.keys() != {"step", "updates", "files"}:
        return None
    if manifest["files"] != _checksums(folder.glob("*.safetensors")):
        return None
    return Checkpoint(folder, manifest["step"], manifest["updates"])


def numbered(stage: Path) -> dict[int, Path]:
    """By step, newest first; whole or not."""
    found = []
    for path in stage.glob("checkpoint-*"):
        if match := re.fullmatch(r"checkpoint-(\d+)", path.name):
            found.append((int(match[1]), path))
    return dict(sorted(found, reverse=True))


def latest(stage: Path) -> Checkpoint | None:
    for folder in numbered(stage).values():
        if checkpoint := read(folder):
            return checkpoint
        log.warning("%s is damaged or half-written, and is passed over.", folder)
    return None


def save(stage: Path, step: int, updates: dict[str, int], state: dict[str, Tensor], keep: int, world: World) -> None:
    """Older checkpoints are removed only once this one is whole."""
    folder = stage / f"checkpoint-{step}"
    partial = records.partial_of(folder)

    def remove_leftovers() -> None:
        for leftover in stage.glob(".checkpoint-*"):
            records.remove(leftover)

    def finish(by_rank: list[dict[str, int]]) -> None:
        files = dict(sorted(ChainMap(*by_rank).items()))
        # Should torch name its files otherwise, the checkpoint must still be whole.
        files |= _checksums(path for path in partial.glob("*.safetensors") if path.name not in files)
        records.write_record(partial / MANIFEST, {"step": step, "updates": updates, "files": files})
        records.publish(folder)
        older = [path for number, path in numbered(stage).items() if number < step and (path / MANIFEST).exists()]
        for path in older[keep - 1 :]:
            records.discard(path)

    world.on_main(remove_leftovers)
    try:
        with _explained(f"Could not save {folder}; the earlier checkpoints are whole"):
            writer = dcp.HuggingFaceStorageWriter(str(partial), _file_numbers(state), save_distributed=True)
            dcp.save(state, storage_writer=writer, **_rank_options(world))
            # On one rank this would outlast the time that a pre-empted machine is given.
            by_rank = world.on_all(lambda: _checksums(partial.glob(f"shard-{world.rank + 1:05}-*.safetensors")))
            world.on_main(lambda: finish(by_rank))
    finally:
        if world.is_main:
            remove_leftovers()


def _file_numbers(state: dict[str, Tensor]) -> dict[str, int]:
    """For each tensor, the file that it goes into, so that each file has about FILE_BYTES."""
    names = sorted(state)
    ends = accumulate(state[name].numel() * state[name].element_size() for name in names)
    return {name: end // FILE_BYTES + 1 for name, end in zip(names, ends, strict=True)}


def _rank_options(world: World | None) -> dict:
    if world is None or world.size == 1:
        return {"no_dist": True}
    return {"process_group": world.host_group}


def _checksums(files: Iterable[Path]) -> dict[str, int]:
    """Several files at once: a 14B model's checkpoint has hundreds of gigabytes, and every GPU waits."""
    paths = sorted(files)
    with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
        return dict(zip((path.name for path in paths), pool.map(_checksum, paths), strict=True))


def _checksum(path: Path) -> int:
    total = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            total = zlib.crc32(block, total)
    return total


@contextmanager
def _explained(problem: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if isinstance(cause, KeyboardInterrupt):
            raise cause from error
        raise RunError(f"{problem}: {cause}") from error
    except OSError as error:
        raise RunError(f"{problem}: {error}") from error
