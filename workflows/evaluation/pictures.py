"""The three rows, for people: a video of each, and one picture of all."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from oracle.files import atomic_path
from oracle.video import write_video
from workflows.evaluation.samples import Video

TITLES = {"teacher": "Teacher", "teacher_few_step": "Teacher, few steps", "student": "Student"}
SHOWN = 6
SIDE, GAP, MARGIN, CAPTION = 160, 8, 190, 56
PAPER, INK, DIM, WRONG = (13, 14, 22), (232, 234, 242), (150, 156, 175), (255, 120, 110)


class Tile(NamedTuple):
    video: Video
    is_right: bool | None


def tile(video: Video, is_right: bool | None) -> Tile:
    scale = SIDE / max(video.shape[1:3])
    height, width = (2 * max(round(side * scale / 2), 1) for side in video.shape[1:3])
    frames = (Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC) for frame in video)
    return Tile(np.stack([np.asarray(frame) for frame in frames]), is_right)


def title(name: str, row: Mapping[str, Any]) -> list[str]:
    right = [] if row.get("accuracy") is None else [f"{row['accuracy']:.0%} right"]
    return [row.get("title") or TITLES[name], f"{row['model_calls']} model calls", *right]


def write(
    folder: Path, tiles: Mapping[str, Sequence[Tile]], rows: Mapping[str, Any], prompts: Sequence[str], fps: float
) -> None:
    frames, height, width, _ = tiles["teacher"][0].video.shape
    size = MARGIN + len(prompts) * (width + GAP) + GAP, 2 * GAP + len(tiles) * (height + GAP) + CAPTION
    sheet = Image.new("RGB", size, PAPER)
    draw, large, small = ImageDraw.Draw(sheet), ImageFont.load_default(18), ImageFont.load_default(14)
    for column, prompt in enumerate(prompts):
        lines = textwrap.fill(prompt, max(width // 8, 12), max_lines=3, placeholder="...")
        draw.text((MARGIN + column * (width + GAP), size[1] - CAPTION), lines, DIM, small)
    for index, (name, row) in enumerate(tiles.items()):
        top, (heading, *facts) = 2 * GAP + index * (height + GAP), title(name, rows[name])
        while draw.textlength(heading, large) > MARGIN - 3 * GAP:  # A path is told apart by its end.
            heading = f"...{heading[4:]}"
        draw.text((2 * GAP, top + height // 2 - 32), heading, INK, large)
        draw.text((2 * GAP, top + height // 2 - 6), "\n".join(facts), DIM, small)
        for column, (video, is_right) in enumerate(row):
            left = MARGIN + column * (width + GAP)
            sheet.paste(Image.fromarray(video[frames // 2]), (left, top))
            if is_right is False:
                draw.rectangle((left - 2, top - 2, left + width + 1, top + height + 1), outline=WRONG, width=2)
        write_video(folder / f"{name}.grid.mp4", _grid([each.video for each in row]), fps, crf=20)
    with atomic_path(folder / "rows.png") as partial:
        sheet.save(partial, "PNG")


def _grid(videos: Sequence[Video]) -> Video:
    columns = min(len(videos), 3)
    frames, height, width, _ = videos[0].shape
    grid = np.full((frames, -(-len(videos) // columns) * (height + GAP), columns * (width + GAP), 3), PAPER, np.uint8)
    for index, video in enumerate(videos):
        top, left = index // columns * (height + GAP) + GAP // 2, index % columns * (width + GAP) + GAP // 2
        grid[:, top : top + height, left : left + width] = video
    return grid
