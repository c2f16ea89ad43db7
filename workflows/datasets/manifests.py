"""A raw dataset, in any layout, as a list of clips and captions. It decodes nothing and writes nothing."""

import hashlib
import json
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from workflows.core.errors import Refusal
from workflows.core.logs import counted, plain
from workflows.datasets.archives import COMPRESSED_SUFFIXES, clip_hash, shard_of
from workflows.datasets.layouts import ListedClip, Manifest, ManifestSearch
from workflows.datasets.paths import IMAGE_SUFFIXES, FileFinder, names_image, names_video
from workflows.datasets.text import NotText, fold, readable, require_short, tidy

log = logging.getLogger(__name__)

SIDECARS = "a caption file beside each clip"
SHARDS = "WebDataset shards"
LAYOUTS = (
    "A dataset has one of: videos2caption.json; a CSV, JSON Lines or Parquet table with a path and a caption column; "
    "videos.txt with prompt.txt; or clip.txt beside each clip.mp4, loose or in tar shards."
)
# How many names or reasons one message lists.
MAX_SHOWN = 10
STILL = "it is a still, and only a text-to-video model with data.buckets trains on those"


@dataclass(frozen=True)
class Entry:
    id: str
    path: Path
    caption: str


@dataclass(frozen=True)
class Skipped:
    id: str
    reason: str

    def __str__(self) -> str:
        return plain(f"{self.id}: {self.reason}")


@dataclass(frozen=True)
class Dataset:
    root: Path
    layout: str
    entries: list[Entry]
    skipped: list[Skipped]
    notes: list[str] = field(default_factory=list)
    """What else was passed over."""

    def fingerprint(self) -> str:
        """A hash of the clips' bytes and their captions, whatever their names, order, layout or location."""
        try:
            pairs = sorted((clip_hash(entry.path), entry.caption) for entry in self.entries)
        except OSError as error:
            raise Refusal(f"{error.filename} cannot be read: {error.strerror}.") from error
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()


class LocatedClip(NamedTuple):
    row: ListedClip
    path: Path | None
    """None if the file is not there."""


class Listing(NamedTuple):
    """The dataset, read as one layout."""

    layout: str
    clips: list[LocatedClip]
    manifests: list[Path]

    @property
    def has_videos(self) -> bool:
        if self.manifests:
            return True
        return any(names_video(row.path) and (row.caption or row.problem) for row, _ in self.clips)


def read_dataset(root: Path, encoding: str | None = None, stills: bool = False) -> Dataset:
    """Read the dataset in the folder `root`, or the one that the manifest or shard `root` lists.

    Without `stills`, a picture with a caption file is skipped.
    """
    root = Path(os.path.abspath(Path(root).expanduser()))
    if not os.path.exists(root):
        raise Refusal(f"The dataset {root} does not exist. {LAYOUTS}")
    search = ManifestSearch(encoding)
    folder = root.parent if root.is_file() else root
    listing = _read_file(search, root) if root.is_file() else _read_folder(search, root)
    clips = listing.clips
    if listing.manifests and root.is_dir():
        clips = clips + _unlisted_clips(search, root, listing)
        _warn_if_caption_files_differ(search, listing)
    for error in search.usual_name_errors:
        log.warning("Reading %s, and passing over this: %s", listing.layout, str(error))

    usable, skipped = _sort_out(folder, clips, stills or bool(listing.manifests))
    if not usable:
        raise nothing_usable(folder, skipped, _way_out(listing.layout, clips))
    ids = _ids(usable)
    entries = [Entry(ids[path, caption], path, caption) for path, caption in usable]
    return Dataset(folder, listing.layout, entries, skipped, _notes(search, root, listing))


def nothing_usable(root: Path, skipped: Sequence[Skipped], way_out: str) -> Refusal:
    reasons = [f"  {skip}" for skip in skipped[:MAX_SHOWN]]
    if len(skipped) > MAX_SHOWN:
        reasons.append(f"  and {len(skipped) - MAX_SHOWN} more")
    return Refusal("\n".join([f"The dataset {root} has no usable clip:", *reasons, way_out]))


