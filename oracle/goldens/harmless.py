"""Changes to a clip that are no fault. They mark how far a good clip may stray, so each is the roughest of its kind."""

from collections.abc import Callable, Iterable, Iterator
from fractions import Fraction
from itertools import chain
from typing import cast

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from oracle.goldens.defects import Frames, add, noisy
from oracle.video import Frame, to_rgb

_DECODERS = {"libx264": "h264", "libx265": "hevc", "libvpx-vp9": "vp9"}


def reencoded(
    frames: Iterable[Frame], codec: str = "libx264", pix_fmt: str = "yuv420p", **options: str
) -> Iterator[Frame]:
    """Through an encoder and back, in memory. Odd sides are padded for the codec and cropped again."""
    frames = iter(frames)
    first = next(frames)
    height, width = first.shape[:2]
    least = 128 if codec == "libx265" else 32  # x265 writes past its buffers on frames of less than two blocks
    padding = ((0, max(height % 2, least - height)), (0, max(width % 2, least - width)), (0, 0))
    encoder = cast(av.VideoCodecContext, av.CodecContext.create(codec, "w"))
    decoder = cast(av.VideoCodecContext, av.CodecContext.create(_DECODERS.get(codec, codec), "r"))
    encoder.height, encoder.width, encoder.pix_fmt = height + padding[0][1], width + padding[1][1], pix_fmt
    encoder.time_base, encoder.framerate = Fraction(1, 24), Fraction(24)
    encoder.thread_count = decoder.thread_count = 1
    encoder.options = options | ({"x265-params": "log-level=none:pools=none"} if codec == "libx265" else {})
    forth, back = VideoReformatter(), VideoReformatter()

    def packets() -> Iterator[av.Packet | None]:
        for index, pixels in enumerate(chain([first], frames)):
            frame = av.VideoFrame.from_ndarray(np.pad(pixels, padding, "edge"), format="rgb24")
            frame = forth.reformat(frame, format=pix_fmt, threads=1)
            frame.pts = index
            yield from encoder.encode(frame)
        yield from encoder.encode(None)
        yield None

    for packet in packets():
        for frame in decoder.decode(packet):
            yield to_rgb(frame, back)[:height, :width]


def _h264(frames: Iterable[Frame], crf: int, preset: str, keyframe_every: int = 250) -> Iterator[Frame]:
    return reencoded(frames, crf=str(crf), preset=preset, g=str(keyframe_every))


def _grain(golden: Frames) -> Iterator[Frame]:
    return noisy(golden, 2, np.random.default_rng(0), grey=True)


HARMLESS: dict[str, Callable[[Frames], Iterator[Frame]]] = {
    "H.264 at CRF 28": lambda golden: _h264(golden, 28, "faster"),
    "a level down, then H.264 at its fastest": lambda golden: _h264((add(f, -1) for f in golden), 28, "ultrafast"),
    "H.264 twice, with many keyframes": lambda golden: _h264(_h264(golden, 18, "ultrafast"), 28, "veryfast", 12),
    "H.265 at CRF 28": lambda golden: reencoded(golden, "libx265", crf="28", preset="ultrafast"),
    "MPEG-4 at q 5": lambda golden: reencoded(golden, "mpeg4", qmin="5", qmax="5", g="12"),
    "a level up, under noise of sigma 2": lambda golden: (add(frame, 1) for frame in _grain(golden)),
    "H.264 at CRF 19": lambda golden: _h264(golden, 19, "veryfast"),
}
