"""Finding what lists a dataset's clips: a table, two line-by-line lists, or a caption beside each clip."""

import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path

from workflows.core.errors import Refusal
from workflows.datasets import archives
from workflows.datasets.paths import list_folder, names_image, names_video
from workflows.datasets.tables import (
    CAPTION_COLUMNS,
    ListedClip,
    NotATable,
    columns_among,
    json_documents,
    read_parquet,
    read_table,
    value_of,
)
from workflows.datasets.text import NotText, decode, fold, read_text, tidy

TABLE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv")
TABLE_STEMS = ("videos2caption", "metadata")
VIDEO_LISTS = ("videos.txt", "video.txt")
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
CAPTION_SUFFIXES = (".txt", ".caption")
# Media that a caption file may stand beside, and that is no clip to us.
UNREAD_SUFFIXES: tuple[str, ...] = (
    ".heic",
    ".heif",
    ".jxl",
    ".exr",
    ".dng",
    ".cr2",
    ".nef",
    ".arw",
    ".psd",
    ".svg",
    ".jfif",
    ".apng",
    ".tga",
)
UNREAD_SUFFIXES += (
    ".braw",
    ".r3d",
    ".dv",
    ".rm",
    ".rmvb",
    ".mjpeg",
    ".ivf",
    ".wav",
    ".mp3",
    ".flac",
    ".npy",
    ".npz",
    ".pt",
)
HELD_OUT = ("val", "valid", "validation", "test", "testing", "eval", "evaluation")
MANIFEST_DEPTH = 3
APPLE_LITTER = re.compile(r"(^|[/\\])(\._|\.DS_Store)[^/\\]*$")


@dataclass(frozen=True)
class Manifest:
    file: Path
    layout: str
    rows: list[ListedClip]


class ManifestSearch:
    """One look through a dataset's folder. Why a table was passed over is in `unusable` if it had a manifest's usual
    name, and otherwise in `near_misses`.
    """

    def __init__(self, encoding: str | None) -> None:
        self.encoding, self.read = encoding, partial(read_text, encoding=encoding)
        self.left_out: list[Path] = []
        self.unusable: list[Refusal] = []
        self.near_misses: list[Refusal] = []
        self.without_videos: list[Manifest] = []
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
        if fold(file.suffix) == ".parquet":
            return [Manifest(file, file.name, read_parquet(file))]
        siblings, _ = list_folder(file.parent)
        if fold(file.name) in VIDEO_LISTS:
            return self._pairs(siblings)
        return self._pairs([other for other in siblings if fold(other.name) in VIDEO_LISTS] + [file]) or [
            self._table(file)
        ]

    def tables_in_parquet(self, folder: Path) -> list[list[Manifest]]:
        """Each is a part of the dataset: Parquet is written in shards."""
        found = []
        for file in self.files(folder, (".parquet",)):
            try:
                found += [] if _is_held_out(file) else [[Manifest(file, "Parquet", read_parquet(file))]]
            except NotATable as error:
                self.near_misses.append(error)
        return found

    def files(self, folder: Path, endings: tuple[str, ...], depth: int = MANIFEST_DEPTH) -> Iterator[Path]:
        files, subfolders = self._list(folder)
        yield from (file for file in files if fold(file.name).endswith(endings))
        for subfolder in subfolders if depth else ():
            yield from self.files(subfolder, endings, depth - 1)

    def sidecars(self, folder: Path, strict: bool = True, above: frozenset[Path] = frozenset()) -> Iterator[ListedClip]:
        """Every clip under `folder`, and whatever else has a caption file that shares its name."""
        real = folder.resolve()
        if real in above:
            return
        files, subfolders = self._list(folder)
        stems = {fold(file.stem) for file in files if fold(file.suffix) in CAPTION_SUFFIXES}
        framed = [each for each in subfolders if fold(each.name) in stems and self._holds_only_frames(each)]
        yield from _captioned(files, framed, self.read, strict)
        for subfolder in subfolders:
            yield from self.sidecars(subfolder, strict, above | {real})

    def shard(self, file: Path) -> Iterator[ListedClip]:
        """WebDataset: 0001.mp4 beside 0001.txt, or beside 0001.json with a caption in it."""

        def read(member: Path) -> str:
            text = decode(member, archives.read_member(member, file), self.encoding)
            records = (each for _, each in json_documents(member, text, NotText)) if member.suffix == ".json" else None
            if records is None:
                return text
            fields = next((each for each in records if isinstance(each, tuple)), ())
            return value_of(
                str(member), fields, columns_among([name for name, _ in fields], CAPTION_COLUMNS), "caption"
            )

        for _, names in groupby(sorted(archives.members(file), key=posixpath.split), posixpath.dirname):
            files = [file / name for name in names]
            has_texts = any(fold(each.suffix) in CAPTION_SUFFIXES for each in files)
            yield from _captioned(files, [], read, True, CAPTION_SUFFIXES if has_texts else (".json",))

    def _holds_only_frames(self, folder: Path) -> bool:
        files, subfolders = self._list(folder)
        return bool(files) and not subfolders and all(names_image(file.name) for file in files)

    def _list(self, folder: Path) -> tuple[list[Path], list[Path]]:
        if folder not in self._listings:
            try:
                files, subfolders = list_folder(folder)
            except OSError as error:
                raise Refusal(f"{folder} cannot be listed: {error.strerror}.") from error
            if any(fold(subfolder.name) == "train" for subfolder in subfolders):
                for held_out in [subfolder for subfolder in subfolders if fold(subfolder.name) in HELD_OUT]:
                    self.left_out.append(held_out)
                    subfolders.remove(held_out)
            self._listings[folder] = files, subfolders
        return self._listings[folder]

    def _manifests_among(self, files: list[Path]) -> list[Manifest]:
        clips = [file for file in files if names_video(file.name)]
        clip_names = {fold(name) for clip in clips for name in (clip.stem, clip.name)}
        files = [file for file in files if fold(file.stem) not in clip_names or _is_usual(file)]
        found = self._pairs(files)
        for file in files:
            if not _is_usual(file) and (fold(file.suffix) not in TABLE_SUFFIXES or _is_held_out(file)):
                continue
            try:
                manifest = self._table(file)
            except (NotATable, NotText) as error:
                if isinstance(error, NotText) and _is_usual(file):
                    raise
                (self.unusable if _is_usual(file) else self.near_misses).append(error)
                continue
            if _is_usual(file) or any(names_video(row.path) for row in manifest.rows):
                found.append(manifest)
            else:
                self.without_videos.append(manifest)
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
        ListedClip(f"{video_list}, line {number}", path.strip(), tidy(caption))
        for (number, path), (_, caption) in zip(filled_videos, filled_captions, strict=True)
    ]
    return Manifest(caption_list, f"{video_list.name} and {caption_list.name}", rows)


