"""Line charts as inline SVG."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

# Margins round the plot, and what an axis title adds to its margin.
_LEFT, _TOP, _RIGHT, _BOTTOM = 46, 8, 8, 18
_TITLE_ROOM = 14
_MAX_POINTS = 600


class Line(NamedTuple):
    xs: ArrayLike
    ys: ArrayLike
    style: str
    """A CSS class."""


def chart(
    lines: Sequence[Line],
    label: str,
    size: tuple[int, int] = (260, 124),
    log: bool = False,
    x_label: str = "",
    y_label: str = "",
) -> str:
    """Values that cannot be drawn (NaN, or 0 and below on a log axis) leave a gap."""
    series = [_coordinates(line, log) for line in lines]
    if not any(np.isfinite(ys).any() for _, ys in series):
        return '<p class="dim">Nothing to draw.</p>'
    x_min, x_max = _extent(np.concatenate([xs[np.isfinite(ys)] for xs, ys in series]))
    y_min, y_max = _extent(np.concatenate([ys[np.isfinite(ys)] for _, ys in series]))

    width, height = size
    left, right, bottom = _LEFT, width - _RIGHT, height - _BOTTOM
    if x_label:
        bottom -= _TITLE_ROOM
    if y_label:
        left += _TITLE_ROOM

    parts = [f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">']
    for value, y in zip(np.linspace(y_min, y_max, 3), np.linspace(bottom, _TOP, 3), strict=True):
        tick = 10**value if log else value
        parts.append(f'<path class="grid" d="M{left} {y}H{right}"/>')
        parts.append(f'<text x="{left - 4}" y="{y + 3}" text-anchor="end">{tick:.3g}</text>')
    parts.append(f'<text x="{left}" y="{bottom + 14}">{x_min:g}</text>')
    parts.append(f'<text x="{right}" y="{bottom + 14}" text-anchor="end">{x_max:g}</text>')
    if x_label:
        parts.append(_axis_title(x_label, f"translate({(left + right) / 2} {height - 8})"))
    if y_label:
        parts.append(_axis_title(y_label, f"translate(11 {(_TOP + bottom) / 2}) rotate(-90)"))
    for (xs, ys), line in zip(series, lines, strict=True):
        keep = _thinned(ys)
        across = left + (xs[keep] - x_min) / (x_max - x_min) * (right - left)
        down = bottom - (ys[keep] - y_min) / (y_max - y_min) * (bottom - _TOP)
        parts.append(f'<path class="line {line.style}" d="{_path(across, down)}"/>')
    parts.append("</svg>")
    return "".join(parts)


def _axis_title(text: str, transform: str) -> str:
    return f'<text class="axis" transform="{transform}" text-anchor="middle">{escape(text)}</text>'


def _coordinates(line: Line, log: bool) -> tuple[np.ndarray, np.ndarray]:
    xs, ys = np.asarray(line.xs, float), np.asarray(line.ys, float)
    if log:
        with np.errstate(divide="ignore", invalid="ignore"):
            ys = np.log10(ys)
    return xs, ys


def _extent(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    return (low, high) if high > low else (low - 0.5, high + 0.5)


def _thinned(ys: np.ndarray) -> list[int]:
    """Indices that keep each stretch's extremes, so that one bad frame in thousands still shows."""
    if len(ys) <= _MAX_POINTS:
        return list(range(len(ys)))
    keep = set()
    for stretch in np.array_split(np.arange(len(ys)), _MAX_POINTS // 2):
        keep.add(int(stretch[ys[stretch].argmin()]))
        keep.add(int(stretch[ys[stretch].argmax()]))
    return sorted(keep)


def _path(xs: np.ndarray, ys: np.ndarray) -> str:
    steps = []
    drawing = False
    for x, y in zip(xs, ys, strict=True):
        if np.isfinite(y):
            steps.append(f"L{x:.1f} {y:.1f}" if drawing else f"M{x:.1f} {y:.1f}h0")
        drawing = bool(np.isfinite(y))
    return "".join(steps)
