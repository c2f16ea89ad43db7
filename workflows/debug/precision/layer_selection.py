"""A section's `layers`: which linear layers it applies to."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass

from workflows.debug.names import nearest_layer
from workflows.debug.precision.yaml_reader import Node

log = logging.getLogger(__name__)

# By precedence. The last two combine.
EXACT, PATTERN, TYPES, NUMBERS = KEYS = (
    "exact_layer_names",
    "layer_name_regex_pattern",
    "layer_types",
    "layer_numbers",
)


@dataclass(frozen=True)
class Term:
    node: Node
    matches: Callable[[str], object]
    hint: Callable[[Collection[str]], str]


@dataclass(frozen=True)
class Selector:
    """A layer is selected if it matches some term of every group."""

    groups: tuple[tuple[Term, ...], ...]

    def select(self, layers: Collection[str]) -> list[str]:
        """Every term must match a layer, so that one misspelt name among several is still caught."""
        selected = list(layers)
        for group in self.groups:
            for term in group:
                if not any(map(term.matches, selected)):
                    among = "" if len(selected) == len(layers) else f" among those that {TYPES} selects"
                    raise term.node.refuse(f"{term.node.value!r} matches no linear layer{among}. {term.hint(selected)}")
            selected = [name for name in selected if any(term.matches(name) for term in group)]
        return selected


def layer_number(name: str) -> int | None:
    """The index of the layer's block: 3 for visual_transformer_blocks.3.feed_forward.in_layer."""
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


def parse(node: Node) -> Selector:
    fields = node.mapping(KEYS)
    if not fields:
        raise node.refuse(f"no selector is given. Add one of {', '.join(KEYS)}.")
    used = next(([key] for key in (EXACT, PATTERN) if key in fields), [key for key in KEYS if key in fields])
    if ignored := [key for key in fields if key not in used]:
        log.warning("%s: %s takes precedence, so %s has no effect.", node.where, used[0], " and ".join(ignored))
    return Selector(tuple(tuple(map(_TERMS[key], fields[key].items())) for key in used))


def _exact(node: Node) -> Term:
    wanted = node.text()
    return Term(node, lambda name: name == wanted, lambda layers: nearest_layer(wanted, layers))


def _pattern(node: Node) -> Term:
    try:
        pattern = re.compile(node.text())
    except re.error as error:
        raise node.refuse(f"{node.text()!r} is not a regular expression: {error}.") from None
    return Term(node, pattern.search, lambda layers: nearest_layer(pattern.pattern, layers))


def _type(node: Node) -> Term:
    wanted = node.text()
    return Term(node, lambda name: wanted == "all" or wanted in name, lambda layers: nearest_layer(wanted, layers))


def _numbers(node: Node) -> Term:
    if node.text() == "all":
        return Term(node, lambda name: True, _numbers_found)
    bounds = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", node.text())
    if not bounds or int(bounds[1]) > int(bounds[2] or bounds[1]):
        raise node.refuse(f'expected a block index, a range such as "2-5", or all, and found {node.value!r}.')
    first, last = int(bounds[1]), int(bounds[2] or bounds[1])
    return Term(node, lambda name: (n := layer_number(name)) is not None and first <= n <= last, _numbers_found)


def _numbers_found(layers: Collection[str]) -> str:
    numbers = [number for number in map(layer_number, layers) if number is not None]
    return f"The blocks are numbered {min(numbers)} to {max(numbers)}." if numbers else "None of them is in a block."


_TERMS = {EXACT: _exact, PATTERN: _pattern, TYPES: _type, NUMBERS: _numbers}
