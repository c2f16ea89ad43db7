"""A raw dataset, in any layout, as a list of clips and captions. It decodes nothing and writes nothing."""

import hashlib
import json
import logging
import os
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from workflows.core.errors import Refusal
from workflows.core.records import file_hash
from workflows.datasets.layouts import Manifest, Search
from workflows.datasets.paths import Finder
from workflows.datasets.tables import Listed
from workflows.datasets.text import NotText, readable, tidy

log = logging.getLogger(__name__)

SIDECARS = "a caption file beside each clip"
LAYOUTS = (
    "A dataset has one of: videos2caption.json; a CSV or JSON Lines table with a path and a caption column; "
    "videos.txt with prompt.txt; or clip.txt beside each clip.mp4."
)
REASONS_SHOWN = 10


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
        return f"{self.id}: {self.reason}"


@dataclass(frozen=True)
class Dataset:
    root: Path
    layout: str
    entries: list[Entry]
    skipped: list[Skipped]

    def fingerprint(self) -> str:
        """A hash of the clips' bytes and their captions, whatever their names, order, layout or location."""
        try:
            pairs = sorted((file_hash(entry.path).hex(), entry.caption) for entry in self.entries)
        except OSError as error:
            raise Refusal(f"{error.filename} cannot be read: {error.strerror}.") from error
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()


class Located(NamedTuple):
    row: Listed
    path: Path | None


def read_dataset(root: Path, encoding: str | None = None) -> Dataset:
    """Read the dataset in the folder `root`, or the one that the manifest file `root` lists."""
    root = Path(os.path.abspath(Path(root).expanduser()))
    if not os.path.exists(root):
        raise Refusal(f"The dataset {root} does not exist. {LAYOUTS}")
    search = Search(encoding)
    groups = [search.named(root)] if root.is_file() else list(search.manifests(root))
    folder = root.parent if root.is_file() else root
    if any(groups):
        layout = ", ".join(dict.fromkeys(group[0].layout for group in groups))
        located = [clip for group in groups for clip in _agreed(group, folder)]
        if not root.is_file():
            _check_sidecars(search, folder, [group[0].file for group in groups], located)
    else:
        layout, located = SIDECARS, _from_sidecars(search, folder)
    for error in search.unusable:
        log.warning("Reading %s, and passing over this: %s", layout, error)
    return _dataset(folder, layout, located)


def nothing_usable(root: Path, skipped: Sequence[Skipped], way_out: str) -> Refusal:
    reasons = [f"  {skip}" for skip in skipped[:REASONS_SHOWN]]
    if len(skipped) > REASONS_SHOWN:
        reasons.append(f"  and {len(skipped) - REASONS_SHOWN} more")
    return Refusal("\n".join([f"The dataset {root} has no usable clip:", *reasons, way_out]))


def _from_sidecars(search: Search, root: Path) -> list[Located]:
    rows = list(search.sidecars(root))
    if any(row.caption or row.problem for row in rows):
        return [Located(row, Path(row.path) if os.path.isfile(row.path) else None) for row in rows]
    if errors := search.unusable + search.near_misses:
        raise errors[0]
    if rows:
        raise Refusal(f"No clip in {root} has a caption, and no manifest lists them. {LAYOUTS}")
    raise Refusal(f"{root} holds no clips and no manifest. {LAYOUTS}")


def _check_sidecars(search: Search, root: Path, manifests: list[Path], located: list[Located]) -> None:
    """A manifest outranks the caption files in its own folder, but one in `old/` must not hide the dataset above it."""
    listed = {clip.path for clip in located}
    folders = {file.parent for file in manifests}
    for row in search.sidecars(root) if root not in folders else []:
        if row.caption and Path(row.path) not in listed and folders.isdisjoint(Path(row.path).parents):
            raise Refusal(
                f"The dataset is ambiguous: {manifests[0]} lists clips, and {row.where}, line 1, captions one outside "
                "its folder. Move one of them away, or give the manifest in place of the dataset's folder."
            )
    for row, path in located:
        with suppress(NotText):
            if path and os.path.isfile(beside := path.with_suffix(".txt")) and tidy(search.read(beside)) != row.caption:
                log.warning("%s and %s differ. Captions come from the manifest.", beside, row.where)
                return


def _agreed(manifests: list[Manifest], root: Path) -> list[Located]:
    """What the manifests of one folder list, provided that they all list the same."""
    first, *others = (_locate(manifest, root) for manifest in manifests)
    for manifest, other in zip(manifests[1:], others, strict=True):
        for ours, theirs in ((first, other), (other, first)):
            known = {(clip.path, clip.row.caption) for clip in theirs}
            if lone := next((clip for clip in ours if clip.path and (clip.path, clip.row.caption) not in known), None):
                raise Refusal(
                    f"The dataset is ambiguous: {manifests[0].file} and {manifest.file} disagree, first at "
                    f"{lone.row.where} ({lone.row.path}). Remove one, or give the file to use in place of its folder."
                )
    return first


def _locate(manifest: Manifest, root: Path) -> list[Located]:
    folder = manifest.file.parent
    clip_folders = [folder / name for name in sorted(os.listdir(folder)) if name.casefold() == "videos"]
    is_fastvideo = manifest.file.name.casefold().startswith("videos2caption")
    finder = Finder([*clip_folders, folder, root] if is_fastvideo else [folder, *clip_folders, root])
    located = [Located(row, finder.find(row.path) if row.path else None) for row in manifest.rows]
    if finder.relocated:
        log.info("%s: %d paths lead elsewhere, and were found under %s.", manifest.file, finder.relocated, root)
    return located


def _dataset(root: Path, layout: str, located: list[Located]) -> Dataset:
    usable: dict[tuple[Path, str], str] = {}
    skipped = []
    for row, path in located:
        if not row.path:
            reason = "the row names no clip"
        elif path is None:
            reason = "the file is missing"
        elif not os.access(path, os.R_OK):
            reason = "the file cannot be read: permission denied"
        elif not row.caption:
            reason = _relative(row.problem, root) or "no caption"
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
        paths = "" if layout == SIDECARS else " Paths count from the manifest's folder, or from videos/ there."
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
