"""Which samples a clip gives: its bucket, and its windows in time."""

import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workflows.core.config.schema import Config
from workflows.core.geometry import Geometry
from workflows.datasets import cuts
from workflows.datasets.clips import Footage, Frames, TooShort, UnreadableClip, UnusableClip, open_footage
from workflows.datasets.manifests import STILL, Dataset, Entry, Skipped, nothing_usable


@dataclass(frozen=True)
class Cutting:
    video: Geometry
    buckets: tuple[Geometry, ...] = ()
    windows: int = 1

    @classmethod
    def of(cls, config: Config) -> "Cutting":
        return cls(config.video, config.buckets, config.data.windows)

    @property
    def is_plain(self) -> bool:
        """Every clip gives its start, at `video`."""
        return not self.buckets and self.windows == 1

    def ranked(self, footage: Footage) -> list[Geometry]:
        """The nearest in shape first, then the longest, then the nearest in size."""
        if footage.is_still and not self.buckets:
            raise UnusableClip(STILL)
        listed = [each for each in self.buckets or [self.video] if (each.num_frames == 1) == footage.is_still]
        if not listed and not footage.is_still:
            raise UnusableClip("it is a video, and data.buckets lists only stills")

        def distance(bucket: Geometry) -> tuple[float, int, float]:
            shape = abs(math.log(bucket.width * footage.height / (bucket.height * footage.width)))
            size = abs(math.log(bucket.width * bucket.height / (footage.width * footage.height)))
            return round(shape, 6), -bucket.num_frames, size

        return sorted(listed or [replace(each, num_frames=1) for each in self.buckets], key=distance)

    @property
    def way_out(self) -> str:
        frames = min((each.num_frames for each in self.buckets if each.num_frames > 1), default=self.video.num_frames)
        return f"Use clips that decode and last at least {frames / self.video.fps:.2f} s, or train on fewer frames."


class Window(NamedTuple):
    geometry: Geometry
    start: int
    """In ticks of the geometry's rate."""
    frames: Frames


@dataclass(frozen=True)
class KeptClip:
    """What became of a clip."""

    geometry: Geometry
    starts: list[int]
    seconds: float
    """Of the whole clip."""
    cropped: float
    """The share of its picture that the bucket has no room for."""
    damage: str = ""
    """Why its end could not be read."""

    @classmethod
    def of(cls, footage: Footage, geometry: Geometry, starts: list[int], damage: str = "") -> "KeptClip":
        ratio = geometry.width * footage.height / (geometry.height * footage.width)
        seconds = max(footage.seconds or 0, (starts[-1] + geometry.num_frames) / geometry.fps)
        return cls(geometry, starts, seconds * (not footage.is_still), 1 - min(ratio, 1 / ratio), damage)

    @property
    def used_seconds(self) -> float:
        return len(self.starts) * self.geometry.num_frames / self.geometry.fps if self.seconds else 0.0


def cut(path: Path, cutting: Cutting) -> Iterator[Window | KeptClip]:
    """Its windows as they are decoded, and last their account. A clip too short for a bucket tries the next."""
    shortfall: TooShort | None = None
    while True:
        starts: list[int] = []
        try:
            with open_footage(path, cutting.video.fps) as footage:
                fitting = [
                    each for each in cutting.ranked(footage) if not shortfall or each.num_frames <= shortfall.frames
                ]
                for window in _windows(footage, fitting[0], cutting.windows) if fitting else ():
                    starts.append(window.start)
                    yield window
            damage = ""
        except UnusableClip as error:
            if isinstance(error, TooShort) and not starts:
                shortfall = error
                continue
            if not starts or isinstance(error, UnreadableClip):
                raise
            damage = "" if isinstance(error, TooShort) else str(error)
        if shortfall and not starts:
            raise shortfall
        yield KeptClip.of(footage, fitting[0], starts, damage)
        return


def _windows(footage: Footage, geometry: Geometry, most: int) -> Iterator[Window]:
    """Spread evenly, with no overlap. One that meets a cut starts again there."""
    length, most = geometry.num_frames, 1 if footage.is_still else most
    stride = max(int((footage.seconds or 0) * geometry.fps) // most, length)
    frames: list[Frames] = []
    thumbnails: list[np.ndarray] = []
    given = longest = 0
    try:
        for tick, render in enumerate(footage.frames(geometry, sys.maxsize)):
            if tick < given * stride:
                continue
            frames.append(render())
            thumbnails += [cuts.thumbnail(frames[-1])] if most > 1 else []
            if len(frames) < length:
                continue
            if start := cuts.last_cut(thumbnails) if most > 1 else 0:
                longest = max(longest, start)
                del frames[:start], thumbnails[:start]
                continue
            yield Window(geometry, tick + 1 - length, np.stack(frames))
            frames, thumbnails, given = [], [], given + 1
            if given == most:
                return
    except TooShort:
        if not longest:
            raise
        needed = f"{length} frames ({length / geometry.fps:.2f} s)"
        raise TooShort(f"no scene between its cuts lasts {needed}", max(longest, len(frames))) from None


def first_usable(dataset: Dataset, cutting: Cutting) -> Entry:
    """The first entry that gives a sample, or a refusal that says why none does."""
    skipped = []
    for entry in dataset.entries:
        try:
            next(cut(entry.path, cutting))
        except UnusableClip as error:
            skipped.append(Skipped(entry.id, str(error)))
        else:
            return entry
    raise nothing_usable(dataset.root, skipped + dataset.skipped, cutting.way_out)
