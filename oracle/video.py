"""Reading and writing video as upright 8-bit RGB."""

import io
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from av.video.stream import VideoStream
from numpy.typing import ArrayLike, NDArray

from oracle.errors import OracleError, UndecodableVideo
from oracle.files import StrPath, atomic_path
from oracle.media.containers import is_cut
from oracle.media.stills import Source, Stills, as_source, open_stills, quantise

Frame = NDArray[np.uint8]

MAX_SIDE = 8192
MAX_PIXELS = 8192 * 4320
MAX_FRAMES = 20_000

# With these, FFmpeg would render a text file as video, or follow a playlist to other files.
_NOT_VIDEO = {"tty", "bin", "xbin", "adf", "idf", "svg_pipe", "concat", "hls", "dash", "webm_dash_manifest", "imf"}
_NOT_VIDEO |= {"sdp", "rtp", "image2", "vobsub", "mlv", "avisynth", "vapoursynth"}
_OPTIONS = {"format_whitelist": ",".join(sorted(av.formats_available - _NOT_VIDEO)), "protocol_whitelist": "none"}
# Files in which people keep frames, and that must not be taken for a broken video.
_OTHER_FORMATS = {b"\x93NUMPY": "a NumPy file", b"PK\x03\x04": "a zip, .npz or .pt file", b"\x89HDF": "an HDF5 file"}
_BT709 = 1
# PyAV 18 fails on a tag that is not UTF-8 unless it is told this. PyAV 19 does not, and has no such argument.
ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}


@dataclass(frozen=True)
class Geometry:
    frames: int
    width: int
    height: int
    fps: float | None
    """Mean rate by the timestamps; None for a single frame."""
    fps_tolerance: float = 0.0
    """How far the container's clock may have rounded `fps`."""
    variable_rate: bool = False

    def __str__(self) -> str:
        rate = f" at {self.fps:.5g} fps" if self.fps else ""
        frames = "1 frame" if self.frames == 1 else f"{self.frames} frames"
        return f"{frames} of {self.width}x{self.height}{rate}"


def probe(clip: StrPath | Source) -> Geometry:
    """The geometry, from the packets and the first frame. Refuses a video past the size or length limit."""
    path = as_source(clip)
    with open_stills(path) as stills:
        if stills:
            return _stills_geometry(path, stills)
    with _open(path) as (container, stream):
        _refuse_oversize(path, stream.codec_context.width, stream.codec_context.height)
        first, count, stamps = None, 0, []
        for packet in container.demux(stream):
            if first is None:
                first = next(iter(packet.decode()), None)
            if packet.size and not packet.is_discard:
                count += 1
                stamps.append(packet.pts if packet.pts is not None else packet.dts)
            _refuse_overlong(path, max(count, stream.frames))
        if first is None:
            raise UndecodableVideo(f"{path} holds no frame that decodes.")
        _refuse_oversize(path, first.width, first.height)
        transposed = _orientation(first)[0]
        width, height = (first.height, first.width) if transposed else (first.width, first.height)
        return Geometry(count, width, height, *_rate([s for s in stamps if s is not None], stream))


def iter_frames(clip: StrPath | Source) -> Generator[Frame, None, None]:
    """Yield each frame as uint8 [H, W, 3]. Raises `UndecodableVideo` at the first damaged one."""
    path = as_source(clip)
    with open_stills(path) as stills:
        if stills:
            for index in range(stills.count):
                rgb = stills.frame(index)
                height, width, _ = rgb.shape
                if (width, height) != stills.size:
                    raise UndecodableVideo(f"{path} changes size to {width}x{height} at frame {index}.")
                yield rgb
            return
    with _open(path) as (container, stream):
        reformatter = VideoReformatter()
        for index, frame in enumerate(container.decode(stream)):
            if index == 0:
                size, orientation = (frame.width, frame.height), _orientation(frame)
            if frame.is_corrupt:
                raise UndecodableVideo(f"{path} is corrupt at frame {index}.")
            if (frame.width, frame.height) != size:
                raise UndecodableVideo(f"{path} changes size to {frame.width}x{frame.height} at frame {index}.")
            yield _turn(to_rgb(frame, reformatter), orientation)


def read_video(path: StrPath | Source) -> Frame:
    """All frames, as uint8 [T, H, W, 3]."""
    probe(path)
    return np.stack(list(iter_frames(path)))


def upright_rgb(frame: av.VideoFrame) -> Frame:
    """uint8 [H, W, 3], turned as a player would show it and converted by its colour tags (BT.601 if it has none)."""
    return _turn(to_rgb(frame, VideoReformatter()), _orientation(frame))


def to_rgb(frame: av.VideoFrame, reformatter: VideoReformatter) -> Frame:
    return np.asarray(reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray(), np.uint8)


