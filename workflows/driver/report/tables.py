"""The tables that a run and a comparison both show."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from oracle.judge.result import align
from oracle.report import Table, Videos
from oracle.report import page as html
from workflows.driver.verdict import questions
from workflows.driver.verdict.questions import Answer

# From a row's key to its column's heading.
COLUMNS = {
    "model_calls": "calls",
    "seconds": "seconds",
    "correction": "correction",
    "local_correction": "local",
    "broken": "broken",
    "accuracy": "accuracy",
    "entropy": "entropy",
    "fidelity": "fidelity",
    "fidelity_stderr": "± s.e.",
    "coverage": "coverage",
    "diversity": "diversity",
    "edges_ratio": "edges",
    "motion_ratio": "motion",
    "saturation_ratio": "saturation",
    "prompt_match": "prompt match",
    "kernel_distance": "kernel distance",
    "subject_consistency": "consistency",
}
MEASURES_HEADER = ["against the teacher", "result", "student", "95% interval", "limit", "few-step teacher"]
KEY_TO_THE_TABLE = (
    "Calls and seconds are for one video. teacher_few_step is the teacher with no distillation, in the student's "
    "calls. docs/glossary.md explains the other words."
)
Rows = Mapping[str, Mapping[str, Any]]


def evaluation_table(
    rows: Rows, title: str = "Teacher, few-step teacher and student", columns: Iterable[str] = COLUMNS
) -> Table:
    shown = [key for key in columns if any(row[key] is not None for row in rows.values())]
    body = [[name, *(cell(row[key]) for key in shown), row["sampler"]] for name, row in rows.items()]
    return Table(title, ["", *(COLUMNS[key] for key in shown), "sampler"], body)


def cell(value: object) -> str:
    if value is None:
        return "n/a"
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def as_lines(table: Table) -> list[str]:
    return align([list(map(str, row)) for row in (table.header, *table.rows)])


def evaluation_text(result: Mapping[str, Any], with_findings: bool) -> str:
    """From the result of the `evaluate` stage."""
    lines = ["", *as_lines(evaluation_table(result["rows"])), KEY_TO_THE_TABLE]
    if with_findings:
        lines += ["", *questions.lines({"good": questions.all_good(result, is_gated=True)})]
    return "\n".join(lines)


def absent_figures(row: Mapping[str, Any]) -> list[str]:
    """A sentence for each reason why a row lacks some figures."""
    absent = defaultdict(list)
    for name, why in row["reasons"].items():
        absent[why].append(name)
    return [f"No {' or '.join(names)}: {why}." for why, names in absent.items()]


def answers_table(answers: Mapping[str, Answer]) -> str:
    """HTML, with a row for each label."""
    rows = [[label, answer.word, " ".join(answer.why)] for label, answer in answers.items()]
    styles = [_style(answer) for answer in answers.values()]
    return f'<div class="answers">{html.table(["", "", ""], rows, styles)}</div>'


def _style(answer: Answer) -> str:
    if answer.fails:
        return "FAIL"
    return "yes" if answer.holds else "skip"


def worst_samples(title: str, folder: Path, conclusion: Mapping[str, Any]) -> str:
    """HTML: the videos, from the worst."""
    videos = {
        f"{each['why'].capitalize()}. Seed {each['seed']} of: {each['prompt'][:100]}": folder / each["video"]
        for each in conclusion["worst"]
    }
    return html.titled(Videos(title, videos))


def measures_table(measures: Rows) -> str:
    """HTML: the student against its teacher on each measure."""
    return html.table(MEASURES_HEADER, measure_rows(measures), [found["status"] for found in measures.values()])


def measure_rows(measures: Rows) -> list[list[str]]:
    return [[name, *_measure_cells(found)] for name, found in measures.items()]


def _measure_cells(found: Mapping[str, Any]) -> list[str]:
    def number(value: float | None) -> str:
        if value is None:
            return ""
        return f"{value:+.3f}" if found["kind"] == "difference" else f"{value:.2f}x"

    lowest, highest = found["limits"]
    limits = []
    if lowest is not None:
        limits.append(f">= {number(lowest)}")
    if highest is not None:
        limits.append(f"<= {number(highest)}")
    interval = " to ".join(number(end) for end in found["interval"])
    return [found["status"], number(found["mean"]), interval, ", ".join(limits), number(found["teacher_few_step"])]
