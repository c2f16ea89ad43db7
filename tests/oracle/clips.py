"""Clips for the oracle's tests, made from scikit-image's photographs."""

from fractions import Fraction

import av
import numpy as np
import skimage.data
from PIL import Image


def pan(photo="astronaut", frames=17, size=(176, 176), travel=0.2):
    """A camera that crosses `travel` of the photograph's width."""
    image = Image.fromarray(getattr(skimage.data, photo)()).convert("RGB")
    scale = 0.7 * min(image.width / size[0], image.height / size[1])
    width, height = size[0] * scale, size[1] * scale
    lefts = np.linspace(0, travel * image.width, frames)
    return np.stack([image.resize(size, Image.Resampling.BILINEAR, (x, 0, x + width, height)) for x in lefts])


def encode(path, frames, codec="libx264", pix_fmt="yuv420p", fps=24, stamps=None, prepare=None, muxer=None, **options):
    """Write as other tools do: untagged unless `prepare(stream)` tags it. `stamps` are in 1/120 s."""
    frames = list(frames)
    with av.open(str(path), "w", options=muxer or {}) as container:
        options = {"crf": "12", "preset": "veryfast"} | options if codec == "libx264" else options
        stream = container.add_stream(codec, fps, options)
        stream.height, stream.width, stream.pix_fmt = *frames[0].shape[:2], pix_fmt
        if stamps is not None:
            stream.codec_context.time_base = Fraction(1, 120)
        if prepare:
            prepare(stream)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            if stream.codec_context.color_range == 2:
                frame = frame.reformat(format=pix_fmt, dst_color_range="JPEG")
            frame.pts = index if stamps is None else stamps[index]
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def failed(result):
    return {check.name for check in result.failures}
