"""A verdict and its reasons."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from oracle.measure.statistics import Region
from oracle.media.stills import Source


@dataclass(frozen=True)
class Check:
    name: str
    passed: bool
    value: float | str | None = None
    """None where it could not be measured; `detail` then says why."""
    limit: float | str | None = None
    frame: int | None = None
    """The worst frame, counted from 0."""
    region: Region | None = None
    detail: str = ""
    is_floor: bool = False
    curve: np.ndarray | None = field(default=None, repr=False, compare=False)
    """The statistic for every frame."""
    limit_curve: np.ndarray | None = field(default=None, repr=False, compare=False)
    """Set where the limit follows the golden from frame to frame."""

    @property
    def status(self) -> str:
        if not self.passed:
            return "FAIL"
        return "skip" if self.value is None else "pass"

    def cells(self) -> list[str]:
        """Name, status, value, limit, place and detail, as every report words them."""
        limit = _text(self.limit)
        if isinstance(self.limit, float):
            limit = f"{'>=' if self.is_floor else '<='} {limit}"
        place = "" if self.frame is None else f"frame {self.frame}"
        if self.region:
            place += f", {self.region.width}x{self.region.height} at ({self.region.x}, {self.region.y})"
        return [self.name, self.status, _text(self.value), limit, place, self.detail]

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "passed": self.passed,
            "value": None if isinstance(self.value, float) and not math.isfinite(self.value) else self.value,
            "limit": self.limit,
            "frame": self.frame,
            "region": self.region._asdict() if self.region else None,
            "detail": self.detail,
        }


HEADER = ["check", "result", "value", "limit", "worst", "why"]
RERUN_HINT = "This clip would pass with `--tolerance rerun`, which suits a generator that does not repeat itself."


@dataclass(frozen=True)
class Result:
    clip: Source
    reference: Source | None
    checks: list[Check]
    notes: list[str]
    tolerance: str | None = None
    """None without a golden."""

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def passed(self) -> bool:
        return not self.failures

    @property
    def passes_as_rerun(self) -> bool:
        return RERUN_HINT in self.notes

    @property
    def verdict(self) -> str:
        return "pass" if self.passed else "fail"

    def __bool__(self) -> bool:
        """So that `assert oracle.check(...)` cannot pass by accident."""
        return self.passed

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    def to_dict(self) -> dict[str, Any]:
        checks = [check.to_dict() for check in self.checks]
        return {"verdict": self.verdict, "tolerance": self.tolerance, "checks": checks, "notes": self.notes}

    def headline(self) -> str:
        against = f"against {self.reference}" if self.reference else "without a golden"
        failed = f": {', '.join(check.name for check in self.failures)}" if self.failures else ""
        return f"{self.verdict.upper()} {self.clip} {against}{failed}"

    def table(self) -> str:
        rows = [HEADER]
        for check in self.checks:
            name, status, value, limit, place, detail = check.cells()
            if isinstance(check.value, str):  # words would stretch the columns of numbers
                value, limit, detail = "", "", detail or value
            rows.append([name, status, value, limit, place, detail])
        return "\n".join([*align(rows), *(f"note: {note}" for note in self.notes), self.headline()])


def align(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def _text(value: float | str | None) -> str:
    if value is None:
        return "-"
    return value if isinstance(value, str) else f"{round(value, 4):.4g}"