# Choosing the layout


def _read_file(search: ManifestSearch, file: Path) -> Listing:
    if fold(file.name).endswith(COMPRESSED_SUFFIXES):
        raise Refusal(f"{file} is a compressed archive. Unpack it, and give the folder.")
    if fold(file.suffix) == ".tar":
        return _from_shards(search, [file])
    return _from_manifests([search.given_manifest(file)], file.parent)


def _read_folder(search: ManifestSearch, root: Path) -> Listing:
    """The first layout that finds videos. Failing that, the first that finds anything."""
    without_videos = []
    for listing in _listings(search, root):
        if listing.has_videos:
            return listing
        if listing.clips:
            without_videos.append(listing)
    if without_videos:
        return without_videos[0]
    raise Refusal("\n".join([_why_no_dataset(search, root), *_held_out_notes(search, root)]))


def _listings(search: ManifestSearch, root: Path) -> Iterator[Listing]:
    """The folder read as each layout, in order of preference."""
    yield _from_manifests(list(search.manifests(root)), root)
    yield _from_caption_files(SIDECARS, list(search.sidecars(root)))
    yield _from_manifests([[manifest] for manifest in search.parquet_manifests(root)], root)
    yield _from_shards(search, search.files(root, (".tar",)))
    yield _from_manifests([[manifest] for manifest in search.without_videos], root)


def _from_manifests(groups: list[list[Manifest]], root: Path) -> Listing:
    """The manifests of one group are in one folder, and must agree. The groups are joined."""
    clips = []
    for group in groups:
        clips += _agreed_clips(group, root)
    layout = ", ".join(dict.fromkeys(group[0].layout for group in groups))
    return Listing(layout, clips, [group[0].file for group in groups])


def _from_caption_files(layout: str, rows: list[ListedClip]) -> Listing:
    if not any(row.caption or row.problem for row in rows):
        return Listing(layout, [], [])
    clips = []
    for row in rows:
        path = Path(row.path)
        exists = os.path.exists(path) or shard_of(path)
        clips.append(LocatedClip(row, path if exists else None))
    return Listing(layout, clips, [])


def _from_shards(search: ManifestSearch, shards: Iterable[Path]) -> Listing:
    return _from_caption_files(SHARDS, [row for shard in shards for row in search.shard(shard)])


def _why_no_dataset(search: ManifestSearch, root: Path) -> str:
    if errors := search.usual_name_errors + search.other_name_errors:
        return str(errors[0])
    if archive := next(search.files(root, COMPRESSED_SUFFIXES), None):
        return f"{root} holds no captioned clip, and {archive} is a compressed archive. Unpack it."
    if search.held_out_tables:
        return f"{root} has no manifest of training clips."
    if workbook := next(search.files(root, (".xlsx", ".xls", ".ods")), None):
        return f"{root} holds no captioned clip, and {workbook} is a workbook, which is not read. Save it as CSV."
    if any(search.sidecars(root)) or any(search.files(root, (".tar",))):
        return f"No clip in {root} has a caption, and no manifest lists them. {LAYOUTS}"
    if any(search.files(root, tuple(IMAGE_SUFFIXES))):
        return f"{root} holds no clips and no manifest. Its pictures have no caption files. {LAYOUTS}"
    return f"{root} holds no clips and no manifest. {LAYOUTS}"


# From a manifest's rows to files


def _agreed_clips(manifests: list[Manifest], root: Path) -> list[LocatedClip]:
    """What the manifests of one folder list, provided that they all list the same."""
    first = _locate(manifests[0], root)
    for manifest in manifests[1:]:
        other = _locate(manifest, root)
        extra = _first_not_in(first, other) or _first_not_in(other, first)
        if extra:
            raise Refusal(
                f"The dataset is ambiguous: {manifests[0].file} and {manifest.file} disagree, first at "
                f"{extra.where} ({plain(extra.path)}). Remove one, or give the file to use in place of its folder."
            )
    return first


