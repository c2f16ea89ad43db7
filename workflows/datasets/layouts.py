"""Finding what lists a dataset's clips: a table, two line-by-line lists, or a caption file beside each clip."""

import logging
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from workflows.core.errors import Refusal
from workflows.core.logs import counted
from workflows.datasets import archives
from workflows.datasets.paths import list_folder, names_image, names_video
from workflows.datasets.tables import (
    CAPTION_COLUMNS,
    CSV_SUFFIXES,
    JSON_SUFFIXES,
    PATH_COLUMNS,
    NotATable,
    Record,
    TableKind,
    column_names,
    columns_among,
    json_documents,
    read_table,
    sentence_columns,
    warn_of_wrong_column,
)
from workflows.datasets.text import NotText, decode, fold, read_text, tidy

log = logging.getLogger(__name__)

MANIFEST = TableKind(
    PATH_COLUMNS, CAPTION_COLUMNS, names_video, allows_bare_text=False, example='{"path": "a.mp4", "cap": "A cat."}'
)
# A part of a clip, as Open-Sora-Plan, Panda-70M and others give it, in frames or in seconds.
RANGE_COLUMNS = (("cut", "crop", "start", "end", "starttime", "endtime", "startframe", "endframe", "timestamp"),)
TABLE_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES)
USUAL_STEMS = ("videos2caption", "metadata")
VIDEO_LISTS = ("videos.txt", "video.txt")
CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
CAPTION_SUFFIXES = (".txt", ".caption")
# Media that may have a caption file, and that we cannot read.
UNSUPPORTED_MEDIA = frozenset(
    {".heic", ".heif", ".jxl", ".exr", ".dng", ".cr2", ".nef", ".arw", ".psd", ".svg", ".jfif", ".apng", ".tga"}
    | {".braw", ".r3d", ".dv", ".rm", ".rmvb", ".mjpeg", ".ivf", ".wav", ".mp3", ".flac", ".npy", ".npz", ".pt"}
)
HELD_OUT_WORDS = ("val", "valid", "validation", "test", "testing", "eval", "evaluation")
SEARCH_DEPTH = 3
# A list that was made by globbing a folder from macOS names these files too.
MACOS_JUNK = re.compile(r"(^|[/\\])(\._|\.DS_Store)[^/\\]*$")


class ListedClip(NamedTuple):
    """A clip and its caption, as typed. Either may be empty, and `problem` may say why."""

    where: str
    path: str
    caption: str
    problem: str = ""
    range_columns: tuple[str, ...] = ()
    """The columns that name a part of the clip. They are not applied."""


@dataclass(frozen=True)
class Manifest:
    file: Path
    layout: str
    rows: list[ListedClip]


