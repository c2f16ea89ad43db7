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
LITTER = frozenset({"__macosx", "$recycle.bin", "system volume information", "@eadir", "lost+found", "__pycache__"})
QUOTES = ('""', "''", "“”", "‘’")


def is_litter(name: str) -> bool:
    """Hidden files, what macOS and Windows leave behind, and the lock files of Office."""
    return name.startswith((".", "~$")) or fold(name) in LITTER


def names_video(text: str) -> bool:
    return os.path.splitext(unquote(text))[1].casefold() in VIDEO_SUFFIXES


def names_image(text: str) -> bool:
    return os.path.splitext(unquote(text))[1].casefold() in IMAGE_SUFFIXES


def is_clip(path: Path) -> bool:
    """A file, or a folder of frames."""
    if not os.path.isdir(path):
        return os.path.isfile(path)
    return os.access(path, os.R_OK) and any(names_image(name) and not is_litter(name) for name in os.listdir(path))


def unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] + text[-1] in QUOTES else text


def list_folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """The files and the subfolders, sorted, without litter. A dangling link counts as a file."""
    with os.scandir(folder) as scan:
        found = sorted((item.name, item.is_dir()) for item in scan if not is_litter(item.name))
    return [folder / n for n, is_dir in found if not is_dir], [folder / n for n, is_dir in found if is_dir]


class FileFinder:
    """Looks for listed clips under each of `bases` in turn, and remembers the folders that it has listed."""

    def __init__(self, bases: Sequence[Path]) -> None:
        self.bases = bases
        self.relocated = 0
        self._names: dict[Path, dict[str, list[str]]] = {}

    def find(self, typed: str) -> Path | None:
        spellings = dict.fromkeys([typed, unquote(typed).replace("\\", "/")])
        for spelling in spellings:
            for base in self.bases:
                if is_clip(base / spelling):
                    return _normalised(base / spelling)
        *_, portable = spellings
        parts = [part for part in portable.split("/") if part not in ("", ".")]
        for start in self._starts(portable, parts):
            for base in self.bases:
                if found := self._ignoring_case(base, parts[start:]):
                    self.relocated += start > 0
                    return _normalised(found)
        return None

    def is_folder(self, typed: str) -> bool:
        return any(os.path.isdir(base / unquote(typed)) for base in self.bases)

    def _starts(self, portable: str, parts: list[str]) -> Iterator[int]:
        """How many leading parts may belong to the place where the manifest was written, the fewest first."""
        from_elsewhere = re.match(r"/|~/|[A-Za-z]:/|file:/", portable)
        own_names = {fold(base.name) for base in self.bases}
        for start in range(len(parts)):
            if start == 0 or from_elsewhere or fold(parts[start - 1]) in own_names:
                yield start

    def _ignoring_case(self, place: Path, parts: list[str]) -> Path | None:
        for part in parts:
            matches = [part] if os.path.exists(place / part) else self._listing(place).get(fold(part), [])
            if len(matches) != 1:
                return None
            place /= matches[0]
        return place if is_clip(place) else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._names:
            self._names[folder] = {}
            for name in os.listdir(folder) if os.path.isdir(folder) and os.access(folder, os.R_OK) else []:
                self._names[folder].setdefault(fold(name), []).append(name)
        return self._names[folder]


def _normalised(path: Path) -> Path:
    """Without `..`, but with the file's own name: in a hub cache, every clip is a link to a file named by its hash."""
    plain = Path(os.path.normpath(path))
    if ".." not in path.parts or (os.path.isfile(plain) and plain.samefile(path)):
        return plain
    return path.parent.resolve() / path.name
