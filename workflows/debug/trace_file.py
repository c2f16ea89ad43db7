"""Reading an activation trace, ours or FastVideo's."""

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from workflows.core.errors import Refusal
from workflows.debug.trace import NUMERIC_STATS, PREFIX, STATS

# The format is FastVideo's, whose records carry no version. A later one of ours would.
VERSION = 1


class Place(NamedTuple):
    step: int | None
    module: str
    tensor: str
    call: int  # counts from 1: guidance calls the model twice in a step, and a file may hold several clips

    def __str__(self) -> str:
        step = "with no step" if self.step is None else f"at step {self.step}"
        call = f", call {self.call}" if self.call > 1 else ""
        return f"{self.module or 'the whole transformer'} ({self.tensor}) {step}{call}"


Trace = dict[Place, dict[str, Any]]  # in the order of execution


def read(path: Path) -> Trace:
    try:
        data = path.read_bytes()
        lines = data.decode(json.detect_encoding(data)).splitlines()
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise Refusal(f"{path} is not an activation trace: it is not UTF-8 text.") from None
    trace: Trace = {}
    calls: Counter[tuple[int | None, str, str]] = Counter()
    for number, line in enumerate(lines, 1):
        if line.strip():
            record = _record(line, f"{path}, line {number}")
            site = record.get("step"), record["module"], record["tensor"]
            calls[site] += 1
            trace[Place(*site, calls[site])] = {stat: record[stat] for stat in STATS if stat in record}
    if not trace:
        raise Refusal(f"{path} is empty. Record a trace with {PREFIX}ACTIVATIONS=1 and {PREFIX}OUTPUT={path}.")
    return trace


def _record(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except ValueError:
        cut_short = line.startswith("{") and "}" not in line
        advice = "If a crash cut it short, delete that line." if cut_short else "A trace has one JSON object a line."
        raise Refusal(f"{where} is not a whole JSON record. {advice}") from None
    if not (isinstance(record, dict) and all(isinstance(record.get(key), str) for key in ("module", "tensor"))):
        raise Refusal(f'{where} is not from an activation trace, whose records have a "module" and a "tensor".')
    if record.get("version", VERSION) != VERSION:
        raise Refusal(f"{where} has format version {record['version']}, and this is {VERSION}. Upgrade distillgate.")
    for key in ("step", *NUMERIC_STATS):
        if record.get(key) is not None and type(record[key]) not in (int, float):
            raise Refusal(f'{where}: "{key}" must be a number or null, and is {record[key]!r}.')
    shape = record.get("shape", [])
    if not (isinstance(shape, list) and all(type(side) in (int, float) for side in shape)):
        raise Refusal(f'{where}: "shape" must be a list of sizes, and is {shape!r}.')
    return record
