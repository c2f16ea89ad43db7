"""The one reader of tables, for manifests and prompt files: CSV in its dialects, JSON, JSON Lines, YAML and Parquet.

A table pairs files with texts: clips with captions, or start images with prompts. This module turns a file into
records. What the records mean is up to `layouts.py` and `prompts.py`.
"""

import csv
import io
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from workflows.core.errors import Refusal, first_line
from workflows.datasets.paths import unquote
from workflows.datasets.text import MAX_BYTES, read_text, tidy

log = logging.getLogger(__name__)

# Column names, without case or punctuation. A later group counts only where no column of an earlier one is there.
ColumnGroups = Sequence[Sequence[str]]
PATH_COLUMNS = (
    ("path", "filename", "video", "videopath"),
    ("file", "filepath", "videofile", "videofilename", "videoname", "videos", "mediapath", "clip", "clippath"),
)
CAPTION_COLUMNS = (
    ("cap",),
    ("caption", "text", "prompt", "captions", "prompts"),
    ("description", "videocaption", "textprompt"),
)
# These are never read. They help to tell a header from a sentence with commas in it.
OTHER_COLUMNS = (("", "id", "index", "name", "seed", "negativeprompt", "width", "height", "numframes", "fps"),)

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
YAML_SUFFIXES = (".yaml", ".yml")
UNSUPPORTED_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".rtf", ".pdf", ".toml", ".ini", ".xml", ".html")

MAX_ROWS = 20_000_000
MAX_PATH_LENGTH = 4096
MAX_TITLE_LINES = 50
DELIMITERS = ",;\t|"
# For a single column, whose commas belong to its texts. `read_text` lets no file with this character through.
NO_DELIMITER = "\x01"


class NotATable(Refusal):
    """The file is not a table of the wanted kind at all, as opposed to a damaged one."""


@dataclass(frozen=True)
class TableKind:
    """What a caller expects of a table."""

    file_columns: ColumnGroups
    text_columns: ColumnGroups
    names_file: Callable[[str], bool]
    """Whether a cell looks like the name of one of its files."""
    allows_bare_text: bool
    """Whether a list of texts will do, with no files and no header."""
    example: str
    """A record in JSON, for messages."""

    def known_columns(self, names: Sequence[str]) -> list[str]:
        return columns_among(names, self.file_columns) + columns_among(names, self.text_columns)

    def has_both_columns(self, names: Sequence[str]) -> bool:
        return bool(columns_among(names, self.file_columns) and columns_among(names, self.text_columns))


class Record(NamedTuple):
    where: str
    """The file, and the line or entry, for messages."""
    cells: Sequence[tuple[str, Any]]
    """Pairs of column and value, and not a dict, so that a column which is given twice is seen."""

    def text(self, columns: Sequence[str], what: str) -> str:
        """The caption or prompt that `columns` hold, or "". Several columns must agree."""
        found = {tidy(value): name for name, value in self._filled(columns)}
        if len(found) > 1:
            raise self._ambiguous(what, found.values())
        return next(iter(found), "")

    def path(self, columns: Sequence[str], what: str) -> str:
        """The path that `columns` hold, as typed, or "". A bare file name beside its full path is the same file."""
        found = {value.strip(): name for name, value in self._filled(columns)}
        longest = max(found, key=len, default="")
        with_slashes = "/" + longest.replace("\\", "/")
        if any(other != longest and not with_slashes.endswith(f"/{other}") for other in found):
            raise self._ambiguous(what, found.values())
        if len(longest) > MAX_PATH_LENGTH:
            raise Refusal(
                f"{self.where}: the path has {len(longest):,} characters, and the limit is {MAX_PATH_LENGTH:,}."
            )
        return longest

    def _filled(self, columns: Sequence[str]) -> Iterator[tuple[str, str]]:
        for name, cell in self.cells:
            if name not in columns:
                continue
            value = _first_item(cell)
            if not isinstance(value, str | None):
                raise Refusal(f"{self.where}: {name} must be text, or a list whose first item is text.")
            if value and tidy(value):
                yield name, value

    def _ambiguous(self, what: str, columns: Iterable[str]) -> Refusal:
        return Refusal(
            f"{self.where}: the {what} is ambiguous, as the fields {' and '.join(columns)} differ. "
            "Remove or rename all but one."
        )


