"""One pass over the pixels of a frame and its golden, which leaves small maps for the checks to read."""

from dataclasses import dataclass

import numpy as np

from oracle.measure import kernels
from oracle.measure.kernels import PITCH, TAPS, ZONES
from oracle.measure.statistics import BLOCK
from oracle.video import Frame

_WEIGHTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])
_SMALLEST_SIDE = 2 * BLOCK
_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32)


def scale_weights(height: int, width: int) -> np.ndarray:
    """MS-SSIM's weights. Five scales need a short side of 161; a smaller frame gets those that fit, renormalised."""
    side = min(height, width) * zoom(height, width)
    weights = _WEIGHTS[: sum(side > (TAPS - 1) * 2**level for level in range(len(_WEIGHTS)))]
    return weights if len(weights) == len(_WEIGHTS) else weights / weights.sum()


def zoom(height: int, width: int) -> int:
    """How often each pixel is repeated to make a tiny frame as large as the filters."""
    return -(-_SMALLEST_SIDE // min(height, width))


@dataclass(frozen=True)
class Picture:
    blocks: np.ndarray
    """[3, h, w]: Y, Cb and Cr of each block."""
    energy: np.ndarray
    """[h, w]: mean squared step between neighbouring pixels, over R, G and B."""
    rgb_sum: np.ndarray
    """[H, W]: R + G + B. It belongs to the scanner, whose next scan overwrites it."""
    luma: np.ndarray
    """[H, W]: 256 Y. Likewise."""


@dataclass(frozen=True)
class Difference:
    ms_ssim: float
    peak: np.ndarray
    """[h, w]: the largest error of any pixel and channel in each block."""
    tone: np.ndarray
    """[256, 2]: for each level of the golden's green, the samples and the sum of their errors."""
    displacement: np.ndarray
    """[4, ZONES, ZONES]: see `kernels.displacement`."""


class Scanner:
    """Buffers for one frame size, reused because fresh pages cost more than the arithmetic. One thread at a time."""

    def __init__(self, height: int, width: int) -> None:
        self.zoom = zoom(height, width)
        self.weights = scale_weights(height, width)
        height, width = height * self.zoom, width * self.zoom
        self.grid = (height // BLOCK, width // BLOCK)
        sizes = [(-(-height // 2**level), -(-width // 2**level)) for level in range(len(self.weights))]
        self.pyramids = [[np.empty(size, np.uint16) for size in sizes] for _ in range(2)]
        self.rgb_sums, self.lumas = np.empty((2, 2, height, width), np.uint16)
        self.sums, self.peaks = np.empty((2, width), np.float32), np.empty(width, np.uint16)
        self.strip = [_aligned(rows * PITCH) for rows in (2 * TAPS, 4, 1)]

    def scan(self, frame: Frame, golden: Frame | None) -> tuple[list[Picture], Difference | None]:
        """The picture of each frame given and, with a golden, their difference."""
        frames = [self._rows(f) for f in (frame, golden) if f is not None]
        means, energies = np.empty((2, len(frames), 3, *self.grid), np.float32)
        peak, tone = np.zeros(self.grid, np.float32), np.zeros((256, 2), np.float32)
        for rows, rgb_sum, luma in zip(frames, self.rgb_sums, self.lumas, strict=False):
            kernels.lumas(rows, rgb_sum, luma)
        score = 0.0
        for channel in range(3):
            for side, rows in enumerate(frames):
                plane = self.pyramids[side][0]
                kernels.split_channel(rows, channel, plane)
                kernels.block_moments(plane, self.sums, means[side, channel], energies[side, channel])
            if golden is not None:
                kernels.peak_errors(self.pyramids[0][0], self.pyramids[1][0], self.peaks, peak)
                if channel == 1:
                    kernels.level_errors(self.pyramids[0][0], self.pyramids[1][0], tone)
                score += 1.0 if frame is golden else self._channel_score(self.weights)
        pictures = [
            Picture(np.einsum("oc,chw->ohw", _TO_YCBCR, mean), energy.mean(0), rgb_sum, luma)
            for mean, energy, rgb_sum, luma in zip(means, energies, self.rgb_sums, self.lumas, strict=False)
        ]
        if golden is None:
            return pictures, None
        displacement = np.zeros((4, ZONES, ZONES))
        brighter = 256 * float((pictures[0].blocks[0] - pictures[1].blocks[0]).mean())
        kernels.displacement(self.lumas[0], self.lumas[1], brighter, displacement)
        return pictures, Difference(score / 3, peak, tone, displacement / 256**2)

    def similarity(self, frame: Frame, golden: Frame, weights: np.ndarray) -> float:
        """MS-SSIM alone. A single weight gives SSIM."""
        frames, score = (self._rows(frame), self._rows(golden)), 0.0
        for channel in range(3):
            for side, rows in enumerate(frames):
                kernels.split_channel(rows, channel, self.pyramids[side][0])
            score += self._channel_score(weights)
        return score / 3

    def _channel_score(self, weights: np.ndarray) -> float:
        x, y = self.pyramids
        score = 1.0
        for level, weight in enumerate(weights.tolist()):
            if level:
                kernels.halve(x[level - 1], x[level])
                kernels.halve(y[level - 1], y[level])
            term = 1 - kernels.ssim_loss(x[level], y[level], 0.25**level, level == len(weights) - 1, *self.strip)
            score *= max(term, 0.0) ** weight if len(weights) > 1 else term
        return score

    def _rows(self, frame: Frame) -> np.ndarray:
        if self.zoom > 1:
            frame = frame.repeat(self.zoom, 0).repeat(self.zoom, 1)
        if frame.shape != (*self.lumas.shape[1:], 3) or frame.dtype != np.uint8:  # the kernels check no bounds
            raise ValueError(f"Expected a uint8 frame of {self.lumas.shape[1:]}, got {frame.dtype} {frame.shape}.")
        rows = np.ascontiguousarray(frame).reshape(len(frame), -1)
        rows.flags.writeable = False  # so that one compiled signature serves read-only and writable frames
        return rows


def _aligned(floats: int) -> np.ndarray:
    """Zeros that start on a cache line."""
    buffer = np.zeros(floats + 16, np.float32)
    start = -buffer.ctypes.data % 64 // 4
    return buffer[start : start + floats]
