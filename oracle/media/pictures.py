"""Stills for people to look at."""

from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from oracle.errors import OracleError
from oracle.measure.statistics import Region
from oracle.media.stills import Source
from oracle.video import Frame, iter_frames, probe

ERROR_RANGE = 64  # levels of error at which the map turns white
_REVIEW_FRAMES, _REVIEW_WIDTH, _LABEL_HEIGHT = 4, 384, 22


def stills(video: Source, indices: Collection[int]) -> dict[int, Frame]:
    """Those of the frames that decode."""
    found = {}
    with suppress(OracleError), closing(iter_frames(video)) as frames:
        for index, frame in enumerate(islice(frames, max(indices) + 1)):
            if index in indices:
                found[index] = frame
    return found


def error_map(frame: Frame, golden: Frame) -> Frame:
    """The largest channel error of each pixel, from black through red and yellow to white."""
    error = np.abs(frame.astype(np.int16) - golden).max(2, keepdims=True) / ERROR_RANGE
    return (np.clip(3 * error - np.arange(3), 0, 1) * 255).astype(np.uint8)


def outlined(frame: Frame, region: Region | None) -> Image.Image:
    image = Image.fromarray(frame)
    if region:
        pen = max(1, image.width // 300)
        box = (region.x - pen, region.y - pen, region.x + region.width + pen, region.y + region.height + pen)
        ImageDraw.Draw(image).rectangle(box, outline="cyan", width=pen)
    return image


def review_sheet(videos: Mapping[str, Path]) -> Image.Image:
    """A column for each video and a row for each of a few frames, from the first to the last."""
    columns = {label: _spread(path) for label, path in videos.items()}
    images = [image for column in columns.values() for image in column.values()]
    width, height = max(image.width for image in images), max(image.height for image in images) + _LABEL_HEIGHT
    sheet = Image.new("RGB", ((width + 4) * len(columns) - 4, height * _REVIEW_FRAMES), "white")
    draw = ImageDraw.Draw(sheet)
    for column, (label, frames) in enumerate(columns.items()):
        left = column * (width + 4)
        if not frames:
            draw.text((left + 2, 4), f"{label}: does not decode", "black", font_size=14)
        for row, (index, image) in enumerate(frames.items()):
            draw.text((left + 2, row * height + 4), f"{label}, frame {index}", "black", font_size=14)
            sheet.paste(image, (left, row * height + _LABEL_HEIGHT))
    return sheet


def _spread(video: Path) -> dict[int, Image.Image]:
    try:
        indices = np.linspace(0, probe(video).frames - 1, _REVIEW_FRAMES).round().astype(int).tolist()
    except OracleError:
        return {}
    images = {index: Image.fromarray(frame) for index, frame in stills(video, indices).items()}
    for image in images.values():
        image.thumbnail((_REVIEW_WIDTH, _REVIEW_WIDTH))
    return images