class Table(NamedTuple):
    records: list[Record]
    """A bare text is a record with the one column `prompt`."""
    is_plain_text: bool = False
    """Whether the file has no structure, so that each line became a record."""


def read_table(file: Path, encoding: str | None, kind: TableKind) -> Table:
    suffix = file.suffix.casefold()
    if suffix in UNSUPPORTED_SUFFIXES:
        raise NotATable(f"{file}: {suffix} files are not read. Save it as CSV, JSON or plain text.")
    if suffix == ".parquet":
        return Table(_parquet_records(file, kind))
    text = read_text(file, encoding)
    if suffix in YAML_SUFFIXES:
        return Table(_yaml_records(file, text, kind))
    if suffix in JSON_SUFFIXES or _starts_like_json(text):
        return Table(_json_records(file, text, kind))

    lines = text.split("\n")
    may_be_plain_text = kind.allows_bare_text and suffix not in CSV_SUFFIXES
    header = _find_header(file, lines, kind, may_be_plain_text)
    if header is None and may_be_plain_text:
        records = [_bare_text(f"{file}, line {number}", line) for number, line in enumerate(lines, 1) if tidy(line)]
        return Table(records, is_plain_text=True)
    header = header or _single_column(file, lines, kind)
    if may_be_plain_text and header.delimiter == NO_DELIMITER and columns_among(header.columns, kind.text_columns):
        # A heading such as "Prompts:" above plain lines.
        return Table(list(_csv_records(file, lines, header._replace(columns=["prompt"]), kind)), is_plain_text=True)
    return Table(list(_csv_records(file, lines, header, kind)))


def _bare_text(where: str, text: str) -> Record:
    return Record(where, [("prompt", text)])


# Columns


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def columns_among(names: Sequence[str], groups: ColumnGroups) -> list[str]:
    """Those of `names` that are in the first group that has any."""
    for group in groups:
        if found := [name for name in names if column_key(name) in group]:
            return found
    return []


def column_names(records: Iterable[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name, _ in record.cells))


def sentence_columns(records: Sequence[Record]) -> list[str]:
    """The columns that could hold captions: most of their cells are sentences."""
    counts: Counter[str] = Counter()
    for record in records:
        counts.update(name for name, value in record.cells if _is_sentence(_first_item(value)))
    return [name for name, count in counts.items() if count > len(records) / 2 and "negative" not in column_key(name)]


def warn_of_wrong_column(file: Path, records: Sequence[Record], columns: Sequence[str], what: str) -> None:
    """Warn where the texts in `columns` are probably not the ones that the user means."""
    texts = {record.text(columns, what) for record in records} - {""}
    if texts and all(re.fullmatch(r"""(?s)\[\s*['"].*['"]\s*\]""", text) for text in texts):
        log.warning(
            "%s: every %s is a list that was printed into a cell. It is used as typed, with its brackets and quotes. "
            "Put one %s in each cell, or save the table as JSON.",
            *(file, what, what),
        )
    if len(texts) != 1:
        return
    # A captioning tool keeps its instruction in `prompt`, and writes its answers into another column.
    for other in sentence_columns(records):
        values = {str(_first_item(dict(record.cells).get(other)) or "") for record in records} - {""}
        if other not in columns and len(values) > 1:
            log.warning(
                "%s: every row has the same %s, %r, while the column %r differs from row to row. "
                "If that column is the one to use, remove %r and rename %r to %s.",
                *(file, what, min(texts)[:80], other, columns[0], other, what),
            )
            return


def _first_item(value: Any) -> Any:
    if isinstance(value, list):
        return value[0] if value else None
    return value


def _is_sentence(value: Any) -> bool:
    """Two words, or a run of a script that is written without spaces; but not a path."""
    if not isinstance(value, str) or re.search(r"\.\w{2,4}$", value):
        return False
    return bool(re.search(r"[^\W\d]\W? +[^\W\d]|[\u3040-\u9fff]{4}", value))


# CSV


class _Header(NamedTuple):
    first_row: int
    """The index of the line where the data starts."""
    delimiter: str
    columns: list[str]


