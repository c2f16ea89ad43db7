"""Comparing two activation traces in the order of execution."""

import math
from dataclasses import dataclass
from typing import Any

from workflows.core.errors import Refusal
from workflows.debug.trace import NUMERIC_STATS, PREFIX
from workflows.debug.trace_file import Place, Trace

# The elements assumed for a tensor whose shape was not traced.
ASSUMED_SIZE = 10**6


@dataclass(frozen=True)
class Tolerance:
    relative: float
    absolute: float


@dataclass(frozen=True)
class Outcome:
    diverged: bool
    lines: list[str]


def compare(a: Trace, b: Trace, tolerance: Tolerance) -> Outcome:
    shared = [place for place in a if place in b]
    if not shared:
        raise Refusal(f"The traces share no layer and step. Record both with the same {PREFIX}LAYERS and _STEPS.")
    if not all(a[place].keys() & b[place].keys() for place in shared):
        raise Refusal(f"The traces share no statistic. Record both with the same {PREFIX}STATS.")
    differing = {place: found for place in shared if (found := _differences(a[place], b[place], tolerance))}
    alone = {
        name: unmatched
        for name, own, other in (("first", a, b), ("second", b, a))
        if (unmatched := [place for place in own if place not in other])
    }
    limits = f"rtol {tolerance.relative:g}, atol {tolerance.absolute:g}"
    if differing:
        first = next(iter(differing))
        lines = [f"First divergence: {first}", *differing[first]]
        lines.append(f"{len(differing)} of {len(shared)} shared records differ beyond the tolerance ({limits}).")
        earliest = next(place for place in shared if _differences(a[place], b[place], Tolerance(0, 0)))
        if earliest != first:
            lines.append(f"A smaller difference starts earlier, in {earliest}.")
    else:
        verdict = "The traces hold different records" if alone else "No divergence"
        lines = [f"{verdict}: all {len(shared)} shared records agree ({limits})."]
    lines += [f"Only the {name} trace has {places[0]}, and {len(places) - 1} more." for name, places in alone.items()]
    for name, trace in (("first", a), ("second", b)):
        if broken := _first_non_finite(trace):
            lines.append(f"The {name} trace first holds NaN or infinity in {broken}.")
    return Outcome(bool(differing or alone), lines)


def _differences(a: dict[str, Any], b: dict[str, Any], tolerance: Tolerance) -> list[str]:
    return [f"  {stat}: {a[stat]} against {b[stat]}" for stat in a if stat in b and not _agree(stat, a, b, tolerance)]


def _agree(stat: str, a: dict[str, Any], b: dict[str, Any], tolerance: Tolerance) -> bool:
    x, y = a[stat], b[stat]
    if stat not in NUMERIC_STATS or x is None or y is None:
        return x == y
    if not (math.isfinite(x) and math.isfinite(y)):
        return x == y or (math.isnan(x) and math.isnan(y))
    scale = max(abs(x), abs(y), _cancelled(stat, a), _cancelled(stat, b))
    return abs(x - y) <= tolerance.absolute + tolerance.relative * scale


def _cancelled(stat: str, record: dict[str, Any]) -> float:
    """What a sum of such elements comes to by chance. After a LayerNorm the sum itself is only rounding noise."""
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
