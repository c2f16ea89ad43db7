"""Prompt files: one prompt a line, or a table, which may give each prompt a start image."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from workflows.core.errors import Refusal
from workflows.core.logs import counted
from workflows.datasets.paths import FileFinder, names_image, names_video
from workflows.datasets.tables import (
    CAPTION_COLUMNS,
    PATH_COLUMNS,
    YAML_SUFFIXES,
    Record,
    TableKind,
    column_names,
    columns_among,
    read_table,
    warn_of_wrong_column,
)
from workflows.datasets.text import readable, require_short

log = logging.getLogger(__name__)

# VBench calls its column prompt_en.
PROMPT_COLUMNS = (*CAPTION_COLUMNS, ("prompten",))
# A row that has no image may have a clip, as in FastVideo's validation.json. Its first frame is then the image.
IMAGE_COLUMNS = (("image", "imagepath", "imagefile", "imagename", "img", "firstframe", "inputimage"), *PATH_COLUMNS)
# Where the options begin in a line of musubi-tuner's, such as "A kite rises --w 640 --h 480".
FIRST_OPTION = re.compile(r"(?:^|\s)--(?:w|h|f|d|s|g|l|n|i|fs|ci|cn)\s", re.IGNORECASE)


def _names_media(text: str) -> bool:
    return names_image(text) or names_video(text)


PROMPT_FILE = TableKind(
    IMAGE_COLUMNS, PROMPT_COLUMNS, _names_media, allows_bare_text=True, example='{"prompt": "A cat."}'
)


class Request(NamedTuple):
    """What one video is made from."""

    prompt: str
    image: str = ""
    """A picture or a clip. Without one, a model that needs an image gets the first frame of the prompt's first clip."""


class _Row(NamedTuple):
    prompt: str
    record: Record


def read_prompts(file: Path, encoding: str | None = None) -> list[str]:
    """The prompts alone. Any images that the file names are ignored."""
    return _filled_prompts(_read_rows(file, encoding))


def read_requests(file: Path, encoding: str | None = None) -> list[Request]:
    """The prompts with their start images. Either every row has an image, or none has."""
    rows = _read_rows(file, encoding)
    names = column_names(row.record for row in rows)
    column_groups = [columns_among(names, [group]) for group in IMAGE_COLUMNS]
    images = [_typed_image(row.record, column_groups) for row in rows]
    if not any(images):
        return [Request(prompt) for prompt in _filled_prompts(rows)]

    folder = file.absolute().parent
    finder = FileFinder([folder, folder / "images", folder / "videos"])
    requests = []
    for (prompt, record), image in zip(rows, images, strict=True):
        if not prompt and not image:
            continue
        if not prompt:
            raise Refusal(f"{record.where}: the image {image[:200]!r} has no prompt. Write one, or remove the row.")
        if not image:
            raise Refusal(f"{record.where}: the prompt has no image, as the others do. Give one, or remove the row.")
        found = finder.find(image)
        if found is None and "://" in image:
            raise Refusal(f"{record.where}: the image {image[:200]!r} is an address. Download it, and give its path.")
        if found is None:
            raise Refusal(f"{record.where}: the image {image[:200]!r} is missing. Give its path from {folder}.")
        requests.append(Request(prompt, str(found)))
    return requests


def _typed_image(record: Record, column_groups: list[list[str]]) -> str:
    for columns in column_groups:
        if path := record.path(columns, "image"):
            return path
    return ""


def _filled_prompts(rows: list[_Row]) -> list[str]:
    empty = [row.record for row in rows if not row.prompt and any(value for _, value in row.record.cells)]
    if empty:
        log.warning("%s has no prompt. Left out: %s like it.", empty[0].where, counted(len(empty), "row"))
    return [row.prompt for row in rows if row.prompt]


def _read_rows(file: Path, encoding: str | None) -> list[_Row]:
    """A row's prompt may be empty, but not every row's."""
    table = read_table(file, encoding, PROMPT_FILE)
    records = _parse_lines(file, table.records) if table.is_plain_text else table.records
    rows = [_Row(_prompt_of(file, record), record) for record in records]
    filled = [row for row in rows if row.prompt]
    if not filled:
        raise Refusal(f"{file} is empty: it holds no prompt. Write one prompt a line.")
    if all(_names_media(re.split(r"[,;\t|]", row.prompt, maxsplit=1)[0]) for row in filled):
        raise Refusal(
            f"{filled[0].record.where}: {filled[0].prompt[:80]!r} starts with a file's name, as does every prompt. "
            "To pair images with prompts, write a CSV whose header is image,prompt."
        )
    hashed = [row.record for row in filled if row.prompt.startswith("#")]
    if hashed:
        log.warning("%s starts with #, and is read as a prompt. If it is a comment, remove it.", hashed[0].where)
    warn_of_wrong_column(file, records, columns_among(column_names(records), PROMPT_COLUMNS), "prompt")
    return rows


def _prompt_of(file: Path, record: Record) -> str:
    names = [name for name, _ in record.cells]
    columns = columns_among(names, PROMPT_COLUMNS)
    if not columns:
        way_out = "Add one that is named prompt."
        if file.suffix.casefold() in YAML_SUFFIXES:
            way_out += " If the entry is a prompt with a colon in it, put it in quotes."
        raise Refusal(f"{record.where}: none of the fields ({', '.join(names)[:200]}) gives a prompt. {way_out}")
    prompt = record.text(columns, "prompt")
    if prompt != readable(prompt):
        raise Refusal(f"{record.where}: the prompt is not valid Unicode.")
    require_short(prompt, f"{record.where}: the prompt")
    return prompt


def _parse_lines(file: Path, records: list[Record]) -> list[Record]:
    """The lines of a text file, without the comments and options that musubi-tuner allows. `--i` gives an image."""
    lines = {record.where: record.text(["prompt"], "prompt") for record in records}
    prompts = {where: line for where, line in lines.items() if not re.match(r"#+(\s|$)", line)}
    if len(prompts) < len(lines):
        log.warning('%s: left out %s, starting with "# ".', file, counted(len(lines) - len(prompts), "comment line"))
    if _is_yaml_list(list(prompts.values())):
        raise Refusal(f'{file} is a list whose entries start with "- ". Remove the dashes, or name the file .yaml.')

    parsed = []
    ignored: list[str] = []
    for where, line in prompts.items():
        prompt, options = _split_options(line)
        parsed.append(Record(where, [("prompt", prompt), ("image", options.pop("--i", ""))]))
        ignored += options
    if ignored:
        log.warning(
            "%s: the options after its prompts (%s) are left out, and have no effect. "
            "Sizes, seeds and steps are set by keys, such as video.width.",
            file,
            ", ".join(dict.fromkeys(ignored))[:200],
        )
    return parsed


def _is_yaml_list(lines: list[str]) -> bool:
    """Whether the lines are "- text" or "- key: value", perhaps under a key. A list with bullets is the same."""
    is_key = [bool(re.match(r"---$|\w+:(\s|$)", line)) for line in lines]
    is_entry = [line.startswith("- ") for line in lines]
    return any(is_entry) and all(key or entry for key, entry in zip(is_key, is_entry, strict=True))


def _split_options(line: str) -> tuple[str, dict[str, str]]:
    first = FIRST_OPTION.search(line)
    if first is None:
        return line, {}
    options = {}
    for option in re.split(r"\s(?=--\w)", line[first.start() :].strip()):
        name, *value = option.split(maxsplit=1)
        options[name.casefold()] = "".join(value)
    return line[: first.start()], options
