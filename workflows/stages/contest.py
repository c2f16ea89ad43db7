"""The order of an evaluation: the teacher, its best undistilled sampler for each number of calls, and the students."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from workflows.core.logs import counted
from workflows.evaluation.scores import merit, score
from workflows.evaluation.workload import FINALISTS, few_step_samplers
from workflows.methods.flow import Schedule
from workflows.sampling.model import ResolvedModel
from workflows.stages.corrector import correct
from workflows.stages.evaluator import Candidate, Evaluator, Tested

log = logging.getLogger(__name__)


class Contest(NamedTuple):
    teacher: Tested
    baselines: dict[int, Tested]
    """By the number of calls, from the most."""
    students: list[Tested]


def run(evaluator: Evaluator, teacher_model: ResolvedModel, models: Sequence[ResolvedModel]) -> Contest:
    """All ranks call this, and get the same result. Each holds only one transformer at a time."""
    budgets = sorted({model.steps for model in models}, reverse=True)
    with evaluator.using(teacher_model, "teacher"):
        teacher = evaluator.test_teacher()
        trials = {calls: _trials(evaluator, teacher, calls) for calls in budgets}
    # Where a right answer chooses the baseline, only the winner needs the teacher's correction.
    has_right_answers = evaluator.config.checker or score(teacher.drawn, teacher.drawn).memorises
    if not has_right_answers:
        correct(evaluator, teacher_model, [teacher, *chain(*trials.values())])

    finalists = {}
    with evaluator.using(teacher_model, "teacher"):
        for calls, rows in trials.items():
            finalists[calls] = [evaluator.test(row.candidate, row.tried) for row in _ranked(rows, teacher)[:FINALISTS]]
            if has_right_answers:
                finalists[calls] = _ranked(finalists[calls], teacher)[:1]

    students: list[Tested] = []
    for model in models:
        with evaluator.using(model, "sampling"):
            students.append(evaluator.test_student(students))
    correct(evaluator, teacher_model, [teacher, *chain(*finalists.values()), *students])
    return Contest(teacher, {calls: _ranked(rows, teacher)[0] for calls, rows in finalists.items()}, students)


def _trials(evaluator: Evaluator, teacher: Tested, calls: int) -> list[Tested]:
    """A few samples by each way to sample the teacher in so many calls."""
    ways = few_step_samplers(evaluator.job.config, calls, teacher.candidate.guidance)
    log.info(
        "Trying %d ways to sample the teacher in %s with no distillation. The student has to beat the best.",
        len(ways),
        counted(calls, "call"),
    )
    rows = []
    for way in ways:
        schedule = Schedule(way.steps, way.shift, renoise=way.solver == "re-noising")
        candidate = Candidate(way.name, evaluator.digest, way.steps, way.guidance, schedule, way.solver == "UniPC")
        rows.append(evaluator.test(candidate, trial=True))
    return rows


def _ranked(rows: Sequence[Tested], teacher: Tested) -> list[Tested]:
    """From the best. Each gets the merits of all, beside those of an earlier round."""
    theirs = score(teacher.drawn, teacher.drawn)
    merits = {row.candidate.name: merit(score(row.drawn, teacher.drawn), theirs) for row in rows}
    ranked = sorted(rows, key=lambda row: -merits[row.candidate.name])
    return [replace(row, tried=(row.tried or {}) | merits) for row in ranked]
