"""From a path as someone typed it, on any system, to the file on this one."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from oracle.media.stills import FRAME_SUFFIXES
from workflows.datasets.text import fold

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".asf", ".avi", ".f4v", ".flv", ".gif", ".h264", ".hevc", ".m2ts", ".m2v", ".m4v", ".mkv", ".mov"}
    | {".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".nut", ".ogv", ".qt", ".ts", ".vob", ".webm", ".wmv", ".y4m"}
)
IMAGE_SUFFIXES = FRAME_SUFFIXES | {".avif"}
SYSTEM_FOLDERS = frozenset(
    {"__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found", "__pycache__"}
)
QUOTES = ('""', "''", "“”", "‘’")


def is_junk(name: str) -> bool:
    """Hidden files, what macOS and Windows leave behind, and the lock files of Office."""
    return name.startswith((".", "~$")) or fold(name) in SYSTEM_FOLDERS


def names_video(text: str) -> bool:
    return os.path.splitext(unquote(text))[1].casefold() in VIDEO_SUFFIXES


def names_image(text: str) -> bool:
    return os.path.splitext(unquote(text))[1].casefold() in IMAGE_SUFFIXES


def is_clip(path: Path) -> bool:
    """A file, or a folder of frames."""
    if not os.path.isdir(path):
        return os.path.isfile(path)
    return os.access(path, os.R_OK) and any(names_image(name) and not is_junk(name) for name in os.listdir(path))


def unquote(text: str) -> str:
    text = text.strip()
    if len(text) > 1 and text[0] + text[-1] in QUOTES:
        return text[1:-1].strip()
    return text


def list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files and the subfolders, sorted, without junk. A dangling link counts as a file."""
    with os.scandir(folder) as scan:
        found = sorted((item.name, item.is_dir()) for item in scan if not is_junk(item.name))
    files = [folder / name for name, is_folder in found if not is_folder]
    subfolders = [folder / name for name, is_folder in found if is_folder]
    return files, subfolders


class FileFinder:
    """Looks for the files that a table names under each of `bases` in turn."""

    def __init__(self, bases: Sequence[Path]) -> None:
        self.bases = bases
        # How many paths were found only by dropping their leading folders.
        self.relocated = 0
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, typed: str) -> Path | None:
        with_slashes = unquote(typed).replace("\\", "/")
        for spelling in dict.fromkeys([typed, with_slashes]):
            for base in self.bases:
                if is_clip(base / spelling):
                    return _normalised(base / spelling)
        parts = [part for part in with_slashes.split("/") if part not in ("", ".")]
        for dropped in self._droppable_counts(with_slashes, parts):
            for base in self.bases:
                found = self._find_ignoring_case(base, parts[dropped:])
                if found is None:
                    continue
                if dropped:
                    self.relocated += 1
                return _normalised(found)
        return None

    def is_folder(self, typed: str) -> bool:
        return any(os.path.isdir(base / unquote(typed)) for base in self.bases)

    def _droppable_counts(self, path: str, parts: list[str]) -> Iterator[int]:
        """How many leading parts may belong to the place where the table was written, the fewest first."""
        is_absolute = re.match(r"/|~/|[A-Za-z]:/|file:/", path)
        base_names = {fold(base.name) for base in self.bases}
        for count in range(len(parts)):
            if count == 0 or is_absolute or fold(parts[count - 1]) in base_names:
                yield count

    def _find_ignoring_case(self, path: Path, parts: list[str]) -> Path | None:
        for part in parts:
            matches = [part] if os.path.exists(path / part) else self._listing(path).get(fold(part), [])
            if len(matches) != 1:
                return None
            path /= matches[0]
        return path if is_clip(path) else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        """The names in a folder, by their folded form."""
        if folder not in self._listings:
            listing: dict[str, list[str]] = {}
            if os.path.isdir(folder) and os.access(folder, os.R_OK):
                for name in os.listdir(folder):
                    listing.setdefault(fold(name), []).append(name)
            self._listings[folder] = listing
        return self._listings[folder]


def _normalised(path: Path) -> Path:
    """Without `..`, but with the file's own name: in a hub cache, every clip is a link to a file named by its hash."""
    plain = Path(os.path.normpath(path))
    if ".." not in path.parts or (os.path.isfile(plain) and plain.samefile(path)):
        return plain
    return path.parent.resolve() / path.name
