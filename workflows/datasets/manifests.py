"""A raw dataset, in any layout, as a list of clips and captions. It decodes nothing and writes nothing."""

import hashlib
import json
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from workflows.core.errors import Refusal
from workflows.core.logs import plain
from workflows.datasets.archives import PACKED, clip_hash, shard_of
from workflows.datasets.layouts import Manifest, ManifestSearch
from workflows.datasets.paths import IMAGE_SUFFIXES, FileFinder, names_image, names_video
from workflows.datasets.tables import ListedClip
from workflows.datasets.text import NotText, fold, readable, require_short, tidy

log = logging.getLogger(__name__)

SIDECARS, SHARDS = "a caption file beside each clip", "WebDataset shards"
LAYOUTS = (
    "A dataset has one of: videos2caption.json; a CSV, JSON Lines or Parquet table with a path and a caption column; "
    "videos.txt with prompt.txt; or clip.txt beside each clip.mp4, loose or in tar shards."
)
REASONS_SHOWN = 10
STILL = "it is a still, and only data.buckets trains on those"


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


class Found(NamedTuple):
    layout: str
    clips: list[LocatedClip]
    manifests: list[Path]


def _by_tables(groups: Iterable[list[Manifest]], root: Path) -> Found:
    listed = list(groups)
    layout = ", ".join(dict.fromkeys(group[0].layout for group in listed))
    return Found(layout, [clip for group in listed for clip in _agreed(group, root)], [x[0].file for x in listed])


def _by_captions(layout: str, rows: Iterable[ListedClip]) -> Found:
    listed = list(rows)
    located = [
        LocatedClip(x, Path(x.path) if os.path.exists(x.path) or shard_of(Path(x.path)) else None) for x in listed
    ]
    return Found(layout, located if any(row.caption or row.problem for row in listed) else [], [])


def _by_shards(search: ManifestSearch, shards: Iterable[Path]) -> Found:
    return _by_captions(SHARDS, (row for shard in shards for row in search.shard(shard)))


def _has_videos(found: Found) -> bool:
    return bool(found.manifests) or any(
        names_video(row.path) and (row.caption or row.problem) for row, _ in found.clips
    )


# The first that finds videos is the dataset's. Failing that, the first that finds anything.
READERS: tuple[Callable[[ManifestSearch, Path], Found], ...] = (
    lambda search, root: _by_tables(search.manifests(root), root),
    lambda search, root: _by_captions(SIDECARS, search.sidecars(root)),
    lambda search, root: _by_tables(search.tables_in_parquet(root), root),
    lambda search, root: _by_shards(search, search.files(root, (".tar",))),
    # Tables that list only stills, or folders of frames.
    lambda search, root: _by_tables(([each] for each in search.without_videos), root),
)


def read_dataset(root: Path, encoding: str | None = None, stills: bool = False) -> Dataset:
    """Read the dataset in the folder `root`, or the one that the manifest or shard `root` lists.

    Without `stills`, a picture with a caption file is skipped.
    """
    root = Path(os.path.abspath(Path(root).expanduser()))
    if not os.path.exists(root):
        raise Refusal(f"The dataset {root} does not exist. {LAYOUTS}")
    search, unlisted = ManifestSearch(encoding), []
    if not root.is_file():
        found = _first_layout(search, root)
        unlisted = _check_sidecars(search, root, found.manifests, found.clips) if found.manifests else []
    elif fold(root.name).endswith(PACKED):
        raise Refusal(f"{root} is a compressed archive. Unpack it, and give the folder.")
    else:
        is_shard = fold(root.suffix) == ".tar"
        found = _by_shards(search, [root]) if is_shard else _by_tables([search.named(root)], root.parent)
    for error in search.unusable:
        log.warning("Reading %s, and passing over this: %s", found.layout, str(error))
    folder = root.parent if root.is_file() else root
    dataset = _dataset(folder, found.layout, [*found.clips, *unlisted], stills or bool(found.manifests))
    return replace(dataset, notes=_passed_over(search, root, found))


