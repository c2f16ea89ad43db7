"""What preprocessing did with every clip, in figures and as a picture."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oracle.files import atomic_path
from workflows.core.geometry import Geometry
from workflows.core.logs import counted, plain
from workflows.datasets.clips import UnusableClip, load_clip
from workflows.datasets.manifests import Entry, Skipped
from workflows.datasets.windows import Cutting, KeptClip

MUCH_CROPPED = 0.25
SHEET_CLIPS, SHEET_FRAMES = 24, 5
THUMBNAIL, MARGIN, LABEL = 176, 8, 22


@dataclass(frozen=True)
class Summary:
    """found = kept + len(skipped). What was encoded or cached counts distinct samples and captions."""

    found: int
    kept: int
    skipped: list[Skipped]
    clips_encoded: int
    clips_cached: int
    captions_encoded: int
    captions_cached: int
    samples: int
    buckets: dict[str, int]
    seconds: float
    unused_seconds: float
    cropped_share: float
    notes: list[str]

    def __str__(self) -> str:
        buckets = "; ".join(f"{count} x {geometry}" for geometry, count in self.buckets.items())
        return "\n".join([*self.notes, f"Samples: {buckets}.", self._footage, self._counts])

    @property
    def _footage(self) -> str:
        return (
            f"Footage: {self.unused_seconds:,.1f} of the kept clips' {self.seconds:,.1f} s are unused, and "
            f"{self.cropped_share:.0%} of the picture is cropped away."
        )

    @property
    def _counts(self) -> str:
        return (
            f"Clips: {self.found} found = {self.kept} kept + {len(self.skipped)} skipped. "
            f"Latents: {self.clips_encoded} encoded, {self.clips_cached} cached. "
            f"Captions: {self.captions_encoded} encoded, {self.captions_cached} cached."
        )


def of_footage(uses: Mapping[str, KeptClip], cutting: Cutting) -> dict[str, Any]:
    """From what became of each kept clip, by id: the account's figures, and the keys that would use more."""
    seconds, used = sum(use.seconds for use in uses.values()), sum(use.used_seconds for use in uses.values())
    buckets: Counter[str] = Counter()
    for use in uses.values():
        buckets[str(use.geometry)] += len(use.starts)
    notes = [plain(f"{name} is used only in part: {use.damage}.") for name, use in uses.items() if use.damage]
    room = {name: int(use.seconds * use.geometry.fps + 0.01) // use.geometry.num_frames for name, use in uses.items()}
    if long := [count for count in room.values() if count > cutting.windows]:
        clips = counted(len(long), "clip")
        notes.append(f"There is room for more samples in {clips}. data.windows={max(long)} would take them all.")
    if cropped := [name for name, use in uses.items() if use.cropped > MUCH_CROPPED]:
        worst = max(cropped, key=lambda name: uses[name].cropped)
        notes.append(
            f"The crop takes over {MUCH_CROPPED:.0%} of the picture from {counted(len(cropped), 'clip')}, and "
            f"{uses[worst].cropped:.0%} from {plain(worst)}. A geometry of that shape in data.buckets would keep it."
        )
    return {
        "samples": buckets.total(),
        "buckets": dict(sorted(buckets.items())),
        "seconds": round(seconds, 2),
        "unused_seconds": round(max(seconds - used, 0), 2),
        "cropped_share": round(fmean(use.cropped for use in uses.values()), 4),
        "notes": notes,
    }


def write_contact_sheet(path: Path, clips: Sequence[tuple[Entry, KeptClip]]) -> None:
    """For each bucket, a strip of frames from each clip's first sample, or from an even choice of its clips."""
    buckets: dict[Geometry, list[tuple[Entry, KeptClip]]] = defaultdict(list)
    for entry, use in clips:
        buckets[use.geometry].append((entry, use))
    parts = [
        _section(buckets[each], each, max(SHEET_CLIPS // len(buckets), 1)) for each in sorted(buckets, key=astuple)
    ]
    sheet, top = Image.new("RGB", (parts[0].width, sum(part.height for part in parts)), "white"), 0
    for part in parts:
        sheet.paste(part, (0, top))
        top += part.height
    with atomic_path(path) as temporary:
        sheet.save(temporary, compress_level=3)


def _section(clips: Sequence[tuple[Entry, KeptClip]], geometry: Geometry, most: int) -> Image.Image:
    shown = [clips[index] for index in _spread(len(clips), most)]
    frames = _spread(geometry.num_frames, SHEET_FRAMES)
    scale = THUMBNAIL / max(geometry.width, geometry.height)
    size = (max(1, round(geometry.width * scale)), max(1, round(geometry.height * scale)))
    strip_width, row_height = SHEET_FRAMES * (THUMBNAIL + 2), LABEL + size[1] + MARGIN
    sheet = Image.new("RGB", (strip_width + 2 * MARGIN, LABEL + MARGIN + len(shown) * row_height), "white")
    draw, font = ImageDraw.Draw(sheet), _font()

    def label(text: str, top: int, ink: str = "black") -> None:
        text = " ".join(text.split())[:200]
        while draw.textlength(text, font) > strip_width:
            text = text[:-6] + "..."
        draw.text((MARGIN, top + 3), text, ink, font)

    draw.rectangle((0, 0, sheet.width, 1), "black")
    label(f"{geometry}: {len(shown)} of {len(clips)} clips, at frames {', '.join(map(str, frames))}", 4, "navy")
    for row, (entry, use) in enumerate(shown):
        top = LABEL + MARGIN + row * row_height
        try:
            clip = load_clip(entry.path, geometry, use.starts[0])
        except UnusableClip as error:
            label(f"{entry.id}: {error}", top)
            continue
        which = f" (1 of {len(use.starts)} samples)" if len(use.starts) > 1 else ""
        label(f"{entry.id}{which}: {entry.caption}", top)
        for column, frame in enumerate(frames):
            sheet.paste(Image.fromarray(clip[frame]).resize(size), (MARGIN + column * (size[0] + 2), top + LABEL))
    return sheet


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 13)  # Pillow's own font has Latin letters only.
    except OSError:
        return ImageFont.load_default(13)
