"""The run's own part of report.html, and its evaluation table."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from oracle.report import Curves, Table, Text, Videos
from oracle.report.sections import Section
from oracle.result import align
from workflows.core.folder import RunFolder
from workflows.training.tracking import read_metrics

COLUMNS = {
    "model_calls": "calls",
    "seconds": "seconds",
    "fidelity": "fidelity",
    "fidelity_stderr": "± s.e.",
    "coverage": "coverage",
    "diversity": "diversity",
    "motion_ratio": "motion",
    "saturation_ratio": "saturation",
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


def findings(rows: dict[str, dict[str, Any]], distillation: dict[str, Any]) -> list[str]:
    headline = {True: "Distillation worked.", False: "Distillation fell short.", None: "Distillation was not scored."}
    absent = defaultdict(list)
    for name, why in rows["student"]["reasons"].items():
        absent[why].append(name)
    return [
        headline[distillation["worked"]],
        *distillation["findings"],
        *(f"No {' or '.join(names)}: {why}." for why, names in absent.items()),
    ]


def evaluation_text(result: dict[str, Any]) -> str:
    table = evaluation_table(result["rows"])
    lines = align([list(map(str, row)) for row in (table.header, *table.rows)])
    return "\n".join(["", *lines, "", *findings(result["rows"], result["distillation"])])


def sections(run: RunFolder, summary: dict[str, Any]) -> list[Section]:
    found: list[Section] = [Text("This run", [summary["message"], *summary["notes"]])]
    if rows := summary["evaluation"]:
        found += [
            evaluation_table(rows),
            Text("Did distillation work?", findings(rows, summary["distillation"])),
            Videos("The same prompt and seed", {name: run / "evaluation" / f"{name}.mp4" for name in rows}),
        ]
    found += _curves(run)
    figures = {f"{stage} seconds": f"{seconds:.1f}" for stage, seconds in summary["seconds"].items()}
    figures |= {name.replace("_", " "): count for name, count in (summary["stage2"] or {}).items()}
    figures |= {f"{role} attention": backend["name"] for role, backend in summary["attention"].items()}
    return [*found, Table("Stages", ["", ""], list(figures.items()))]


def _curves(run: RunFolder) -> list[Curves]:
    series: dict[tuple[str, str], dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
    for record in read_metrics(run.root):
        for name, value in record.items():
            if value is not None and name.endswith(("loss", "/fidelity")):
                kind = "losses" if name.endswith("loss") else "validation fidelity"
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
