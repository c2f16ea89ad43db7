"""The page and the closing words of a comparison of students."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from oracle.report import Table, Videos
from oracle.report import page as html
from workflows.driver.report import gap_chart, tables, words
from workflows.driver.verdict import questions
from workflows.driver.verdict.questions import Answer

Summary = Mapping[str, Any]


def strip_of(folder: Path, number: int) -> Path:
    """The video of one prompt, with every model side by side."""
    return folder / f"prompt-{number}.mp4"


def write(folder: Path, summary: Summary, prompts: Sequence[str], is_gated: bool, has_checker: bool) -> None:
    table = _table(summary)
    parts = [html.paragraph(_ending(summary)), "<h2>Is each student good? The best comes first.</h2>"]
    parts.append(tables.answers_table(_answers(summary, is_gated)))
    parts += [html.paragraph(line, "dim") for line in _copies(summary)]
    parts.append(html.titled(table))
    parts += gap_chart.section(_distinct(summary))
    for name, found in _distinct(summary).items():
        parts.append(tables.worst_samples(f"The worst samples of {name}", folder, found))

    parts.append("<h2>Every model, on the same prompt and seed</h2>")
    if has_checker:
        parts.append(html.paragraph("A red frame marks a video that the checker finds wrong.", "dim"))
    for number, prompt in enumerate(prompts, 1):
        parts.append(f'<div class="strip">{html.titled(Videos("", {prompt: strip_of(folder, number)}))}</div>')

    parts += [
        "<h2>The words on this page</h2>",
        html.definitions(words.MODELS | words.EVIDENCE | (words.CHECKER if has_checker else {})),
    ]
    parts.append(words.of_measures(table.header))
    for name, found in _distinct(summary).items():
        measures = found["measures"]
        parts.append(
            html.folded(f"{name}: every measure", [tables.measures_table(measures), words.of_measures(measures)])
        )
    html.write_page(folder / "report.html", f"Students of {summary['teacher']}", None, parts)


def closing(folder: Path, summary: Summary, is_gated: bool) -> str:
    lines = ["", *tables.as_lines(_table(summary)), ""]
    for name, answer in _answers(summary, is_gated).items():
        lines.append(f"{name}: good: {answer.word}. {' '.join(answer.why)}")
    lines += [*_copies(summary), "", f"Report: {folder / 'report.html'}", _ending(summary)]
    return "\n".join(lines)


def _distinct(summary: Summary) -> dict[str, Any]:
    return {name: found for name, found in summary["students"].items() if not found["same_as"]}


def _answers(summary: Summary, is_gated: bool) -> dict[str, Answer]:
    return {name: questions.good(found, is_gated) for name, found in _distinct(summary).items()}


def _table(summary: Summary) -> Table:
    rows = {row["title"]: row for row in summary["evaluation"].values() if not row.get("same_as")}
    return tables.evaluation_table(rows, "Every model")


def _copies(summary: Summary) -> list[str]:
    lines = []
    for name, found in summary["students"].items():
        if found["base"]:
            lines.append(f"{name} was sampled over {found['base']}.")
        if found["same_as"]:
            lines.append(f"{name} draws the very same videos as {found['same_as']}, so it has no row of its own.")
    return lines


def _ending(summary: Summary) -> str:
    best = summary["best"]
    ending = f"Best: {best}."
    tied = [name for name in summary["tied"] if name in _distinct(summary)]
    if tied:
        ending += f" Within the error, it ties with {', '.join(tied)}."
    if summary["students"][best]["good"] is False:
        ending += " None is good."
    return ending
