"""Manifests that are tables: CSV in its dialects, JSON and JSON Lines. The header tells the schema, not the name."""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workflows.datasets.paths import names_video, unquote
from workflows.datasets.text import read_text, tidy
from workflows.errors import Refusal

log = logging.getLogger(__name__)

# Column names, without case or punctuation. A later group counts only where no column of an earlier one is there.
PATH_COLUMNS = (
    ("path", "filename", "video", "videopath"),
    ("file", "filepath", "videofile", "videofilename", "videoname", "videos", "mediapath", "clip", "clippath"),
)
CAPTION_COLUMNS = (
    ("cap",),
    ("caption", "text", "prompt", "captions", "prompts"),
    ("description", "videocaption", "textprompt"),
)
DELIMITERS = ",;\t|"
TITLE_LINES = 50
SPACE = re.compile(r"\s*")


class NotAManifest(Refusal):
    """The file does not list clips at all."""


class Listed(NamedTuple):
    """A clip and its caption, as typed. Either may be empty, and `problem` may say why."""

    where: str
    path: str
    caption: str
    problem: str = ""


@dataclass(frozen=True)
class Record:
    line: int
    cells: Sequence[tuple[str, Any]]


class JsonObject(tuple[tuple[str, Any], ...]):
    """An object's pairs in order, so that a key given twice is seen."""


