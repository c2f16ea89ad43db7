"""Reading YAML so that every complaint names its place in the file."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from workflows.core.errors import Refusal, suggest


@dataclass(frozen=True)
class Node:
    """A value of the file, and the path of keys that leads to it."""

    value: Any
    where: str

    def error(self, problem: str) -> Refusal:
        return Refusal(f"{self.where}: {problem}")

    def mapping(
        self, keys: Collection[str] | None = None, kind: str = "key", *, of_mappings: bool = False
    ) -> dict[str, "Node"]:
        """A valid key with no value counts as absent, or in a mapping of mappings as an empty one."""
        if not isinstance(self.value, dict):
            found = "nothing" if self.value is None else repr(self.value)
            raise self.error(f"expected indented `key: value` lines, and found {found}.")
        children = {}
        for key, value in self.value.items():
            if keys is not None and key not in keys:
                raise self.error(f"unknown {kind} {key!r}. {suggest(str(key), keys)}")
            if value is not None:
                children[str(key)] = Node(value, f"{self.where} > {key}")
            elif of_mappings:
                children[str(key)] = Node({}, f"{self.where} > {key}")
        return children

    def required(self, fields: dict[str, "Node"], key: str, example: str) -> "Node":
        if key not in fields:
            raise self.error(f"`{key}` is missing. Add it, as in `{key}: {example}`.")
        return fields[key]

    def items(self) -> list["Node"]:
        """A single value counts as a list of one."""
        if self.value == []:
            raise self.error("the list is empty. Name at least one.")
        values = self.value if isinstance(self.value, list) else [self.value]
        return [Node(value, self.where) for value in values]

    def text(self) -> str:
        if isinstance(self.value, bool) or not isinstance(self.value, str | int) or self.value == "":
            raise self.error(f"expected a name, and found {self.value!r}.")
        return str(self.value)

    def choice(self, valid: Collection[str], kind: str) -> str:
        if self.text() not in valid:
            raise self.error(f"unknown {kind} {self.text()!r}. {suggest(self.text(), valid)}")
        return self.text()

    def flag(self) -> bool:
        if str(self.value).lower() not in ("true", "false"):
            raise self.error(f"expected True or False, and found {self.value!r}.")
        return str(self.value).lower() == "true"

    def integer(self, minimum: int) -> int:
        digits = str(self.value).removesuffix(".0")
        if not digits.removeprefix("-").isdecimal() or int(digits) < minimum:
            raise self.error(f"expected a whole number of {minimum} or more, and found {self.value!r}.")
        return int(digits)


class _Loader(yaml.SafeLoader):
    """PyYAML keeps only the last of two equal keys, which would drop a feature without a word."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} appears twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


def read(path: Path) -> Node:
    try:
        return Node(yaml.load(path.read_bytes(), _Loader), str(path))
    except OSError as error:
        raise Refusal(f"debug.config: cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = " ".join(part for part in (error.context, error.problem) if part)
        raise Refusal(f"{path}{line}: not valid YAML: {problem}.") from None
    except yaml.YAMLError as error:
        raise Refusal(f"{path} is not text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    except ValueError as error:
        raise Refusal(f"{path}: not valid YAML: {error}.") from None
