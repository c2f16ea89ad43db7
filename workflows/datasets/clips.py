"""From any video file to the frames that the model sees."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import NDArray

from oracle.video import ANY_TAGS, upright_rgb
from workflows.core.geometry import Geometry
from workflows.datasets.manifests import Dataset, Entry, Skipped, nothing_usable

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


def load_clip(path: Path, geometry: Geometry) -> Frames:
    """The start of the clip as [T, H, W, 3] RGB: at the geometry's rate, upright, resized to cover, centre-cropped."""
    clip = np.empty((geometry.num_frames, geometry.height, geometry.width, 3), np.uint8)
    try:
        # A playlist posing as a clip must not make us fetch anything.
        options = {"protocol_whitelist": "file"}
        with av.open(str(Path(path).absolute()), options=options, **ANY_TAGS) as container:
            streams = [s for s in container.streams.video if not s.disposition & av.stream.Disposition.attached_pic]
            if not streams or streams[0].codec_context is None or streams[0].codec_context.name in TEXT_CODECS:
                raise UnusableClip("it has no video stream that can be decoded")
            stream, previous = streams[0], None
            stream.codec_context.thread_count = 1  # With threads, damage is not reported reliably.
            pixel_aspect = float(stream.sample_aspect_ratio or 1)
            has_times = not (container.format.name in UNTIMED_FORMATS and stream.codec_context.has_b_frames)
            timed = _timed(container.decode(stream), stream, has_times)
            for index, frame in enumerate(resample(timed, geometry)):
                if frame is previous:
                    clip[index] = clip[index - 1]
                    continue
                is_turned = round(frame.rotation / 90) % 2
                clip[index] = _cover(upright_rgb(frame), 1 / pixel_aspect if is_turned else pixel_aspect, geometry)
                if frame.color_trc in HDR_CURVES:
                    clip[index] = _tone_map(clip[index], frame.color_trc, frame.color_primaries)
                previous = frame
    except (av.FFmpegError, OSError) as error:
        kind = UnreadableClip if isinstance(error, OSError | MemoryError) else UnusableClip
        raise kind(_why_undecodable(Path(path), error)) from error
    return clip


def first_usable(dataset: Dataset, geometry: Geometry) -> Entry:
    """The first entry whose clip loads, or a refusal that says why none does."""
    skipped = []
    for entry in dataset.entries:
        try:
            load_clip(entry.path, geometry)
        except UnusableClip as error:
            skipped.append(Skipped(entry.id, str(error)))
        else:
            return entry
    raise nothing_usable(dataset.root, skipped + dataset.skipped, way_out(geometry))


def way_out(geometry: Geometry) -> str:
    seconds = geometry.num_frames / geometry.fps
    return f"Use clips that decode and last at least {seconds:.2f} s, or train on fewer frames."


def resample(timed: Iterable[tuple[float, float, T]], geometry: Geometry) -> Iterator[T]:
    """From (start, duration, frame), the frame nearest each tick of the geometry's rate. Reads no more than it must."""
    period = 1 / geometry.fps
    ticks = (index * period for index in range(geometry.num_frames))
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
                raise UnusableClip(
                    f"too short: its {decoded} frames ({current[0] + current[1]:.2f} s) give {index} "
                    f"at {geometry.fps:g} fps, and {geometry.num_frames} are needed"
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


def _cover(image: Frames, pixel_aspect: float, geometry: Geometry) -> Frames:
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


def _why_undecodable(path: Path, error: av.FFmpegError | OSError) -> str:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as read_error:
        return f"the file cannot be read: {read_error.strerror}"
    if not head:
        return "the file is empty"
    if head.startswith(b"version ") and b"git-lfs" in head:
        return "it is a Git LFS pointer, not the clip: run `git lfs pull`"
    return f"it does not decode: {error.strerror}"
