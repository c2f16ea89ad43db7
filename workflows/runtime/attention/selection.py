"""From the name that a user gave to the backend that will run."""

import logging
from dataclasses import dataclass, field

import torch

from workflows.core.errors import Refusal, suggest
from workflows.runtime.attention.backends import BACKENDS, NAMES, Target, Unavailable
from workflows.runtime.attention.external import Attend

log = logging.getLogger(__name__)

AUTO = "auto"


@dataclass(frozen=True)
class Backend:
    requested: str
    name: str  # what runs
    reason: str
    attend: Attend = field(repr=False, compare=False)  # (q, k, v) -> out, all [batch, tokens, heads, dim]

    def to_dict(self) -> dict[str, str]:
        return {"requested": self.requested, "name": self.name, "reason": self.reason}


def check_name(name: str) -> str:
    """The canonical spelling of a backend's name, or of "auto"."""
    spelled = name.strip().upper().replace("-", "_")
    if spelled == AUTO.upper():
        return AUTO
    if spelled not in BACKENDS:
        raise Refusal(f"{name!r} is not an attention backend. {suggest(spelled, (*NAMES, AUTO))}")
    return spelled


def resolve(name: str, training: bool, device: torch.device | str, dtype: torch.dtype, head_dim: int) -> Backend:
    """`dtype` is the one that attention computes in: under autocast, autocast's."""
    requested = check_name(name)
    target = Target.of(torch.device(device), dtype, head_dim)
    if requested == AUTO:
        return _automatic(requested, target, "chosen automatically")
    entry = BACKENDS[requested]
    if training and not entry.has_backward:
        able = ", ".join(other for other in NAMES if BACKENDS[other].has_backward)
        raise Refusal(f"Attention backend {requested} has no backward pass, so it cannot train. Use one of {able}.")
    try:
        attend, kernel = entry.kernel_for(target)
    except Unavailable as cause:
        problem = f"{requested} is unavailable: {cause}"
        if training or not entry.falls_back:
            raise Refusal(
                f"Attention backend {problem}.\nA training backend never falls back. Fix that, or choose one that"
                " `python -m workflows.collect_env` lists as available."
            ) from None
        backend = _automatic(requested, target, problem)
        log.warning("Attention backend %s. Running %s instead.", problem, backend.name)
        return backend
    return Backend(requested, requested, f"as requested; runs {kernel}", attend)


def _automatic(requested: str, target: Target, why: str) -> Backend:
    try:
        return Backend(requested, "FLASH_ATTN", why, BACKENDS["FLASH_ATTN"].kernel_for(target)[0])
    except Unavailable as cause:
        reason = why if requested == "FLASH_ATTN" else f"{why}; FLASH_ATTN is unavailable: {cause}"
        return Backend(requested, "TORCH_SDPA", reason, BACKENDS["TORCH_SDPA"].kernel_for(target)[0])


def availability(device: torch.device | str, dtype: torch.dtype, head_dim: int) -> dict[str, tuple[bool, str]]:
    """For each backend: whether it can run, and with which kernel or why not."""
    target = Target.of(torch.device(device), dtype, head_dim)
    found = {}
    for name, entry in BACKENDS.items():
        try:
            found[name] = True, entry.kernel_for(target)[1]
        except (Unavailable, Refusal) as cause:
            found[name] = False, str(cause)
    return found