def _first_layout(search: ManifestSearch, root: Path) -> Found:
    tried = []
    for read in READERS:
        if _has_videos(found := read(search, root)):
            return found
        tried += [found] * bool(found.clips)
    if tried:
        return tried[0]
    if errors := search.unusable + search.near_misses:
        raise errors[0]
    if packed := next(search.files(root, PACKED), None):
        raise Refusal(f"{root} holds no captioned clip, and {packed} is a compressed archive. Unpack it.")
    if next(search.sidecars(root), None) or next(search.files(root, (".tar",)), None):
        raise Refusal(f"No clip in {root} has a caption, and no manifest lists them. {LAYOUTS}")
    pictures = " Its pictures have no caption files." * bool(next(search.files(root, tuple(IMAGE_SUFFIXES)), None))
    raise Refusal(f"{root} holds no clips and no manifest.{pictures} {LAYOUTS}")


def _passed_over(search: ManifestSearch, root: Path, found: Found) -> list[str]:
    notes = [f"{_relative(str(each), root)} is left out, as it stands beside train/." for each in search.left_out]
    if ranges := Counter(name for row, _ in found.clips for name in row.ignored):
        columns = " and ".join(f"{name} ({count} rows)" for name, count in ranges.items())
        notes.append(f"The manifest's {columns} is not applied: whole files are used. Cut the clips beforehand.")
    if root.is_dir():
        used = {*found.manifests, *(shard_of(path) for _, path in found.clips if path)}
        others = [file for file in search.files(root, (".parquet", ".tar", *PACKED)) if file not in used]
        others += [each.file for each in search.without_videos if each.file not in used]
        if others:
            names = ", ".join(_relative(str(file), root) for file in others[:REASONS_SHOWN])
            notes.append(f"The dataset is read by {found.layout}. These {len(others)} are not read: {names}.")
    return [plain(note) for note in notes]


def nothing_usable(root: Path, skipped: Sequence[Skipped], way_out: str) -> Refusal:
    reasons = [f"  {skip}" for skip in skipped[:REASONS_SHOWN]]
    if len(skipped) > REASONS_SHOWN:
        reasons.append(f"  and {len(skipped) - REASONS_SHOWN} more")
    return Refusal("\n".join([f"The dataset {root} has no usable clip:", *reasons, way_out]))


def _check_sidecars(
    search: ManifestSearch, root: Path, manifests: list[Path], located: list[LocatedClip]
) -> list[LocatedClip]:
    """A manifest outranks the caption files in its own folder, but one in `old/` must not hide the dataset above it.

    Returns the clips that it so leaves out.
    """
    listed, unlisted = {clip.path for clip in located}, []
    folders = {file.parent for file in manifests}
    for row in search.sidecars(root, strict=False):
        if (path := Path(row.path)) in listed or path.parent in listed:
            continue
        if row.caption and names_video(row.path) and folders.isdisjoint(path.parents):
            raise Refusal(
                f"The dataset is ambiguous: {manifests[0]} lists clips, and {row.where}, line 1, captions one outside "
                "its folder. Move one of them away, or give the manifest in place of the dataset's folder."
            )
        if row.caption or row.problem:
            reason = row.problem or f"it has a caption file, but {manifests[0].name} does not list it"
            unlisted.append(LocatedClip(ListedClip(row.where, row.path, "", reason), path))
    for row, clip in located:
        with suppress(NotText):
            if clip and os.path.isfile(beside := clip.with_suffix(".txt")) and tidy(search.read(beside)) != row.caption:
                log.warning("%s and %s differ. Captions come from the manifest.", beside, row.where)
                break
    return unlisted


def _agreed(manifests: list[Manifest], root: Path) -> list[LocatedClip]:
    """What the manifests of one folder list, provided that they all list the same."""
    first, *others = (_locate(manifest, root) for manifest in manifests)
    for manifest, other in zip(manifests[1:], others, strict=True):
        for ours, theirs in ((first, other), (other, first)):
            known = {(clip.path, clip.row.caption) for clip in theirs}
            if lone := next((clip for clip in ours if clip.path and (clip.path, clip.row.caption) not in known), None):
                raise Refusal(
                    f"The dataset is ambiguous: {manifests[0].file} and {manifest.file} disagree, first at "
                    f"{lone.row.where} ({plain(lone.row.path)}). Remove one, or give the file to use in place of "
                    "its folder."
                )
    return first