class ManifestSearch:
    """One search through a dataset's folder. It remembers what it passed over, so that the user can be told."""

    def __init__(self, encoding: str | None) -> None:
        self.encoding = encoding
        # Folders and tables whose names mark them as validation or test data.
        self.held_out_folders: list[Path] = []
        self.held_out_tables: list[Path] = []
        # Why a file is no manifest: of those that are named as manifests usually are, and of all others.
        self.usual_name_errors: list[Refusal] = []
        self.other_name_errors: list[Refusal] = []
        # Tables that list only stills, or folders of frames.
        self.without_videos: list[Manifest] = []
        self._listings: dict[Path, tuple[list[Path], list[Path]]] = {}

    def manifests(self, folder: Path, depth: int = SEARCH_DEPTH) -> Iterator[list[Manifest]]:
        """The manifests of each topmost folder that has any."""
        files, subfolders = self._list(folder)
        if found := self._manifests_among(files):
            yield found
        elif depth:
            for subfolder in subfolders:
                yield from self.manifests(subfolder, depth - 1)

    def given_manifest(self, file: Path) -> list[Manifest]:
        """The manifest that the user pointed at. One of two line-by-line lists brings its partner."""
        siblings, _ = list_folder(file.parent)
        if fold(file.name) not in VIDEO_LISTS:
            siblings = [other for other in siblings if fold(other.name) in VIDEO_LISTS] + [file]
        return self._paired_lists(siblings) or [Manifest(file, file.name, self._table_rows(file))]

    def parquet_manifests(self, folder: Path) -> list[Manifest]:
        """Each is a part of the dataset: Parquet is written in shards."""
        found = []
        for file in self.files(folder, (".parquet",)):
            if _is_held_out(file):
                self.held_out_tables.append(file)
                continue
            try:
                found.append(Manifest(file, "Parquet", self._table_rows(file)))
            except NotATable as error:
                self.other_name_errors.append(error)
        return found

    def files(self, folder: Path, endings: tuple[str, ...], depth: int = SEARCH_DEPTH) -> Iterator[Path]:
        files, subfolders = self._list(folder)
        yield from (file for file in files if fold(file.name).endswith(endings))
        if depth:
            for subfolder in subfolders:
                yield from self.files(subfolder, endings, depth - 1)

    def sidecars(self, folder: Path, strict: bool = True, above: frozenset[Path] = frozenset()) -> Iterator[ListedClip]:
        """Every clip under `folder`, and whatever else has a caption file that shares its name.

        With `strict`, a video with two caption files that differ is refused.
        """
        real = folder.resolve()
        if real in above:  # A link that leads back up.
            return
        files, subfolders = self._list(folder)
        stems = {fold(file.stem) for file in files if fold(file.suffix) in CAPTION_SUFFIXES}
        frame_folders = [each for each in subfolders if fold(each.name) in stems and self._holds_only_frames(each)]
        yield from _match_captions(files, frame_folders, CAPTION_SUFFIXES, self.read, strict)
        for subfolder in subfolders:
            yield from self.sidecars(subfolder, strict, above | {real})

    def shard(self, shard: Path) -> Iterator[ListedClip]:
        """WebDataset: 0001.mp4 beside 0001.txt, or beside 0001.json with a caption in it."""

        def read_caption(member: Path) -> str:
            text = decode(member, archives.read_member(member, shard), self.encoding)
            return _json_caption(member, text) if member.suffix == ".json" else text

        for _, names in groupby(sorted(archives.members(shard), key=posixpath.split), posixpath.dirname):
            files = [shard / name for name in names]
            has_texts = any(fold(file.suffix) in CAPTION_SUFFIXES for file in files)
            suffixes = CAPTION_SUFFIXES if has_texts else (".json",)
            yield from _match_captions(files, [], suffixes, read_caption, strict=True)

    def read(self, file: Path) -> str:
        return read_text(file, self.encoding)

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
                held_out = [subfolder for subfolder in subfolders if fold(subfolder.name) in HELD_OUT_WORDS]
                subfolders = [subfolder for subfolder in subfolders if subfolder not in held_out]
                self.held_out_folders += held_out
            self._listings[folder] = files, subfolders
        return self._listings[folder]

    def _manifests_among(self, files: list[Path]) -> list[Manifest]:
        # A file that shares a clip's name describes that clip alone.
        clips = [file for file in files if names_video(file.name)]
        clip_names = {fold(clip.stem) for clip in clips} | {fold(clip.name) for clip in clips}
        files = [file for file in files if fold(file.stem) not in clip_names or _has_usual_name(file)]
        found = self._paired_lists(files)
        for file in files:
            if _has_usual_name(file):
                try:
                    found.append(Manifest(file, file.name, self._table_rows(file)))
                except NotATable as error:
                    self.usual_name_errors.append(error)
            elif fold(file.suffix) in TABLE_SUFFIXES and (manifest := self._other_table(file)):
                found.append(manifest)
        return found

    def _other_table(self, file: Path) -> Manifest | None:
        """A table with a name of the user's own is a manifest if it lists videos."""
        if _is_held_out(file):
            self.held_out_tables.append(file)
            return None
        try:
            manifest = Manifest(file, file.name, self._table_rows(file))
        except (NotATable, NotText) as error:
            self.other_name_errors.append(error)
            return None
        if any(names_video(row.path) for row in manifest.rows):
            return manifest
        self.without_videos.append(manifest)
        return None

    def _table_rows(self, file: Path) -> list[ListedClip]:
        records = read_table(file, self.encoding, MANIFEST).records
        if not records:
            raise NotATable(f"{file}, line 1: it lists no clip. Add a row with a clip's path and its caption.")
        names = column_names(records)
        path_columns = _path_columns(records, names)
        caption_columns = _caption_columns(file, records, names)
        range_columns = columns_among(names, RANGE_COLUMNS)
        rows = []
        for record in records:
            path = record.path(path_columns, "clip")
            caption = record.text(caption_columns, "caption")
            if (path or caption) and not MACOS_JUNK.search(path):
                ranges = tuple(name for name, value in record.cells if name in range_columns and value)
                rows.append(ListedClip(record.where, path, caption, range_columns=ranges))
        warn_of_wrong_column(file, records, caption_columns, "caption")
        return rows

    def _paired_lists(self, files: list[Path]) -> list[Manifest]:
        video_lists = [file for file in files if fold(file.name) in VIDEO_LISTS]
        caption_lists = [file for file in files if fold(file.name) in CAPTION_LISTS]
        found = []
        for videos in video_lists:
            for captions in caption_lists:
                rows = _pair_lines(videos, self.read(videos), captions, self.read(captions))
                found.append(Manifest(captions, f"{videos.name} and {captions.name}", rows))
        return found


def _has_usual_name(file: Path) -> bool:
    """Named as a manifest usually is. Excel saves "Unicode text" as .txt, and Notepad adds .txt to any name."""
    stem, _, suffix = fold(file.name).partition(".")
    return stem in USUAL_STEMS and f".{suffix}".removesuffix(".txt") in (*TABLE_SUFFIXES, "")


def _is_held_out(file: Path) -> bool:
    return any(word in HELD_OUT_WORDS for word in re.split(r"[\W_]", fold(file.stem)))


