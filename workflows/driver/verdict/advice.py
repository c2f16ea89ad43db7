"""What a red run says: from which step it went wrong, the likeliest key, the usable checkpoint, and a command."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workflows.core.config import command_line, printing
from workflows.core.config.compose import settings_of
from workflows.core.errors import Diverged, JudgedBad, RunError
from workflows.driver.verdict.questions import Answer
from workflows.evaluation import early_stopping
from workflows.evaluation.alarm import Alarm
from workflows.evaluation.early_stopping import History
from workflows.stages import going_back
from workflows.stages.plan import Plan
from workflows.training import checkpoints
from workflows.training.tracking import read_metrics

RATES = ("stage2.student.lr", "stage2.critic.lr")
# The keys that can spoil a student, and the factor from its default at which each becomes a suspect.
SUSPECTS = {
    **dict.fromkeys(RATES, 2.0),
    "method.teacher_guidance": 1.3,
    "method.teacher_guidance_2": 1.3,
    "method.generator_update_interval": 2.0,
    "method.score_shift": 2.0,
    "method.schedule_shift": 2.0,
    "method.score_from_next_step": 2.0,
    "method.gan_weight": 2.0,
    "stage2.student.name": 2.0,
    "stage2.critic.name": 2.0,
    "stage2.steps": 2.0,
}
LOWERING = 3


@dataclass(frozen=True)
class Advice:
    since_step: int | None
    key: str | None
    value: Any
    default: Any
    checkpoint: str | None
    command: str
    lines: list[str]


def after_error(plan: Plan, error: RunError) -> Advice | None:
    """For a stage 2 that was stopped as bad, or diverged."""
    is_of_stage2 = "distill" in plan.stages and plan.run.manifest("pretrain") and not plan.run.manifest("distill")
    if not (is_of_stage2 and isinstance(error, JudgedBad | Diverged)):
        return None
    return _advise(plan, was_stopped=True)


def after_verdict(plan: Plan, answers: Mapping[str, Answer]) -> Advice | None:
    """None where stage 2 is not to blame, as far as can be told: an adapter that lost a good student has its own."""
    evaluation = plan.run.result("evaluate") if "evaluate" in plan.stages else None
    is_bad = answers["good"].fails and evaluation and evaluation["distillation"]["good"] is False
    if is_bad or ((answers["sound"].fails or answers["trained"].fails) and _suspects(plan)):
        return _advise(plan, was_stopped=False)
    return None


def _advise(plan: Plan, was_stopped: bool) -> Advice:
    stage, now = plan.run / "stage2", settings_of(plan.config)
    history, suspects = History.read(stage), _suspects(plan)
    since, when = _since(plan, history)
    checkpoint = _usable(stage, history)

    key = next(iter(suspects), None)
    cause, changes = _remedy(plan, suspects, checkpoint, went_wrong=was_stopped or since is not None)
    command = printing.command("e2e" if plan.judged else "distill", {"root": plan.run.root, "resume": True} | changes)

    lines = [when, cause]
    if checkpoint:
        export = printing.command("export", {"root": plan.run.root, "export.checkpoint": early_stopping.BEST})
        lines.append(f"{checkpoint} is usable: validation found it better than its start. `{export}` exports it.")
        if changes.get(going_back.KEY) == going_back.TEACHER:
            lines.append(f"{going_back.KEY} may name it, but it was trained in the same way, and may keep some harm.")
    else:
        lines.append("No checkpoint is known to be usable: validation found none that was better than its start.")
    if was_stopped and any(each.lost for each in (*history.looks, *history.alarms)):
        lines.append("To go on regardless, add resume=true validation.patience=0 to the run's command.")
    lines += ["To try again, and keep what is here:", command]
    kept = str(checkpoint) if checkpoint else None
    return Advice(since, key, now[key] if key else None, suspects[key] if key else None, kept, command, lines)


def _remedy(
    plan: Plan, suspects: dict[str, Any], checkpoint: Path | None, went_wrong: bool
) -> tuple[str, dict[str, Any]]:
    """The likeliest cause, in words, and the keys to try."""
    now = settings_of(plan.config)
    afresh: dict[str, Any] = {going_back.KEY: going_back.TEACHER}
    if suspects:
        key, *others = suspects
        cause = f"The likeliest cause is {key}={now[key]}. Its default is {suspects[key]}."
        if others:
            cause += f" These are far from theirs too: {', '.join(others)}."
        # Too few steps harm nothing. Any other key has shaped every checkpoint.
        return cause, suspects if list(suspects) == ["stage2.steps"] and not went_wrong else suspects | afresh
    usual = "No key is far from its default, so"
    if went_wrong:
        lower = {rate: float(f"{now[rate] / LOWERING:.2g}") for rate in RATES}
        start: dict[str, Any] = {going_back.KEY: checkpoint} if checkpoint else afresh
        if checkpoint and plan.config.method.regression_steps:  # It has been warmed up.
            start["method.regression_steps"] = 0
        return f"{usual} the default rates may be too high for this model.", lower | start
    if going_back.origin_step(plan.run / "stage2"):
        return f"{usual} the checkpoint that it began from may have been harmed already.", afresh
    return f"{usual} the student may need more steps.", {"stage2.steps": 2 * now["stage2.steps"]}


def _suspects(plan: Plan) -> dict[str, Any]:
    """Their defaults, from the key that is furthest from its own."""
    now, defaults = settings_of(plan.config), command_line.defaults_for(plan.config)
    distances = {key: _distance(now[key], defaults[key], factor) for key, factor in SUSPECTS.items()}
    if now["stage2.steps"] > defaults["stage2.steps"]:
        del distances["stage2.steps"]
    return {key: defaults[key] for key in sorted(distances, key=lambda key: -distances[key]) if distances[key] >= 1}


def _distance(value: Any, default: Any, factor: float) -> float:
    if all(type(each) in (int, float) and each > 0 for each in (value, default)):
        return abs(math.log(value / default, factor))
    return float(value != default)


def _since(plan: Plan, history: History) -> tuple[int | None, str]:
    """The first sign of trouble after the last validation that found the student usable."""
    validations = sorted((*history.looks, *history.alarms), key=lambda each: each.step)
    last_good = max((each.step for each in history.looks if each.is_usable), default=0)
    signs = {step: f"the alarm rang, as {why}" for step, why in Alarm().replay(read_metrics(plan.run.root)).items()}
    for each in validations:
        if each.lost:
            signs.setdefault(each.step, f"validation found the videos {each.lost[0]}")
        elif not each.is_usable and not each.alarm:
            signs.setdefault(each.step, "validation found the student no better than it began")
    if step := min((step for step in signs if step > last_good), default=None):
        return step, f"It went wrong by step {step}, when {signs[step]}."
    if last_good:
        return None, f"No step is known at which it went wrong: at step {last_good} it was better than its start."
    return None, "No step is known at which it went wrong: no alarm rang, and no validation judged it."


def _usable(stage: Path, history: History) -> Path | None:
    best = early_stopping.best(history.looks) if history.looks else None
    return checkpoints.numbered(stage / early_stopping.BEST).get(best.step) if best and best.is_usable else None
