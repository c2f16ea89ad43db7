"""sweep.csv and sweep.html: the runs from the best to the worst."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oracle.files import say, write_text
from oracle.report import Table, Videos
from oracle.report import page as html
from workflows.core import logs, records
from workflows.core.folder import RunFolder
from workflows.driver.report import tables, words
from workflows.driver.sweep import grid
from workflows.driver.verdict.judge import EXIT_STATUS
from workflows.evaluation import ranking

NOT_RUN = "not run"
VERDICTS = ("pass", "fail", "error", "stale", NOT_RUN)
MEASURES = [key for key in tables.COLUMNS if key not in ("model_calls", "seconds", "fidelity_stderr")]
# A spreadsheet takes a cell that begins so for a formula.
FORMULAS = ("=", "+", "-", "@", "\t", "\r", "\n")


@dataclass
class Row:
    run: RunFolder
    swept: Mapping[str, str]
    summary: Mapping[str, Any]
    ties: bool = False

    @property
    def good(self) -> bool | None:
        return self.summary.get("questions", {}).get("good", {}).get("holds")

    @property
    def why(self) -> str:
        """Why it is red, or broke."""
        answers = self.summary.get("questions", {}).values()
        faults = [" ".join(answer["why"]) for answer in answers if answer["holds"] is False and answer["gated"]]
        return (
            "" if self.summary["verdict"] == "pass" else " ".join(faults) or self.summary["message"].partition("\n")[0]
        )

    def cells(self) -> dict[str, Any]:
        student = (self.summary.get("evaluation") or {}).get("student", {})
        return {
            "run": self.run.root.name,
            **self.swept,
            "verdict": self.summary["verdict"],
            "good": {True: "yes", False: "NO", None: "not shown"}[self.good],
            "ties_with_best": "yes" if self.ties else "",
            "gap_closed": (self.summary.get("distillation") or {}).get("gap_closed"),
            **{key: student.get(key) for key in MEASURES},
        }


def rows_of(runs: Mapping[RunFolder, Mapping[str, str]], errors: Mapping[RunFolder, str]) -> list[Row]:
    """`errors` also has those of runs that wrote no summary."""
    rows = {}
    entries = {}
    for run, swept in runs.items():
        unjudged = {"verdict": "error" if run in errors else NOT_RUN, "message": errors.get(run, "")}
        summary = records.read_record(run / "summary.json")
        is_current = summary and (run not in errors or not summary["questions"])
        row = rows[run.root.name] = Row(run, swept, summary if summary and is_current else unjudged)
        good = row.good if row.summary["verdict"] == "pass" else False
        if row.summary.get("evaluation") and (entry := ranking.recall(run / "evaluation", good)):
            entries[run.root.name] = entry
    ranked, tied = ranking.rank(entries)
    for name in tied:
        rows[name].ties = True
    in_order = [rows[name] for name in dict.fromkeys([*ranked, *rows])]
    return sorted(in_order, key=lambda row: VERDICTS.index(row.summary["verdict"]))


def write(root: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*rows[0].cells(), "why"])
    writer.writerows([_as_text(cell) for cell in (*row.cells().values(), row.why)] for row in rows)
    write_text(root / "sweep.csv", text.getvalue())

    table = _table(rows)
    parts = [html.paragraph(_ending(rows)), html.titled(table)]
    parts += [html.paragraph(f"{_title(row)}: {row.why}", "FAIL") for row in rows if row.why]
    evaluated = [row for row in rows if row.summary.get("evaluation")]
    if evaluated:
        grids = {f"The teacher of run {evaluated[0].run.root.name}": evaluated[0].run / "evaluation/teacher.grid.mp4"}
        grids |= {_title(row): row.run / "evaluation/student.grid.mp4" for row in evaluated}
    else:
        grids = {_title(row): row.run.video for row in rows if row.summary.get("oracle")}
    if grids:
        parts.append(html.titled(Videos("The videos, from the best", grids)))
    parts.append(words.of_measures(tables.COLUMNS.get(str(key), str(key)) for key in table.header))
    html.write_page(root / "sweep.html", f"The sweep in {root}", None, parts)


def close(root: Path, rows: Sequence[Row]) -> int:
    """Prints the table, and returns the exit status of the best run."""
    lines = ["", *tables.as_lines(_table(rows)), "", f"Table: {root / 'sweep.csv'}", f"Page: {root / 'sweep.html'}"]
    say("\n".join(map(logs.plain, [*lines, _ending(rows)])))
    return EXIT_STATUS.get(rows[0].summary["verdict"], EXIT_STATUS["error"])


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(FORMULAS) else cell


def _table(rows: Sequence[Row]) -> Table:
    cells = [row.cells() for row in rows]
    header = [key for key in cells[0] if any(each[key] is not None for each in cells)]
    body = [[tables.cell(each[key]) for key in header] for each in cells]
    return Table("The runs, from the best", header, body)


def _title(row: Row) -> str:
    return grid.title(row.run.root, row.swept)


def _ending(rows: Sequence[Row]) -> str:
    best = rows[0]
    if best.summary["verdict"] != "pass":
        return "No run has passed."
    if not best.summary["evaluation"]:
        return "No run was evaluated, so those that passed are in no order."
    tied = ", ".join(row.run.root.name for row in rows if row.ties)
    return f"Best: {_title(best)}." + (f" Within the error, these runs tie with it: {tied}." if tied else "")
