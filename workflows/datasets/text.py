"""Text and names as editors, spreadsheets and Windows save them."""

import json
import re
import unicodedata
from pathlib import Path

from workflows.core.errors import Refusal

_PADDING = "\0\ufeff\u200b" + "".join(filter(str.isspace, map(chr, range(0x3001))))

# The largest public manifests have about a million rows in 1 GB, and the longest captions about 5,000 characters.
MOST_BYTES, MOST_CHARACTERS = 2**31, 100_000


class NotText(Refusal):
    pass


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with every line end as \\n. Without `encoding`, it must be UTF-8, UTF-16 or UTF-32."""
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise Refusal(f"{path} has {size:,} bytes, and the limit for a list is {MOST_BYTES:,}. Split it.")
        return decode(path, path.read_bytes(), encoding)
    except OSError as error:
        raise NotText(f"{path} cannot be read: {error.strerror}.") from error


def decode(path: Path, data: bytes, encoding: str | None) -> str:
    way_out = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252."
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line, tried = data.count(b"\n", 0, error.start) + 1, encoding or error.encoding.upper()
        raise NotText(f"{path}, line {line}: this is not {tried} text. {way_out}") from error
    if control := re.search(r"[\0-\x08]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise NotText(f"{path}, line {line}: this is binary data, not text. {way_out}")
    # A mark at the start of a later line is what joining two files leaves. Ctrl-Z is `copy a+b` on Windows.
    return re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r\r\n|\r\n?", "\n", text)).rstrip("\x1a")


def require_short(text: str, subject: str) -> str:
    if len(text) > MOST_CHARACTERS:
        raise Refusal(f"{subject} has {len(text):,} characters, and the limit is {MOST_CHARACTERS:,}. Shorten it.")
    return text


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents, \\n line ends, no padding."""
    return unicodedata.normalize("NFC", re.sub(r"\r\r\n|\r\n?", "\n", text).strip(_PADDING))


def fold(name: str) -> str:
    """A name as Windows and macOS compare it, with spaces that look alike made alike."""
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", readable(name)).casefold())


def readable(name: str) -> str:
    """A file's name as UTF-8 text, whatever the locale. Bytes that are not UTF-8 appear escaped."""
    try:
        return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return name.encode("utf-8", "backslashreplace").decode()
