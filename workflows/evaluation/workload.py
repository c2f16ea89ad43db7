"""How much the evaluation samples, which is known before training starts."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from oracle.sets.paired import LEAST_PROMPTS
from workflows.core.config.schema import Config
from workflows.core.logs import counted

# The warped schedule of Kandinsky's own sampler.
WARPED_SHIFT = 5.0
# Every way to sample the teacher in few calls is tried on this many prompts, and the best few on all.
TRIAL_PROMPTS = LEAST_PROMPTS
FINALISTS = 2
CALLS_OF_A_CORRECTION = 2
# In fewer steps, UniPC is little more than Euler.
LEAST_MULTISTEP = 3
# A clip of the real size takes 143 MB, and one caption may cover a whole dataset.
CLIPS_PER_CAPTION = 8

Solver = Literal["Euler", "re-noising", "UniPC"]


class FewStepSampler(NamedTuple):
    name: str
    steps: int
    guidance: float
    shift: float
    solver: Solver


class Workload(NamedTuple):
    prompts: int
    compared: int
    """The samples of each row."""
    drawn: int
    calls: int

    def __str__(self) -> str:
        return (
            f"The evaluation compares {self.compared} samples of {counted(self.prompts, 'prompt')} from each model. "
            f"That costs up to {self.calls:,} model calls and {self.drawn:,} decoded clips."
        )


def trial_seeds(seeds: int) -> int:
    return math.ceil(seeds / 6)


def teacher_calls(steps: int, guidance: float) -> int:
    """Guidance takes two calls a step."""
    return 2 * steps if guidance > 1 else steps


def few_step_samplers(config: Config, calls: int, guidance: float) -> list[FewStepSampler]:
    """The ways to sample the teacher in so many calls."""
    budgets = [(calls, 1.0)]
    if guidance > 1 and calls > 1:
        budgets.append((calls // 2, guidance))
    kinds: dict[str, tuple[float, Solver]] = {
        "Euler": (config.stage1.shift, "Euler"),
        "re-noising": (1.0, "re-noising"),
    }
    # With the student's own schedule among them, a lead cannot come from the choice of sigmas.
    for shift in sorted({WARPED_SHIFT, config.stage1.shift, config.method.schedule_shift} - {1.0}):
        kinds[f"re-noising, shift {shift:g}"] = shift, "re-noising"
    if config.method.sampler == "euler" and config.method.schedule_shift != config.stage1.shift:
        kinds[f"Euler, shift {config.method.schedule_shift:g}"] = config.method.schedule_shift, "Euler"
    kinds[f"UniPC, shift {config.method.schedule_shift:g}"] = config.method.schedule_shift, "UniPC"
    return [
        FewStepSampler(f"{name}, guidance {weight:g}", steps, weight, shift, solver)
        for name, (shift, solver) in kinds.items()
        for steps, weight in budgets
        if solver != "UniPC" or steps >= LEAST_MULTISTEP
    ]


def estimate(config: Config, clips: Sequence[int], students: int = 1) -> Workload:
    """`clips` counts the training clips of each prompt."""
    evaluation = config.evaluation
    student_calls = config.method.student_steps
    seeds = [evaluation.samples_per_clip * min(max(count, 1), CLIPS_PER_CAPTION) for count in clips]
    every = sum(seeds)
    tried = sum(trial_seeds(count) for count in seeds[:TRIAL_PROMPTS])
    has_right_answers = evaluation.checker or any(clips)
    guidances = set(evaluation.teacher_guidance) if has_right_answers else {evaluation.teacher_guidance[0]}

    slow = every + tried * (len(guidances) - 1)
    baselines = len(few_step_samplers(config, student_calls, max(guidances)))
    fast = every * students + tried * baselines + (every - tried) * FINALISTS
    corrected = every * (students + 2) if evaluation.checker else every + fast
    calls = slow * teacher_calls(evaluation.teacher_steps, max(guidances)) + fast * student_calls
    calls += corrected * CALLS_OF_A_CORRECTION
    return Workload(len(seeds), every, slow + fast, calls)