def _locate(manifest: Manifest, root: Path) -> list[LocatedClip]:
    folder = manifest.file.parent
    clip_folders = [folder / name for name in sorted(os.listdir(folder)) if name.casefold() == "videos"]
    is_fastvideo = manifest.file.name.casefold().startswith("videos2caption")
    usual = [*clip_folders, folder, root] if is_fastvideo else [folder, *clip_folders, root]
    # OpenVid has its table in data/train/, and its clips in video/.
    near = [each / name for each in (folder, *folder.parents[:2], root) for name in ("video", "videos")]
    finder = FileFinder([*dict.fromkeys([*usual, *filter(os.path.isdir, near)])])
    located = []
    for row in manifest.rows:
        path = finder.find(row.path) if row.path else None
        is_bare = row.path and not path and finder.is_folder(row.path)
        located.append(
            LocatedClip(row._replace(problem="it is a folder that holds no frames") if is_bare else row, path)
        )
    if finder.relocated:
        log.info("%s: %d paths lead elsewhere, and were found under %s.", manifest.file, finder.relocated, root)
    return located


def _dataset(root: Path, layout: str, located: list[LocatedClip], stills: bool) -> Dataset:
    usable: dict[tuple[Path, str], str] = {}
    skipped = []
    for row, path in located:
        require_short(row.caption, plain(f"{row.where}: the caption of {_relative(row.path, root)}"))
        if not row.path:
            reason = "the row names no clip"
        elif path is None:
            reason = row.problem or (
                "it is an address, and nothing is downloaded" if "://" in row.path else "the file is missing"
            )
        elif not os.access(shard_of(path) or path, os.R_OK):
            reason = "the file cannot be read: permission denied"
        elif not row.caption:
            reason = _relative(row.problem, root) or "no caption"
        elif not stills and names_image(row.path):
            reason = STILL
        elif row.caption != readable(row.caption):
            reason = "the caption is not valid Unicode"
        elif (path, row.caption) in usable:
            reason = f"it repeats {usable[path, row.caption]}"
        else:
            usable[path, row.caption] = _relative(row.where, root)
            continue
        name = _relative(row.path, root) or "(no path)"
        skipped.append(Skipped(name, f"{reason} ({_relative(row.where, root)})"))
    if not usable:
        if located and not any(clip.row.caption or clip.row.problem for clip in located):
            raise nothing_usable(root, skipped, "No clip has a caption. Write one for each.")
        paths = (
            "" if layout in (SIDECARS, SHARDS) else " Paths count from the manifest's folder, or from videos/ there."
        )
        raise nothing_usable(root, skipped, f"Correct at least one of these.{paths}")
    ids = _ids(list(usable))
    return Dataset(root, layout, [Entry(ids[clip], *clip) for clip in usable], skipped)


def _ids(clips: list[tuple[Path, str]]) -> dict[tuple[Path, str], str]:
    """Paths from the folder that holds all the clips, so that `videos/` or `train/` makes no difference."""
    top = os.path.commonpath([path.parent for path, _ in clips])
    ids = {}
    uses: Counter[str] = Counter()
    for path, caption in sorted(clips):
        name = unicodedata.normalize("NFC", readable(path.relative_to(top).as_posix()))
        uses[name] += 1
        ids[path, caption] = name if uses[name] == 1 else f"{name}#{uses[name]}"
    if repeated := [name for name, count in uses.items() if count > 1]:
        log.warning("Clips with more than one caption give a row for each: %s", ", ".join(repeated[:REASONS_SHOWN]))
    return ids


def _relative(text: str, root: Path) -> str:
    return readable(text.removeprefix(f"{root}{os.sep}"))