def _path_columns(records: list[Record], names: list[str]) -> list[str]:
    columns = columns_among(names, PATH_COLUMNS)
    if not columns:
        raise NotATable(
            f"{records[0].where}: none of the fields ({', '.join(names)[:300]}) gives the clip. "
            "Name one of them path, file_name, video or video_path."
        )
    # Of several, one may hold an id or a folder.
    with_videos: set[str] = set()
    for record in records:
        with_videos.update(name for name, value in record.cells if name in columns and names_video(str(value)))
    return [name for name in columns if name in with_videos] or columns


def _caption_columns(file: Path, records: list[Record], names: list[str]) -> list[str]:
    if columns := columns_among(names, CAPTION_COLUMNS):
        return columns
    path_columns = columns_among(names, PATH_COLUMNS)
    columns = [name for name in sentence_columns(records) if name not in path_columns]
    if len(columns) != 1:
        raise NotATable(
            f"{records[0].where}: no clip has a caption, as none of the fields ({', '.join(names)[:300]}) gives one. "
            "Name one of them caption."
        )
    log.warning("%s: taking the captions from %r, the only field that holds sentences.", file, columns[0])
    return columns


def _json_caption(file: Path, text: str) -> str:
    for _, document in json_documents(file, text, NotText):
        if isinstance(document, tuple):
            record = Record(str(file), document)
            return record.text(columns_among(column_names([record]), CAPTION_COLUMNS), "caption")
    return ""


def _pair_lines(video_list: Path, video_text: str, caption_list: Path, caption_text: str) -> list[ListedClip]:
    """Blank lines are spacing, unless reading them as empty captions is what makes the two lists line up."""
    video_lines = video_text.removesuffix("\n").split("\n")
    caption_lines = caption_text.removesuffix("\n").split("\n")
    # Both by line number.
    videos = {number: line.strip() for number, line in enumerate(video_lines, 1) if tidy(line)}
    captions = {number: tidy(line) for number, line in enumerate(caption_lines, 1) if tidy(line)}
    if len(videos) == len(captions):
        in_order = list(captions.values())
    elif captions.keys() <= videos.keys() and (max(videos) in captions or len(video_lines) == len(caption_lines)):
        in_order = [captions.get(number, "") for number in videos]
    else:
        if len(videos) > len(captions):
            unpaired = f"line {list(videos)[len(captions)]} of {video_list.name}"
        else:
            unpaired = f"line {list(captions)[len(videos)]} of {caption_list.name}"
        raise Refusal(
            f"{video_list} lists {counted(len(videos), 'clip')}, but {caption_list} has "
            f"{counted(len(captions), 'caption')}: {unpaired} is the first with no partner. "
            "Give each clip one caption, on the same line."
        )
    return [
        ListedClip(f"{video_list}, line {number}", path, caption)
        for (number, path), caption in zip(videos.items(), in_order, strict=True)
    ]


def _match_captions(
    files: list[Path], frame_folders: list[Path], suffixes: tuple[str, ...], read: Callable[[Path], str], strict: bool
) -> Iterator[ListedClip]:
    """The media of one folder, each with the caption from the file that shares its name and has one of `suffixes`."""
    caption_files: dict[str, list[Path]] = {}
    for file in files:
        if fold(file.suffix) in suffixes:
            caption_files.setdefault(fold(file.stem), []).append(file)
    videos = {fold(file.stem): file for file in files if names_video(file.name)}
    folders = set(frame_folders)

    for clip in (*files, *frame_folders):
        stem = clip.name if clip in folders else clip.stem
        beside = _caption_files_of(stem, clip.name, caption_files)
        is_video = names_video(clip.name)
        is_picture = clip in folders or names_image(clip.name)
        is_other_media = is_picture or fold(clip.suffix) in UNSUPPORTED_MEDIA
        if not is_video and not (beside and is_other_media):
            continue
        where = str(beside[0] if beside else clip.with_suffix(".txt"))
        if not is_video and fold(stem) in videos:
            caption, problem = "", f"its caption is taken to be that of {videos[fold(stem)].name}"
        elif not is_video and not is_picture:
            caption, problem = "", f"{clip.suffix} files are not read; convert it to MP4 or PNG"
        else:
            caption, problem = _read_caption(clip, beside, read, strict and is_video)
        yield ListedClip(where, str(clip), caption, problem)


def _caption_files_of(stem: str, name: str, caption_files: dict[str, list[Path]]) -> list[Path]:
    """Both clip.txt and clip.mp4.txt. Another letter case counts only where the exact one is not there."""
    found = list(dict.fromkeys(caption_files.get(fold(stem), []) + caption_files.get(fold(name), [])))
    return [file for file in found if file.stem in (stem, name)] or found


def _read_caption(clip: Path, files: list[Path], read: Callable[[Path], str], strict: bool) -> tuple[str, str]:
    """The caption, and what is wrong if there is none."""
    try:
        captions = {tidy(read(file)) for file in files} - {""}
    except NotText as error:
        return "", str(error).rstrip(".")
    if len(captions) <= 1:
        return next(iter(captions), ""), ""
    if strict:
        raise Refusal(f"{' and '.join(map(str, files))}, line 1: two captions for {clip.name}. Keep one.")
    return "", "it has two caption files that differ"
