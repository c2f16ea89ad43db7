"""What preprocessing did with every clip, in figures and as a picture."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oracle.files import atomic_path
from workflows.core.geometry import Geometry
from workflows.datasets.clips import UnusableClip, load_clip
from workflows.datasets.manifests import Entry, Skipped

log = logging.getLogger(__name__)

SHEET_CLIPS, SHEET_FRAMES = 24, 5
THUMBNAIL, MARGIN, LABEL = 176, 8, 22


@dataclass(frozen=True)
class Account:
    """found = kept + len(skipped). The other counts are of distinct clips and captions among those kept."""

    found: int
    kept: int
    skipped: list[Skipped]
    clips_encoded: int
    clips_cached: int
    captions_encoded: int
    captions_cached: int

    def __str__(self) -> str:
        return (
            f"Clips: {self.found} found = {self.kept} kept + {len(self.skipped)} skipped. "
            f"Latents: {self.clips_encoded} encoded, {self.clips_cached} cached. "
            f"Captions: {self.captions_encoded} encoded, {self.captions_cached} cached."
        )


def write_contact_sheet(path: Path, entries: Sequence[Entry], geometry: Geometry) -> None:
    """A strip of frames, first to last, for each clip, or for an even sample of a large dataset."""
    shown = [entries[index] for index in _spread(len(entries), SHEET_CLIPS)]
    frames = _spread(geometry.num_frames, SHEET_FRAMES)
    scale = THUMBNAIL / max(geometry.width, geometry.height)
    size = (max(1, round(geometry.width * scale)), max(1, round(geometry.height * scale)))
    strip_width, row_height = SHEET_FRAMES * (size[0] + 2), LABEL + size[1] + MARGIN
    sheet = Image.new("RGB", (strip_width + 2 * MARGIN, LABEL + MARGIN + len(shown) * row_height), "white")
    draw, font = ImageDraw.Draw(sheet), _font()

    def label(text: str, top: int) -> None:
        text = " ".join(text.split())[:200]
        while draw.textlength(text, font) > strip_width:
            text = text[:-6] + "..."
        draw.text((MARGIN, top + 3), text, "black", font)

    label(f"{len(shown)} of {len(entries)} clips; {geometry}; frames {', '.join(map(str, frames))}", 2)
    for row, entry in enumerate(shown):
        top = LABEL + MARGIN + row * row_height
        try:
            clip = load_clip(entry.path, geometry)
        except UnusableClip as error:
            label(f"{entry.id}: {error}", top)
            continue
        label(f"{entry.id}: {entry.caption}", top)
        for column, frame in enumerate(frames):
            sheet.paste(Image.fromarray(clip[frame]).resize(size), (MARGIN + column * (size[0] + 2), top + LABEL))
    with atomic_path(path) as temporary:
        sheet.save(temporary, compress_level=3)


def _spread(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", 13)  # Pillow's own font has Latin letters only.
    except OSError:
        return ImageFont.load_default(13)
