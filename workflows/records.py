"""The small, versioned JSON files of a run, and folders that appear whole or not at all."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oracle.files import write_text
from workflows.errors import Refusal

VERSION = 1


def write_record(path: Path, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"version": VERSION} | content, indent=2, allow_nan=False) + "\n")


def read_record(path: Path) -> dict[str, Any] | None:
    """None if it is absent or damaged: either way it proves nothing."""
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not isinstance(content, dict) or not isinstance(version := content.pop("version", None), int):
        return None
    if version > VERSION:
        raise Refusal(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade distillgate."
        )
    return content


def digest(*folders: Path) -> str:
    """A hash of the names and bytes of the files directly in `folders`."""
    total = hashlib.sha256()
    for path in (path for folder in folders for path in sorted(folder.iterdir()) if path.is_file()):
        with path.open("rb") as file:
            total.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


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
    for path in partial_of(folder).rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    discard(folder)
    partial_of(folder).rename(folder)


def discard(folder: Path) -> None:
    """Remove `folder` so that a kill never leaves half of it under its own name."""
    doomed = folder.with_name(f".{folder.name}.discarded")
    remove(doomed)
    if os.path.lexists(folder):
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
