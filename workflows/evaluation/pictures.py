"""The evaluation's samples, laid out for people to look at."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oracle.files import atomic_path
from oracle.video import write_video
from workflows.core.folder import ADAPTER
from workflows.core.logs import counted
from workflows.evaluation.samples import Video

TITLES = {"teacher": "Teacher", "teacher_few_step": "Teacher, few steps", "student": "Student", "adapter": "Adapter"}
SHOWN = 6
# In pixels.
SIDE = 160
GAP = 8
MARGIN = 190
CAPTION = 56
HEADING = 26

PAPER = (13, 14, 22)
INK = (232, 234, 242)
DIM = (150, 156, 175)
WRONG = (255, 120, 110)


class Tile(NamedTuple):
    video: Video
    is_right: bool | None


# By model, a tile for each prompt.
Tiles = Mapping[str, Sequence[Tile]]


def tile(video: Video, is_right: bool | None, longer_side: int = SIDE) -> Tile:
    scale = longer_side / max(video.shape[1:3])
    height, width = (2 * max(round(side * scale / 2), 1) for side in video.shape[1:3])
    frames = (Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC) for frame in video)
    return Tile(np.stack([np.asarray(frame) for frame in frames]), is_right)


def title(name: str, row: Mapping[str, Any]) -> list[str]:
    """A heading, and then a line for each fact."""
    lines = [row.get("title") or TITLES[name], counted(row["model_calls"], "model call")]
    if row.get("accuracy") is not None:
        lines.append(f"{row['accuracy']:.0%} right")
    return lines


def write_sheet(path: Path, tiles: Tiles, rows: Mapping[str, Any], prompts: Sequence[str]) -> None:
    """The middle frame of every tile: a row for each model, and a column for each prompt."""
    frames, height, width, _ = tiles["teacher"][0].video.shape
    sheet_width = MARGIN + len(prompts) * (width + GAP) + GAP
    sheet_height = 2 * GAP + len(tiles) * (height + GAP) + CAPTION
    sheet = Image.new("RGB", (sheet_width, sheet_height), PAPER)
    draw = ImageDraw.Draw(sheet)
    large, small = ImageFont.load_default(18), ImageFont.load_default(14)
    for column, prompt in enumerate(prompts):
        lines = textwrap.fill(prompt, max(width // 8, 12), max_lines=3, placeholder="...")
        draw.text((MARGIN + column * (width + GAP), sheet_height - CAPTION), lines, DIM, small)
    for index, (name, row) in enumerate(tiles.items()):
        top = 2 * GAP + index * (height + GAP)
        heading, *facts = title(name, rows[name])
        draw.text((2 * GAP, top + height // 2 - 32), _fitted(heading, large, MARGIN - 3 * GAP), INK, large)
        draw.text((2 * GAP, top + height // 2 - 6), "\n".join(facts), DIM, small)
        for column, each in enumerate(row):
            left = MARGIN + column * (width + GAP)
            sheet.paste(Image.fromarray(each.video[frames // 2]), (left, top))
            _mark_if_wrong(draw, each, left, top)
    with atomic_path(path) as partial:
        sheet.save(partial, "PNG")


def write_grids(folder: Path, tiles: Tiles, fps: float) -> None:
    """A video for each model, of all its prompts."""
    for name, row in tiles.items():
        frames, height, width, _ = row[0].video.shape
        columns = min(len(row), 3)
        shape = frames, math.ceil(len(row) / columns) * (height + GAP), columns * (width + GAP), 3
        grid = np.full(shape, PAPER, np.uint8)
        for index, each in enumerate(row):
            top = index // columns * (height + GAP) + GAP // 2
            left = index % columns * (width + GAP) + GAP // 2
            grid[:, top : top + height, left : left + width] = each.video
        write_video(folder / f"{name}.grid.mp4", grid, fps, crf=20)


def write_strip(path: Path, tiles: Mapping[str, Tile], fps: float) -> None:
    """A video of one prompt: every model in one row, each under its title."""
    frames, height, width, _ = next(iter(tiles.values())).video.shape
    cell = max(width, SIDE) + GAP
    background = Image.new("RGB", (len(tiles) * cell, HEADING + height + GAP), PAPER)
    draw = ImageDraw.Draw(background)
    font = ImageFont.load_default(14)
    lefts = [index * cell + GAP // 2 for index in range(len(tiles))]
    for left, (heading, each) in zip(lefts, tiles.items(), strict=True):
        draw.text((left, GAP // 2), _fitted(heading, font, cell - GAP), INK, font)
        _mark_if_wrong(draw, each, left, HEADING)
    strip = np.repeat(np.asarray(background)[None], frames, axis=0)
    for left, each in zip(lefts, tiles.values(), strict=True):
        strip[:, HEADING : HEADING + height, left : left + width] = each.video
    write_video(path, strip, fps, crf=20)


def _fitted(heading: str, font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int) -> str:
    """Its start is cut, as a path is told apart by its end. Every adapter's file has the same name."""
    heading = heading.removesuffix(f"/{ADAPTER}")
    while font.getlength(heading) > width:
        heading = f"...{heading[4:]}"
    return heading


def _mark_if_wrong(draw: ImageDraw.ImageDraw, each: Tile, left: int, top: int) -> None:
    _, height, width, _ = each.video.shape
    if each.is_right is False:
        draw.rectangle((left - 2, top - 2, left + width + 1, top + height + 1), outline=WRONG, width=2)