def _first_not_in(clips: list[LocatedClip], others: list[LocatedClip]) -> ListedClip | None:
    known = {(path, row.caption) for row, path in others}
    return next((row for row, path in clips if path and (path, row.caption) not in known), None)


def _locate(manifest: Manifest, root: Path) -> list[LocatedClip]:
    finder = FileFinder(_clip_folders(manifest.file, root))
    located = []
    for row in manifest.rows:
        path = finder.find(row.path) if row.path else None
        if row.path and path is None and finder.is_folder(row.path):
            row = row._replace(problem="it is a folder that holds no frames")
        located.append(LocatedClip(row, path))
    if finder.relocated:
        paths = counted(finder.relocated, "path")
        log.info("%s: found %s from another location under %s.", manifest.file, paths, root)
    return located


def _clip_folders(manifest: Path, root: Path) -> list[Path]:
    """The folders that a manifest's paths may count from, the likeliest first."""
    folder = manifest.parent
    videos = [folder / name for name in sorted(os.listdir(folder)) if name.casefold() == "videos"]
    is_fastvideo = manifest.name.casefold().startswith("videos2caption")
    bases = [*videos, folder, root] if is_fastvideo else [folder, *videos, root]
    # OpenVid has its table in data/train/, and its clips in video/.
    for parent in (folder, *folder.parents[:2], root):
        bases += [parent / name for name in ("video", "videos") if os.path.isdir(parent / name)]
    return list(dict.fromkeys(bases))


def _unlisted_clips(search: ManifestSearch, root: Path, listing: Listing) -> list[LocatedClip]:
    """The clips that have a caption file, and that no manifest lists.

    A manifest outranks the caption files in its own folder, but one in `old/` must not hide the dataset above it.
    """
    listed = {clip.path for clip in listing.clips}
    manifest_folders = {file.parent for file in listing.manifests}
    manifest = listing.manifests[0]
    unlisted = []
    for row in search.sidecars(root, strict=False):
        path = Path(row.path)
        if path in listed or path.parent in listed:
            continue
        if row.caption and names_video(row.path) and manifest_folders.isdisjoint(path.parents):
            raise Refusal(
                f"The dataset is ambiguous: {manifest} lists clips, and {row.where}, line 1, captions one outside "
                "its folder. Move one of them away, or give the manifest in place of the dataset's folder."
            )
        if row.caption or row.problem:
            problem = row.problem or f"it has a caption file, but {manifest.name} does not list it"
            unlisted.append(LocatedClip(ListedClip(row.where, row.path, "", problem), path))
    return unlisted


def _warn_if_caption_files_differ(search: ManifestSearch, listing: Listing) -> None:
    for row, path in listing.clips:
        if path is None or not os.path.isfile(path.with_suffix(".txt")):
            continue
        try:
            caption = tidy(search.read(path.with_suffix(".txt")))
        except NotText:
            continue
        if caption != row.caption:
            log.warning("%s and %s differ. Captions come from the manifest.", path.with_suffix(".txt"), row.where)
            return


# Keeping or skipping each clip


def _sort_out(root: Path, clips: list[LocatedClip], stills: bool) -> tuple[list[tuple[Path, str]], list[Skipped]]:
    """The usable pairs of file and caption, and the rows that are skipped."""
    first_listed_at: dict[tuple[Path, str], str] = {}
    skipped = []
    for row, path in clips:
        name = _relative(row.path, root)
        where = _relative(row.where, root)
        require_short(row.caption, plain(f"{row.where}: the caption of {name}"))
        reason = _why_unusable(row, path, root, stills)
        if path is not None and not reason:
            if (path, row.caption) not in first_listed_at:
                first_listed_at[path, row.caption] = where
                continue
            reason = f"it repeats {first_listed_at[path, row.caption]}"
        skipped.append(Skipped(name or "(no path)", f"{reason} ({where})"))
    return list(first_listed_at), skipped


