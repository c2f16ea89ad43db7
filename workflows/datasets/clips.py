"""From any video file to the frames that the model sees."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray
from PIL import Image, ImageOps, ImageSequence

from oracle.media.stills import frame_files, rgb
from oracle.video import ANY_TAGS, upright_rgb
from workflows.core.geometry import Geometry
from workflows.datasets.archives import readable_source
from workflows.datasets.paths import names_image

T = TypeVar("T")
Frames = NDArray[np.uint8]

# Matroska and FLV round their timestamps to milliseconds.
TIMESTAMP_ROUNDING = 0.0015
# These store no presentation times, so a stream with B-frames gets them out of order.
UNTIMED_FORMATS = ("avi",)
# FFmpeg plays a text file as a video of its letters.
TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")
HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

# Each takes seconds to build its tables, so they outlive the clip.
_tone_mappers: dict[tuple[int, int], VideoReformatter] = defaultdict(VideoReformatter)
_tone_mapping = threading.Lock()


class UnusableClip(Exception):
    """Its text is the reason, as the account gives it."""


class UnreadableClip(UnusableClip):
    """The system failed, not the file's bytes: another try may succeed."""


class TooShort(UnusableClip):
    def __init__(self, reason: str, frames: int = 0) -> None:
        super().__init__(reason)
        self.frames = frames


@dataclass
class Footage:
    """An open clip, at its size as shown."""

    width: float
    height: float
    seconds: float | None
    """As its header says."""
    is_still: bool
    timed: Iterator[tuple[float, float, Any]]
    """(start, duration, frame), for `resample`."""
    convert: Callable[[Any, Geometry], Frames]

    def frames(self, geometry: Geometry, count: int) -> Iterator[Callable[[], Frames]]:
        """One for each tick of the geometry's rate. It is upright, resized to cover and centre-cropped when called."""
        previous, render = None, None
        for frame in resample(self.timed, geometry, count):
            if render is None or frame is not previous:
                previous, render = frame, cache(partial(self.convert, frame, geometry))
            yield render


@contextmanager
def open_footage(path: Path, fps: float) -> Iterator[Footage]:
    """`fps` is the rate of a folder of frames, which has none of its own."""
    path = Path(path)
    try:
        with _pictures(path, fps) if path.is_dir() or names_image(path.name) else _video(path) as footage:
            yield footage
    except (av.FFmpegError, OSError, Image.DecompressionBombError) as error:
        is_systems = isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno is not None)
        raise (UnreadableClip if is_systems else UnusableClip)(_why_undecodable(path, error)) from error


def load_clip(path: Path, geometry: Geometry, start: int = 0) -> Frames:
    """[T, H, W, 3] RGB, from the tick `start` on."""
    clip = np.empty((geometry.num_frames, geometry.height, geometry.width, 3), np.uint8)
    with open_footage(path, geometry.fps) as footage:
        for index, render in enumerate(islice(footage.frames(geometry, start + geometry.num_frames), start, None)):
            clip[index] = render()
    return clip


@contextmanager
def _video(path: Path) -> Iterator[Footage]:
    # A playlist posing as a clip must not make us fetch anything.
    with av.open(readable_source(path), "r", options={"protocol_whitelist": "file"}, **ANY_TAGS) as container:
        streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
        if not streams or streams[0].codec_context is None or streams[0].codec_context.name in TEXT_CODECS:
            raise UnusableClip("it has no video stream that can be decoded")
        stream = streams[0]
        stream.codec_context.thread_count = 1  # With threads, damage is not reported reliably.
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        has_times = not (container.format.name in UNTIMED_FORMATS and stream.codec_context.has_b_frames)
        timed = _timed(container.decode(stream), stream, has_times)
        if (first := next(timed, None)) is None:
            raise UnusableClip("it has no frames")

        def convert(frame: av.VideoFrame, geometry: Geometry) -> Frames:
            image = cover(upright_rgb(frame), 1 / pixel_aspect if _is_turned(frame) else pixel_aspect, geometry)
            is_hdr = frame.color_trc in HDR_CURVES
            return _tone_map(np.ascontiguousarray(image), frame.color_trc, frame.color_primaries) if is_hdr else image

        size = first[2].width * pixel_aspect, float(first[2].height)
        width, height = size[::-1] if _is_turned(first[2]) else size
        seconds = float(stream.duration * stream.time_base) if stream.duration and stream.time_base else None
        seconds = seconds or (container.duration or 0) / av.time_base or None
        yield Footage(width, height, seconds, False, chain([first], timed), convert)


def _is_turned(frame: av.VideoFrame) -> bool:
    return bool(round(frame.rotation / 90) % 2)


