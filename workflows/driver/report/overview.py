"""What a run says as it starts and as it ends, in words for a newcomer."""

import logging
from collections.abc import Mapping
from typing import Any

from oracle.judge.result import Result
from workflows.core.config.schema import Config
from workflows.core.logs import counted
from workflows.datasets.sample import sample_of
from workflows.driver.verdict import questions
from workflows.driver.verdict.questions import Answer
from workflows.evaluation.workload import teacher_calls
from workflows.models.overlay import Overlay
from workflows.stages.plan import Plan

log = logging.getLogger(__name__)


def announce(config: Config) -> None:
    calls = teacher_calls(config.evaluation.teacher_steps, config.evaluation.teacher_guidance[0])
    log.info(
        "This run %s. It then distils the teacher (stage 2) into a student that makes a video in %s instead of %d.",
        _teacher(config, "trains", "fine-tunes", "takes"),
        counted(config.method.student_steps, "model call"),
        calls,
    )
    if about := task(config):
        log.info("%s", about)


def task(config: Config) -> str:
    """Only the toy world has one to explain."""
    return sample_of(config).about if config.evaluation.checker else ""


def account(config: Config, rows: Mapping[str, Any] | None) -> list[str]:
    """What the run did, and what came of it. `rows` are the evaluation's."""
    said = [f"This run {_teacher(config, 'trained', 'fine-tuned', 'took')}, and distilled it into a student."]
    if not rows:
        return said
    teacher, baseline, student = rows["teacher"], rows["teacher_few_step"], rows["student"]
    calls = counted(student["model_calls"], "model call")
    speed_up = teacher["seconds"] / student["seconds"]
    said.append(
        f"The student makes a video in {calls} instead of {teacher['model_calls']}, "
        f"and its sampling is {speed_up:.1f} times as fast."
    )
    if student["accuracy"] is not None:
        said.append(
            f"It is right {student['accuracy']:.0%} of the time. The teacher is right {teacher['accuracy']:.0%} of "
            f"the time, and {baseline['accuracy']:.0%} when it too gets only "
            f"{counted(baseline['model_calls'], 'call')}."
        )
    return said


def closing(plan: Plan, summary: Mapping[str, Any], shown: Result, answers: dict[str, Answer]) -> str:
    """Its last line is the verdict, for scripts."""
    run = plan.run
    lines = [""]
    if shown.passed:
        lines += [note for note in shown.notes if note.startswith("Skipped")]
    else:
        lines += [shown.table(), ""]
    lines += [*account(plan.config, summary["evaluation"]), "", summary["message"], f"Student: {run / 'student'}"]
    if summary["adapter"]:
        lines.append(f"Adapter: {run.adapter}. {summary['adapter']['gap']}")
    lines += [f"Report: {run / 'report.html'}", ""]
    if summary["advice"]:
        lines += [*summary["advice"]["lines"], ""]
    return "\n".join([*lines, *questions.lines(answers), f"Verdict: {summary['verdict']}"])


def _teacher(config: Config, trains: str, tunes: str, takes: str) -> str:
    """A clause on where the teacher comes from. The verbs give its tense."""
    source = config.model.init_from
    if overlay := Overlay.of(config.model):
        source = f"{source} with {overlay}"
    if not config.stage1.steps:
        return f"{takes} {source or 'an untrained model'} as the teacher"
    if source:
        return f"{tunes} {source} into the teacher (stage 1)"
    return f"{trains} a small video model, the teacher, from nothing (stage 1)"
