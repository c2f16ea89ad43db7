"""Text files as editors, spreadsheets and Windows save them."""

import codecs
import logging
import re
import unicodedata
from pathlib import Path

from workflows.errors import Refusal

log = logging.getLogger(__name__)

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
PADDING = re.compile(r"\A[\s\0\ufeff\u200b]+|[\s\0\ufeff\u200b]+\Z")


class NotText(Refusal):
    pass


def read_text(path: Path) -> str:
    """The file's text, with every line end as \\n."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise NotText(f"{path} cannot be read: {error.strerror}.") from error
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding != "utf-8" or not _looks_western(data):
            line = data[: error.start].decode(encoding, "replace").count("\n") + 1
            raise NotText(f"{path}, line {line}: this is not {encoding.upper()} text. Save it as UTF-8.") from error
        log.warning("%s is not UTF-8, so it is read as Windows-1252. If accents look wrong, save it as UTF-8.", path)
        text = data.decode("cp1252")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise NotText(f"{path}, line {line}: this is binary data, not text. Save it as UTF-8.")
    # A mark at the start of a later line is what joining two files leaves. Ctrl-Z is `copy a+b` on Windows.
    return re.sub(r"(?m)^\ufeff+", "", _unix_line_ends(text)).rstrip("\x1a")


def tidy(text: str) -> str:
    """One spelling for text that looks the same: composed accents, \\n line ends, no padding."""
    return unicodedata.normalize("NFC", PADDING.sub("", _unix_line_ends(text)))


def fold(name: str) -> str:
    """A name as Windows and macOS compare it, with spaces that look alike made alike."""
    return re.sub(r"\s", " ", unicodedata.normalize("NFC", readable(name)).casefold())


def readable(name: str) -> str:
    """A file's name as UTF-8 text, whatever the locale. Bytes that are not UTF-8 appear escaped."""
    try:
        return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
    except UnicodeEncodeError:
        return name.encode("utf-8", "backslashreplace").decode()


def _unix_line_ends(text: str) -> str:
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero bytes of its ASCII characters.
    even, odd = data[:4096:2].count(0), data[1:4096:2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > max(4 * min(even, odd), min(len(data), 4096) // 20):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _looks_western(data: bytes) -> bool:
    """Windows-1252 has a few accents among ASCII. Cyrillic and East Asian code pages have whole words of high bytes."""
    has_utf8 = not data.decode("utf-8", "ignore").isascii()
    return not has_utf8 and not re.search(rb"[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]", data)
