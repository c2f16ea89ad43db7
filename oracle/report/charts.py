"""Line charts as inline SVG."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_LEFT, _TOP, _RIGHT, _BOTTOM = 46, 8, 8, 18
_MOST_POINTS = 600


class Line(NamedTuple):
    xs: ArrayLike
    ys: ArrayLike
    style: str
    """A CSS class."""


def chart(lines: Sequence[Line], label: str, size: tuple[int, int] = (260, 110), log: bool = False) -> str:
    """Values that cannot be drawn (NaN, or 0 and below on a log axis) leave a gap."""
    with np.errstate(divide="ignore", invalid="ignore"):
        series = [
            (np.asarray(xs, float), np.log10(np.asarray(ys, float)) if log else np.asarray(ys, float))
            for xs, ys, _ in lines
        ]
    drawn = [(xs[np.isfinite(ys)], ys[np.isfinite(ys)]) for xs, ys in series if np.isfinite(ys).any()]
    if not drawn:
        return '<p class="dim">Nothing to draw.</p>'
    (left, right), (low, high) = (_extent(np.concatenate(axis)) for axis in zip(*drawn, strict=True))
    width, height = size
    base = height - _BOTTOM
    parts = [f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(label)}">']
    for value, y in zip(np.linspace(low, high, 3), np.linspace(base, _TOP, 3), strict=True):
        parts.append(f'<path class="grid" d="M{_LEFT} {y}H{width - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 4}" y="{y + 3}" text-anchor="end">{10**value if log else value:.3g}</text>')
    parts.append(f'<text x="{_LEFT}" y="{height - 4}">{left:g}</text>')
    parts.append(f'<text x="{width - _RIGHT}" y="{height - 4}" text-anchor="end">{right:g}</text>')
    for (xs, ys), line in zip(series, lines, strict=True):
        keep = _thinned(ys)
        across = _LEFT + (xs[keep] - left) / (right - left) * (width - _LEFT - _RIGHT)
        down = base - (ys[keep] - low) / (high - low) * (base - _TOP)
        parts.append(f'<path class="line {line.style}" d="{_path(across, down)}"/>')
    return "".join([*parts, "</svg>"])


def _extent(values: np.ndarray) -> tuple[float, float]:
    low, high = float(values.min()), float(values.max())
    return (low, high) if high > low else (low - 0.5, high + 0.5)


def _thinned(ys: np.ndarray) -> list[int]:
    """Indices that keep each stretch's extremes, so that one bad frame in thousands still shows."""
    if len(ys) <= _MOST_POINTS:
        return list(range(len(ys)))
    stretches = np.array_split(np.arange(len(ys)), _MOST_POINTS // 2)
    return sorted({int(part[pick(ys[part])]) for part in stretches for pick in (np.argmin, np.argmax)})


def _path(xs: np.ndarray, ys: np.ndarray) -> str:
    steps, drawing = [], False
    for x, y in zip(xs, ys, strict=True):
        if np.isfinite(y):
            steps.append(f"L{x:.1f} {y:.1f}" if drawing else f"M{x:.1f} {y:.1f}h0")
        drawing = bool(np.isfinite(y))
    return "".join(steps)