def _find_header(file: Path, lines: list[str], kind: TableKind, may_be_plain_text: bool) -> _Header | None:
    """The first line that names a file column and a text column; failing that, the widest that names one of them.

    `csv.Sniffer` is misled by titles, and by the commas in captions.
    """
    first = _first_filled(lines)
    candidates: list[_Header] = []
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        for delimiter in DELIMITERS:
            cells = _split(line, delimiter)
            if len(cells) > 1 and kind.names_file(cells[0]):  # A row of data.
                if len(cells) == 2 and index == first and file.suffix.casefold() != ".txt":
                    return _Header(index, delimiter, ["path", "caption"])
                continue
            if not kind.known_columns(cells):
                continue
            could_be_prompt = may_be_plain_text or any(each.delimiter == NO_DELIMITER for each in candidates)
            if kind.allows_bare_text and could_be_prompt and _reads_as_sentence(line, delimiter, cells, kind):
                continue
            header = _Header(index + 1, delimiter if len(cells) > 1 else NO_DELIMITER, cells)
            if kind.has_both_columns(cells):
                return header
            if index == first or not may_be_plain_text:
                candidates.append(header)
    return max(candidates, key=lambda header: len(header.columns), default=None)


def _first_filled(lines: list[str]) -> int:
    return next((index for index, line in enumerate(lines) if line.strip()), 0)


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
    return [unquote(cell) for cell in cells]


def _reads_as_sentence(line: str, delimiter: str, cells: list[str], kind: TableKind) -> bool:
    """True of "neon sign, text", and false of "image, prompt" and "category,prompt"."""
    if delimiter == "\t" or f"{delimiter} " not in line:
        return False
    familiar = (*kind.file_columns, *kind.text_columns, *OTHER_COLUMNS)
    return not all(columns_among([cell], familiar) for cell in cells)


def _single_column(file: Path, lines: list[str], kind: TableKind) -> _Header:
    """For a CSV with no header. A separator must then belong to a text: a comma or semicolon with a space after it."""
    first = _first_filled(lines)
    if not kind.allows_bare_text:
        raise NotATable(f"{file}, line {first + 1}: no header names the clip and its caption, as file_name,text does.")
    for number, line in enumerate(lines[:MAX_TITLE_LINES], 1):
        is_one_quoted_cell = re.fullmatch(r'"(?:[^"]|"")*+"?', line.strip())
        if not is_one_quoted_cell and re.search(r"[,;](?! )|[\t|]", line):
            raise NotATable(f"{file}, line {number}: no header says which column holds the prompts. Name it prompt.")
    word = unquote(lines[first])
    if re.fullmatch(r"\w{1,40}", word):
        log.warning("%s: its first row, %r, is read as a prompt. If it is a header, rename it to prompt.", file, word)
    return _Header(0, NO_DELIMITER, ["prompt"])


def _csv_records(file: Path, lines: list[str], header: _Header, kind: TableKind) -> Iterator[Record]:
    delimiter, columns = header.delimiter, header.columns
    csv.field_size_limit(MAX_BYTES - 1)  # A long caption is refused later, with its clip's name.
    body = _without_spaces_after_quotes("\n".join(lines[header.first_row :]), delimiter)
    reader = csv.reader(io.StringIO(body), delimiter=delimiter, skipinitialspace=True, strict=True)
    header_keys = [column_key(name) for name in columns]
    while True:
        where = f"{file}, line {header.first_row + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise Refusal(
                f"{where}: a quoted cell is not closed where it ends ({error}). "
                'Put double quotes around the whole cell, and write a quote inside it as "".'
            ) from error
        if cells is None:
            return
        if not any(cell.strip() for cell in cells):
            continue
        if len(cells) == len(columns) and [column_key(cell) for cell in cells] == header_keys:
            continue  # Two files were joined, each with its header.
        if any(cell.strip() for cell in cells[len(columns) :]):
            raise Refusal(
                f"{where}: {len(cells)} cells, where the header has {len(columns)}. "
                f"Put double quotes around a text that holds {delimiter!r}."
            )
        if any(_holds_another_row(cell, delimiter, kind) for cell in cells):
            raise Refusal(f"{where}: a quote opens here and runs into the next row. Close it.")
        yield Record(where, list(zip(columns, cells, strict=False)))


