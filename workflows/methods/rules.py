"""The settings that DMD2 cannot train with. This module imports no torch, so that they are refused at once."""

from collections.abc import Collection

from workflows.core.config.schema import Config
from workflows.core.errors import Refusal


def check(config: Config, trained: Collection[str]) -> None:
    """`trained` names the stages that the command trains."""
    if "stage2" in trained:
        _require_clips_for_the_gan(config)
        _require_a_student_update(config)
        _require_euler_for_a_stepwise_warm_up(config)


def _require_clips_for_the_gan(config: Config) -> None:
    if config.method.gan_weight and config.data.prompts:
        raise Refusal(
            f"method.gan_weight={config.method.gan_weight} needs real clips, and data.prompts trains stage 2 on "
            "prompts alone. Set method.gan_weight=0, or data.prompts=null."
        )


def _require_a_student_update(config: Config) -> None:
    method = config.method
    needed = method.regression_steps + method.generator_update_interval
    if config.stage2.steps < needed:
        warm_up = f" after method.regression_steps={method.regression_steps}" if method.regression_steps else ""
        raise Refusal(
            f"stage2.steps={config.stage2.steps} with method.generator_update_interval="
            f"{method.generator_update_interval} would never update the student{warm_up}.\n"
            f"Raise stage2.steps to at least {needed}, or lower the interval."
        )


def _require_euler_for_a_stepwise_warm_up(config: Config) -> None:
    method = config.method
    if method.regression_steps and method.regression_target == "next" and method.sampler != "euler":
        raise Refusal(
            "method.regression_target=next teaches each step to land on the teacher's path, and re-noising leaves that "
            "path. Set method.sampler=euler, or method.regression_target=end."
        )
