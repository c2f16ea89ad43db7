"""Finding what lists a dataset's clips: a table, two line-by-line lists, or a caption file beside each clip."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from workflows.core.errors import Refusal
from workflows.datasets.paths import list_folder, names_video
from workflows.datasets.tables import Listed, NotAManifest, read_table
from workflows.datasets.text import NotText, fold, read_text, tidy

log = logging.getLogger(__name__)

TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
TABLE_STEMS = ("videos2caption", "metadata")
VIDEO_LISTS = ("videos.txt", "video.txt")
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
CAPTION_SUFFIXES = (".txt", ".caption")
HELD_OUT = ("val", "valid", "validation", "test", "testing", "eval", "evaluation")
MANIFEST_DEPTH = 3
APPLE_LITTER = re.compile(r"(^|[/\\])(\._|\.DS_Store)[^/\\]*$")


@dataclass(frozen=True)
class Manifest:
    file: Path
    layout: str
    rows: list[Listed]


class Search:
    """One look through a dataset's folder. Why a table was passed over is in `unusable` if it had a manifest's usual
    name, and otherwise in `near_misses`.
    """

    def __init__(self, encoding: str | None) -> None:
        self.read = partial(read_text, encoding=encoding)
        self.unusable: list[Refusal] = []
        self.near_misses: list[Refusal] = []
        self._listings: dict[Path, tuple[list[Path], list[Path]]] = {}

    def manifests(self, folder: Path, depth: int = MANIFEST_DEPTH) -> Iterator[list[Manifest]]:
        """The manifests of each topmost folder that has any."""
        files, subfolders = self._list(folder)
        if found := self._manifests_among(files):
            yield found
        elif depth:
            for subfolder in subfolders:
                yield from self.manifests(subfolder, depth - 1)

    def named(self, file: Path) -> list[Manifest]:
        """The manifest that the user pointed at."""
        siblings, _ = list_folder(file.parent)
        if fold(file.name) in VIDEO_LISTS:
            return self._pairs(siblings)
        return self._pairs([other for other in siblings if fold(other.name) in VIDEO_LISTS] + [file]) or [
            self._table(file)
        ]

    def sidecars(self, folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Listed]:
        """Every clip under `folder`, with the text of the caption file that shares its name."""
        real = folder.resolve()
        if real in above:
            return
        files, subfolders = self._list(folder)
        texts: dict[str, list[Path]] = {}
        for file in files:
            if fold(file.suffix) in CAPTION_SUFFIXES:
                texts.setdefault(fold(file.stem), []).append(file)
        for clip in (file for file in files if names_video(file.name)):
            beside = texts.get(fold(clip.stem), []) + texts.get(fold(clip.name), [])
            beside = [file for file in beside if file.stem in (clip.stem, clip.name)] or beside
            try:
                captions = {tidy(self.read(file)) for file in beside} - {""}
            except NotText as error:
                yield Listed(str(beside[0]), str(clip), "", str(error).rstrip("."))
                continue
            if len(captions) > 1:
                raise Refusal(f"{' and '.join(map(str, beside))}, line 1: two captions for {clip.name}. Keep one.")
            yield Listed(str(beside[0] if beside else clip.with_suffix(".txt")), str(clip), next(iter(captions), ""))
        for subfolder in subfolders:
            yield from self.sidecars(subfolder, above | {real})

    def _list(self, folder: Path) -> tuple[list[Path], list[Path]]:
        if folder not in self._listings:
            try:
                files, subfolders = list_folder(folder)
            except OSError as error:
                raise Refusal(f"{folder} cannot be listed: {error.strerror}.") from error
            if any(fold(subfolder.name) == "train" for subfolder in subfolders):
                for held_out in [subfolder for subfolder in subfolders if fold(subfolder.name) in HELD_OUT]:
                    log.info("Leaving out %s, because it stands beside train/.", held_out)
                    subfolders.remove(held_out)
            self._listings[folder] = files, subfolders
        return self._listings[folder]

    def _manifests_among(self, files: list[Path]) -> list[Manifest]:
        clips = [file for file in files if names_video(file.name)]
        clip_names = {fold(name) for clip in clips for name in (clip.stem, clip.name)}
        files = [file for file in files if fold(file.stem) not in clip_names or _is_usual(file)]
        found = self._pairs(files)
        for file in files:
            is_held_out = any(word in HELD_OUT for word in re.split(r"[\W_]", fold(file.stem)))
            if not _is_usual(file) and (fold(file.suffix) not in TABLE_SUFFIXES or is_held_out):
                continue
            try:
                manifest = self._table(file)
            except (NotAManifest, NotText) as error:
                if isinstance(error, NotText) and _is_usual(file):
                    raise
                (self.unusable if _is_usual(file) else self.near_misses).append(error)
                continue
            if _is_usual(file) or any(names_video(row.path) for row in manifest.rows):
                found.append(manifest)
        return found

    def _table(self, file: Path) -> Manifest:
        """Lists made by globbing a folder from macOS name its `._clip.mp4` files too."""
        rows = [row for row in read_table(file, self.read(file)) if not APPLE_LITTER.search(row.path)]
        return Manifest(file, file.name, rows)

    def _pairs(self, files: list[Path]) -> list[Manifest]:
        videos, captions = (
            [file for file in files if fold(file.name) in names] for names in (VIDEO_LISTS, CAPTION_LISTS)
        )
        return [_pair(one, self.read(one), other, self.read(other)) for one in videos for other in captions]


def _is_usual(file: Path) -> bool:
    """Named as a manifest usually is. Excel saves "Unicode text" as .txt, and Notepad adds .txt to any name."""
    stem, _, suffix = fold(file.name).partition(".")
    return stem in TABLE_STEMS and f".{suffix}".removesuffix(".txt") in (*TABLE_SUFFIXES, "")


def _pair(video_list: Path, video_text: str, caption_list: Path, caption_text: str) -> Manifest:
    videos, captions = video_text.split("\n"), caption_text.split("\n")
    filled_videos, filled_captions = (
        [(number, line) for number, line in enumerate(lines, 1) if tidy(line)] for lines in (videos, captions)
    )
    if len(filled_videos) != len(filled_captions):
        # Blank lines are spacing, unless reading them as empty captions is what makes the lists line up.
        by_line = [(number, captions[number - 1]) for number, _ in filled_videos if number <= len(captions)]
        written = len(captions) - (captions[-1] == "")
        if not (filled_videos and filled_videos[-1][0] <= written and set(filled_captions) <= set(by_line)) or (
            not tidy(by_line[-1][1]) and written != len(videos) - (videos[-1] == "")
        ):
            lists = [(filled_captions, caption_list), (filled_videos, video_list)]
            (short, _), (long, longer_file) = sorted(lists, key=lambda item: len(item[0]))
            raise Refusal(
                f"{video_list} lists {len(filled_videos)} clips, but {caption_list} has {len(filled_captions)} "
                f"captions: line {long[len(short)][0]} of {longer_file.name} is the first with no partner. "
                "Give each clip one caption, on the same line."
            )
        filled_captions = by_line
    rows = [
        Listed(f"{video_list}, line {number}", path.strip(), tidy(caption))
        for (number, path), (_, caption) in zip(filled_videos, filled_captions, strict=True)
    ]
    return Manifest(caption_list, f"{video_list.name} and {caption_list.name}", rows)
