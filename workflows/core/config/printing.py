"""Commands for messages, quoted both for Hydra and for the shell, so that they run as they are pasted."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString

from workflows.core.config.compose import literal


def command(name: str, keys: Mapping[str, Any], *before: str) -> str:
    """For a shell. `before` are arguments that are in Hydra's syntax already."""
    return shlex.join(["python", "-m", f"workflows.{name}", *before, *overrides(keys)])


def overrides(keys: Mapping[str, Any]) -> list[str]:
    return [f"{key}={_in_hydras_syntax(value)}" for key, value in keys.items()]


def _in_hydras_syntax(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_in_hydras_syntax, value))}]"
    if isinstance(value, Path):
        value = str(value)
    if not isinstance(value, str):
        return "null" if value is None else str(value).lower()
    is_plain = re.fullmatch(r"[A-Za-z_/.][\w/.:@-]*", value, re.ASCII)
    if is_plain and not re.fullmatch(r"(?i)true|false|null|nan|inf|\.\d.*", value):
        return value
    return QuotedString(literal(value), Quote.double).with_quotes()
