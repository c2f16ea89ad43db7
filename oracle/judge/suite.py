"""A folder of clips against a folder of goldens, paired by name."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oracle.errors import OracleError
from oracle.files import StrPath
from oracle.judge.clip import check, require_tolerance
from oracle.judge.result import Result
from oracle.media import folders

EXIT_STATUS = {"pass": 0, "fail": 1, "refused": 2}


@dataclass(frozen=True)
class Case:
    name: str
    verdict: str
    """pass, fail, or refused where nothing could be judged."""
    why: str = ""
    result: Result | None = None

    def line(self) -> str:
        line = f"{self.verdict.upper():7} {self.name}"
        return f"{line}: {self.why}" if self.why else line

    def to_dict(self) -> dict[str, Any]:
        judged = {} if self.result is None else self.result.to_dict()
        return judged | {"name": self.name, "verdict": self.verdict, "why": self.why}


@dataclass(frozen=True)
class Suite:
    folder: Path
    reference: Path | None
    cases: list[Case]
    notes: list[str]

    @property
    def verdict(self) -> str:
        verdicts = {case.verdict for case in self.cases}
        return next(each for each in ("fail", "refused", "pass") if each in verdicts)

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        return self.passed

    def headline(self) -> str:
        against = f"against {self.reference}" if self.reference else "without goldens"
        counts = Counter(case.verdict for case in self.cases)
        words = {"pass": "passed", "fail": "failed", "refused": "not judged"}
        tally = ", ".join(f"{counts[verdict]} {word}" for verdict, word in words.items() if counts[verdict])
        return f"{self.verdict.upper()} {self.folder} {against}: {tally}"

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "clips": [case.to_dict() for case in self.cases], "notes": self.notes}


def check_suite(
    folder: StrPath, reference: StrPath | None = None, *, each: Callable[[Case], None] | None = None, **expected: Any
) -> Suite:
    """`expected` is as for `check`, and `each` hears of every case as it ends."""
    require_tolerance(expected.get("tolerance"))
    folder, home = Path(folder), None if reference is None else Path(reference)
    passed_over: list[Path] = []
    goldens = folders.clips_in(home, passed_over, skip=folder) if home else {}
    clips = folders.clips_in(folder, passed_over, skip=home)
    if not (clips or goldens):
        raise OracleError(" ".join([f"{folder} holds no clips.", *folders.passed_over_note(passed_over)]))
    cases = []
    for name in sorted(clips.keys() | goldens.keys()):
        if name not in clips:
            case = Case(name, "fail", f"the clip is missing, and {goldens[name]} is its golden")
        elif home and name not in goldens:
            case = Case(name, "refused", "its golden is missing. Look at the clip, and record it with `oracle accept`")
        else:
            case = _judged(name, clips[name], goldens.get(name), expected)
        cases.append(case)
        if each:
            each(case)
    notes = folders.passed_over_note(passed_over)
    if any(case.result is not None and case.result.tolerance == "rerun" for case in cases):
        notes.append("At `rerun`, a clip that has drifted from its golden can hide a local fault, such as a blotch.")
    return Suite(folder, home, cases, notes)


def _judged(name: str, clip: Path, golden: Path | None, expected: dict[str, Any]) -> Case:
    try:
        result = check(clip, golden, **expected)
    except OracleError as error:
        return Case(name, "refused", str(error))
    why = ", ".join(each.name for each in result.failures) if result["decode"].passed else result["decode"].detail
    hint = " (it would pass with `--tolerance rerun`)" if result.passes_as_rerun else ""
    return Case(name, result.verdict, why + hint, result)
