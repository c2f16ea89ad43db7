"""Clips that FFmpeg does not read: arrays and tensors, folders of frames, and Pillow's animations."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oracle.errors import OracleError, UndecodableVideo

FRAME_SUFFIXES = frozenset([".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".ppm"])
_LAYOUTS = "[T, H, W, 3], [T, 3, H, W] or [3, T, H, W]"


class Array:
    """Frames in memory, as [T, H, W, 3]."""

    name = "an array"

    def __init__(self, given: Any) -> None:
        try:
            frames = np.stack([*map(_numpy, given)]) if isinstance(given, list | tuple) else _numpy(given)
        except ValueError:
            raise OracleError("A list of frames needs at least one, and all of one size.") from None
        if frames.ndim == 5 and len(frames) == 1:
            frames = frames[0]
        channels = [axis for axis in (3, 1, 0) if frames.ndim == 4 and frames.size and frames.shape[axis] == 3]
        if not channels or channels == [1, 0]:
            raise OracleError(f"A clip is a path, or frames as {_LAYOUTS}; the shape {list(frames.shape)} is unclear.")
        if frames.dtype != np.uint8 and frames.dtype.kind != "f":
            raise OracleError(f"Frames must be uint8, or float in 0..1; these are {frames.dtype}.")
        # A decoder overshoots a little. More than this is another range, which clamping would hide.
        if frames.dtype.kind == "f" and (-np.inf < frames.min() < -0.5 or 2 < frames.max() < np.inf):
            raise OracleError(
                f"Float frames must lie in 0..1; these run from {frames.min():.3g} to {frames.max():.3g}."
            )
        self.frames = np.moveaxis(frames, channels[0], 3)

    def __str__(self) -> str:
        return self.name


Source = Path | Array


def as_source(given: Any) -> Source:
    if isinstance(given, str | os.PathLike):
        return Path(given)
    return given if isinstance(given, Array) else Array(given)


def is_file(source: Source) -> bool:
    return isinstance(source, Path) and source.is_file()


def frame_files(folder: Path) -> list[Path]:
    """In the order of the numbers in their names, padded or not."""

    def order(path: Path) -> list[Any]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", path.name.casefold()))]

    visible = (path for path in folder.iterdir() if not path.name.startswith("."))
    return sorted((path for path in visible if path.suffix.lower() in FRAME_SUFFIXES), key=order)


def quantise(pixels: np.ndarray, index: int) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return np.ascontiguousarray(pixels)
    if not np.isfinite(pixels).all():
        raise ValueError(f"Frame {index} holds NaN or infinity, so the model that made it has diverged.")
    return np.rint(np.clip(pixels.astype(np.float32), 0, 1) * 255).astype(np.uint8, order="C")


@dataclass(frozen=True)
class Stills:
    count: int
    size: tuple[int, int]
    frame: Callable[[int], np.ndarray]
    milliseconds: Callable[[int], float] = lambda _: 0.0


@contextmanager
def open_stills(source: Source) -> Iterator[Stills | None]:
    """None for what is FFmpeg's to read."""
    if not (isinstance(source, Array) or source.is_dir() or _is_pillows(source)):
        yield None
        return
    from PIL import Image

    try:
        if isinstance(source, Array):
            frames = source.frames
            yield Stills(len(frames), (frames.shape[2], frames.shape[1]), lambda i: quantise(frames[i], i))
        elif source.is_dir():
            if not (files := frame_files(source)):
                raise OracleError(f"{source} is a folder that holds no frames, such as 0001.png. Check the path.")
            with Image.open(files[0]) as first:
                yield Stills(len(files), first.size, lambda i: rgb(Image.open(files[i])))
        else:
            with Image.open(source) as image:

                def at(index: int) -> Any:
                    image.seek(index)
                    image.load()
                    return image

                count = getattr(image, "n_frames", 1)
                yield Stills(count, image.size, lambda i: rgb(at(i)), lambda i: at(i).info.get("duration", 0))
    except Image.DecompressionBombError as error:
        raise OracleError(f"{source} is past the size limit: {error}") from None
    except PermissionError as error:
        raise OracleError(f"{error.filename} cannot be read: {error.strerror}.") from None
    except (OSError, ValueError, EOFError, SyntaxError) as error:
        raise UndecodableVideo(f"{source} is corrupt: {error}") from None


def _is_pillows(path: Path) -> bool:
    """WebP, AVIF or TIFF."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        head = file.read(12)
    return head[8:] in (b"WEBP", b"avif", b"avis") or head[:4] in (b"II*\0", b"MM\0*")


def rgb(image: Any) -> np.ndarray:
    """Pillow's `convert` would clip a deep grey picture, and not scale it."""
    if image.mode not in ("I", "F") and not image.mode.startswith("I;16"):
        return np.asarray(image.convert("RGB"))
    grey = np.asarray(image)
    if image.mode == "F":
        if not -0.5 < grey.min() <= grey.max() < 2:
            raise ValueError(f"its floats must lie in 0..1, and run from {grey.min():.3g} to {grey.max():.3g}")
        grey = quantise(grey, 0)
    elif image.mode == "I" and image.format != "PPM":  # Pillow scales a deep PPM to 16 bits.
        raise ValueError("it holds 32-bit whole numbers, whose range is unknown. Save it with 8 or 16 bits")
    else:
        grey = (grey >> 8).astype(np.uint8)
    return grey[..., None].repeat(3, axis=2)


def _numpy(given: Any) -> np.ndarray:
    if hasattr(given, "detach"):  # a torch tensor, on any device
        return (given.detach().float() if given.is_floating_point() else given).cpu().numpy()
    return rgb(given) if hasattr(given, "convert") else np.asarray(given)
