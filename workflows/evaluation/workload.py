"""How much the evaluation samples, which is known before training starts."""

from collections.abc import Sequence

from workflows.core.config.schema import Config

# The warped schedule of Kandinsky's own sampler.
WARPED_SHIFT = 5.0
FINALISTS = 2
# A clip of the real size takes 143 MB, and one caption may cover a whole dataset.
CLIPS_PER_CAPTION = 8


def trial_seeds(seeds: int) -> int:
    return -(-seeds // 6)


def few_step_samplers(config: Config, calls: int, guidance: float) -> list[tuple[str, int, float, float, bool]]:
    """(name, steps, guidance, shift, whether it re-noises). Guidance takes two calls a step, so it halves the steps."""
    budgets = [(calls, 1.0), *([(calls // 2, guidance)] if guidance > 1 and calls > 1 else [])]
    # With the student's own schedule among them, a lead cannot come from the choice of sigmas.
    shifts = sorted({WARPED_SHIFT, config.stage1.shift, config.method.schedule_shift} - {1.0})
    kinds = {"Euler": (config.stage1.shift, False), "re-noising": (1.0, True)}
    kinds |= {f"re-noising, shift {shift:g}": (shift, True) for shift in shifts}
    return [
        (f"{name}, guidance {weight:g}", steps, weight, *kind)
        for name, kind in kinds.items()
        for steps, weight in budgets
    ]


def describe(config: Config, clips: Sequence[int]) -> str:
    """`clips` counts the training clips of each prompt."""
    evaluation, few = config.evaluation, config.method.student_steps
    seeds = [evaluation.samples_per_clip * min(max(count, 1), CLIPS_PER_CAPTION) for count in clips]
    every, tried = sum(seeds), sum(map(trial_seeds, seeds))
    guidances = set(
        evaluation.teacher_guidance if evaluation.checker or any(clips) else evaluation.teacher_guidance[:1]
    )
    slow = every + tried * (len(guidances) - 1)
    fast = every + tried * len(few_step_samplers(config, few, max(guidances))) + (every - tried) * FINALISTS
    calls = slow * evaluation.teacher_steps * (1 + (max(guidances) > 1)) + fast * few
    return (
        f"The evaluation compares {every} samples of {len(seeds)} prompt(s) from each model. "
        f"That costs up to {calls:,} model calls and {slow + fast:,} decoded clips."
    )
