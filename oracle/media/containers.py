"""Whether a file is as long as its container says. FFmpeg reads a cut Matroska, GIF or fast-start MP4 without error."""

import os
from typing import BinaryIO

_MP4_MEDIA_BOXES = (b"mdat", b"moov", b"moof")
_MATROSKA_SEGMENT = bytes.fromhex("18538067")


def is_cut(file: BinaryIO) -> bool:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(256)
    if head[4:8] == b"ftyp":
        return _mp4_is_cut(file, size)
    if head.startswith(bytes.fromhex("1a45dfa3")):
        return _matroska_length(head) > size
    if head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        return int.from_bytes(head[4:8], "little") + 8 > size
    if head.startswith(b"GIF8"):
        file.seek(max(0, size - 256))
        return not file.read().rstrip(b"\0\r\n").endswith(b"\0;")
    return False


def _mp4_is_cut(file: BinaryIO, size: int) -> bool:
    start = 0
    while start + 8 <= size:
        file.seek(start)
        header = file.read(16)
        length = int.from_bytes(header[:4], "big")
        if length == 1:
            length = int.from_bytes(header[8:], "big")
        if length < 8:  # 0 means "to the end of the file"
            return False
        start += length
        if start > size:
            return header[4:8] in _MP4_MEDIA_BOXES
    return False


def _matroska_length(head: bytes) -> int:
    """Where the segment ends, or 0 if it was written as a stream of unknown length."""
    start = head.find(_MATROSKA_SEGMENT) + 4
    if start < 4 or start >= len(head) or not head[start]:
        return 0
    width = 9 - head[start].bit_length()
    unknown = (1 << 7 * width) - 1
    length = int.from_bytes(head[start : start + width], "big") & unknown
    return 0 if length == unknown else start + width + length
