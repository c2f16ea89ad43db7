"""Streams a clip past its golden and keeps a few numbers a frame."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any

import numpy as np

from oracle.judge.checks import PER_FRAME, PER_SPAN
from oracle.measure import kernels, statistics
from oracle.measure.measurement import Measurement
from oracle.measure.pixels import Difference, Picture, Scanner
from oracle.measure.single_clip import History
from oracle.measure.statistics import BLOCK, FramePair, Reading, Region, Span
from oracle.threads import ordered_map, worker_count
from oracle.video import Frame

SPAN_FRAMES = 32
_SPAN_STATISTICS = (
    *(check.statistic for check in PER_SPAN),
    statistics.displacement,
    statistics.line,
    statistics.banding,
)


def measure(
    clip: Iterable[Frame], golden: Iterable[Frame] | None, frames: int, stop_past: Mapping[str, float] | None = None
) -> Measurement:
    """Measure the frames that both have, of which `frames` are expected.

    With `stop_past`, stop as soon as a statistic is past its limit there: the verdict can no longer change.
    """
    pairs = zip(clip, golden, strict=False) if golden is not None else zip_longest(clip, ())
    first = next(pairs, None)
    if first is None:
        return Measurement()
    height, width = first[0].shape[:2]
    workers = worker_count(height * width)
    scanners = [Scanner(height, width) for _ in range(workers + (workers > 1))]
    accumulator, sampled = _Accumulator(scanners[0], frames), {0, frames // 3, frames * 5 // 6}
    samples: dict[int, Frame] = {}

    def scan(item: tuple[int, tuple[Frame, Frame | None]]) -> tuple[list[Picture], Difference | None]:
        index, (frame, golden) = item
        if golden is not None and index in sampled:
            samples[index] = golden
        return scanners[index % len(scanners)].scan(frame, golden)

    with closing(ordered_map(scan, enumerate(chain([first], pairs)), workers)) as scans:
        for pictures, difference in scans:
            accumulator.add(pictures, difference)
            if stop_past and accumulator.measurement.is_past(stop_past):
                return accumulator.measurement
    accumulator.close_span()
    accumulator.measurement.golden_samples = [samples[index] for index in sorted(samples)]
    return accumulator.measurement


class _Accumulator:
    """The part that needs the frames in order."""

    def __init__(self, scanner: Scanner, frames: int) -> None:
        self.measurement = Measurement()
        self.zoom = scanner.zoom
        self.lumas = np.zeros_like(scanner.lumas)
        self.history = History()
        self.first_blocks: dict[str, np.ndarray] = {}
        self.pair: FramePair | None = None
        self.span = _SpanSums(np.zeros(self.lumas.shape[1:], np.float32))
        spans = max(1, round(frames / SPAN_FRAMES))
        self.span_ends = {frames * (index + 1) // spans for index in range(spans)}

    def add(self, pictures: list[Picture], difference: Difference | None) -> None:
        self.measurement.frames += 1
        stds = []
        for prefix, picture, previous in zip(("", "golden_"), pictures, self.lumas, strict=False):
            std, change = kernels.luma_moments(picture.rgb_sum, previous)
            stds.append(std / 3)
            first = self.first_blocks.setdefault(prefix, picture.blocks)
            self._note(f"{prefix}movement", Reading(float(np.abs(picture.blocks - first).max())))
            self._note(f"{prefix}luma_std", Reading(std / 3))
            self._note(f"{prefix}temporal_diff", Reading(change / 3 if self.measurement.frames > 1 else 0.0))
        if difference is None:
            for name, reading in self.history.add(pictures[0], stds[0]).items():
                self._note(name, reading)
            return
        self.pair = FramePair(pictures[0], pictures[1], difference, self.pair)
        self._note("ms_ssim", Reading(difference.ms_ssim))
        for check in PER_FRAME:
            self._note(check.name, check.statistic(self.pair))
        self.measurement.trends.extend(statistics.trend(self.pair))
        self.span.add(self.pair)
        if self.measurement.frames in self.span_ends:
            self.close_span()

    def close_span(self) -> None:
        if not self.span.sizes:
            return
        span = self.span.mean()
        for statistic in _SPAN_STATISTICS:
            reading = statistic(span)
            lag = self.span.lag_of_worst(reading.region)
            self._note(statistic.__name__, reading._replace(lag=lag), len(self.span.sizes))
        self.span.pixel_error[:] = 0
        self.span = _SpanSums(self.span.pixel_error)

    def _note(self, name: str, reading: Reading, frames: int = 1) -> None:
        if reading.region:
            x, y, width, height = reading.region
            bottom, right = self.lumas.shape[1:]
            box = (x, y, min(width, right - x), min(height, bottom - y))
            reading = reading._replace(region=Region(*(-(-side // self.zoom) for side in box)))
        self.measurement.note(name, reading, frames)


@dataclass
class _SpanSums:
    pixel_error: np.ndarray
    sums: dict[str, Any] = field(default_factory=dict)
    sizes: list[np.ndarray] = field(default_factory=list)
    """Each frame's |luma error| per block, to name the worst frame of a region."""

    def add(self, pair: FramePair) -> None:
        kernels.add_error(pair.clip.luma, pair.golden.luma, self.pixel_error)
        terms: dict[str, Any] = {
            "error": pair.error,
            "content": pair.content[0],
            "content_squared": pair.content[0] ** 2,
            "content_times_error": pair.content[0] * pair.error[0],
            "clip_energy": pair.clip.energy,
            "golden_energy": pair.golden.energy,
            "tone": pair.difference.tone,
            "leeway": pair.leeway,
            "displacement": pair.difference.displacement,
        }
        self.sums = {name: self.sums.get(name, 0) + term for name, term in terms.items()}
        self.sizes.append(np.abs(pair.error[0]))

    def mean(self) -> Span:
        count = len(self.sizes)
        means = {name: total / count for name, total in self.sums.items()}
        return Span(pixel_error=self.pixel_error / (256 * count), **(means | {"tone": self.sums["tone"]}))

    def lag_of_worst(self, region: Region | None) -> int:
        x, y, width, height = region or Region(0, 0, *self.pixel_error.shape[::-1])
        rows, columns = self.sizes[0].shape
        top, left = min(y // BLOCK, rows - 1), min(x // BLOCK, columns - 1)
        area = np.s_[top : -(-(y + height) // BLOCK), left : -(-(x + width) // BLOCK)]
        return len(self.sizes) - 1 - int(np.argmax([size[area].sum() for size in self.sizes]))
