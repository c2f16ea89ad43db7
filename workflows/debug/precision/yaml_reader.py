"""Reading YAML so that every complaint names its place in the file."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from workflows.core.errors import Refusal, suggest


@dataclass(frozen=True)
class Node:
    value: Any
    where: str

    def refuse(self, problem: str) -> Refusal:
        return Refusal(f"{self.where}: {problem}")

    def mapping(
        self, keys: Collection[str] | None = None, kind: str = "key", *, of_mappings: bool = False
    ) -> dict[str, "Node"]:
        """A valid key with no value counts as absent, or in a mapping of mappings as an empty one."""
        if not isinstance(self.value, dict):
            found = "nothing" if self.value is None else repr(self.value)
            raise self.refuse(f"expected indented `key: value` lines, and found {found}.")
        for key in self.value:
            if keys is not None and key not in keys:
                raise self.refuse(f"unknown {kind} {key!r}. {suggest(str(key), keys)}")
        return {
            str(key): Node({} if value is None else value, f"{self.where} > {key}")
            for key, value in self.value.items()
            if value is not None or of_mappings
        }

    def required(self, fields: dict[str, "Node"], key: str, example: str) -> "Node":
        if key not in fields:
            raise self.refuse(f"`{key}` is missing. Add it, as in `{key}: {example}`.")
        return fields[key]

    def items(self) -> list["Node"]:
        """A single value stands for a list of one."""
        if self.value == []:
            raise self.refuse("the list is empty. Name at least one.")
        return [Node(item, self.where) for item in (self.value if isinstance(self.value, list) else [self.value])]

    def text(self) -> str:
        if isinstance(self.value, bool) or not isinstance(self.value, str | int) or self.value == "":
            raise self.refuse(f"expected a name, and found {self.value!r}.")
        return str(self.value)

    def choice(self, valid: Collection[str], kind: str) -> str:
        if self.text() not in valid:
            raise self.refuse(f"unknown {kind} {self.text()!r}. {suggest(self.text(), valid)}")
        return self.text()

    def flag(self) -> bool:
        if str(self.value).lower() not in ("true", "false"):
            raise self.refuse(f"expected True or False, and found {self.value!r}.")
        return str(self.value).lower() == "true"

    def whole(self, least: int) -> int:
        digits = str(self.value).removesuffix(".0")
        if not digits.removeprefix("-").isdecimal() or int(digits) < least:
            raise self.refuse(f"expected a whole number of {least} or more, and found {self.value!r}.")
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
        problem = " ".join(filter(None, (error.context, error.problem)))
        raise Refusal(f"{path}{line}: not valid YAML: {problem}.") from None
    except yaml.YAMLError as error:
        raise Refusal(f"{path} is not text ({str(error).splitlines()[0]}). Save it as UTF-8.") from None
    except ValueError as error:
        raise Refusal(f"{path}: not valid YAML: {error}.") from None