def read_table(file: Path) -> list[Listed]:
    text = read_text(file)
    is_json = file.suffix.casefold() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\[\s*)?\{\s*"', text)
    records = list(_json_records(file, text) if is_json else _csv_records(file, text))
    if not records:
        raise NotAManifest(f"{file}, line 1: it lists no clip. Add a row with a clip's path and its caption.")
    names = list(dict.fromkeys(name for record in records for name, _ in record.cells))
    where = f"{file}, line {records[0].line}"
    paths = _columns(names, PATH_COLUMNS)
    if not paths:
        raise NotAManifest(
            f"{where}: none of the fields ({', '.join(names)}) gives the clip. "
            "Name one of them path, file_name, video or video_path."
        )
    captions = _columns(names, CAPTION_COLUMNS) or _only_prose(file, records, [n for n in names if n not in paths])
    if not captions:
        raise NotAManifest(
            f"{where}: no clip has a caption, as none of the fields ({', '.join(names)}) gives one. "
            "Name one of them caption, text, prompt or cap."
        )
    paths = [name for name in paths if _holds_videos(records, name)] or paths
    listed = [
        Listed(
            f"{file}, line {record.line}",
            _value(file, record, paths, "clip"),
            _value(file, record, captions, "caption"),
        )
        for record in records
    ]
    return [row for row in listed if row.path or row.caption]


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _columns(names: Sequence[str], groups: Sequence[Sequence[str]]) -> list[str]:
    matches = ([name for name in names if _key(name) in group] for group in groups)
    return next(filter(None, matches), [])


def _only_prose(file: Path, records: Sequence[Record], names: Sequence[str]) -> list[str]:
    """A caption column may have any name, provided that it is the only one that holds sentences."""
    sentences = Counter(name for record in records for name, value in record.cells if _is_sentence(value))
    prose = [name for name in names if sentences[name] > len(records) / 2 and "negative" not in _key(name)]
    if len(prose) != 1:
        return []
    log.warning("%s: taking the captions from %r, the only field that holds sentences.", file, prose[0])
    return prose


def _is_sentence(value: Any) -> bool:
    """Two words, or a run of a script that is written without spaces; but not a path."""
    words = r"[^\W\d]\W? +[^\W\d]|[\u3040-\u9fff]{4}"
    return isinstance(value, str) and bool(re.search(words, value)) and not re.search(r"\.\w{2,4}$", value)


def _holds_videos(records: Sequence[Record], column: str) -> bool:
    cells = (value for record in records for name, value in record.cells if name == column)
    return any(isinstance(value, str) and names_video(value) for value in cells)


def _value(file: Path, record: Record, columns: Sequence[str], what: str) -> str:
    given: dict[str, str] = {}
    for name, value in record.cells:
        if name not in columns:
            continue
        if type(value) is list:
            value = value[0] if value else None
        if value is not None and not isinstance(value, str):
            raise Refusal(f"{file}, line {record.line}: {name} must be text, or a list whose first item is text.")
        if value and tidy(value):
            given.setdefault(value.strip() if what == "clip" else tidy(value), name)
    if what == "clip" and len(given) > 1:
        # A bare file name beside the full path is the same clip.
        longest = max(given, key=len)
        if all(("/" + longest).replace("\\", "/").endswith("/" + other) for other in given if other != longest):
            return longest
    if len(given) > 1:
        raise Refusal(
            f"{file}, line {record.line}: the {what} is ambiguous, as the fields {' and '.join(given.values())} "
            "differ. Remove or rename all but one of them."
        )
    return next(iter(given), "")


def _json_records(file: Path, text: str) -> Iterator[Record]:
    # Numbers stay as typed, as they would in a CSV. NaN is what pandas writes for an empty cell.
    decoder = json.JSONDecoder(
        object_pairs_hook=JsonObject, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
    )
    line, counted = 1, 0
    try:
        for position, value in _json_items(decoder, text):
            line, counted = line + text.count("\n", counted, position), position
            if isinstance(value, JsonObject):
                yield Record(line, value)
            elif value is not None:
                raise _broken(file, text, line, 'expected an object such as {"path": "a.mp4", "cap": "A cat."}')
    except json.JSONDecodeError as error:
        raise _broken(file, text, error.lineno, f"not valid JSON: {error.msg} (column {error.colno})") from error
    except RecursionError as error:
        raise _broken(file, text, line, "the JSON is nested too deeply") from error


def _broken(file: Path, text: str, line: int, problem: str) -> Refusal:
    """A damaged manifest stops the run. A damaged file of some other kind is none of our business."""
    names = re.findall(r"""["'“](\w+)["'”]\s*:""", text[:65536])
    kind = Refusal if _columns(names, PATH_COLUMNS) and _columns(names, CAPTION_COLUMNS) else NotAManifest
    return kind(f"{file}, line {line}: {problem}. Correct that line.")


def _json_items(decoder: json.JSONDecoder, text: str) -> Iterator[tuple[int, Any]]:
    """Each record and where it starts, whether in a list, a line each, under a key, or as {path: caption}."""
    position = _skip(text, 0)
    while position < len(text):
        value, end = decoder.raw_decode(text, position)
        if type(value) is list:
            yield from _members(decoder, text, position)
        elif not isinstance(value, JsonObject) or _columns([name for name, _ in value], PATH_COLUMNS[:1]):
            yield position, value
        elif value and all(names_video(name) for name, _ in value):
            for (start, item), (name, _) in zip(_members(decoder, text, position), value, strict=True):
                fields = item if isinstance(item, JsonObject) else [("caption", item)]
                yield start, JsonObject([("path", name), *fields])
        else:
            lists = [start for start, item in _members(decoder, text, position) if _is_list_of_clips(item)]
            yield from _members(decoder, text, lists[0]) if len(lists) == 1 else [(position, value)]
        position = _skip(text, end)


def _is_list_of_clips(value: Any) -> bool:
    first = value[0] if type(value) is list and value else None
    return isinstance(first, JsonObject) and bool(_columns([name for name, _ in first], PATH_COLUMNS))


def _members(decoder: json.JSONDecoder, text: str, start: int) -> Iterator[tuple[int, Any]]:
    """The values of the list or object at `start`, which is known to be valid, each with its position."""
    position = _skip(text, start + 1)
    while text[position] not in "]}":
        value, end = decoder.raw_decode(text, position)
        end = _skip(text, end)
        if text[end] != ":":
            yield position, value
        position = _skip(text, end + (text[end] in ",:"))


def _skip(text: str, position: int) -> int:
    match = SPACE.match(text, position)
    return match.end() if match else position


def _csv_records(file: Path, text: str) -> Iterator[Record]:
    lines = text.split("\n")
    start, delimiter, header = _find_header(file, lines)
    for line, cells in _csv_rows(file, "\n".join(lines[start:]), delimiter, start):
        filled = [cell for cell in cells if cell.strip()]
        is_comment = len(filled) == 1 and filled[0].startswith("#") and not names_video(filled[0])
        if not filled or is_comment or [_key(cell) for cell in cells] == [_key(name) for name in header]:
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise Refusal(
                f"{file}, line {line}: {len(cells)} cells, where the header has {len(header)}. "
                f"Put double quotes around a caption that holds {delimiter!r}."
            )
        for cell in cells:
            if any(delimiter in later and names_video(later.split(delimiter)[0]) for later in cell.split("\n")[1:]):
                raise Refusal(f"{file}, line {line}: a quote opens here and runs into the next clip's row. Close it.")
        yield Record(line, list(zip(header, cells, strict=False)))


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The index of the first line of data, the delimiter and the column names."""
    best: tuple[int, str, list[str]] | None = None
    for index, line in enumerate(lines[:TITLE_LINES]):
        for delimiter in DELIMITERS:
            cells = [
                unquote(cell)
                for cell in next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            ]
            known = bool(_columns(cells, PATH_COLUMNS)) + bool(_columns(cells, CAPTION_COLUMNS))
            if len(cells) > 1 and names_video(cells[0]):
                if (
                    best is None
                    and len(cells) == 2
                    and index == _first_filled(lines)
                    and file.suffix.casefold() != ".txt"
                ):
                    return index, delimiter, ["path", "caption"]
            elif known == 2:
                return index + 1, delimiter, cells
            elif known and (best is None or len(cells) > len(best[2])):
                best = (index + 1, delimiter, cells)
    if best is None:
        raise NotAManifest(
            f"{file}, line {_first_filled(lines) + 1}: no header names the clip and its caption. "
            "Start the file with a line such as file_name,caption."
        )
    return best


def _first_filled(lines: list[str]) -> int:
    return next((index for index, line in enumerate(lines) if line.strip()), 0)


def _csv_rows(
    file: Path, text: str, delimiter: str, offset: int, repaired: bool = False
) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    line = offset + 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = offset + reader.line_num + 1
    except csv.Error as error:
        if repaired:
            raise Refusal(
                f"{file}, line {line}: a quoted cell is not closed where it ends ({error}). "
                'Put double quotes around the whole cell, and write a quote inside it as "".'
            ) from error
        # Spaces after a closing quote are the one breach of the format that has a single reading.
        separator = re.escape(delimiter)
        trimmed = re.sub(rf'(?m)((?:^|{separator}) *"(?:[^"]|"")*+")[ \xa0]+(?={separator}|$)', r"\1", text)
        return _csv_rows(file, trimmed, delimiter, offset, repaired=True)
    return rows
