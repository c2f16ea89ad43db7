"""A section's `layers`: which linear layers it applies to."""

import logging
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from workflows.debug import suggest_layer
from workflows.debug.precision.yaml_reader import Node

log = logging.getLogger(__name__)

EXACT = "exact_layer_names"
PATTERN = "layer_name_regex_pattern"
TYPES = "layer_types"
NUMBERS = "layer_numbers"
KEYS = (EXACT, PATTERN, TYPES, NUMBERS)


@dataclass(frozen=True)
class Term:
    """One item of a selector's list."""

    node: Node
    matches: Callable[[str], bool]
    hint: Callable[[Collection[str]], str]  # what to say if it matches none of these layers


@dataclass(frozen=True)
class Selector:
    """A layer is selected if it matches some term of every group."""

    groups: list[list[Term]]

    def select(self, layers: Collection[str]) -> list[str]:
        """Every term must match a layer, so that one misspelt name among several is still caught."""
        selected = list(layers)
        for group in self.groups:
            for term in group:
                if not any(term.matches(name) for name in selected):
                    among = "" if len(selected) == len(layers) else f" among those that {TYPES} selects"
                    raise term.node.error(f"{term.node.value!r} matches no linear layer{among}. {term.hint(selected)}")
            selected = [name for name in selected if any(term.matches(name) for term in group)]
        return selected


def parse(node: Node) -> Selector:
    fields = node.mapping(KEYS)
    if not fields:
        raise node.error(f"no selector is given. Add one of {', '.join(KEYS)}.")
    if EXACT in fields:
        used = [EXACT]
    elif PATTERN in fields:
        used = [PATTERN]
    else:
        used = [key for key in (TYPES, NUMBERS) if key in fields]
    ignored = [key for key in fields if key not in used]
    if ignored:
        log.warning("%s: %s takes precedence, so %s has no effect.", node.where, used[0], " and ".join(ignored))
    groups = []
    for key in used:
        groups.append([_PARSERS[key](item) for item in fields[key].items()])
    return Selector(groups)


def _exact(node: Node) -> Term:
    wanted = node.text()
    return Term(node, lambda name: name == wanted, partial(suggest_layer, wanted))


def _pattern(node: Node) -> Term:
    try:
        pattern = re.compile(node.text())
    except re.error as error:
        raise node.error(f"{node.text()!r} is not a regular expression: {error}.") from None
    return Term(node, lambda name: pattern.search(name) is not None, partial(suggest_layer, pattern.pattern))


def _type(node: Node) -> Term:
    wanted = node.text()
    return Term(node, lambda name: wanted == "all" or wanted in name, partial(suggest_layer, wanted))


def _numbers(node: Node) -> Term:
    if node.text() == "all":
        return Term(node, lambda name: True, _describe_blocks)
    bounds = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", node.text())
    indices = range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1) if bounds else range(0)
    if not indices:
        raise node.error(f'expected a block index, a range such as "2-5", or all, and found {node.value!r}.')

    def matches(name: str) -> bool:
        index = _block_index(name)
        return index is not None and index in indices

    return Term(node, matches, _describe_blocks)


def _block_index(name: str) -> int | None:
    """3 for visual_transformer_blocks.3.feed_forward.in_layer, and None for a layer outside the blocks."""
    for part in name.split("."):
        if part.isdecimal():
            return int(part)
    return None


def _describe_blocks(layers: Collection[str]) -> str:
    indices = [index for index in map(_block_index, layers) if index is not None]
    if not indices:
        return "None of them is in a block."
    return f"The blocks are numbered {min(indices)} to {max(indices)}."


_PARSERS = {EXACT: _exact, PATTERN: _pattern, TYPES: _type, NUMBERS: _numbers}
