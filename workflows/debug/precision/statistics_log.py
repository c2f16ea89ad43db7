"""The log of tensor statistics: JSON Lines, with one figure on each line."""

import json
import math
from pathlib import Path

from oracle.files import atomic_path
from workflows.core.errors import Refusal

VERSION = 1

Figure = tuple[str, str, str]  # layer, tensor, statistic


def append(path: Path, step: int, figures: dict[Figure, float]) -> None:
    lines = []
    for (layer, tensor, stat), value in figures.items():
        # JSON has no NaN or infinity. These become "NaN", "Infinity" and "-Infinity", which float() reads back.
        stored = value if math.isfinite(value) else json.dumps(value)
        record = {"version": VERSION, "step": step, "layer": layer, "tensor": tensor, "stat": stat, "value": stored}
        lines.append(json.dumps(record) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write("".join(lines))


def rewind(path: Path, step: int) -> None:
    """Keep the steps up to `step`. A last line that a crash cut short goes too."""
    if not path.exists():
        return
    with atomic_path(path) as temporary, path.open("rb") as old, temporary.open("wb") as new:
        for number, line in enumerate(old, 1):
            if line.endswith(b"\n") and line.strip() and _step_of(line, f"{path}, line {number}") <= step:
                new.write(line)


def _step_of(line: bytes, where: str) -> int:
    try:
        record = json.loads(line)
        version, step = int(record["version"]), int(record["step"])
    except (ValueError, KeyError, TypeError):
        raise Refusal(f"{where} is not a record of tensor statistics. Move the file away to resume.") from None
    if version > VERSION:
        raise Refusal(f"{where} has format version {version}, and this is {VERSION}. Upgrade distillgate to resume.")
    return step
