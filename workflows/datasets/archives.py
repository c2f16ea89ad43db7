"""Clips inside WebDataset shards, read where they lie. Such a clip's path is SHARD.tar/NAME."""

import hashlib
import io
import os
import tarfile
from functools import lru_cache
from pathlib import Path, PurePosixPath

from oracle.media.stills import frame_files
from workflows.core.errors import Refusal
from workflows.core.records import file_hash
from workflows.datasets.paths import is_junk

COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst", ".zip", ".7z", ".rar")
# A member is held in memory while it is decoded.
MAX_MEMBER_BYTES = 2**31


def members(shard: Path) -> dict[str, tuple[int, int]]:
    """Each plain file's offset and size, by its name. Nothing is ever extracted."""
    status = shard.stat()
    return _members(shard, status.st_mtime_ns, status.st_size)


@lru_cache(maxsize=64)
def _members(shard: Path, *_: int) -> dict[str, tuple[int, int]]:
    try:
        with tarfile.open(shard, "r:") as archive:
            files = [(PurePosixPath(each.name.lstrip("/")), each) for each in archive if each.isfile()]
    except (tarfile.TarError, OSError) as error:
        raise Refusal(
            f"{shard} is not a whole, uncompressed tar file ({error}). Unpack it, or fetch it again."
        ) from None
    return {str(name): (each.offset_data, each.size) for name, each in files if not any(map(is_junk, name.parts))}


def shard_of(path: Path) -> Path | None:
    places = path.parents if ".tar/" in str(path).casefold() else ()
    return next((each for each in places if each.suffix.casefold() == ".tar" and os.path.isfile(each)), None)


def read_member(path: Path, shard: Path) -> bytes:
    offset, size = members(shard)[path.relative_to(shard).as_posix()]
    if size > MAX_MEMBER_BYTES:
        raise Refusal(f"{path} has {size:,} bytes, and the limit in a shard is {MAX_MEMBER_BYTES:,}. Unpack the shard.")
    with shard.open("rb") as file:
        file.seek(offset)
        return file.read(size)


def readable_source(path: Path) -> str | io.BytesIO:
    """What PyAV and Pillow open."""
    shard = shard_of(path)
    return io.BytesIO(read_member(path, shard)) if shard else str(path.absolute())


def clip_hash(path: Path) -> str:
    """Of its bytes alone, so that a clip is the same one loose and in a shard."""
    if shard := shard_of(path):
        return hashlib.sha256(read_member(path, shard)).hexdigest()
    if path.is_dir():
        return hashlib.sha256(b"".join(map(file_hash, frame_files(path)))).hexdigest()
    return file_hash(path).hex()
