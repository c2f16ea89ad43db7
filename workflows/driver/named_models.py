"""Refuses the typed keys that the models of a command turn out to have no use for."""

from collections.abc import Sequence

from workflows.driver.resolve import ResolvedConfig
from workflows.driver.typed_keys import TEACHER_SOLVER
from workflows.sampling.model import SAMPLER, SHIFT, STEPS, ResolvedModel
from workflows.sampling.names import ModelRef


def refuse_unused_for_names(resolved: ResolvedConfig, named: Sequence[ModelRef]) -> None:
    """What can be told before any download."""
    typed = resolved.typed_keys
    if not any(model.is_checkpoint for model in named):
        typed.refuse(["export.weights"], "it chooses among a checkpoint's weights, and no checkpoint is named")
    needs_a_base = any(model.is_adapter or model.is_checkpoint for model in named)
    repeats_a_name = any(str(model.path) == resolved.config.model.init_from for model in named)
    if not needs_a_base and not repeats_a_name:
        reason = f"it names the base of an adapter or a checkpoint, and {named[0].path} is a whole pipeline"
        typed.refuse(["model.init_from"], reason)


def refuse_unused_for_sampling(resolved: ResolvedConfig, model: ResolvedModel) -> None:
    """For a command that samples one model."""
    typed = resolved.typed_keys
    if model.is_teacher:
        reason = f"{model.name} is sampled as a teacher, with its own scheduler, unless {STEPS} is given"
        typed.refuse([SHIFT, SAMPLER], reason)
    else:
        typed.refuse(TEACHER_SOLVER, f"{model.name} is a student, which takes {STEPS} steps with no guidance")
    if model.guidance <= 1:
        typed.refuse(["generation.negative_prompt"], f"{model.name} is sampled with no guidance")