def _without_spaces_after_quotes(body: str, delimiter: str) -> str:
    """Spaces after a closing quote break the format, but can mean only one thing."""
    separator = re.escape(delimiter)
    quoted_cell = rf'( *+"(?:[^"]|"")*+")[ \xa0]*+(?={separator}|\n|\Z)'
    other_cell = rf"([^{separator}\n]+)"
    return re.sub(f"{quoted_cell}|{other_cell}", lambda match: match[1] or match[2], body)


def _holds_another_row(cell: str, delimiter: str, kind: TableKind) -> bool:
    later_lines = cell.split("\n")[1:]
    return any(delimiter in line and kind.names_file(line.split(delimiter)[0]) for line in later_lines)


# JSON and YAML. In a parsed document, an object is a tuple of its (name, value) pairs, and numbers stay as typed.


def _starts_like_json(text: str) -> bool:
    """An object, or a list of objects or texts. A prompt such as "[close-up] a cat" is neither."""
    return bool(re.match(r'\s*+(\[\s*+)?\{\s*+"|\s*+\[\s*+"', text))


def json_documents(file: Path, text: str, error_type: type[Refusal]) -> Iterator[tuple[int, Any]]:
    """The documents of a JSON or JSON Lines file, each with the number of its first line."""
    # NaN is what pandas writes for an empty cell.
    decoder = json.JSONDecoder(
        object_pairs_hook=tuple, parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
    )
    not_space = re.compile(r"\S")
    line = 1
    start = end = 0
    while following := not_space.search(text, end):
        line += text.count("\n", start, following.start())
        start = following.start()
        try:
            document, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg} (column {error.colno})"
            raise error_type(f"{file}, line {error.lineno}: not valid JSON: {cause}.") from error
        except RecursionError as error:
            raise error_type(f"{file}, line {line}: the JSON is nested too deeply.") from error
        yield line, document


def _json_records(file: Path, text: str, kind: TableKind) -> list[Record]:
    # A damaged manifest must stop the run. Some other damaged JSON file in the dataset's folder must not.
    keys = re.findall(r"""["'“](\w+)["'”]\s*:""", text[:65536])
    error_type = Refusal if kind.has_both_columns(keys) else NotATable
    records: list[Record] = []
    for line, document in json_documents(file, text, error_type):
        records += _document_records(f"{file}, line {line}", document, kind, error_type)
    return records


class _YamlLoader(yaml.SafeLoader):
    """Gives documents in the form of `json_documents`."""

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))

    def construct_fields(self, node: yaml.MappingNode) -> tuple[tuple[str, Any], ...]:
        return tuple((str(name), value) for name, value in self.construct_pairs(node, deep=True))


_YamlLoader.add_constructor("tag:yaml.org,2002:map", _YamlLoader.construct_fields)
for _type in ("bool", "int", "float", "timestamp"):
    _YamlLoader.add_constructor(f"tag:yaml.org,2002:{_type}", _YamlLoader.construct_text)