@contextmanager
def _pictures(path: Path, fps: float) -> Iterator[Footage]:
    """A still, one of Pillow's animations, or a folder of frames."""

    def upright(source: Any) -> Frames:
        try:
            if isinstance(source, Image.Image):
                return rgb(ImageOps.exif_transpose(source))
            with Image.open(source) as image:
                return upright(image)
        except (ValueError, EOFError, SyntaxError) as error:
            raise UnusableClip(f"it does not decode: {error}") from None

    def animation(image: Image.Image) -> Iterator[tuple[float, float, Any]]:
        start = 0.0
        for frame in ImageSequence.Iterator(image):
            copy = frame.copy()
            duration = frame.info.get("duration", 0) / 1000 or 1 / fps
            yield start, duration, copy
            start += duration

    files = frame_files(path) if path.is_dir() else []
    with Image.open(files[0] if files else readable_source(path)) as image:
        height, width, _ = upright(image).shape
        timed = ((index / fps, 1 / fps, file) for index, file in enumerate(files)) if files else animation(image)
        is_still = (len(files) or getattr(image, "n_frames", 1)) == 1 or (not files and image.format == "MPO")
        yield Footage(width, height, len(files) / fps or None, is_still, timed, lambda x, to: cover(upright(x), 1, to))


def resample(timed: Iterable[tuple[float, float, T]], geometry: Geometry, count: int = 0) -> Iterator[T]:
    """From (start, duration, frame), the frame nearest each tick of the geometry's rate. Reads no more than it must."""
    period = 1 / geometry.fps
    ticks = (index * period for index in range(count or geometry.num_frames))
    source = iter(timed)
    current = next(source, None)
    if current is None:
        raise UnusableClip("it has no frames")
    upcoming, decoded = None, 1
    for index, tick in enumerate(ticks):
        while tick > current[0] + TIMESTAMP_ROUNDING:
            if upcoming is None:
                upcoming = next(source, None)
                decoded += upcoming is not None
            if upcoming is None:
                if tick < current[0] + current[1] - TIMESTAMP_ROUNDING:
                    break
                raise TooShort(
                    f"too short: its {decoded} frames ({current[0] + current[1]:.2f} s) give {index} "
                    f"at {geometry.fps:g} fps, and {geometry.num_frames} are needed",
                    index,
                )
            # A frame that is held for long, as in a screen recording, stays until its successor is due. Ties go back.
            reach = min(upcoming[0] - current[0], period) / 2
            if upcoming[0] > tick + reach - min(TIMESTAMP_ROUNDING, reach / 2):
                break
            current, upcoming = upcoming, None
        yield current[2]


def _timed(
    frames: Iterator[av.VideoFrame], stream: VideoStream, has_times: bool
) -> Iterator[tuple[float, float, av.VideoFrame]]:
    """Each frame's start, counted from the first, and duration. A missing or backward time follows the one before."""
    nominal = 1 / float(stream.guessed_rate or stream.average_rate or 25)
    origin, start, duration = None, None, nominal
    for index, frame in enumerate(frames):
        if frame.is_corrupt:
            raise UnusableClip(f"frame {index} is damaged")
        expected = 0.0 if start is None else start + duration
        if not has_times or frame.pts is None or frame.time_base is None:
            start, duration = expected, nominal
        else:
            stamp = float(frame.pts * frame.time_base)
            if origin is None or (start is not None and stamp - origin <= start):
                origin = stamp - expected
            start, duration = stamp - origin, float(frame.duration * frame.time_base) or nominal
        yield start, duration, frame


def cover(image: Frames, pixel_aspect: float, geometry: Geometry) -> Frames:
    height, width = image.shape[0], image.shape[1] * pixel_aspect
    scale = max(geometry.height / height, geometry.width / width)
    size = [max(geometry.height, round(height * scale)), max(geometry.width, round(width * scale))]
    if list(image.shape[:2]) != size:
        # Imported here because it takes seconds, and checking a dataset often needs no resizing.
        import torch
        from torchvision.transforms.v2.functional import resize

        channels_first = torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1)
        image = resize(channels_first, size, antialias=True).permute(1, 2, 0).numpy()
    top, left = (size[0] - geometry.height) // 2, (size[1] - geometry.width) // 2
    return image[top : top + geometry.height, left : left + geometry.width]


def _tone_map(image: Frames, curve: int, primaries: int) -> Frames:
    """HDR, which phones record by default, looks washed out until it is mapped to BT.709."""
    frame = av.VideoFrame.from_ndarray(image, format="rgb24")
    frame.color_trc, frame.color_primaries = curve, primaries
    with _tone_mapping:
        mapped = _tone_mappers[curve, primaries].reformat(
            frame, format="bgr24", dst_color_trc=ColorTrc.BT709, dst_color_primaries=ColorPrimaries.BT709, threads=1
        )
        return np.asarray(mapped.to_ndarray()[..., ::-1], np.uint8)


def _why_undecodable(path: Path, error: Exception) -> str:
    cause = getattr(error, "strerror", None) or type(error).__name__
    if path.is_dir():
        return f"one of its frames does not decode: {error}"
    try:
        source = readable_source(path)
        with open(source, "rb") if isinstance(source, str) else source as file:
            head = file.read(64)
    except OSError as read_error:
        return f"the file cannot be read: {read_error.strerror}"
    if not head:
        return "the file is empty"
    if head.startswith(b"version ") and b"git-lfs" in head:
        return "it is a Git LFS pointer, not the clip: run `git lfs pull`"
    return f"it does not decode: {cause}"