def _is_held_out(file: Path) -> bool:
    return any(word in HELD_OUT for word in re.split(r"[\W_]", fold(file.stem)))


def _captioned(
    files: list[Path],
    framed: list[Path],
    read: Callable[[Path], str],
    strict: bool,
    suffixes: tuple[str, ...] = CAPTION_SUFFIXES,
) -> Iterator[ListedClip]:
    """Of one folder. `framed` are its folders of frames."""
    texts: dict[str, list[Path]] = {}
    for file in files:
        if fold(file.suffix) in suffixes:
            texts.setdefault(fold(file.stem), []).append(file)
    videos = {fold(file.stem): file for file in files if names_video(file.name)}
    folders = set(framed)
    for clip in (*files, *framed):
        stem, is_video = clip.name if clip in folders else clip.stem, names_video(clip.name)
        beside = [*dict.fromkeys(texts.get(fold(stem), []) + texts.get(fold(clip.name), []))]
        beside = [file for file in beside if file.stem in (stem, clip.name)] or beside
        is_picture = clip in folders or names_image(clip.name)
        if not (is_video or (beside and (is_picture or fold(clip.suffix) in UNREAD_SUFFIXES))):
            continue
        where, problem = str(beside[0] if beside else clip.with_suffix(".txt")), ""
        if not is_video and fold(stem) in videos:
            problem = f"its caption is taken to be that of {videos[fold(stem)].name}"
        elif not (is_video or is_picture):
            problem = f"{clip.suffix} files are not read; convert it to MP4 or PNG"
        try:
            captions = {tidy(read(file)) for file in beside if not problem} - {""}
        except NotText as error:
            captions, problem = set(), str(error).rstrip(".")
        if len(captions) > 1 and strict and is_video:
            raise Refusal(f"{' and '.join(map(str, beside))}, line 1: two captions for {clip.name}. Keep one.")
        if len(captions) > 1:
            captions, problem = set(), "it has two caption files that differ"
        yield ListedClip(where, str(clip), next(iter(captions), ""), problem)
