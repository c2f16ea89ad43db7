"""Settings of diffusers' schedulers that call a model at the sigmas of `methods.flow.schedule`."""

import math
from pathlib import Path
from typing import Any

from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

from workflows.core.errors import RunError
from workflows.models.scheduler_arguments import scheduler_arguments


def few_step_scheduler(steps: int, shift: float, renoise: bool = True) -> FlowMatchEulerDiscreteScheduler:
    """With `renoise`, DMD's sampler; without, Euler's."""
    return FlowMatchEulerDiscreteScheduler(**scheduler_arguments(steps, shift, renoise))


class _UniPC(UniPCMultistepScheduler):
    def step(self, *arguments: Any, generator: Any = None, **named: Any) -> Any:
        """A family's sampler may hand over its generators, as Euler's scheduler takes them. UniPC draws no noise."""
        return super().step(*arguments, **named)


def multistep_scheduler(shift: float) -> UniPCMultistepScheduler:
    """UniPC, which uses each call again in the steps after it. Its sigmas are ours to within 0.001 before the shift."""
    return _UniPC(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=shift)


def with_shift(scheduler: Any, shift: float) -> Any:
    key = "flow_shift" if "flow_shift" in scheduler.config else "shift"
    return scheduler.from_config(scheduler.config, **{key: shift})


def require_student_scheduler(pipeline: Path, sigmas: list[float], renoise: bool = True) -> None:
    """The saved scheduler must take the kind of step that the student trained on, at the same sigmas."""
    saved = FlowMatchEulerDiscreteScheduler.from_pretrained(str(pipeline / "scheduler"))
    saved.set_timesteps(len(sigmas))
    found = saved.sigmas.tolist()[:-1]
    same = all(math.isclose(ours, theirs, abs_tol=1e-4) for ours, theirs in zip(sigmas, found, strict=True))
    if not same or saved.config.stochastic_sampling != renoise:
        action = "re-noises" if saved.config.stochastic_sampling else "takes Euler steps"
        trained = "re-noised" if renoise else "took Euler steps"
        raise RunError(
            f"The exported scheduler {action} at sigmas {[round(sigma, 4) for sigma in found]}; "
            f"the student {trained} at {[round(sigma, 4) for sigma in sigmas]}."
        )
