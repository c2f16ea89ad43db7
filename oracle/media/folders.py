"""The clips of a folder, by name."""

import os
from pathlib import Path

from oracle.errors import OracleError
from oracle.media.stills import FRAME_SUFFIXES, frame_files

VIDEO_SUFFIXES = frozenset(
    ".mp4 .m4v .mov .mkv .webm .avi .gif .apng .webp .avif .mpg .mpeg .ts .mts .m2ts .wmv .asf .flv .ogv .y4m .ivf "  # noqa: SIM905
    ".nut .mxf .3gp .h264 .hevc".split()
)
READ_SUFFIXES = VIDEO_SUFFIXES | FRAME_SUFFIXES | {".json"}
# What lies beside clips, and is worth no remark.
_BYSTANDERS = FRAME_SUFFIXES | {".json", ".jsonl", ".txt", ".csv", ".md", ".html", ".xml", ".log", ".yaml"}
_TOOL_FOLDERS = ("__MACOSX", "__pycache__")


def is_one_clip(path: Path) -> bool:
    """Anything but a folder of clips. A folder of frames holds numbered pictures, and no video or other folder."""
    if not path.is_dir():
        return True
    entries, frames = _visible(path), frame_files(path)
    if any(entry.is_dir() or entry.suffix.lower() in VIDEO_SUFFIXES - FRAME_SUFFIXES for entry in entries):
        return False
    frames = [frame for frame in frames if not frame.stem.endswith(".review")]
    return bool(frames) and not (frames[0].suffix.lower() == ".webp" and _is_animated(frames[0]))


def clips_in(folder: Path, passed_over: list[Path] | None = None, skip: Path | None = None) -> dict[str, Path]:
    """By path from `folder`, without the suffix. What `accept` keeps for review is left out, as is `skip`."""
    if not folder.is_dir():
        raise OracleError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}. Check the path.")
    found: dict[str, Path] = {}
    # A link may lead back up.
    left_out = {folder.resolve(), *folder.resolve().parents, skip and skip.resolve()}
    for entry in (entry for entry in _visible(folder) if entry.resolve() not in left_out):
        if entry.is_dir() and not is_one_clip(entry):
            found |= {f"{entry.name}/{name}": path for name, path in clips_in(entry, passed_over, skip).items()}
        elif entry.is_dir() or entry.suffix.lower() in VIDEO_SUFFIXES:
            name = entry.name if entry.is_dir() else entry.stem
            if name in found:
                raise OracleError(f"{found[name]} and {entry} would both be the clip {name!r}. Move or rename one.")
            if not name.endswith(".previous"):
                found[name] = entry
        elif entry.suffix.lower() not in _BYSTANDERS and passed_over is not None:
            passed_over.append(entry)
    return found


def golden_in(home: Path, clip: Path) -> Path:
    """Where one clip's golden is in a folder of them, or would be."""
    name = clip.resolve().name if clip.is_dir() else clip.stem
    return clips_in(home).get(name, home / f"{name}{golden_suffix(clip)}")


def golden_suffix(clip: Path) -> str:
    return clip.suffix if clip.is_file() and clip.suffix.lower() in VIDEO_SUFFIXES else ".mp4"


def passed_over_note(files: list[Path]) -> list[str]:
    if not files:
        return []
    named = ", ".join(str(file) for file in files[:3])
    if len(files) > 3:
        named += f" and {len(files) - 3} more"
    return [f"Passed over, as no video has such a suffix: {named}."]


def _visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith(".") and name not in _TOOL_FOLDERS]


def _is_animated(path: Path) -> bool:
    with path.open("rb") as file:
        return b"ANIM" in file.read(4096)
