"""Which attention backend each role runs."""

import torch

from workflows.core.config.compose import with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.driver.verdict import goldens
from workflows.runtime import attention
from workflows.runtime.attention import trial
from workflows.runtime.attention.backends import BACKENDS
from workflows.stages.plan import Plan


def with_canonical_name(config: Config) -> Config:
    return with_settings(config, {"attention.backend": attention.check_name(config.attention.backend)})


def default_for_sampling(config: Config, judged: bool) -> str | None:
    """Nightly's choice gives way to a backend that can only sample, and to that of a first-release golden."""
    sampling = config.attention.sampling
    if config.scale != "nightly" or sampling != "TORCH_SDPA":
        return sampling
    if not _can_train(config.attention.backend):
        return None
    if judged:
        return goldens.first_release_settings(config).get("attention.sampling", sampling)
    return sampling


def choose(plan: Plan) -> bool:
    """Fill in `plan.attention`. Returns whether some role runs our Triton kernel."""
    config, asked = plan.config, plan.config.attention
    names = {
        "student": asked.backend,
        "teacher": asked.teacher,
        "critic": asked.critic,
        "sampling": asked.sampling or asked.backend,
        "stage1": asked.stage1 or asked.teacher,
    }
    if not _can_train(asked.backend):
        names["student"] = asked.teacher
        plan.notes.append(
            f"{asked.backend} cannot train, so it only samples the student, which trains with {asked.teacher}."
        )
    dtype = getattr(torch, config.model.dtype)
    uses_triton = False
    for role, name in names.items():
        is_training = role != "sampling" and bool(plan.training_folders)
        backend = attention.resolve(name, is_training, config.device, dtype, plan.shapes.head_dim)
        plan.attention[role] = backend.to_dict()
        uses_triton = uses_triton or backend.uses_triton
    return uses_triton


def try_triton(plan: Plan) -> None:
    fault = trial.fault(plan.config.device, plan.config.model.dtype, plan.shapes.head_dim)
    if fault:
        raise Refusal(fault)


def _can_train(backend: str) -> bool:
    return backend == attention.AUTO or BACKENDS[backend].has_backward