def _why_unusable(row: ListedClip, path: Path | None, root: Path, stills: bool) -> str | None:
    if not row.path:
        return "the row names no clip"
    if path is None:
        if row.problem:
            return row.problem
        return "it is an address, and nothing is downloaded" if "://" in row.path else "the file is missing"
    if not os.access(shard_of(path) or path, os.R_OK):
        return "the file cannot be read: permission denied"
    if not row.caption:
        return _relative(row.problem, root) or "no caption"
    if not stills and names_image(row.path):
        return STILL
    if row.caption != readable(row.caption):
        return "the caption is not valid Unicode"
    return None


def _way_out(layout: str, clips: list[LocatedClip]) -> str:
    if clips and not any(row.caption or row.problem for row, _ in clips):
        return "No clip has a caption. Write one for each."
    if layout in (SIDECARS, SHARDS):
        return "Correct at least one of these."
    return "Correct at least one of these. Paths count from the manifest's folder, or from videos/ there."


def _ids(clips: list[tuple[Path, str]]) -> dict[tuple[Path, str], str]:
    """Paths from the folder that holds all the clips, so that `videos/` or `train/` makes no difference."""
    top = os.path.commonpath([path.parent for path, _ in clips])
    ids = {}
    counts: Counter[str] = Counter()
    for path, caption in sorted(clips):
        name = unicodedata.normalize("NFC", readable(path.relative_to(top).as_posix()))
        counts[name] += 1
        ids[path, caption] = name if counts[name] == 1 else f"{name}#{counts[name]}"
    if repeated := [name for name, count in counts.items() if count > 1]:
        log.warning("Clips with more than one caption give a row for each: %s", ", ".join(repeated[:MAX_SHOWN]))
    return ids


# Telling the user what was passed over


def _notes(search: ManifestSearch, root: Path, listing: Listing) -> list[str]:
    notes = _held_out_notes(search, root)
    ranges = Counter(name for row, _ in listing.clips for name in row.range_columns)
    if ranges:
        columns = " and ".join(f"{name} ({counted(count, 'row')})" for name, count in ranges.items())
        notes.append(f"The manifest's {columns} is not applied: whole files are used. Cut the clips beforehand.")
    if root.is_dir():
        used = {*listing.manifests, *search.held_out_tables}
        used_shards = {shard_of(path) for _, path in listing.clips if path}
        others = list(search.files(root, (".parquet", ".tar", *COMPRESSED_SUFFIXES)))
        others += [manifest.file for manifest in search.without_videos]
        unread = [file for file in others if file not in used and file not in used_shards]
        if unread:
            notes.append(f"The dataset is read from {listing.layout}. Not read: {_names(unread, root)}.")
    return [plain(note) for note in notes]


def _held_out_notes(search: ManifestSearch, root: Path) -> list[str]:
    notes = []
    if search.held_out_folders:
        notes.append(
            f"Left out, as validation or test data beside train/: {_names(search.held_out_folders, root)}. "
            "To train on such a folder, give its path as the dataset."
        )
    if search.held_out_tables:
        notes.append(
            f"Left out, because the name marks validation or test data: {_names(search.held_out_tables, root)}. "
            "To train on such a table, rename it, or give its path in place of the folder's."
        )
    return notes


def _names(paths: list[Path], root: Path) -> str:
    names = plain(", ".join(_relative(str(path), root) for path in paths[:MAX_SHOWN]))
    if len(paths) > MAX_SHOWN:
        return f"{names} and {len(paths) - MAX_SHOWN} more"
    return names


def _relative(text: str, root: Path) -> str:
    return readable(text.removeprefix(f"{root}{os.sep}"))
