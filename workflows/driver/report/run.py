"""A run's report.html, and its evaluation table."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from oracle.judge.result import Result, align
from oracle.report import Curves, Table, Videos
from oracle.report import page as html
from workflows.core.folder import RunFolder
from workflows.driver.verdict import questions
from workflows.driver.verdict.questions import Answer
from workflows.evaluation import pictures
from workflows.stages.plan import Plan
from workflows.training.tracking import read_metrics

COLUMNS = {
    "model_calls": "calls",
    "seconds": "seconds",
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
CURVE_POINTS = 100


def evaluation_table(rows: dict[str, dict[str, Any]]) -> Table:
    shown = [key for key in COLUMNS if any(row[key] is not None for row in rows.values())]

    def cell(value: float | None) -> str:
        return "n/a" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"

    body = [[name, *(cell(row[key]) for key in shown), row["sampler"]] for name, row in rows.items()]
    return Table("Teacher, few-step teacher and student", ["", *(COLUMNS[key] for key in shown), "sampler"], body)


def _absent(row: dict[str, Any]) -> list[str]:
    absent = defaultdict(list)
    for name, why in row["reasons"].items():
        absent[why].append(name)
    return [f"No {' or '.join(names)}: {why}." for why, names in absent.items()]


def evaluation_text(result: dict[str, Any], with_findings: bool) -> str:
    table, found = evaluation_table(result["rows"]), result["distillation"]
    lines = ["", *align([list(map(str, row)) for row in (table.header, *table.rows)])]
    good = questions.lines({"good": questions.good(found, is_gated=True)})
    return "\n".join([*lines, "", *good] if with_findings else lines)


def measures_table(measures: dict[str, dict[str, Any]]) -> str:
    def cells(name: str, found: dict[str, Any]) -> list[str]:
        def number(value: float | None) -> str:
            return "" if value is None else f"{value:+.3f}" if found["kind"] == "difference" else f"{value:.2f}x"

        limits = [f"{sign} {number(x)}" for sign, x in zip((">=", "<="), found["limits"], strict=True) if x is not None]
        interval, baseline = " to ".join(map(number, found["interval"])), number(found["teacher_few_step"])
        return [name, found["status"], number(found["mean"]), interval, ", ".join(limits), baseline]

    header = ["against the teacher", "result", "student", "95% interval", "limit", "few-step teacher"]
    return html.table(header, [cells(*each) for each in measures.items()], [x["status"] for x in measures.values()])


def page(plan: Plan, summary: dict[str, Any], result: Result | None, answers: dict[str, Answer]) -> list[str]:
    """The answers, the videos and what failed. The rest is folded away."""
    run, rows = plan.run, summary["evaluation"] if answers else None
    shown, rest = [html.paragraph(line, "" if answers else "FAIL") for line in summary["message"].splitlines()], []
    if answers:
        cells = [[f"{name.capitalize()}?", each.word, " ".join(each.why)] for name, each in answers.items()]
        styles = ["FAIL" if each.fails else "yes" if each.holds else "skip" for each in answers.values()]
        shown.append(f'<div class="answers">{html.table(["", "", ""], cells, styles)}</div>')
    if rows:
        videos = {
            ", ".join(pictures.title(name, row)): run / "evaluation" / f"{name}.grid.mp4" for name, row in rows.items()
        }
        shown.append(html.titled(Videos("The same prompts and seeds", videos)))
        shown.append(html.paragraph(" | ".join((plan.evaluation_prompts or [])[: pictures.SHOWN]), "dim"))
        measures = summary["distillation"]["measures"]
        if amiss := {name: found for name, found in measures.items() if found["status"] != "pass"}:
            shown.append(f"<h2>Where the student departs from its teacher</h2>{measures_table(amiss)}")
        absent = [html.paragraph(line, "dim") for line in _absent(rows["student"])]
        rest.append(
            html.folded("Good: every measure", [measures_table(measures), html.titled(evaluation_table(rows)), *absent])
        )
    if result is not None:
        training = answers["trained"].checks
        if failed := [check for check in (*training, *result.checks) if not check.passed]:
            shown.append(f"<h2>Failing checks</h2>{html.check_table(failed)}")
        videos_and_frame = html.evidence(result, f"The judged video: {plan.prompt}")
        unfolded = 1 if result.passed else 2
        shown += ['<div class="small">', *videos_and_frame[:unfolded], "</div>"]
        rest.append(html.folded("Trained: every check", [html.check_table(training)]))
        rest.append(
            html.folded(
                "Sound: every check", [*html.reasons(result), *videos_and_frame[unfolded:], *html.checks(result)]
            )
        )
    if summary["adapter"]:
        shown.append(f"<h2>The adapter</h2>{html.paragraph(f'{run.adapter}. ' + summary['adapter']['gap'])}")
    figures = {f"{stage} seconds": f"{seconds:.1f}" for stage, seconds in summary["seconds"].items()}
    figures |= {name.replace("_", " "): count for name, count in (summary["stage2"] or {}).items()}
    figures |= {f"{role} attention": backend["name"] for role, backend in summary["attention"].items()}
    notes = [*map(html.paragraph, summary["notes"]), html.table(["", ""], list(figures.items()))]
    return [
        *shown,
        *rest,
        html.folded("Losses and validation", map(html.titled, _curves(run))),
        html.folded("This run", notes),
    ]


def _curves(run: RunFolder) -> list[Curves]:
    series: dict[tuple[str, str], dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in read_metrics(run.root):
        for name, value in record.items():
            if value is not None and name.endswith(("loss", "/fidelity", "/accuracy", "_to_teacher")):
                kind = "losses" if name.endswith("loss") else "validation"
                series[record["stage"], kind][name].append((record["step"], value))
    return [
        Curves(f"{stage}: {kind}", {name: _smoothed(points) for name, points in lines.items()}, log=kind == "losses")
        for (stage, kind), lines in series.items()
    ]


def _smoothed(points: list[tuple[int, float]]) -> tuple[list[float], list[float]]:
    """Means over runs of steps: at batch 1, the loss mostly shows which sigma was drawn."""
    size = -(-len(points) // CURVE_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [fmean(step for step, _ in run) for run in runs], [fmean(value for _, value in run) for run in runs]
