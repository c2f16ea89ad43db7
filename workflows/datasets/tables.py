"""Manifests that are tables: CSV in its dialects, JSON and JSON Lines. The header tells the schema, not the name."""

import ast
import csv
import io
import json
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from workflows.core.errors import Refusal, first_line
from workflows.datasets.paths import names_video, unquote
from workflows.datasets.text import MOST_BYTES, tidy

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
# A part of a clip, as Open-Sora-Plan, Panda-70M and others give it, in frames or in seconds.
RANGE_COLUMNS = (("cut", "crop", "start", "end", "starttime", "endtime", "startframe", "endframe", "timestamp"),)
TEXT_TYPE = r"((large_)?list<\w+: |dictionary<values=)?(large_)?string(_view)?(>|,.*)?"
MOST_ROWS, MOST_PATH = 20_000_000, 4096
# A list of texts as pandas or NumPy print it into a cell.
_LITERAL = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
PRINTED_LIST = re.compile(rf"\s*+\[\s*+({_LITERAL})(?:[\s,]*+{_LITERAL})*+[\s,]*+\]\s*+")
TITLE_LINES = 50
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# A record is its place in the file, and its cells as (column, value) in order, so that a column given twice is seen.
Records = list[tuple[str, Sequence[tuple[str, Any]]]]


class NotATable(Refusal):
    """The file does not list clips at all."""


class ListedClip(NamedTuple):
    """A clip and its caption, as typed. Either may be empty, and `problem` may say why."""

    where: str
    path: str
    caption: str
    problem: str = ""
    ignored: tuple[str, ...] = ()
    """The columns that name a part of the clip."""


def read_table(file: Path, text: str) -> list[ListedClip]:
    is_json = file.suffix.casefold() in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text)
    return _listed(file, list(_json_records(file, text) if is_json else _csv_records(file, text)))