def write_video(path: StrPath, frames: ArrayLike, fps: float | Fraction, *, crf: int = 10) -> None:
    """Write [T, H, W, 3], uint8 or float in 0..1 (clamped), as BT.709 H.264. The bytes do not depend on the machine."""
    video = np.asarray(frames)
    if video.ndim != 4 or video.shape[-1] != 3 or not video.size:
        raise ValueError(f"Frames must have the shape [T, H, W, 3] and not be empty; these are {list(video.shape)}.")
    if video.dtype != np.uint8 and video.dtype.kind != "f":
        raise ValueError(f"Frames must be uint8, or float in 0..1; these are {video.dtype}.")
    if not 0 < fps < float("inf"):
        raise ValueError(f"fps must be positive; it is {fps}.")
    height, width = video.shape[1:3]
    with atomic_path(path) as temporary, av.open(f"file:{temporary}", "w", "mp4", {"movflags": "+faststart"}) as output:
        options = {"crf": str(crf), "preset": "fast", "x264-params": "cpu-independent=1"}
        stream = output.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        stream.width, stream.height = width, height
        stream.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
        codec = stream.codec_context
        codec.thread_count = 1
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = ColorRange.MPEG
        reformatter = VideoReformatter()
        for index, pixels in enumerate(video):
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(quantise(pixels, index), format="rgb24"),
                format=stream.pix_fmt,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT,
                threads=1,
            )
            frame.pts = index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())


def _stills_geometry(source: Source, stills: Stills) -> Geometry:
    _refuse_oversize(source, *stills.size)
    _refuse_overlong(source, stills.count)
    shown = [stills.milliseconds(index) for index in range(stills.count)]
    if stills.count == 1 or not any(shown):
        return Geometry(stills.count, *stills.size, None)
    fps = 1000 * stills.count / sum(shown)
    # Each frame's time is rounded to a millisecond, and that adds up.
    return Geometry(stills.count, *stills.size, fps, fps**2 / 1000, max(shown) - min(shown) > 1)


@contextmanager
def _open(path: Any) -> Iterator[tuple[InputContainer, VideoStream]]:
    if not Path(path).is_file():
        raise OracleError(f"{path} {'is not a file' if Path(path).exists() else 'does not exist'}. Check the path.")
    try:
        # By descriptor, so that FFmpeg never sees the name and cannot read a protocol or a format into it.
        file = io.FileIO(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)))
    except OSError as error:
        raise OracleError(f"{path} cannot be read: {error.strerror}.") from None
    with file:
        head = file.read(64)
        if not head:
            raise UndecodableVideo(f"{path} is empty.")
        if head.startswith(b"version https://git-lfs"):
            raise UndecodableVideo(f"{path} is a Git LFS pointer, not a video. Run `git lfs pull`.")
        for magic, kind in _OTHER_FORMATS.items():
            if head.startswith(magic):
                raise OracleError(f"{path} is {kind}, which the oracle does not read. Give its frames to oracle.check.")
        if is_cut(file):
            raise UndecodableVideo(f"{path} is cut short: it ends before its container says it does.")
        file.seek(0)
        try:
            with av.open(file, "r", container_options=dict(_OPTIONS), **ANY_TAGS) as container:
                streams = [
                    s for s in container.streams.video if av.stream.Disposition.attached_pic not in s.disposition
                ]
                if not streams:
                    raise UndecodableVideo(f"{path} holds no video stream.")
                if streams[0].codec_context is None:
                    raise OracleError(f"This FFmpeg has no decoder for the video in {path}. Convert it to H.264.")
                streams[0].codec_context.thread_count = 1  # with frame threads, damage is not reported reliably
                yield container, streams[0]
        except (av.FFmpegError, OSError) as error:
            raise UndecodableVideo(f"{path} is corrupt or is not a video (FFmpeg: {error.strerror}).") from None


def _refuse_overlong(path: Source, frames: int) -> None:
    if frames > MAX_FRAMES:
        raise OracleError(f"{path} has more than {MAX_FRAMES:,} frames, the limit. Judge a shorter excerpt.")


def _refuse_oversize(path: Source, width: int, height: int) -> None:
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise OracleError(
            f"{path} is {width}x{height}; the limit is {MAX_SIDE} a side and the area of 8192x4320. Scale it down."
        )


def _rate(stamps: list[int], stream: VideoStream) -> tuple[float | None, float, bool]:
    """(mean rate, its uncertainty, whether the rate varies)."""
    steps = np.diff(sorted(stamps))
    if not steps.sum() or not stream.time_base:
        return None, 0.0, False
    fps = float(len(steps) / (int(steps.sum()) * stream.time_base))
    # Matroska counts milliseconds and GIF centiseconds. A clock that ticks once a frame rounds nothing.
    rounding = int(steps.min() > 1)
    variable = bool(np.ptp(steps) > rounding)
    tolerance = fps * float(steps.mean() / 2 if variable else rounding) / int(steps.sum())
    nominal = float(stream.average_rate or 0)
    return (nominal if abs(nominal - fps) <= tolerance and not variable else fps), tolerance, variable


def _orientation(frame: av.VideoFrame) -> tuple[bool, int, int]:
    """(transpose, row step, column step) from the display matrix, which can mirror as well as turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    transposed = abs(b) > abs(a)
    rows, columns = (b, c) if transposed else (d, a)
    return transposed, -1 if rows < 0 else 1, -1 if columns < 0 else 1


def _turn(rgb: Frame, orientation: tuple[bool, int, int]) -> Frame:
    transposed, rows, columns = orientation
    return np.ascontiguousarray((rgb.swapaxes(0, 1) if transposed else rgb)[::rows, ::columns])
