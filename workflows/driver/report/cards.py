"""The verdict, its measures and some samples, written into the cards of `student/` and `lora/`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oracle.files import atomic_path
from oracle.video import read_video
from workflows.core import markdown
from workflows.driver.report import tables
from workflows.driver.verdict.questions import Answer
from workflows.evaluation import pictures
from workflows.stages import model_card
from workflows.stages.plan import Plan

# By its row in the evaluation.
FOLDERS = {"student": "student", "adapter": "lora"}
SHOWN = ("model_calls", "accuracy", "correction", "local_correction", "diversity", "motion_ratio", "kernel_distance")


def write(plan: Plan, answers: Mapping[str, Answer], fault: str | None = None) -> None:
    """`answers` are those that were asked. `fault` says why the run was judged bad before it could ask any."""
    if not plan.run.manifest("export") or plan.run.outdated_by("export"):
        return
    evaluation = plan.run.result("evaluate") if "good" in answers and "evaluate" in plan.stages else None
    for subject, name in FOLDERS.items():
        folder = plan.run / name
        if not (folder / model_card.CARD).is_file():
            continue
        evidence = []
        if answers:
            rows = [[question.capitalize(), each.word, " ".join(each.why)] for question, each in answers.items()]
            evidence += ["## The verdict", markdown.table(["question", "answer", "why"], rows)]
        if evaluation:
            evidence += _measures(evaluation, subject)
            evidence += _samples(plan, folder, subject)
        model_card.fill_in(folder, verdict=_headline(answers, fault), evidence="\n\n".join(evidence))


def _headline(answers: Mapping[str, Answer], fault: str | None) -> str:
    failed = [question for question, answer in answers.items() if answer.fails]
    if failed or fault:
        why = markdown.text(fault) if fault else f"It is not {', and not '.join(failed)}."
        return f"> **Verdict: FAIL. Do not use this student.** {why}"
    if answers["good"].holds is False:
        return "> **Not good. Do not use this student.** Its run passed only because evaluation.gate is false."
    if "sound" not in answers:
        return model_card.NOT_JUDGED
    if answers["good"].holds:
        return "> **Verdict: pass.** It is sound, trained and good."
    return "> **Verdict: pass, but not shown to be good.** It is sound and trained."


def _measures(evaluation: Mapping[str, Any], subject: str) -> list[str]:
    rows = {name: evaluation["rows"][name] for name in ("teacher", "teacher_few_step", subject)}
    table = tables.evaluation_table({pictures.TITLES[name]: row for name, row in rows.items()}, columns=SHOWN)
    sections = [markdown.table(table.header, table.rows)]
    if measures := evaluation["distillation" if subject == "student" else subject]["measures"]:
        sections.append(markdown.table(tables.MEASURES_HEADER, tables.measure_rows(measures)))
    return sections


def _samples(plan: Plan, folder: Path, subject: str) -> list[str]:
    evaluation = plan.run / "evaluation"
    grids = {pictures.TITLES[name]: evaluation / f"{name}.grid.mp4" for name in ("teacher", subject)}
    with atomic_path(folder / "samples.png") as partial:
        partial.write_bytes((evaluation / "rows.png").read_bytes())
    tiles = {title: pictures.Tile(read_video(path), None) for title, path in grids.items()}
    pictures.write_strip(folder / "samples.mp4", tiles, plan.config.video.fps)
    return [
        "## Samples",
        "These are the first prompts of the evaluation, each at its first seed. [samples.mp4](samples.mp4) shows them "
        "in motion, beside the teacher's.",
        "![The middle frame of each sample](samples.png)",
    ]
