from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import torch

from workflows.core.geometry import Geometry
from workflows.datasets.manifests import read_dataset
from workflows.datasets.preprocess import preprocess
from workflows.datasets.schema import LATENT
from workflows.datasets.shards import Columns
from workflows.datasets.store import Store
from workflows.datasets.windows import Cutting
from workflows.models.kandinsky5.outline import TEXT
from workflows.runtime.world import World

GEOMETRY = Geometry(height=16, width=32, num_frames=5, fps=24)
ALONE = World(torch.device("cpu"))


def write_clip(path, frames, fps=24, *, codec=None, pixels="rgb24", times=None, prepare=None):
    """Lossless unless told otherwise. `times` are in milliseconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if codec is None:
        codec, pixels = ("ffv1", "bgr0") if path.suffix == ".mkv" else ("png", "rgb24")
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, Fraction(fps))
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixels
        stream.codec_context.thread_count = 1
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), format="rgb24")
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def noise(seed, count=5, height=16, width=32):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


def greys(levels, height=16, width=32):
    return np.stack([np.full((height, width, 3), level, np.uint8) for level in levels])


def make_dataset(root, count=3):
    for number in range(count):
        write_clip(root / f"clip{number:02d}.mov", noise(number))
        (root / f"clip{number:02d}.txt").write_text(f"caption {number}")
    return root


class CountingEncoders:
    """Small encoders whose outputs show what they were given."""

    columns = Columns((LATENT,), (TEXT,))

    def __init__(self, video_key="vae", text_key="text"):
        self.video_key, self.text_key = video_key, text_key
        self.clips, self.captions, self.opened = [], [], []
        self._is_open = False

    def video(self):
        return self._open("video", self.clips, encode_clip)

    def text(self):
        return self._open("text", self.captions, encode_caption)

    @contextmanager
    def _open(self, name, seen, function):
        def encode(value):
            seen.append(value)
            return {LATENT if name == "video" else TEXT: function(value)}

        assert not self._is_open, "both encoders are in memory"
        self._is_open = True
        self.opened.append(name)
        yield encode
        self._is_open = False


def encode_clip(pixels):
    return pixels[:, ::4, ::8, ::8]


def encode_caption(caption):
    return torch.tensor([0, *caption.encode()], dtype=torch.float32)[:, None].expand(-1, 6)


def run(raw, out, geometry=GEOMETRY, world=ALONE, buckets=(), windows=1, prune=False, **options):
    encoders = CountingEncoders(**options)
    return preprocess(
        read_dataset(raw, stills=bool(buckets)), out, Cutting(geometry, buckets, windows), encoders, world, prune
    ), encoders


def open_store(folder):
    return Store(folder, [TEXT])


def geometries(folder):
    return [bucket.geometry for bucket in open_store(folder).buckets.values()]


def rows_of(folder):
    return [(row.id, row.caption, row.latent.tolist(), row.condition[TEXT].tolist()) for row in open_store(folder)]


def snapshot(folder, pattern="**/*"):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.glob(pattern) if path.is_file()}