def read_parquet(file: Path) -> list[ListedClip]:
    """Only its columns of text are read: the others may hold embeddings, or whole videos."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        opened = pq.ParquetFile(file)
        texts = [each.name for each in opened.schema_arrow if re.fullmatch(TEXT_TYPE, str(each.type))]
        if any(name.endswith("_bytes") for name in opened.schema_arrow.names):
            raise NotATable(f"{file} holds encoded rows, not clips. Give its folder as data.preprocessed_dir.")
        groups = map(opened.metadata.row_group, range(opened.num_row_groups))
        chunks = (group.column(number) for group in groups for number in range(group.num_columns))
        size = sum(each.total_uncompressed_size for each in chunks if each.path_in_schema.partition(".")[0] in texts)
        if size > MOST_BYTES or opened.metadata.num_rows > MOST_ROWS:
            raise Refusal(f"{file} is past the limit of {MOST_BYTES:,} bytes of text or {MOST_ROWS:,} rows. Split it.")
        if (held := columns_among(opened.schema_arrow.names, PATH_COLUMNS)) and not columns_among(texts, PATH_COLUMNS):
            raise NotATable(f"{file}: the column {held[0]} holds no paths. Write its clips out as files.")
        rows = opened.read(texts).to_pylist()
    except (OSError, ValueError, pa.ArrowException) as error:
        raise NotATable(f"{file} is not readable Parquet: {first_line(error)}") from None
    return _listed(file, [(f"{file}, row {number}", list(row.items())) for number, row in enumerate(rows, 1)])


def _listed(file: Path, records: Records) -> list[ListedClip]:
    if not records:
        raise NotATable(f"{file}, line 1: it lists no clip. Add a row with a clip's path and its caption.")
    cells = [cell for _, record in records for cell in record]
    names = list(dict.fromkeys(name for name, _ in cells))
    where, fields = records[0][0], f"none of the fields ({', '.join(names)[:300]})"
    if not (paths := columns_among(names, PATH_COLUMNS)):
        raise NotATable(f"{where}: {fields} gives the clip. Name one of them path, file_name, video or video_path.")
    if not (captions := columns_among(names, CAPTION_COLUMNS)):
        # A caption column may have any name, provided that it is the only one that holds sentences.
        sentences = Counter(name for name, value in cells if name not in paths and _is_sentence(value))
        captions = [name for name in names if sentences[name] > len(records) / 2 and "negative" not in _key(name)]
        if len(captions) != 1:
            raise NotATable(f"{where}: no clip has a caption, as {fields} gives one. Name one of them caption.")
        log.warning("%s: taking the captions from %r, the only field that holds sentences.", file, captions[0])
    paths = list({name for name, value in cells if name in paths and names_video(str(value))}) or paths
    ranges, rows = set(columns_among(names, RANGE_COLUMNS)), []
    for at, record in records:
        path, caption = value_of(at, record, paths, "clip"), value_of(at, record, captions, "caption")
        if len(path) > MOST_PATH:
            raise Refusal(f"{at}: the path has {len(path):,} characters, and the limit is {MOST_PATH:,}.")
        if path or caption:
            ignored = tuple(name for name, value in record if name in ranges and value)
            rows.append(ListedClip(at, path, caption, ignored=ignored))
    return rows


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def columns_among(names: Sequence[str], groups: Sequence[Sequence[str]]) -> list[str]:
    return next(filter(None, ([name for name in names if _key(name) in group] for group in groups)), [])


def _is_sentence(value: Any) -> bool:
    """Two words, or a run of a script that is written without spaces; but not a path."""
    words = r"[^\W\d]\W? +[^\W\d]|[\u3040-\u9fff]{4}"
    return isinstance(value, str) and bool(re.search(words, value)) and not re.search(r"\.\w{2,4}$", value)


def value_of(where: str, cells: Iterable[tuple[str, Any]], columns: Sequence[str], what: str) -> str:
    given: dict[str, str] = {}
    is_path = what in ("clip", "image")
    for name, value in (cell for cell in cells if cell[0] in columns):
        if isinstance(value, list):
            value = value[0] if value else None
        elif not is_path and isinstance(value, str) and (printed := PRINTED_LIST.fullmatch(value)):
            with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(printed[1])
        if not isinstance(value, str | None):
            raise Refusal(f"{where}: {name} must be text, or a list whose first item is text.")
        if value and tidy(value):
            given.setdefault(value.strip() if is_path else tidy(value), name)
    longest = max(given, key=len, default="")
    # A bare file name beside the full path is the same clip.
    tail = f"/{longest}".replace("\\", "/") if is_path else ""
    if not all(other == longest or tail.endswith(f"/{other}") for other in given):
        fields = " and ".join(given.values())
        raise Refusal(f"{where}: the {what} is ambiguous, as the fields {fields} differ. Remove or rename all but one.")
    return longest


def json_documents(file: Path, text: str, broken: type[Refusal] = Refusal) -> Iterator[tuple[int, Any]]:
    """Each with its line. An object becomes a tuple of its pairs, and numbers stay as typed."""
    # NaN is what pandas writes for an empty cell.
    decoder = json.JSONDecoder(
        object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
    )
    line, start, end = 1, 0, 0
    while following := re.compile(r"\S").search(text, end):
        line, start = line + text.count("\n", start, following.start()), following.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise broken(f"{file}, line {error.lineno}: not valid JSON: {error.msg} (column {error.colno}).") from error
        except RecursionError as error:
            raise broken(f"{file}, line {line}: the JSON is nested too deeply.") from error
        yield line, value


def _json_records(file: Path, text: str) -> Iterator[tuple[str, Any]]:
    # A damaged manifest stops the run. A damaged file of some other kind is none of our business.
    keys = re.findall(r"""["'“](\w+)["'”]\s*:""", text[:65536])
    broken = Refusal if columns_among(keys, PATH_COLUMNS) and columns_among(keys, CAPTION_COLUMNS) else NotATable
    for line, value in json_documents(file, text, broken):
        for number, item in enumerate(items := _json_items(value), 1):
            where = f"{file}, line {line}" if items == [value] else f"{file}, entry {number}"
            if isinstance(item, tuple):
                yield where, item
            elif item is not None:
                raise broken(f'{where}: expected an object such as {{"path": "a.mp4", "cap": "A cat."}}.')


def _json_items(value: Any) -> list[Any]:
    """The records of one document: itself, a list, a list under a key, or {path: caption}."""
    if not isinstance(value, tuple) or columns_among([name for name, _ in value], PATH_COLUMNS[:1]):
        return value if isinstance(value, list) else [value]
    if value and all(names_video(name) for name, _ in value):
        return [(("path", name), *(item if isinstance(item, tuple) else [("caption", item)])) for name, item in value]
    lists = [item for _, item in value if isinstance(item, list) and item and isinstance(item[0], tuple)]
    lists = [item for item in lists if columns_among([name for name, _ in item[0]], PATH_COLUMNS)]
    return lists[0] if len(lists) == 1 else [value]


def _csv_records(file: Path, text: str) -> Iterator[tuple[str, Any]]:
    lines = text.split("\n")
    return csv_rows(file, lines, *_find_header(file, lines))


def csv_rows(file: Path, lines: list[str], start: int, delimiter: str, header: list[str]) -> Iterator[tuple[str, Any]]:
    csv.field_size_limit(MOST_BYTES - 1)  # A long caption is refused later, by its clip's name.
    # Spaces after a closing quote are the one breach of the format that has a single reading.
    separator, body = re.escape(delimiter), "\n".join(lines[start:])
    cell = rf'( *+"(?:[^"]|"")*+")[ \xa0]*+(?={separator}|\n|\Z)|([^{separator}\n]+)'
    body = re.sub(cell, lambda match: match[1] or match[2], body)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    keys = list(map(_key, header))
    while True:
        where = f"{file}, line {start + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            raise Refusal(
                f"{where}: a quoted cell is not closed where it ends ({error}). "
                'Put double quotes around the whole cell, and write a quote inside it as "".'
            ) from error
        filled = [cell for cell in cells if cell.strip()]
        is_comment = len(filled) == 1 and filled[0].startswith("#") and not names_video(filled[0])
        if not filled or is_comment or (len(cells) == len(keys) and list(map(_key, cells)) == keys):
            continue
        if any(cell.strip() for cell in cells[len(header) :]):
            raise Refusal(
                f"{where}: {len(cells)} cells, where the header has {len(header)}. "
                f"Put double quotes around a caption that holds {delimiter!r}."
            )
        later_lines = (later for cell in cells for later in cell.split("\n")[1:] if delimiter in later)
        if any(names_video(later.split(delimiter)[0]) for later in later_lines):
            raise Refusal(f"{where}: a quote opens here and runs into the next clip's row. Close it.")
        yield where, list(zip(header, cells, strict=False))


def _find_header(file: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Where the data starts, the delimiter and the columns. `csv.Sniffer` is misled by titles and captions' commas."""
    first = next((index for index, line in enumerate(lines) if line.strip()), 0)
    partial: list[tuple[int, str, list[str]]] = []
    for (index, line), delimiter in product(enumerate(lines[:TITLE_LINES]), ",;\t|"):
        cells = list(map(unquote, next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])))
        known = [bool(columns_among(cells, names)) for names in (PATH_COLUMNS, CAPTION_COLUMNS)]
        if len(cells) > 1 and names_video(cells[0]):
            if len(cells) == 2 and index == first and not partial and file.suffix.casefold() != ".txt":
                return index, delimiter, ["path", "caption"]
        elif all(known):
            return index + 1, delimiter, cells
        elif any(known):
            partial.append((index + 1, delimiter, cells))
    if not partial:
        raise NotATable(f"{file}, line {first + 1}: no header names the clip and its caption, as file_name,text does.")
    return max(partial, key=lambda header: len(header[2]))
