"""The small, versioned JSON files of a run, and folders that appear whole or not at all."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oracle.files import atomic_path, write_text
from workflows.core.errors import Refusal
from workflows.core.ownership import rescue

log = logging.getLogger(__name__)

VERSION = 1
# A file above this size is hard-linked from one pipeline to the next, and not copied.
LINK_ABOVE_BYTES = 64 * 2**20

_hashes: dict[tuple[int, ...], bytes] = {}


def write_record(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"version": VERSION} | content, indent=2, allow_nan=False) + "\n")


def read_record(path: Path) -> dict[str, Any] | None:
    """None if it is absent or damaged: either way it proves nothing."""
    try:
        return parse_record(path.read_bytes(), path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_record(text: str | bytes, path: Path) -> dict[str, Any] | None:
    try:
        content = json.loads(text)
    except ValueError:
        return None
    if not isinstance(content, dict) or not isinstance(content.get("version"), int):
        return None
    version = content.pop("version")
    if version > VERSION:
        raise Refusal(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade distillgate."
        )
    return content


def digest(*folders: Path) -> str:
    """A hash of the names and bytes of the files directly in `folders`."""
    return digest_of(path for folder in folders for path in sorted(folder.glob("*")))


def digest_of(paths: Iterable[Path]) -> str:
    hashes = (os.fsencode(path.name) + file_hash(path) for path in paths if path.is_file())
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def file_hash(path: Path) -> bytes:
    """A process reads an unchanged file once, under however many names: pipelines share their large files."""
    status = path.stat()
    identity = [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns]
    if status.st_size <= LINK_ABOVE_BYTES:  # Each new hard link changes this time, and not the file.
        identity.append(status.st_ctime_ns)
    key = tuple(identity)
    if key not in _hashes:
        with path.open("rb") as file:
            _hashes[key] = hashlib.file_digest(file, "sha256").digest()
    return _hashes[key]


def link_file(source: Path, target: Path) -> None:
    """A hard link, or across disks a copy. Only for files that are never changed in place."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source.resolve(), target)
    except OSError as error:
        if source.stat().st_size > LINK_ABOVE_BYTES:
            log.info("Copying %s, as it cannot be hard-linked: %s.", source, error.strerror)
        with atomic_path(target) as partial:
            shutil.copy2(source, partial)


def link_folder(source: Path, target: Path) -> None:
    with atomic_folder(target) as partial:
        for path in source.rglob("*"):
            if path.is_file():
                link_file(path, partial / path.relative_to(source))


def partial_of(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.partial")


def remove(folder: Path) -> None:
    """Only for what lies in a claimed root. A link is removed, never followed."""
    if folder.is_dir() and not folder.is_symlink():
        shutil.rmtree(folder)
    else:
        folder.unlink(missing_ok=True)


def publish(folder: Path) -> None:
    """Replace `folder` with its finished partial twin."""
    by_umask = partial_of(folder).stat().st_mode & 0o666
    for path in partial_of(folder).rglob("*"):
        # safetensors writes for the owner alone. A hard link is someone else's file too, and keeps its mode.
        if path.is_file() and path.stat().st_nlink == 1 and path.stat().st_mode & 0o777 != by_umask:
            path.chmod(by_umask)
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    discard(folder)
    partial_of(folder).rename(folder)


def discard(folder: Path) -> None:
    """Remove `folder` so that a kill never leaves half of it under its own name. A user's files in it are kept."""
    doomed = folder.with_name(f".{folder.name}.discarded")
    remove(doomed)
    if os.path.lexists(folder):
        rescue(folder)
        folder.rename(doomed)
        remove(doomed)


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    partial = partial_of(folder)
    remove(partial)
    partial.mkdir(parents=True)
    try:
        yield partial
        publish(folder)
    finally:
        remove(partial)
