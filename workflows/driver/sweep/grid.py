"""From overrides in Hydra's syntax to the runs that they stand for."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import HydraException

from workflows.core.errors import Refusal, first_line

MOST_RUNS = 64


class Point(NamedTuple):
    swept: dict[str, str]
    """By key, the value as it would be typed."""
    overrides: list[str]


def title(folder: Path, swept: Mapping[str, str]) -> str:
    return " ".join([f"Run {folder.name}", *(f"{key}={value}" for key, value in swept.items())])


def points(overrides: Sequence[str]) -> list[Point]:
    """The last key changes fastest, as in Hydra."""
    choices = []
    swept = set()
    last_of: dict[str, int] = {}
    for index, text in enumerate(overrides):
        parsed = _parsed(text)
        key = parsed.key_or_group
        if key in last_of and (parsed.is_sweep_override() or last_of[key] in swept):
            raise Refusal(f"{key} is swept, and is given twice. Keep one.")
        last_of[key] = index
        if parsed.is_sweep_override():
            swept.add(index)
            choices.append([f"{parsed.get_key_element()}={value}" for value in _values(parsed)])
        else:
            choices.append([text])
    if math.prod(map(len, choices)) > MOST_RUNS:
        raise Refusal(f"That sweep has more than {MOST_RUNS} runs, which is the limit. Split it into several roots.")
    names = {index: key for key, index in last_of.items() if index in swept}
    return [
        Point({key: chosen[index].partition("=")[2] for index, key in names.items()}, list(chosen))
        for chosen in product(*choices)
    ]


def _parsed(text: str) -> Override:
    try:
        return OverridesParser.create().parse_overrides([text])[0]
    except HydraException as error:
        raise Refusal(
            f"Cannot read the override {text!r}: {first_line(error)}. Write key=value, or key=one,another. "
            "Text with commas, '#' or non-Latin letters needs inner quotes."
        ) from None


def _values(parsed: Override) -> list[str]:
    if parsed.key_or_group == "root":
        raise Refusal("root cannot be swept: each run gets a folder under it.")
    if not parsed.is_discrete_sweep() or parsed.value_type == ValueType.GLOB_CHOICE_SWEEP:
        raise Refusal(f"{parsed.input_line} does not list its values. Write a,b,c or range(START,END,STEP).")
    try:
        values = list(islice(parsed.sweep_string_iterator(), MOST_RUNS + 1))
    except (HydraException, ValueError, ArithmeticError) as error:
        raise Refusal(f"Cannot read the override {parsed.input_line!r}: {first_line(error)}") from None
    if not values:
        raise Refusal(f"{parsed.input_line} has no values.")
    if len(set(values)) < len(values):
        raise Refusal(f"{parsed.input_line} has a value twice.")
    return values
