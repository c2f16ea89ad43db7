"""Text and names as editors, spreadsheets and Windows save them."""

import json
import re
import unicodedata
from pathlib import Path

from workflows.core.errors import Refusal

# NUL, the byte-order mark, the zero-width space, and every kind of white space.
_PADDING = "\0\ufeff\u200b" + "".join(chr(code) for code in range(0x3001) if chr(code).isspace())

# The largest public manifests have about a million rows in 1 GB, and the longest captions about 5,000 characters.
MAX_BYTES = 2**31
MAX_CHARACTERS = 100_000


class NotText(Refusal):
    """The file cannot be read, or its bytes are not text in the expected encoding."""


def read_text(path: Path, encoding: str | None = None) -> str:
    """The file's text, with every line end as \\n. Without `encoding`, it must be UTF-8, UTF-16 or UTF-32."""
    try:
        size = path.stat().st_size
        if size > MAX_BYTES:
            raise Refusal(f"{path} has {size:,} bytes, and the limit for a list is {MAX_BYTES:,}. Split it.")
        data = path.read_bytes()
    except OSError as error:
        raise NotText(f"{path} cannot be read: {error.strerror}.") from error
    return decode(path, data, encoding)


def decode(path: Path, data: bytes, encoding: str | None) -> str:
    """As `read_text`, for bytes that were already read. `path` is for messages."""
    way_out = "Save it as UTF-8, or name its encoding, as in data.encoding=cp1252."
    try:
        text = data.decode(encoding or json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise NotText(
            f"{path}, line {line}: this is not {encoding or error.encoding.upper()} text. {way_out}"
        ) from error
    if control := re.search(r"[\0-\x08]", text):
        line = text.count("\n", 0, control.start()) + 1
        raise NotText(f"{path}, line {line}: this is binary data, not text. {way_out}")
    # Joining two files leaves a byte-order mark at the start of a line, and `copy a+b` on Windows a Ctrl-Z at the end.
    return re.sub(r"(?m)^\ufeff+", "", _unix_line_ends(text)).rstrip("\x1a")


def _unix_line_ends(text: str) -> str:
    # Python's csv module writes \r\r\n on Windows if the file was opened without newline="".
    return re.sub(r"\r\r\n|\r\n?", "\n", text)


def require_short(text: str, what: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise Refusal(f"{what} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents, \\n line ends, no padding."""
    return unicodedata.normalize("NFC", _unix_line_ends(text).strip(_PADDING))


def fold(name: str) -> str:
    """A name as Windows and macOS compare it, with spaces that look alike made alike."""
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", readable(name)).casefold())


def readable(name: str) -> str:
    """A file's name as UTF-8 text, whatever the locale. Bytes that are not UTF-8 appear escaped."""
    try:
        return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return name.encode("utf-8", "backslashreplace").decode()
