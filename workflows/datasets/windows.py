"""Which samples a clip gives: its bucket, and its windows in time."""

import math
import sys
from collections.abc import Collection, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workflows import models
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets import cuts
from workflows.datasets.clips import Footage, Frames, TooShort, UnreadableClip, UnusableClip, open_footage
from workflows.datasets.manifests import STILL, Dataset, Entry, Skipped, nothing_usable


@dataclass(frozen=True)
class Cutting:
    """How clips are cut into samples."""

    video: Geometry
    buckets: tuple[Geometry, ...] = ()
    windows: int = 1
    """The most samples that one clip gives."""
    starts_from_image: bool = False
    """Whether the model is given each sample's first frame. A still then leaves it nothing to learn."""

    @classmethod
    def of(cls, config: Config) -> "Cutting":
        starts_from_image = bool(models.outline(config.model.family).image_keys)
        return cls(config.video, config.buckets, config.data.windows, starts_from_image)

    @property
    def is_plain(self) -> bool:
        """Whether every clip gives just its start, at `video`."""
        return not self.buckets and self.windows == 1

    @property
    def key_fields(self) -> dict[str, Any]:
        """Its part of a cache key. The model counts only where it changes which files are kept."""
        fields = asdict(self)
        if not (self.buckets and self.starts_from_image):
            del fields["starts_from_image"]
        return fields

    @property
    def way_out(self) -> str:
        lengths = [bucket.num_frames for bucket in self.buckets if bucket.num_frames > 1]
        seconds = min(lengths, default=self.video.num_frames) / self.video.fps
        return f"Use clips that decode and last at least {seconds:.2f} s, or train on fewer frames."

    def ranked_buckets(self, footage: Footage) -> list[Geometry]:
        """Those that could take `footage`: the nearest in shape first, then the longest, then the nearest in size."""

        def distance(bucket: Geometry) -> tuple[float, int, float]:
            shape = abs(math.log(bucket.width * footage.height / (bucket.height * footage.width)))
            size = abs(math.log(bucket.width * bucket.height / (footage.width * footage.height)))
            return round(shape, 6), -bucket.num_frames, size

        return sorted(self._still_buckets() if footage.is_still else self._video_buckets(), key=distance)

    def _still_buckets(self) -> list[Geometry]:
        if not self.buckets or self.starts_from_image:
            raise UnusableClip(STILL)
        listed = [bucket for bucket in self.buckets if bucket.num_frames == 1]
        return listed or [replace(bucket, num_frames=1) for bucket in self.buckets]

    def _video_buckets(self) -> list[Geometry]:
        listed = [bucket for bucket in self.buckets or [self.video] if bucket.num_frames > 1]
        if not listed:
            raise UnusableClip("it is a video, and data.buckets lists only stills")
        return listed


class Window(NamedTuple):
    """The frames of one sample."""

    geometry: Geometry
    start: int
    """In frames, at the geometry's rate."""
    frames: Frames


@dataclass(frozen=True)
class KeptClip:
    """What became of a clip. The index stores these fields."""

    geometry: Geometry
    starts: list[int]
    seconds: float
    """Of the whole clip. A still has 0."""
    cropped: float
    """The share of its picture that the bucket has no room for."""
    damage: str = ""
    """Why its end could not be read."""

    @classmethod
    def of(cls, footage: Footage, geometry: Geometry, starts: list[int], damage: str = "") -> "KeptClip":
        ratio = geometry.width * footage.height / (geometry.height * footage.width)
        last_window_end = (starts[-1] + geometry.num_frames) / geometry.fps
        seconds = 0.0 if footage.is_still else max(footage.seconds or 0, last_window_end)
        return cls(geometry, starts, seconds, 1 - min(ratio, 1 / ratio), damage)

    @property
    def used_seconds(self) -> float:
        if not self.seconds:
            return 0.0
        return len(self.starts) * self.geometry.num_frames / self.geometry.fps


def cut(path: Path, cutting: Cutting) -> Iterator[Window | KeptClip]:
    """The clip's windows as they are decoded, and last a `KeptClip`. A clip too short for a bucket tries the next."""
    starts: list[int] = []
    damage = ""
    max_frames = sys.maxsize
    while not starts:
        try:
            with open_footage(path, cutting.video.fps) as footage:
                buckets = [bucket for bucket in cutting.ranked_buckets(footage) if bucket.num_frames <= max_frames]
                for window in _windows(footage, buckets[0], 1 if footage.is_still else cutting.windows):
                    starts.append(window.start)
                    yield window
        except TooShort as error:
            max_frames = error.frames
            if not starts and all(bucket.num_frames > max_frames for bucket in buckets):
                raise
        except UnusableClip as error:
            if not starts or isinstance(error, UnreadableClip):
                raise
            damage = str(error)
    yield KeptClip.of(footage, buckets[0], starts, damage)


def _windows(footage: Footage, geometry: Geometry, max_windows: int) -> Iterator[Window]:
    """Spread evenly, with no overlap. If there may be several, one that meets a scene cut starts again there."""
    length = geometry.num_frames
    stride = max(int((footage.seconds or 0) * geometry.fps) // max_windows, length)
    avoids_cuts = max_windows > 1
    frames: list[Frames] = []
    thumbnails: list[np.ndarray] = []
    count = longest_scene = 0
    try:
        for index, render in enumerate(footage.frames(geometry, sys.maxsize)):
            if index < count * stride:
                continue
            frames.append(render())
            if avoids_cuts:
                thumbnails.append(cuts.thumbnail(frames[-1]))
            if len(frames) < length:
                continue
            scene_start = cuts.last_cut(thumbnails) if avoids_cuts else 0
            if scene_start:
                longest_scene = max(longest_scene, scene_start)
                del frames[:scene_start], thumbnails[:scene_start]
                continue
            yield Window(geometry, index + 1 - length, np.stack(frames))
            frames, thumbnails = [], []
            count += 1
            if count == max_windows:
                return
    except TooShort:
        if not longest_scene:
            raise
        needed = f"{length} frames ({length / geometry.fps:.2f} s)"
        raise TooShort(f"no scene between its cuts lasts {needed}", max(longest_scene, len(frames))) from None


def why_no_sample(entry: Entry, cutting: Cutting) -> str | None:
    """Why preprocessing will skip the entry, or None if it will not. It decodes one window, and encodes nothing."""
    try:
        next(cut(entry.path, cutting))
    except UnusableClip as error:
        return str(error)
    return None


def first_usable(dataset: Dataset, cutting: Cutting) -> Entry:
    """The first entry that gives a sample, or a refusal that says why none does."""
    skipped = []
    for entry in dataset.entries:
        reason = why_no_sample(entry, cutting)
        if reason is None:
            return entry
        skipped.append(Skipped(entry.id, reason))
    raise nothing_usable(dataset.root, skipped + dataset.skipped, cutting.way_out)


def require_first_frame(dataset: Dataset, cutting: Cutting, captions: Collection[str], way_out: str) -> None:
    """Refuse if there are clips with one of `captions`, and preprocessing will skip them all."""
    wanted = set(captions)
    failures = []
    for entry in dataset.entries:
        if entry.caption not in wanted:
            continue
        reason = why_no_sample(entry, cutting)
        if reason is None:
            return
        failures.append((entry.caption, Skipped(entry.id, reason)))
    if failures:
        caption, skipped = failures[0]
        raise Refusal(
            f"The image for the prompt {caption[:80]!r} is missing: it would be the first frame of a clip with that "
            f"caption, and every such clip is skipped.\n  {skipped}\n{way_out}"
        )
