"""Known-bad clips, made from a golden one frame at a time. Calibration uses them to prove a gate, never to set it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator as Rng
from PIL import Image, ImageFilter

from oracle.video import Frame

Frames = Sequence[Frame]
Maker = Callable[[Frames, float, Rng], Iterable[Frame]]

_BT601 = np.array([[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]])
_BT709 = np.array([[0.2126, 0.7152, 0.0722], [-0.114572, -0.385428, 0.5], [0.5, -0.454153, -0.045847]])
_LEVELS = np.arange(256.0)


@dataclass(frozen=True)
class Defect:
    name: str
    make: Maker
    strength: float = 0.0

    def clip(self, golden: Frames, seed: int = 0, scale: float = 1.0) -> Iterator[Frame]:
        return iter(self.make(golden, self.strength * scale, np.random.default_rng(seed)))


def add(frame: Frame, offset: np.ndarray | int) -> Frame:
    return np.clip(frame.astype(np.int16) + offset, 0, 255).astype(np.uint8)


def curve(frames: Iterable[Frame], levels: np.ndarray) -> Iterator[Frame]:
    """Map every level through a table of 256, or one for each channel."""
    table = np.broadcast_to(np.clip(np.rint(levels), 0, 255), (3, 256)).astype(int).ravel().tolist()
    return (np.asarray(Image.fromarray(frame).point(table)) for frame in frames)


def mix(frames: Iterable[Frame], matrix: np.ndarray) -> Iterator[Frame]:
    rows = tuple(np.pad(matrix, ((0, 0), (0, 1))).ravel().tolist())
    return (np.asarray(Image.fromarray(frame).convert("RGB", rows)) for frame in frames)


def chroma(frames: Iterable[Frame], gain: complex) -> Iterator[Frame]:
    """Multiply Cb + i Cr by `gain`, leaving luma alone."""
    turn = np.array([[1, 0, 0], [0, gain.real, -gain.imag], [0, gain.imag, gain.real]])
    return mix(frames, np.linalg.inv(_BT601) @ turn @ _BT601)


def noisy(frames: Iterable[Frame], sigma: float, rng: Rng, grey: bool = False) -> Iterator[Frame]:
    bank = None  # drawing fresh normals for every frame would cost more than judging it
    for frame in frames:
        if bank is None:
            repeats = 3 if grey else 1
            normals = rng.standard_normal(2 * frame.size // repeats, np.float32)
            bank = np.rint(sigma * normals).astype(np.int16).repeat(repeats)
        start = 3 * int(rng.integers(frame.size // 3))
        yield add(frame, bank[start : start + frame.size].reshape(frame.shape))


def filtered(frames: Iterable[Frame], effect: ImageFilter.Filter) -> Iterator[Frame]:
    return (np.asarray(Image.fromarray(frame).filter(effect)) for frame in frames)


def retimed(golden: Frames, source: Callable[[int], int]) -> Iterator[Frame]:
    return (golden[min(max(source(t), 0), len(golden) - 1)] for t in range(len(golden)))


def somewhen(golden: Frames, rng: Rng) -> int:
    return int(rng.integers(len(golden) // 4, len(golden) // 2 + 1))


def somewhere(golden: Frames, share: float, rng: Rng) -> tuple[slice, slice]:
    """A square in the middle half of the picture, its side a `share` of the short side."""
    height, width = golden[0].shape[:2]
    side = max(1, round(share * min(height, width)))
    top, left = (max(0, int(rng.uniform(0.25, 0.75) * length) - side // 2) for length in (height, width))
    return slice(top, top + side), slice(left, left + side)


def pasted(frame: Frame, area: tuple[slice, slice], content: np.ndarray | int) -> Frame:
    frame = frame.copy()
    frame[area] = content
    return frame


def _during(golden: Frames, start: int, length: float, change: Callable[[Frame], Frame]) -> Iterator[Frame]:
    return (change(frame) if start <= t < start + length else frame for t, frame in enumerate(golden))


def _overlaid(golden: Frames, pattern: Callable[[np.ndarray, np.ndarray], np.ndarray]) -> Iterator[Frame]:
    offset = np.rint(pattern(*np.indices(golden[0].shape[:2]))).astype(np.int16)[..., None].repeat(3, 2)
    return (add(frame, offset) for frame in golden)


def _solid(golden: Frames, _: float, rng: Rng) -> Iterable[Frame]:
    mean = np.mean([frame[::4, ::4].mean((0, 1)) for frame in golden], 0)
    return [np.full(golden[0].shape, mean, np.uint8)] * len(golden)


def _garbage_frame(golden: Frames, _: float, rng: Rng) -> Iterator[Frame]:
    return _during(golden, somewhen(golden, rng), 1, lambda frame: rng.integers(0, 256, frame.shape, np.uint8))


def _frozen_tail(golden: Frames, share: float, rng: Rng) -> Iterator[Frame]:
    last = len(golden) - 1 - max(1, round(share * len(golden)))
    return noisy(retimed(golden, lambda t: min(t, last)), 1, rng)


def _repeated_frame(golden: Frames, _: float, rng: Rng) -> Iterator[Frame]:
    at = somewhen(golden, rng) + 1
    return noisy(retimed(golden, lambda t: t - (t == at)), 1, rng)


def _swapped_frames(golden: Frames, _: float, rng: Rng) -> Iterator[Frame]:
    at = somewhen(golden, rng)
    return retimed(golden, lambda t: t + (t == at) - (t == at + 1))


def _ghosting(golden: Frames, share: float, rng: Rng) -> Iterator[Frame]:
    for frame, older in zip(golden, retimed(golden, lambda t: t - 3), strict=True):
        yield np.asarray(Image.blend(Image.fromarray(frame), Image.fromarray(older), share))


def _seams(golden: Frames, levels: float, rng: Rng) -> Iterator[Frame]:
    step = max(2, min(golden[0].shape[:2]) // 2)
    return _overlaid(golden, lambda y, x: -levels * (((x + 1) % step < 2) | ((y + 1) % step < 2)))


def _tile_offsets(golden: Frames, levels: float, rng: Rng) -> Iterator[Frame]:
    height, width = golden[0].shape[:2]
    offsets = rng.permutation(np.linspace(-levels, levels, 6)).reshape(2, 3)
    return _overlaid(golden, lambda y, x: offsets[y * 2 // height, x * 3 // width])


def _dead_corner(golden: Frames, share: float, rng: Rng) -> Iterator[Frame]:
    side = max(1, round(share * min(golden[0].shape[:2])))
    return (pasted(frame, (slice(-side, None), slice(-side, None)), 0) for frame in golden)


def _frozen_patch(golden: Frames, share: float, rng: Rng) -> Iterator[Frame]:
    area = somewhere(golden, share, rng)
    first = golden[0][area]
    return (pasted(frame, area, first) for frame in golden)


def _blotch(golden: Frames, share: float, rng: Rng) -> Iterator[Frame]:
    area = somewhere(golden, share, rng)
    return _during(golden, somewhen(golden, rng), 1, lambda frame: pasted(frame, area, frame[area] ^ 128))


def _displaced(golden: Frames, pixels: float, rng: Rng) -> Iterator[Frame]:
    return (np.pad(frame, ((0, 0), (round(pixels), 0), (0, 0)), "edge")[:, : frame.shape[1]] for frame in golden)


def _low_resolution(golden: Frames, factor: float, rng: Rng) -> Iterator[Frame]:
    for image in map(Image.fromarray, golden):
        yield np.asarray(image.reduce(round(factor)).resize(image.size, Image.Resampling.NEAREST))


CORE = (
    Defect("solid", _solid),
    Defect("frozen", lambda g, s, rng: [g[0]] * len(g)),
    Defect("cut", lambda g, s, rng: (g[t] for t in range(max(1, int(len(g) * s)))), 0.5),
)
LIBRARY = (
    *CORE,
    Defect("black frame", lambda g, s, rng: _during(g, somewhen(g, rng), 1, np.zeros_like)),
    Defect("garbage frame", _garbage_frame),
    Defect("foreign frames", lambda g, s, rng: _during(g, somewhen(g, rng), s, lambda f: f[::-1, ::-1]), 3),
    Defect("frozen tail", _frozen_tail, 0.2),
    Defect("repeated frame", _repeated_frame),
    Defect("swapped frames", _swapped_frames),
    Defect("shift in time", lambda g, s, rng: retimed(g, lambda t: t + int(s)), 2),
    Defect("half speed", lambda g, s, rng: noisy(retimed(g, lambda t: int(t * s)), 1, rng), 0.5),
    Defect("reversed", lambda g, s, rng: retimed(g, lambda t: len(g) - 1 - t)),
    Defect("ghosting", _ghosting, 0.4),
    Defect("flicker", lambda g, s, rng: (add(f, round(s) * (-1) ** t) for t, f in enumerate(g)), 3),
    Defect("red and blue swapped", lambda g, s, rng: mix(g, np.eye(3)[::-1])),
    Defect("grey", lambda g, s, rng: chroma(g, 0)),
    Defect("oversaturated", lambda g, s, rng: chroma(g, 1 + s), 0.3),
    Defect("range squeezed", lambda g, s, rng: curve(g, s + _LEVELS * (1 - s / 113)), 16),
    Defect("range expanded", lambda g, s, rng: curve(g, (_LEVELS - s) / (1 - s / 113)), 16),
    Defect("brighter", lambda g, s, rng: curve(g, _LEVELS + s), 8),
    Defect("gamma", lambda g, s, rng: curve(g, 255 * (_LEVELS / 255) ** (1 + s)), 0.15),
    Defect("colour cast", lambda g, s, rng: curve(g, _LEVELS + np.array([[s], [0], [-s]])), 5),
    Defect("BT.601 read as BT.709", lambda g, s, rng: mix(g, np.linalg.inv(_BT709) @ _BT601)),
    Defect("seams", _seams, 8),
    Defect("tile offsets", _tile_offsets, 5),
    Defect("dead corner", _dead_corner, 0.08),
    Defect("frozen patch", _frozen_patch, 0.2),
    Defect("blotch in one frame", _blotch, 0.06),
    Defect("displaced", _displaced, 2),
    Defect("mirrored", lambda g, s, rng: (f[:, ::-1] for f in g)),
    Defect("blur", lambda g, s, rng: filtered(g, ImageFilter.GaussianBlur(s)), 1.5),
    Defect("oversharpened", lambda g, s, rng: filtered(g, ImageFilter.UnsharpMask(2, int(s), 0)), 120),
    Defect("noise", noisy, 6),
    Defect("checkerboard", lambda g, s, rng: _overlaid(g, lambda y, x: s * (-1) ** (x // 2 + y // 2)), 3),
    Defect("banding", lambda g, s, rng: curve(g, (_LEVELS // s + 0.5) * s), 16),
    Defect("low resolution", _low_resolution, 4),
)
