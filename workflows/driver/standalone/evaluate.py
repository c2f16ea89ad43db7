"""Any students against any teacher, which is sampled once: one table, one page, and the best of them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from oracle.files import say
from workflows.core import records
from workflows.core.config.schema import Config
from workflows.core.errors import OtherFamily, Refusal
from workflows.core.logs import counted
from workflows.driver import named_models
from workflows.driver.preflight import machine, prompt_lengths
from workflows.driver.preflight.data import TrainingData
from workflows.driver.preflight.prompts import choose_for_evaluation
from workflows.driver.report import comparison as report
from workflows.driver.resolve import ResolvedConfig
from workflows.driver.results import Evaluated
from workflows.driver.standalone.job import Task, carry_out, on_device, settle
from workflows.evaluation import features, pictures, ranking
from workflows.evaluation.ranking import Entry
from workflows.evaluation.scores import score
from workflows.runtime.world import join
from workflows.sampling import names
from workflows.sampling.model import ResolvedModel, check, is_student, resolve_students, resolve_teacher
from workflows.sampling.names import ModelRef
from workflows.stages import contest, prompts, showing
from workflows.stages.evaluator import Evaluator
from workflows.stages.job import Job
from workflows.stages.plan import Plan

FOLDER = "comparison"


def run(resolved: ResolvedConfig) -> Evaluated:
    config = on_device(resolved)
    with join(config.device) as world, ExitStack() as held:
        task = world.on_main(lambda: _prepare(resolved, config, held))
        world.on_all(task.plan.run.require_shared)
        compared = carry_out(task, world)
        summary = world.on_main(lambda: compared)
    folder, is_gated = task.plan.run / FOLDER, config.evaluation.gate
    if world.is_main:
        say(report.closing(folder, summary, is_gated))

    good = {name: found["good"] for name, found in summary["students"].items()}
    passed = good[summary["best"]] is not False or not is_gated
    return Evaluated(summary["best"], summary["tied"], good, passed, folder / "report.html", summary)


def _prepare(resolved: ResolvedConfig, config: Config, held: ExitStack) -> Task:
    """The root stays locked until `held` closes."""
    students = names.students_to_compare(config)
    teacher = names.teacher_to_compare(config, students[0])
    students = [names.with_base(student, config, resolved.composed.chosen, teacher) for student in students]
    teacher = names.with_overlay(teacher, config)
    students = [names.with_overlay(student, config, keeps_its_weights=not student.is_adapter) for student in students]
    named_models.refuse_unused_for_names(resolved, students)
    plan = _plan(config, teacher, students)
    machine.make_room(plan, resolved.composed.chosen)

    student_models = resolve_students(students, config, resolved.composed.given)
    teacher_model = resolve_teacher(teacher, config)
    if is_student(teacher_model.pipeline):
        raise Refusal(f"{teacher} is a few-step student. Are the two the wrong way round?")
    for student in students:
        names.warn_if_outdated(student)

    held.enter_context(plan.run.claim(plan.run.scale or config.scale, clear=False))
    settle(resolved, plan)
    for name in ("summary.json", "report.html"):
        (plan.run / FOLDER / name).unlink(missing_ok=True)
    return Task("evaluate", plan, partial(_compare, teacher_model, student_models))


def _plan(config: Config, teacher: ModelRef, students: Sequence[ModelRef]) -> Plan:
    """All that can be refused is, before any weights are downloaded."""
    plan = Plan(config, ["evaluate"], False, architecture=check(teacher, config))
    plan.run.check_ours()
    choose_for_evaluation(plan, prompts.read(config, "evaluation.prompt_file"), TrainingData())
    if len(students) > 1:
        plan.notes.append("That cost is for one student. Each other adds its own samples, but not the teacher's.")
    source = config.evaluation.prompt_file or "distillgate's own list"
    plan.notes.append(f"The prompts are from {source}. The result holds only if no student was trained on them.")
    for student in students:
        try:
            check(student, config)
        except OtherFamily as error:
            raise Refusal(f"The student is of another family than its teacher, {teacher.path}: {error}") from None
    prompt_lengths.require_whole(config, str(teacher.path), [request.prompt for request in plan.evaluation_requests])
    features.load(config.evaluation, torch.device("cpu"))
    return plan


def _compare(teacher_model: ResolvedModel, models: Sequence[ResolvedModel], job: Job) -> dict[str, Any]:
    """Rank 0 writes and returns the summary."""
    evaluator, asked = Evaluator(job, job.run / FOLDER), job.config.evaluation
    outcome = contest.run(evaluator, teacher_model, models)
    if not job.world.is_main:
        return {}
    summary = _summary(evaluator, teacher_model, models, outcome)
    report.write(evaluator.folder, summary, evaluator.shown_prompts, asked.gate, asked.checker)
    records.write_record(evaluator.folder / "summary.json", summary)
    return summary


def _summary(
    evaluator: Evaluator, teacher_model: ResolvedModel, models: Sequence[ResolvedModel], outcome: contest.Contest
) -> dict[str, Any]:
    """A student's files are numbered as it was given, and its row is placed by its rank."""
    teacher, baselines, rows_of_students = outcome
    students = {model.name: row for model, row in zip(models, rows_of_students, strict=True)}

    keys = {model.name: f"student-{number}" for number, model in enumerate(models, 1)}
    found: dict[str, dict[str, Any]] = {}
    for model in models:
        student = students[model.name]
        first = next(name for name, other in students.items() if other.candidate == student.candidate)
        found[model.name] = evaluator.conclusion(teacher, baselines[model.steps], student) | {
            "same_as": None if first == model.name else first,
            "base": f"{model.base} with {model.overlay}" if model.base and model.overlay else model.base,
            "worst": showing.write_worst(evaluator, keys[model.name], student, teacher),
        }
    theirs = score(teacher.drawn, teacher.drawn)
    ranked, tied = ranking.rank(
        {name: Entry(found[name]["good"], score(each.drawn, teacher.drawn), theirs) for name, each in students.items()}
    )

    tested = {"teacher": teacher}
    labels: dict[str, dict[str, Any]] = {"teacher": {"title": "Teacher"}}
    for calls, baseline in baselines.items():
        tested[f"teacher-{calls}"] = baseline
        labels[f"teacher-{calls}"] = {"title": f"Teacher, {counted(calls, 'call')}"}
    for name in ranked:
        tested[keys[name]] = students[name]
        labels[keys[name]] = {"title": name, "same_as": found[name]["same_as"]}
    rows = {key: evaluator.row(each, teacher) | labels[key] for key, each in tested.items()}
    _draw(evaluator, {key: showing.first_tiles(evaluator, key, each) for key, each in tested.items()}, rows)
    return {
        "teacher": teacher_model.title,
        "best": ranked[0],
        "tied": tied,
        "students": {name: found[name] for name in ranked},
        "evaluation": rows,
    }


def _draw(evaluator: Evaluator, tiles: pictures.Tiles, rows: Mapping[str, Any]) -> None:
    folder = evaluator.folder
    fps = evaluator.job.config.video.fps
    distinct = {key: row for key, row in tiles.items() if not rows[key].get("same_as")}
    pictures.write_grids(folder, tiles, fps)
    pictures.write_sheet(folder / "rows.png", distinct, rows, evaluator.shown_prompts)
    for index in range(len(evaluator.shown_prompts)):
        strip = {rows[key]["title"]: row[index] for key, row in distinct.items()}
        pictures.write_strip(report.strip_of(folder, index + 1), strip, fps)
