"""The settings that two experts need, and those that one transformer has no use for."""

from itertools import count

from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.experts import TRANSFORMER, TRANSFORMER_2, in_words
from workflows.methods.dmd2 import DMD2Spec, exit_index
from workflows.methods.draws import Draws
from workflows.methods.flow import Schedule
from workflows.models.protocol import Outline, denoising_components

SECOND_EXPERTS_KEYS = ("model.transformer_2", "method.teacher_guidance_2", "evaluation.teacher_guidance_2")
# Schedulers agree on a sigma only to about this, so a nearer step could go to either expert.
LEAST_DISTANCE = 1e-3
# ComfyUI's templates use the first.
SHIFTS_TO_OFFER = (5, 4, 6, 8, 10, 12, 15, 3, 2, 1)


def check_keys(config: Config, outline: Outline) -> None:
    if len(denoising_components(outline)) == 1:
        for key, value in settings_of(config, *SECOND_EXPERTS_KEYS).items():
            if value is not None:
                raise Refusal(f"{key} is for a low-noise expert, and {config.model.family} has none. Leave it out.")


def check_schedule(schedule: Schedule, boundary: float | None) -> None:
    if boundary is None or not (fault := _fault(schedule, boundary)):
        return
    working = [shift for shift in SHIFTS_TO_OFFER if not _fault(schedule._replace(shift=shift), boundary)]
    way_out = f"method.schedule_shift={working[0]}" if working else "method.student_steps=4 method.schedule_shift=5"
    sigmas = ", ".join(f"{sigma:.4g}" for sigma in schedule.sigmas)
    raise Refusal(
        f"method.student_steps={schedule.steps} at method.schedule_shift={schedule.shift:g} gives the sigmas {sigmas}, "
        f"and the experts change at {boundary:g}. So {fault}.\nSet {way_out}."
    )


def _fault(schedule: Schedule, boundary: float) -> str | None:
    if any(abs(sigma - boundary) < LEAST_DISTANCE for sigma in schedule.sigmas):
        return "a step lies on the boundary, where rounding would choose its expert"
    if schedule.sigmas[-1] > boundary:
        return f"the {in_words(TRANSFORMER_2)} has no step"
    return None


def check_training(config: Config, boundary: float | None) -> None:
    """Each update trains one expert, by a draw that is known in advance."""
    if boundary is None:
        return
    schedule = Schedule.of(config.method)
    check_schedule(schedule, boundary)
    updates = next(phase.steps for phase in DMD2Spec(config).phases() if phase.name == "student")
    waiting = {TRANSFORMER, TRANSFORMER_2}
    for step in count(updates.start, updates.step):
        sigma = schedule.sigmas[exit_index(config.method, Draws(config.seed, "stage2", step, ()))]
        last = TRANSFORMER if sigma >= boundary else TRANSFORMER_2
        waiting.discard(last)
        if not waiting:
            break
    if step > config.stage2.steps:
        raise Refusal(
            f"stage2.steps={config.stage2.steps} with seed={config.seed} would never update the student's "
            f"{in_words(last)}.\nRaise stage2.steps to at least {step}."
        )
