"""The per-pixel loops, compiled by numba. Each releases the GIL and writes only into the arrays it is given.

Indices are cast to unsigned (`U`) because numba's wrap-around for negative ones stops LLVM from vectorising.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy import float32 as F
from numpy import ndarray as Array
from numpy import uint16 as H
from numpy import uint64 as U

from oracle.measure.statistics import BLOCK

ZONES = 3  # displacement is measured on a ZONES x ZONES grid
TAPS = 11  # the width of SSIM's Gaussian window
STRIP = 256  # columns of SSIM computed at a time
PITCH = STRIP + 16  # floats in a row of a strip: room for the window, and a whole number of cache lines

_OFFSETS = np.arange(TAPS, dtype=F) - TAPS // 2
_WINDOW = np.exp(-(_OFFSETS**2) / F(2 * 1.5**2))
_WINDOW /= _WINDOW.sum()
_2C1, _2C2 = F(2 * (0.01 * 255) ** 2), F(2 * (0.03 * 255) ** 2)


def _kernel(function: Callable[..., Any]) -> Any:
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract", "reassoc", "nsz"}}
    try:
        return numba.njit(cache=True, **options)(function)
    except RuntimeError:  # numba tried the install, then the user's cache folder
        warnings.warn("No folder can hold numba's cache, so every run compiles. Set NUMBA_CACHE_DIR.", stacklevel=1)
        return numba.njit(**options)(function)


@_kernel
def split_channel(rgb: Array, channel: int, plane: Array) -> None:
    """Copy one channel of `rgb` [H, 3W] to `plane`."""
    for i in range(plane.shape[0]):
        for j in range(plane.shape[1]):
            plane[i, j] = rgb[i, U(3 * j + channel)]


@_kernel
def lumas(rgb: Array, plain: Array, weighted: Array) -> None:
    """R + G + B, as the core checks define luma, and 256 x BT.601's Y, which chroma subsampling leaves alone."""
    for i in range(plain.shape[0]):
        for j in range(plain.shape[1]):
            red, green, blue = rgb[i, U(3 * j)], rgb[i, U(3 * j + 1)], rgb[i, U(3 * j + 2)]
            plain[i, j] = red + green + blue
            weighted[i, j] = 77 * red + 150 * green + 29 * blue


@_kernel
def halve(plane: Array, half: Array) -> None:
    """Sum 2x2 cells. An odd side gains a leading zero, as in pytorch-msssim. Four halvings still fit uint16."""
    top, left = plane.shape[0] % 2, plane.shape[1] % 2
    for i in range(half.shape[0]):
        lower = 2 * i + 1 - top
        upper, keep = max(lower - 1, 0), 0xFFFF if lower else 0
        half[i, 0] = plane[lower, 0] + (plane[upper, 0] & keep)
        below, above, out = plane[lower, left:], plane[upper, left:], half[i, left:]
        for j in range(len(out)):
            a, b = U(2 * j), U(2 * j + 1)
            out[j] = H(H(below[a] + below[b]) + H(H(above[a] + above[b]) & H(keep)))  # numba would add in 64 bits


