"""Videos and stills as `data:` addresses, so that the page is one file."""

import base64
import io
import tempfile
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from oracle.errors import UndecodableVideo
from oracle.media.stills import Source
from oracle.video import iter_frames, probe, write_video

_LARGEST_FILE = 8 << 20
_PREVIEW_SIDE, _PREVIEW_BYTES = 768, 150 << 20
_STILL_SIDE = 1280
# The `avcC` box of H.264 in its Baseline, Main and High profiles, which every browser plays.
_PLAYABLE = (b"avcC\x01\x42", b"avcC\x01\x4d", b"avcC\x01\x64")


def video_address(path: Source) -> tuple[str, str]:
    """(address, remark). A file that is large, or that a browser may not play, is shown as a re-encoded preview."""
    geometry = probe(path)
    if isinstance(path, Path) and path.is_file() and path.stat().st_size <= _LARGEST_FILE:
        data = path.read_bytes()
        if data[4:8] == b"ftyp" and data[8:10] != b"qt" and any(mark in data for mark in _PLAYABLE):
            return _address("video/mp4", data), ""
    scale = min(1.0, _PREVIEW_SIDE / max(geometry.width, geometry.height))
    width, height = (2 * max(1, round(side * scale / 2)) for side in (geometry.width, geometry.height))
    preview = np.empty((min(geometry.frames, _PREVIEW_BYTES // (width * height * 3)), height, width, 3), np.uint8)
    count = 0
    with suppress(UndecodableVideo), closing(iter_frames(path)) as frames:  # what decodes is worth seeing
        for frame in islice(frames, len(preview)):
            preview[count] = np.asarray(Image.fromarray(frame).resize((width, height)))
            count += 1
    if not count:
        raise UndecodableVideo(f"{path} is corrupt from its first frame.")
    with tempfile.TemporaryDirectory() as folder:
        write_video(Path(folder, "preview.mp4"), preview[:count], geometry.fps or 12, crf=20)
        data = Path(folder, "preview.mp4").read_bytes()
    part = f" of the first {count} frames" if count < geometry.frames else ""
    return _address("video/mp4", data), f"re-encoded preview{part}"


def image_address(image: Image.Image) -> str:
    image.thumbnail((_STILL_SIDE, _STILL_SIDE))
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return _address("image/png", buffer.getvalue())


def png_address(path: Path) -> str:
    return _address("image/png", path.read_bytes())


def _address(kind: str, data: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"
