"""Prompt files: one prompt a line, JSON, JSON Lines or CSV. A table may give each prompt an image."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from workflows.core.errors import Refusal
from workflows.datasets.paths import FileFinder, names_image, unquote
from workflows.datasets.tables import (
    CAPTION_COLUMNS,
    JSON_SUFFIXES,
    MOST_PATH,
    PATH_COLUMNS,
    TITLE_LINES,
    columns_among,
    csv_rows,
    json_documents,
    value_of,
)
from workflows.datasets.text import read_text, readable, require_short, tidy

# VBench calls its column prompt_en.
COLUMNS = (*CAPTION_COLUMNS, ("prompten",))
NO_DELIMITER = "\x01"
IMAGE_COLUMNS = (
    ("image", "imagepath", "imagefile", "imagename", "img", "firstframe", "inputimage"),
    *PATH_COLUMNS,
)
Cells = Sequence[tuple[str, Any]]
# A prompt's place, the prompt, and the whole of its row.
Found = Iterator[tuple[str, str, Cells]]


class Request(NamedTuple):
    """What one video is made from."""

    prompt: str
    image: str = ""
    """A file. Without one, a model that needs an image gets the first frame of the prompt's first clip."""


def read_prompts(file: Path, encoding: str | None = None) -> list[str]:
    return [prompt for _, prompt, _ in _rows(file, encoding) if prompt]


def read_requests(file: Path, encoding: str | None = None) -> list[Request]:
    """Images are looked for beside the file, and in `images/` there. Either every row has one, or none has."""
    rows, folder = _rows(file, encoding), file.absolute().parent
    columns = columns_among([*{name: None for *_, cells in rows for name, _ in cells}], IMAGE_COLUMNS)
    if not columns:
        return [Request(prompt) for _, prompt, _ in rows if prompt]
    finder, requests = FileFinder([folder, folder / "images"]), []
    for where, prompt, cells in rows:
        typed = value_of(where, cells, columns, "image")
        if not (typed or prompt):
            continue
        if not prompt:
            raise Refusal(f"{where}: the image {typed[:200]!r} has no prompt. Write one, or remove the row.")
        if not typed:
            raise Refusal(f"{where}: the prompt has no image. Fill in its {columns[0]}, or remove the row.")
        if len(typed) > MOST_PATH or not (found := finder.find(typed)):
            raise Refusal(f"{where}: the image {typed[:200]!r} is missing. It was looked for from {folder}.")
        requests.append(Request(prompt, str(found)))
    return requests


def _rows(file: Path, encoding: str | None) -> list[tuple[str, str, Cells]]:
    text, suffix = read_text(file, encoding), file.suffix.casefold()
    lines = text.split("\n")
    found: Found
    if suffix in JSON_SUFFIXES or re.match(r'\s*+(\[\s*+)?\{\s*+"|\s*+\[\s*+"', text):
        found = (each for line, value in json_documents(file, text) for each in _in_json(f"{file}, line {line}", value))
    elif suffix in (".csv", ".tsv"):
        found = _in_table(file, lines, *(_header(lines[:TITLE_LINES], ",;\t|") or _lone_column(file, lines)))
    elif header := _header(lines[:1], "\t"):  # As Excel saves "Unicode text".
        found = _in_table(file, lines, *header)
    else:
        found = ((f"{file}, line {number}", line, ()) for number, line in enumerate(lines, 1))
    # A row with no prompt is kept only if it has cells, as one of them may name an image.
    prompts = [
        (where, _checked(where, prompt), cells) for where, typed, cells in found if (prompt := tidy(typed)) or cells
    ]
    if not any(prompt for _, prompt, _ in prompts):
        raise Refusal(f"{file} is empty: it holds no prompt. Write one prompt a line.")
    return prompts


def _checked(where: str, prompt: str) -> str:
    if prompt != readable(prompt):
        raise Refusal(f"{where}: the prompt is not valid Unicode.")
    return require_short(prompt, f"{where}: the prompt")


def _in_json(where: str, document: Any) -> Found:
    """A record, a list of texts or records, such a list under a key, or a map from names to them."""
    items = document if isinstance(document, list) else [document]
    if isinstance(document, tuple):
        lists = [(name, value) for name, value in document if isinstance(value, list)]
        named = columns_among([name for name, _ in document], COLUMNS)
        if len(listed := [value for name, value in lists if name.casefold() in ("prompts", "captions")]) == 1:
            items = listed[0]
        elif not named and len(lists) == 1:
            items = lists[0][1]
        elif not named and all(re.search(r"\.\w{2,4}$|\d$", name) for name, _ in document):
            items = [
                (("image", name), ("prompt", value)) if names_image(name) and isinstance(value, str) else value
                for name, value in document
            ]
    for number, item in enumerate(items, 1):
        place = f"{where}, entry {number}" if len(items) > 1 else where
        if isinstance(item, tuple):
            if not (columns := columns_among(names := [name for name, _ in item], COLUMNS)):
                fields = ", ".join(names)[:200]
                raise Refusal(f"{place}: none of the fields ({fields}) gives a prompt. Name one of them prompt.")
            yield place, value_of(place, item, columns, "prompt"), item
        elif isinstance(item, str):
            yield place, item, ()
        elif item is not None:
            raise Refusal(f'{place}: expected a text, or an object such as {{"prompt": "A cat."}}.')


def _in_table(file: Path, lines: list[str], start: int, delimiter: str, header: list[str]) -> Found:
    columns = columns_among(header, COLUMNS)
    for where, cells in csv_rows(file, lines, start, delimiter, header):
        yield where, value_of(where, cells, columns, "prompt"), cells


def _cells(line: str, delimiter: str) -> list[str]:
    return [unquote(cell) for cell in next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])]


def _header(lines: list[str], delimiters: str) -> tuple[int, str, list[str]] | None:
    """Where the data starts, the delimiter and the columns. A lone column's commas are its prompts' own."""
    splits = ((index + 1, each, _cells(line, each)) for (index, line), each in product(enumerate(lines), delimiters))
    headers = [split for split in splits if columns_among(split[2], COLUMNS)]
    if not headers:
        return None
    start, delimiter, cells = min(headers, key=lambda header: (header[0], -len(header[2])))
    return start, delimiter if len(cells) > 1 else NO_DELIMITER, cells


def _lone_column(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """With no header, a separator must be a prompt's own: a comma or semicolon with a space after it."""
    for number, line in enumerate(lines[:TITLE_LINES], 1):
        if not re.fullmatch(r'"(?:[^"]|"")*+"?', line.strip()) and re.search(r"[,;](?! )|[\t|]", line):
            raise Refusal(f"{file}, line {number}: no header says which column holds the prompts. Name it prompt.")
    return 0, NO_DELIMITER, ["prompt"]