@_kernel
def ssim_loss(x: Array, y: Array, unit: float, luminance: bool, ring: Array, columns: Array, loss: Array) -> float:
    """1 - mean SSIM of two planes, or of its contrast-structure term alone. `unit` scales a plane to 0..255.

    With s = x + y and d = x - y, that term is 1 - 2 var(d) / (var(s) + var(d) + 2 C2): four filtered maps, not five.
    The planes go by in strips, so that the last 11 rows of s and d (`ring`) stay in the L1 cache.
    """
    height, width = x.shape
    scale, lit = F(unit), F(luminance)
    total = 0.0
    for left in range(0, width - TAPS + 1, STRIP):
        inputs = min(STRIP + TAPS - 1, width - left)
        outputs = inputs - TAPS + 1
        loss[:] = 0
        for i in range(height):
            newest = i % TAPS * 2 * PITCH
            for j in range(inputs):
                a, b = F(x[i, U(left + j)]), F(y[i, U(left + j)])
                ring[U(newest + j)] = (a + b) * scale - F(255)  # centred, to keep float32's digits for the variance
                ring[U(newest + PITCH + j)] = (a - b) * scale
            if i < TAPS - 1:
                continue
            for j in range((inputs + 15) // 16 * 16):
                middle = (i + 6) % TAPS * 2 * PITCH + j
                s, d = ring[U(middle)], ring[U(middle + PITCH)]
                mean_s, mean_d = _WINDOW[5] * s, _WINDOW[5] * d
                power_s, power_d = mean_s * s, mean_d * d
                for k in range(5):
                    above, below = (i + 1 + k) % TAPS * 2 * PITCH + j, (i + TAPS - k) % TAPS * 2 * PITCH + j
                    s, t, d, e = ring[U(above)], ring[U(below)], ring[U(above + PITCH)], ring[U(below + PITCH)]
                    mean_s += _WINDOW[k] * (s + t)
                    mean_d += _WINDOW[k] * (d + e)
                    power_s += _WINDOW[k] * (s * s + t * t)
                    power_d += _WINDOW[k] * (d * d + e * e)
                columns[j], columns[PITCH + j] = mean_s, mean_d
                columns[2 * PITCH + j], columns[3 * PITCH + j] = power_s, power_d
            for j in range((outputs + 15) // 16 * 16):
                mean_s = mean_d = power_s = power_d = F(0)
                for k in range(TAPS):
                    mean_s += _WINDOW[k] * columns[U(j + k)]
                    mean_d += _WINDOW[k] * columns[U(PITCH + j + k)]
                    power_s += _WINDOW[k] * columns[U(2 * PITCH + j + k)]
                    power_d += _WINDOW[k] * columns[U(3 * PITCH + j + k)]
                var_s, var_d = power_s - mean_s * mean_s, power_d - mean_d * mean_d
                lost = F(2) * var_d / (var_s + var_d + _2C2)
                if luminance:
                    level = mean_s + F(255)
                    lost += lit * (F(1) - lost) * F(2) * mean_d * mean_d / (level * level + mean_d * mean_d + _2C1)
                loss[j] += lost
        for j in range(outputs):
            total += loss[j]
    return total / ((height - TAPS + 1) * (width - TAPS + 1))


@_kernel
def block_moments(plane: Array, columns: Array, mean: Array, energy: Array) -> None:
    """Per block: the mean, and the mean squared step to the right and down. The last block takes the remainder."""
    height, width = plane.shape
    rows, across = mean.shape
    for row in range(rows):
        top, bottom = row * BLOCK, height if row == rows - 1 else (row + 1) * BLOCK
        columns[:] = 0
        for i in range(top, bottom):
            below = min(i + 1, height - 1)
            for j in range(width - 1):
                here = F(plane[i, j])
                right, down = F(plane[i, U(j + 1)]) - here, F(plane[below, j]) - here
                columns[0, j] += here
                columns[1, j] += right * right + down * down
            columns[0, width - 1] += plane[i, width - 1]
        for block in range(across):
            total = steps = F(0)
            for j in range(BLOCK):
                total += columns[0, U(block * BLOCK + j)]
                steps += columns[1, U(block * BLOCK + j)]
            count = BLOCK
            if block == across - 1:
                count = width - block * BLOCK
                for j in range(across * BLOCK, width):
                    total += columns[0, j]
                    steps += columns[1, j]
            share = F(1) / F(count * (bottom - top))
            mean[row, block], energy[row, block] = total * share, steps * share / F(2)


@_kernel
def peak_errors(x: Array, y: Array, columns: Array, peak: Array) -> None:
    """Raise `peak` to each block's largest |x - y|."""
    height, width = x.shape
    rows, across = peak.shape
    for row in range(rows):
        columns[:] = 0
        for i in range(row * BLOCK, height if row == rows - 1 else (row + 1) * BLOCK):
            for j in range(width):
                columns[j] = max(columns[j], max(x[i, j], y[i, j]) - min(x[i, j], y[i, j]))
        for j in range(across * BLOCK, width):
            columns[across * BLOCK - 1] = max(columns[across * BLOCK - 1], columns[j])
        for block in range(across):
            largest = columns[U(block * BLOCK)]
            for j in range(BLOCK):
                largest = max(largest, columns[U(block * BLOCK + j)])
            peak[row, block] = max(peak[row, block], F(largest))


@_kernel
def level_errors(x: Array, y: Array, tone: Array) -> None:
    """For each level of y, count the pixels and sum their errors, on a lattice."""
    for i in range(1, x.shape[0], 3):
        for j in range(1, x.shape[1], 3):
            tone[y[i, j], 0] += 1
            tone[y[i, j], 1] += F(x[i, j]) - F(y[i, j])


@_kernel
def displacement(x: Array, y: Array, brighter: float, sums: Array) -> None:
    """Lucas-Kanade's sums per zone, on every third row: error x slope and slope squared, across and then down."""
    height, width = x.shape
    for i in range(1, height - 1, 3):
        for zone in range(ZONES):
            left, right = 1 + zone * (width - 2) // ZONES, 1 + (zone + 1) * (width - 2) // ZONES
            error_across = power_across = error_down = power_down = F(0)
            for offset in range(right - left):
                j = U(left + offset)
                error = F(x[i, j]) - F(y[i, j]) - F(brighter)
                across = (F(y[i, U(left + offset + 1)]) - F(y[i, U(left + offset - 1)])) * F(0.5)
                down = (F(y[i + 1, j]) - F(y[i - 1, j])) * F(0.5)
                error_across += error * across
                power_across += across * across
                error_down += error * down
                power_down += down * down
            row = i * ZONES // height
            sums[0, row, zone] += error_across
            sums[1, row, zone] += power_across
            sums[2, row, zone] += error_down
            sums[3, row, zone] += power_down


@_kernel
def luma_moments(luma: Array, previous: Array) -> tuple[float, float]:
    """(std, mean |change|) of R + G + B. Leaves `luma` in `previous` for the next frame."""
    total = power = change = np.int64(0)
    for i in range(luma.shape[0]):
        for j in range(luma.shape[1]):
            value = np.int64(luma[i, j])
            total += value
            power += value * value
            change += abs(value - np.int64(previous[i, j]))
            previous[i, j] = luma[i, j]
    mean = total / luma.size
    return np.sqrt(max(power / luma.size - mean * mean, 0.0)), float(change / luma.size)


@_kernel
def add_error(x: Array, y: Array, total: Array) -> None:
    for i in range(x.shape[0]):
        for j in range(x.shape[1]):
            total[i, j] += F(x[i, j]) - F(y[i, j])
