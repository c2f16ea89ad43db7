"""How a clip differs from its golden. Every statistic is 0 for equal clips and grows with the fault.

"Error" is clip minus golden, in levels of 0..255. A codec's error is small, has no direction and hides in detail and
motion, so most statistics either project the error on a direction or weigh it against what could hide it.
"""

import math
from dataclasses import dataclass
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from oracle.measure.pixels import Difference, Picture

BLOCK = 8  # side in pixels of the cells that statistics are kept for
TILE = 4  # blocks a side
# In levels of chroma. An 8-bit and a 10-bit copy of one clip decode up to this far apart.
ROUNDING = 0.7
COLOURED = 12.0


class Region(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Reading(NamedTuple):
    value: float
    region: Region | None = None
    lag: int = 0
    """How many frames before the current one the fault lies."""


class FramePair:
    """A frame of the clip beside its golden, and the step that led to each. Maps are per block."""

    def __init__(
        self, clip: "Picture", golden: "Picture", difference: "Difference", before: "FramePair | None"
    ) -> None:
        self.clip, self.golden, self.difference = clip, golden, difference
        error = clip.blocks - golden.blocks
        self.offset: np.ndarray = error.mean((1, 2))
        self.error: np.ndarray = error - self.offset[:, None, None]
        self.content: np.ndarray = golden.blocks - golden.blocks.mean((1, 2), keepdims=True)
        self.roughness = float(np.abs(self.error[0]).mean())
        self.leeway = _leeway(self.roughness)
        before = before or self
        self.offset_before, self.error_before = before.offset, before.error[0]
        self.step: np.ndarray = self.content[0] - before.content[0]
        # What a codec can hide its error in. That error stops growing with motion, so a fast pan excuses no more.
        self.cover: np.ndarray = np.sqrt(golden.energy) + np.minimum(np.abs(self.step), 8)


@dataclass
class Span:
    """Means over a run of frames, in which a codec's error fades and a lasting fault does not."""

    pixel_error: np.ndarray
    """[H, W], in luma."""
    error: np.ndarray
    """[3, h, w], less each frame's mean."""
    content: np.ndarray
    """[h, w]: the golden's luma, less each frame's mean."""
    content_squared: np.ndarray
    content_times_error: np.ndarray
    clip_energy: np.ndarray
    golden_energy: np.ndarray
    tone: np.ndarray
    leeway: float
    displacement: np.ndarray


class Trend(NamedTuple):
    """The clip's frame against the golden's, as wholes. Signed: a float each, or an array over all frames."""

    luma: Any
    blue: Any
    red: Any
    contrast: Any
    """This and the next four are logs of ratios."""
    saturation: Any
    sharpness: Any
    grain: Any
    pace: Any
    hue: Any
    """In degrees."""
    coloured: Any
    """The share of the golden's blocks that are not nearly grey."""
    step_shared: Any
    step_clip: Any
    step_golden: Any
    drift: Any
    """The luma error that 5% of the blocks exceed."""


def trend(pair: FramePair) -> Trend:
    def log_ratio(clip: float, golden: float, noise: float) -> float:
        return math.log((clip + noise) / (golden + noise))

    luma, step = pair.content[0] + pair.error[0], pair.step + pair.error[0] - pair.error_before
    # In a pale scene, so small an offset would read as a turn of hue. `tint` still counts all of it.
    rounding = pair.offset[1:] * (ROUNDING / max(math.hypot(*pair.offset[1:]), ROUNDING))
    ours = pair.clip.blocks[1:] - rounding[:, None, None]
    theirs = pair.golden.blocks[1:]
    squared_chroma = theirs[0] ** 2 + theirs[1] ** 2
    turn = _dot(ours[1], theirs[0]) - _dot(ours[0], theirs[1])
    errors = np.abs(pair.error[0]).ravel()
    return Trend(
        luma=pair.offset[0],
        blue=pair.offset[1],
        red=pair.offset[2],
        contrast=log_ratio(_dot(luma, luma), _dot(pair.content[0], pair.content[0]), 25) / 2,
        saturation=log_ratio(_dot(ours, ours), float(squared_chroma.mean()) / 2, 10) / 2,
        sharpness=_energy_gain(pair),
        grain=_grain(pair),
        pace=log_ratio(float(np.abs(step).mean()), float(np.abs(pair.step).mean()), 0.5),
        hue=math.degrees(math.atan2(turn, 2 * _dot(ours, theirs) + 20)),
        coloured=np.count_nonzero(squared_chroma > COLOURED**2) / squared_chroma.size,
        step_shared=_dot(step, pair.step),
        step_clip=_dot(step, step),
        step_golden=_dot(pair.step, pair.step),
        drift=_95th_percentile(errors),
    )


def _95th_percentile(values: np.ndarray) -> float:
    """One of the values, and not an interpolation between two."""
    rank = values.size * 19 // 20
    return float(np.partition(values, rank)[rank])


def worst_frame(pair: FramePair) -> Reading:
    return Reading(1 - pair.difference.ms_ssim)


def timing(pair: FramePair) -> Reading:
    """1 where the clip shows the golden's previous frame now, or showed this frame one too early."""
    power = _dot(pair.step, pair.step) + 0.05
    late, early = -_dot(pair.error[0], pair.step) / power, _dot(pair.error_before, pair.step) / power
    return Reading(max(late, early, 0.0), lag=int(early > late))


def ghost(pair: FramePair) -> Reading:
    """The correlation behind `timing`: how much of the error, however small, is the neighbouring frame."""
    power = _dot(pair.step, pair.step) + 0.02

    def strength(error: np.ndarray) -> float:
        shared = max(_dot(error, pair.step), 0.0)
        correlation = shared / (power * (_dot(error, error) + 0.1)) ** 0.5
        unexplained = float(np.abs(error - shared / power * pair.step).mean())
        # Under a quarter of a step counts for less: in a pan, a codec's rounded motion vectors leave just that.
        return correlation * min(1.0, 4 * shared / power) / _leeway(unexplained)

    late, early = strength(-pair.error[0]), strength(pair.error_before)
    return Reading(max(late, early), lag=int(early > late))


def motion(pair: FramePair) -> Reading:
    """|a - b|^2 / (|a|^2 + |b|^2 + k) of the two clips' steps: 1 where they are unrelated or one stands still."""
    miss = pair.error[0] - pair.error_before
    step = pair.step + miss
    return Reading(_dot(miss, miss) / (_dot(step, step) + _dot(pair.step, pair.step) + 0.5))


def flicker(pair: FramePair) -> Reading:
    return Reading(float(np.abs(pair.offset - pair.offset_before).max()))


def brightness(pair: FramePair) -> Reading:
    return Reading(abs(float(pair.offset[0])))


def tint(pair: FramePair) -> Reading:
    return Reading(float(np.hypot(*pair.offset[1:])))


def contrast(pair: FramePair) -> Reading:
    """The slope of the luma error against the golden's luma."""
    return Reading(abs(_dot(pair.error[0], pair.content[0])) / (_dot(pair.content[0], pair.content[0]) + 25))


def saturation(pair: FramePair) -> Reading:
    """The same slope for chroma, as a complex number, so that it holds a turn of hue as well as a gain."""
    error, chroma = pair.error[1:], pair.content[1:]
    turn = (_dot(error[0], chroma[1]) - _dot(error[1], chroma[0])) / 2
    return Reading(float(np.hypot(_dot(error, chroma), turn)) / (_dot(chroma, chroma) + 10))


def shading(pair: FramePair) -> Reading:
    return Reading(pair.roughness)


def colour(pair: FramePair) -> Reading:
    return Reading(_dot(pair.error[1:], pair.error[1:]) ** 0.5)


def patch(pair: FramePair) -> Reading:
    """The error of each block, against the detail and motion there."""
    return _worst(np.abs(pair.error).max(0) / (1 + pair.cover / 16), 1)


def speck(pair: FramePair) -> Reading:
    """The error of single pixels, against the detail and motion in and around their block."""
    return _worst(pair.difference.peak / (1 + _dilate(pair.cover) / 8), 1)


def shift(pair: FramePair) -> Reading:
    """In pixels, in the zone where the picture has moved most."""
    height, width = pair.golden.luma.shape
    moved = _moved(pair.difference.displacement, height * width)
    row, column = divmod(int(moved.argmax()), len(moved))
    height, width = height // len(moved), width // len(moved)
    return Reading(float(moved.max()), Region(column * width, row * height, width, height))


def blur(pair: FramePair) -> Reading:
    """The log of the ratio of gradient energies. Strong edges dominate it, and a codec keeps those longest."""
    return Reading(max(0.0, -_energy_gain(pair)) / pair.leeway)


def sharpen(pair: FramePair) -> Reading:
    return Reading(max(0.0, _energy_gain(pair)))


def noise(pair: FramePair) -> Reading:
    """The mean over blocks of the same log ratio. Flat blocks dominate it, and noise shows there."""
    return Reading(max(0.0, _grain(pair)))


def tile(span: Span) -> Reading:
    return _worst(np.abs(_windows(span.error, TILE)).max(0), TILE)


def frozen_patch(span: Span) -> Reading:
    """The share of the golden's change over time that a tile of the clip does not follow."""
    change = _windows(span.content_squared - span.content**2, TILE)
    lost = _windows(span.content * span.error[0] - span.content_times_error, TILE)
    return _worst(np.abs(lost) / (change + 4) / span.leeway, TILE)


def smudge(span: Span) -> Reading:
    """Detail lost or gained in one part of the picture."""
    clip, golden = _windows(span.clip_energy, 2 * TILE), _windows(span.golden_energy, 2 * TILE)
    return _worst(np.abs(np.log((clip + 16) / (golden + 16))), 2 * TILE)


def seam(span: Span) -> Reading:
    """The largest step in the mean error from one row, or one column, to the next."""
    height, width = span.pixel_error.shape
    rows, columns = (np.abs(np.diff(span.pixel_error.mean(axis))) for axis in (1, 0))
    return _line(rows, columns, width, height)


def pattern(span: Span) -> Reading:
    """The amplitude of the error's strongest wave of 32 px or shorter."""
    height, width = span.pixel_error.shape
    spectrum = np.abs(np.fft.rfft2(span.pixel_error, norm="forward"))
    slow = np.abs(np.fft.fftfreq(height)) < 1 / 32
    spectrum[slow, : -(-width // 32)] = 0
    return Reading(2 * float(spectrum.max()) / span.leeway)


def tone(span: Span) -> Reading:
    """The part of the error that the golden's level alone predicts: a tone curve, clipping, banding."""
    count, total = span.tone.T
    total = total - count * total.sum() / count.sum()
    return Reading(float(np.sqrt((total**2 / (count + 10)).sum() / count.sum())))


def displacement(span: Span) -> Reading:
    """`shift`, in the median zone and over time. A rerun moves things here and there, and now this way, now that."""
    return Reading(float(np.median(_moved(span.displacement, span.pixel_error.size))))


def line(span: Span) -> Reading:
    """`seam`, with the median along the line. An edge that a rerun has moved covers only part of it."""
    error, (height, width) = span.pixel_error, span.pixel_error.shape
    rows, columns = (np.abs(np.median(np.diff(x[:, :: len(x.T) // 128 + 1], axis=0), 1)) for x in (error, error.T))
    return _line(rows, columns, width, height)


def banding(span: Span) -> Reading:
    """`tone`, less its smooth part. Any unrelated content gives that: a bright place is likely darker in the rerun."""
    count, total = span.tone.T
    near = np.full(17, 1 / 17)
    ripple = total / (count + 10) - np.convolve(total, near, "same") / (np.convolve(count, near, "same") + 10)
    return Reading(float(np.sqrt((ripple**2 * count).sum() / count.sum())))


def _line(rows: np.ndarray, columns: np.ndarray, width: int, height: int) -> Reading:
    if rows.max() > columns.max():
        return Reading(float(rows.max()), Region(0, int(rows.argmax()), width, 2))
    return Reading(float(columns.max()), Region(int(columns.argmax()), 0, 2, height))


def _moved(sums: np.ndarray, pixels: int) -> np.ndarray:
    damping = pixels / sums[0].size  # the power of a slope of 1.7 levels a pixel
    return np.hypot(sums[0] / (sums[1] + damping), sums[2] / (sums[3] + damping))


def _grain(pair: FramePair) -> float:
    return float(np.log((pair.clip.energy + 16) / (pair.golden.energy + 16)).mean())


def _leeway(roughness: float) -> float:
    """What the statistics that a codec can mimic are divided by.

    A codec starved enough to drop detail or hold a region still leaves errors everywhere. A clean clip has no excuse.
    """
    return 0.4 + min(roughness, 1.0)


def _energy_gain(pair: FramePair) -> float:
    return float(np.log((pair.clip.energy.mean() + 4) / (pair.golden.energy.mean() + 4)))


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """The mean of a * b. Not `np.dot`, which would wake a pool of BLAS threads."""
    return float((a * b).sum()) / a.size


def _windows(blocks: np.ndarray, side: int) -> np.ndarray:
    """The mean of every `side` x `side` square in the last two axes."""
    height, width = blocks.shape[-2:]
    down, across = min(side, height), min(side, width)
    rows = reduce(np.add, (blocks[..., i : height - down + 1 + i, :] for i in range(down)))
    return reduce(np.add, (rows[..., j : width - across + 1 + j] for j in range(across))) / (down * across)


def _dilate(blocks: np.ndarray) -> np.ndarray:
    """The maximum of every block and its eight neighbours."""
    for _ in range(2):
        grown = blocks.copy()
        np.maximum(grown[1:], blocks[:-1], out=grown[1:])
        np.maximum(grown[:-1], blocks[1:], out=grown[:-1])
        blocks = grown.T
    return blocks


def _worst(windows: np.ndarray, side: int) -> Reading:
    row, column = divmod(int(windows.argmax()), windows.shape[1])
    return Reading(float(windows[row, column]), Region(column * BLOCK, row * BLOCK, side * BLOCK, side * BLOCK))