def _yaml_records(file: Path, text: str, kind: TableKind) -> list[Record]:
    try:
        documents = list(yaml.load_all(text, _YamlLoader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise NotATable(f"{file}, line {line}: not valid YAML: {error.problem}.") from error
    except (yaml.YAMLError, RecursionError) as error:
        raise NotATable(f"{file} is not valid YAML: {first_line(error)}") from error
    records: list[Record] = []
    for document in documents:
        if isinstance(document, str):  # YAML joins plain lines into one text.
            raise NotATable(f'{file} is not a YAML list. Start each entry with "- ", or name the file .txt.')
        records += _document_records(str(file), document, kind, NotATable)
    return records


def _document_records(place: str, document: Any, kind: TableKind, error_type: type[Refusal]) -> Iterator[Record]:
    items = _items(document, kind)
    for number, item in enumerate(items, 1):
        where = place if item is document else f"{place}, entry {number}"
        if isinstance(item, tuple):
            yield Record(where, item)
        elif isinstance(item, str) and kind.allows_bare_text:
            yield _bare_text(where, item)
        elif item is not None:
            raise error_type(f"{where}: expected an object such as {kind.example}.")


def _items(document: Any, kind: TableKind) -> list[Any]:
    """The entries of a document: a list, a list under a key, a map from files to texts, columns, or a single entry."""
    if isinstance(document, list):
        return document
    if not isinstance(document, tuple) or not document:
        return [document]
    if all(kind.names_file(name) for name, _ in document):
        return [_with_path(name, value) for name, value in document]

    names = [name for name, _ in document]
    file_columns = columns_among(names, kind.file_columns)
    text_columns = columns_among(names, kind.text_columns)
    for name, value in document:
        is_own_file = name in file_columns and isinstance(value, str) and kind.names_file(value)
        # A description beside a list describes the list.
        is_own_text = name in text_columns and isinstance(value, str) and column_key(name) != "description"
        if is_own_file or is_own_text:
            return [document]

    lists = {name: value for name, value in document if isinstance(value, list) and value}
    tables = [value for value in lists.values() if _is_list_of_records(value, kind)]
    if len(tables) == 1:
        return tables[0]
    columns = {name: lists[name] for name in file_columns + text_columns if name in lists}
    if kind.has_both_columns(list(columns)) and len({len(values) for values in columns.values()}) == 1:
        return [tuple(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if kind.allows_bare_text and not kind.has_both_columns(list(columns)):
        listed = [name for name in lists if name in text_columns or column_key(name) == "data"]
        if not listed and not text_columns:
            listed = list(lists)
        if len(listed) == 1:
            return lists[listed[0]]
    return [document]


def _with_path(path: str, value: Any) -> tuple[tuple[str, Any], ...]:
    if isinstance(value, tuple):
        return (("path", path), *value)
    return ("path", path), ("caption", value)


def _is_list_of_records(values: list[Any], kind: TableKind) -> bool:
    if not isinstance(values[0], tuple):
        return False
    required = kind.text_columns if kind.allows_bare_text else kind.file_columns
    return bool(columns_among([name for name, _ in values[0]], required))


# Parquet


def _parquet_records(file: Path, kind: TableKind) -> list[Record]:
    """Only its columns of text are read: the others may hold embeddings, or whole videos."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        parquet = pq.ParquetFile(file)
        names = parquet.schema_arrow.names
        texts = [field.name for field in parquet.schema_arrow if _holds_text(field.type)]
        if not kind.allows_bare_text:
            _require_paths(file, names, texts, kind)
        if _uncompressed_bytes(parquet.metadata, texts) > MAX_BYTES or parquet.metadata.num_rows > MAX_ROWS:
            raise Refusal(f"{file} is past the limit of {MAX_BYTES:,} bytes of text or {MAX_ROWS:,} rows. Split it.")
        rows = parquet.read(texts).to_pylist()
    except (OSError, ValueError, pa.ArrowException) as error:
        raise NotATable(f"{file} is not readable Parquet: {first_line(error)}") from None
    return [Record(f"{file}, row {number}", list(row.items())) for number, row in enumerate(rows, 1)]


def _holds_text(arrow_type: Any) -> bool:
    """Strings, or a list or dictionary of them."""
    item_type = getattr(arrow_type, "value_type", arrow_type)
    return str(item_type) in ("string", "large_string", "string_view")


def _require_paths(file: Path, names: list[str], texts: list[str], kind: TableKind) -> None:
    if any(name.endswith("_bytes") for name in names):
        raise NotATable(f"{file} holds encoded rows, not clips. Give its folder as data.preprocessed_dir.")
    file_columns = columns_among(names, kind.file_columns)
    if file_columns and not columns_among(texts, kind.file_columns):
        raise NotATable(f"{file}: the column {file_columns[0]} holds no paths. Write its clips out as files.")


def _uncompressed_bytes(metadata: Any, columns: list[str]) -> int:
    total = 0
    for group_number in range(metadata.num_row_groups):
        group = metadata.row_group(group_number)
        for column_number in range(group.num_columns):
            chunk = group.column(column_number)
            if chunk.path_in_schema.partition(".")[0] in columns:
                total += chunk.total_uncompressed_size
    return total
