"""A run's report.html: the answers, the pictures and what failed. The rest is folded away."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from oracle.judge.result import Check, Result
from oracle.report import Curves, Videos
from oracle.report import page as html
from workflows.core.folder import RunFolder
from workflows.driver.report import gap_chart, overview, tables, words
from workflows.driver.verdict.questions import Answer
from workflows.evaluation import pictures
from workflows.stages.plan import Case, Plan
from workflows.training.tracking import read_metrics

CURVE_POINTS = 100
STAGE_TITLES = {"stage1": "Stage 1, training the teacher", "stage2": "Stage 2, distillation"}
Summary = Mapping[str, Any]


def write(plan: Plan, summary: Summary, case: Case, result: Result, answers: dict[str, Answer]) -> None:
    """`case` is the one whose video is shown, and `result` the oracle's for it."""
    rows = summary["evaluation"]
    training = answers["trained"].checks
    videos, worst_frame = html.evidence(result, f"The judged video: {case.request.prompt}")

    parts = [html.paragraph(" ".join(overview.account(plan.config, rows)))]
    parts += [html.paragraph(line, "dim") for line in summary["message"].splitlines()]
    parts.append(tables.answers_table({f"{name.capitalize()}?": answer for name, answer in answers.items()}))
    parts += _advice(summary)
    if rows:
        parts += _samples(plan, summary)
    parts += _failures([*training, *result.checks])
    parts.append(f'<div class="small">{videos}{"" if result.passed else worst_frame}</div>')
    if summary["adapter"]:
        parts += ["<h2>The adapter</h2>", html.paragraph(f"{plan.run.adapter}. {summary['adapter']['gap']}")]
    terms = words.MODELS | words.QUESTIONS | words.EVIDENCE | (words.CHECKER if plan.config.evaluation.checker else {})
    parts += ["<h2>The words on this page</h2>", html.definitions(terms)]

    if rows:
        parts.append(html.folded("Good: every measure", _every_measure(summary)))
    parts.append(html.folded("Trained: every check", [html.check_table(training), _meanings(training)]))
    sound = [*html.reasons(result), worst_frame if result.passed else "", *html.checks(result)]
    parts.append(html.folded("Sound: every check", [*sound, _meanings(result.checks)]))
    _write(plan, summary, parts)


def write_failure(plan: Plan, summary: Summary) -> None:
    """For a run that ended before it could be judged."""
    parts = [html.paragraph(line, "FAIL") for line in summary["message"].splitlines()]
    _write(plan, summary, [*parts, *_advice(summary)])


def _advice(summary: Summary) -> list[str]:
    return ["<h2>What to do</h2>", *map(html.paragraph, summary["advice"]["lines"])] if summary["advice"] else []


def _write(plan: Plan, summary: Summary, parts: list[str]) -> None:
    curves = html.folded("Losses and validation", [html.titled(chart) for chart in _curves(plan.run)])
    title = f"{plan.config.name}, scale={plan.config.scale}"
    html.write_page(plan.run / "report.html", title, summary["verdict"], [*parts, curves, _about_the_run(summary)])


def _samples(plan: Plan, summary: Summary) -> list[str]:
    folder = plan.run / "evaluation"
    caption = "The middle frame of each video. A column has one prompt and one seed."
    if plan.config.evaluation.checker:
        caption += " A red frame marks a video that the checker finds wrong."
    judged = {"Student": summary["distillation"]}
    if "adapter" in summary["evaluation"]:
        judged["Adapter"] = summary["adapter"]
    parts = gap_chart.section(judged)
    for label, found in judged.items():
        parts.append(tables.worst_samples(f"The {label.lower()}'s worst samples", folder, found))
    parts += ["<h2>The same prompts and seeds</h2>", html.paragraph(overview.task(plan.config))]
    parts.append(html.picture(folder / "rows.png", caption))
    grids = {
        ", ".join(pictures.title(name, row)): folder / f"{name}.grid.mp4" for name, row in summary["evaluation"].items()
    }
    parts.append(html.titled(Videos("The same videos, moving", grids)))
    for label, found in judged.items():
        amiss = {name: measure for name, measure in found["measures"].items() if measure["status"] != "pass"}
        if amiss:
            parts.append(f"<h2>Where the {label.lower()} departs from its teacher</h2>")
            parts += [tables.measures_table(amiss), words.of_measures(amiss)]
    return parts


def _every_measure(summary: Summary) -> list[str]:
    rows, measures = summary["evaluation"], summary["distillation"]["measures"]
    table = tables.evaluation_table(rows)
    absent = [html.paragraph(line, "dim") for line in tables.absent_figures(rows["student"])]
    return [tables.measures_table(measures), html.titled(table), *absent, words.of_measures([*table.header, *measures])]


def _failures(checks: Sequence[Check]) -> list[str]:
    failed = [check for check in checks if not check.passed]
    return ["<h2>Failing checks</h2>", html.check_table(failed), _meanings(failed)] if failed else []


def _meanings(checks: Sequence[Check]) -> str:
    return words.of_checks(check.name for check in checks)


def _about_the_run(summary: Summary) -> str:
    figures = {f"{stage} seconds": f"{seconds:.1f}" for stage, seconds in summary["seconds"].items()}
    figures |= {name.replace("_", " "): count for name, count in (summary["stage2"] or {}).items()}
    figures |= {f"{role} attention": backend["name"] for role, backend in summary["attention"].items()}
    notes = [html.paragraph(note) for note in summary["notes"]]
    return html.folded("This run", [*notes, html.table(["", ""], list(figures.items()))])


def _curves(run: RunFolder) -> list[Curves]:
    series: dict[tuple[str, str], dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in read_metrics(run.root):
        for name, value in record.items():
            if value is not None and name.endswith(("loss", "/fidelity", "/accuracy", "_to_teacher")):
                kind = "losses" if name.endswith("loss") else "validation"
                series[record["stage"], kind][name].append((record["step"], value))
    charts = []
    for (stage, kind), lines in series.items():
        title = f"{STAGE_TITLES.get(stage, stage)}: {kind}"
        smoothed = {name: _smoothed(points) for name, points in lines.items()}
        y_label = "loss (log scale)" if kind == "losses" else "score"
        charts.append(Curves(title, smoothed, log=kind == "losses", x_label="training step", y_label=y_label))
    return charts


def _smoothed(points: list[tuple[int, float]]) -> tuple[list[float], list[float]]:
    """Means over runs of steps: at batch 1, the loss mostly shows which sigma was drawn."""
    size = math.ceil(len(points) / CURVE_POINTS)
    runs = [points[start : start + size] for start in range(0, len(points), size)]
    return [fmean(step for step, _ in run) for run in runs], [fmean(value for _, value in run) for run in runs]
