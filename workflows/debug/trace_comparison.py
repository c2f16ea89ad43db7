"""Reading two activation traces, ours or FastVideo's, and comparing them in the order of execution."""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from workflows.core.errors import Refusal
from workflows.debug.trace import NUMERIC_STATS, PREFIX, STATS

# The format is FastVideo's, whose records carry no version. A later one of ours would.
VERSION = 1
# The elements assumed for a tensor whose shape was not traced.
ASSUMED_SIZE = 10**6


class Place(NamedTuple):
    """Which tensor a record describes."""

    step: int | None
    module: str
    tensor: str
    call: int  # counts from 1: guidance calls the model twice in a step, and a file may hold several clips

    def __str__(self) -> str:
        step = "with no step" if self.step is None else f"at step {self.step}"
        call = f", call {self.call}" if self.call > 1 else ""
        return f"{self.module or 'the whole transformer'} ({self.tensor}) {step}{call}"


Trace = dict[Place, dict[str, Any]]  # each tensor's statistics, in the order of execution


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float

    def __str__(self) -> str:
        return f"rtol {self.relative:g}, atol {self.absolute:g}"


@dataclass(frozen=True)
class Comparison:
    diverged: bool
    lines: list[str]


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
            record = _parse_record(line, f"{path}, line {number}")
            key = (record.get("step"), record["module"], record["tensor"])
            calls[key] += 1
            trace[Place(*key, calls[key])] = {stat: record[stat] for stat in STATS if stat in record}
    if not trace:
        raise Refusal(f"{path} is empty. Record a trace with {PREFIX}ACTIVATIONS=1 and {PREFIX}OUTPUT={path}.")
    return trace


def _parse_record(line: str, where: str) -> dict[str, Any]:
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


def compare(a: Trace, b: Trace, tolerance: Tolerance) -> Comparison:
    shared = [place for place in a if place in b]
    if not shared:
        raise Refusal(f"The traces share no layer and step. Record both with the same {PREFIX}LAYERS and _STEPS.")
    if not all(a[place].keys() & b[place].keys() for place in shared):
        raise Refusal(f"The traces share no statistic. Record both with the same {PREFIX}STATS.")
    differing = [place for place in shared if _differences(a[place], b[place], tolerance)]
    same_records = a.keys() == b.keys()

    if differing:
        first = differing[0]
        lines = [f"First divergence: {first}", *_differences(a[first], b[first], tolerance)]
        lines.append(f"{len(differing)} of {len(shared)} shared records differ beyond the tolerance ({tolerance}).")
        earliest = next(place for place in shared if _differences(a[place], b[place], Tolerance(0, 0)))
        if earliest != first:
            lines.append(f"A smaller difference starts earlier, in {earliest}.")
    else:
        verdict = "No divergence" if same_records else "The traces hold different records"
        lines = [f"{verdict}: all {len(shared)} shared records agree ({tolerance})."]

    for name, own, other in (("first", a, b), ("second", b, a)):
        unmatched = [place for place in own if place not in other]
        if unmatched:
            lines.append(f"Only the {name} trace has {unmatched[0]}, and {len(unmatched) - 1} more.")
    for name, trace in (("first", a), ("second", b)):
        if broken := _first_non_finite(trace):
            lines.append(f"The {name} trace first holds NaN or infinity in {broken}.")
    return Comparison(diverged=bool(differing) or not same_records, lines=lines)


def _differences(a: dict[str, Any], b: dict[str, Any], tolerance: Tolerance) -> list[str]:
    """A line for each statistic on which two records disagree."""
    return [f"  {stat}: {a[stat]} against {b[stat]}" for stat in a if stat in b and not _agree(stat, a, b, tolerance)]


def _agree(stat: str, a: dict[str, Any], b: dict[str, Any], tolerance: Tolerance) -> bool:
    x, y = a[stat], b[stat]
    if stat not in NUMERIC_STATS or x is None or y is None:
        return x == y
    if not (math.isfinite(x) and math.isfinite(y)):
        return x == y or (math.isnan(x) and math.isnan(y))
    scale = max(abs(x), abs(y), _chance_size(stat, a), _chance_size(stat, b))
    return abs(x - y) <= tolerance.absolute + tolerance.relative * scale


def _chance_size(stat: str, record: dict[str, Any]) -> float:
    """What the sum or mean would be with random signs. After a LayerNorm the value itself is only rounding noise."""
    typical = record.get("abs_mean") or record.get("std") or 0.0
    if stat not in ("sum", "mean") or not math.isfinite(typical):
        return 0.0
    root = math.sqrt(max(1, math.prod(record.get("shape", [ASSUMED_SIZE]))))
    return typical * root if stat == "sum" else typical / root


def _first_non_finite(trace: Trace) -> Place | None:
    for place, record in trace.items():
        if not all(math.isfinite(record.get(stat) or 0) for stat in NUMERIC_STATS):
            return place
    return None
