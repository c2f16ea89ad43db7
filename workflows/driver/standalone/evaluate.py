"""Any students against any teacher, which is sampled once: one table, one page, and the best of them."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from oracle.files import say
from oracle.judge.result import align
from oracle.report import Videos
from oracle.report import page as html
from workflows.core import records
from workflows.core.config.compose import Composed
from workflows.core.config.schema import Config
from workflows.core.errors import OtherFamily, Refusal
from workflows.core.folder import RunFolder
from workflows.driver.preflight.prompts import require_whole, settle_evaluation
from workflows.driver.report import run as report
from workflows.driver.resolve import Command
from workflows.driver.standalone import setting_up
from workflows.driver.verdict import questions
from workflows.evaluation import features, pictures
from workflows.evaluation.good import QUALITIES
from workflows.evaluation.scores import findings, merit, score
from workflows.sampling import names as naming
from workflows.sampling.model import ResolvedModel, renoises
from workflows.sampling.names import ModelRef
from workflows.stages import prompts
from workflows.stages.evaluate import Evaluation, Tested
from workflows.stages.job import Job
from workflows.stages.plan import Plan

log = logging.getLogger(__name__)

PROMPTS = 16


def run(command: Command, composed: Composed) -> int:
    asked = composed.config
    students = naming.listed(
        "evaluation.student", asked.root if asked.evaluation.student is None else asked.evaluation.student
    )
    teacher = _teacher(asked, students[0])
    fixed: dict[str, Any] = {"evaluation.prompts": "held_out"}
    fixed |= {} if "root" in composed.given else {"root": f"data/{asked.name}_comparison"}
    fixed |= {} if "evaluation.max_prompts" in composed.given else {"evaluation.max_prompts": PROMPTS}
    config = setting_up.settle(command, composed, students[0] if students[0].habits() else teacher, fixed)
    plan = Plan(config, ["evaluate"], False, architecture=naming.survey(teacher, config))
    plan.run.check_ours()
    settle_evaluation(plan, prompts.read(config, "evaluation.prompt_file"), ())
    plan.notes.append("The prompts count as kept out of training. Nothing here can check that.")
    pipelines = [naming.pipeline_of(each, str(teacher.path)) for each in students]
    for student, pipeline in zip(students, pipelines, strict=True):
        try:
            architecture = naming.survey(pipeline, config)
        except OtherFamily as error:
            raise Refusal(f"The student is of another family than its teacher, {teacher.path}: {error}") from None
        if student.is_adapter:
            naming.check_adapter(student, config, architecture)
    require_whole(config, str(teacher.path), plan.evaluation_prompts or ())
    features.load(config.evaluation, torch.device("cpu"))
    subjects = [
        naming.subject(student, naming.fetched(pipeline, config), config, composed.given, may_teach=False)
        for student, pipeline in zip(students, pipelines, strict=True)
    ]
    taught = ResolvedModel(str(teacher.path), naming.fetched(teacher, config), config.evaluation.teacher_steps)
    if renoises(taught.pipeline):
        raise Refusal(f"{teacher} is a few-step student: its scheduler re-noises. Are the two the wrong way round?")

    with plan.run.claim(plan.run.scale or config.scale, clear=False), setting_up.working(command, plan) as job:
        for name in ("summary.json", "report.html"):
            (plan.run / "comparison" / name).unlink(missing_ok=True)
        summary = _compare(job, plan.run / "comparison", taught, subjects)
        _report(plan, plan.run / "comparison", summary)
    return int(summary["students"][summary["best"]]["good"] is False and config.evaluation.gate)


def _teacher(config: Config, student: ModelRef) -> ModelRef:
    run = student.run or RunFolder(Path(config.root))
    if not (config.evaluation.teacher or run.manifest("pretrain")):
        raise Refusal(f"{student} lies in no run, so its teacher is unknown. Give evaluation.teacher.")
    path = Path(config.evaluation.teacher).expanduser() if config.evaluation.teacher else run.root
    return ModelRef("evaluation.teacher", path / "teacher" if RunFolder(path).manifest("pretrain") else path)


def _compare(job: Job, folder: Path, taught: ResolvedModel, subjects: list[ResolvedModel]) -> dict[str, Any]:
    evaluation, counts = Evaluation(job, folder), sorted({each.steps for each in subjects}, reverse=True)
    with evaluation.using(taught, "teacher"):
        teacher = evaluation.test("teacher", *evaluation.choose_teacher())
        baselines = {
            n: evaluation.test(f"teacher-{n}", *evaluation.choose_baseline(teacher.candidate, n)) for n in counts
        }
    students = {x.name: evaluation.test_student(f"student-{n}", x) for n, x in enumerate(subjects, 1)}
    found = {x.name: evaluation.conclusion(teacher, baselines[x.steps], students[x.name]) for x in subjects}

    tested = {"teacher": ("Teacher", teacher)}
    tested |= {f"teacher-{n}": (f"Teacher, {n} call{'s' * (n > 1)}", each) for n, each in baselines.items()}
    tested |= {f"student-{n}": pair for n, pair in enumerate(students.items(), 1)}
    rows = {key: evaluation.row(each, teacher) | {"title": title} for key, (title, each) in tested.items()}
    shown = list(evaluation.seeds)[: pictures.SHOWN]
    pictures.write(folder, {key: each.tiles for key, (_, each) in tested.items()}, rows, shown, job.config.video.fps)
    return {"teacher": taught.name, **_best(teacher, students, found), "students": found, "evaluation": rows}


def _best(teacher: Tested, students: dict[str, Tested], found: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """One with no fault comes first. Another ties unless the best is clearly ahead of it in some quality."""
    theirs = score(teacher.drawn, teacher.drawn)
    scores = {name: score(each.drawn, teacher.drawn) for name, each in students.items()}
    best = max(scores, key=lambda name: (found[name]["good"] is not False, merit(scores[name], theirs)))

    def ties(name: str) -> bool:
        leads = findings(scores[best], scores[name], theirs)
        deciding = ["accuracy"] if "accuracy" in leads else [key for key in QUALITIES if key in leads]
        is_alike = (found[name]["good"] is False) == (found[best]["good"] is False)
        return is_alike and not any(leads[key].is_clear and leads[key].is_above for key in deciding)

    return {"best": best, "tied": [name for name in scores if name != best and ties(name)]}


def _report(plan: Plan, folder: Path, summary: dict[str, Any]) -> None:
    rows, best = summary["evaluation"], summary["best"]
    table = replace(report.evaluation_table({row["title"]: row for row in rows.values()}), title="Every model")
    answers = {name: questions.good(each, plan.config.evaluation.gate) for name, each in summary["students"].items()}
    ending = f"Best: {best}." + f" Within the error, it ties with {', '.join(summary['tied'])}." * bool(summary["tied"])
    ending += " None is good." * (answers[best].holds is False)
    cells = [[name, each.word, " ".join(each.why)] for name, each in answers.items()]
    styles = ["FAIL" if each.fails else "yes" if each.holds else "skip" for each in answers.values()]
    parts = [html.paragraph(ending), html.table(["student", "good?", "why"], cells, styles), html.titled(table)]
    grids = [(", ".join(pictures.title(key, row)), folder / f"{key}.grid.mp4") for key, row in rows.items()]
    shown = " | ".join((plan.evaluation_prompts or [])[: pictures.SHOWN])
    parts.append(f"<h2>The same prompts and seeds</h2>{html.paragraph(shown, 'dim')}")
    parts += [
        '<div class="small">',
        *(html.titled(Videos("", dict(grids[n : n + 3]))) for n in range(0, len(grids), 3)),
        "</div>",
    ]
    parts += [
        html.folded(f"{name}: every measure", [report.measures_table(x["measures"])])
        for name, x in summary["students"].items()
    ]
    html.write_page(folder / "report.html", f"Students of {summary['teacher']}", None, parts)
    records.write_record(folder / "summary.json", summary)
    lines = align([list(map(str, row)) for row in (table.header, *table.rows)])
    said = [f"{name}: good: {word}. {why}" for name, word, why in cells]
    say("\n".join(["", *lines, "", *said, "", f"Report: {folder / 'report.html'}", ending]))
