"""From the name that a user gave to the backend that will run."""

import logging
from dataclasses import dataclass, field

import torch

from workflows.core.errors import Refusal, suggest
from workflows.runtime.attention.backends import BACKENDS, NAMES, Kernel, Target, Unavailable
from workflows.runtime.attention.external import Attend

log = logging.getLogger(__name__)

AUTO = "auto"


@dataclass(frozen=True)
class Backend:
    requested: str
    name: str  # what runs
    reason: str
    attend: Attend = field(repr=False, compare=False)  # (q, k, v) -> out, all [batch, tokens, heads, dim]
    uses_triton: bool = False  # our own Triton kernel, which `trial` can check before a run

    def to_dict(self) -> dict[str, str]:
        return {"requested": self.requested, "name": self.name, "reason": self.reason}


def check_name(name: str) -> str:
    """The canonical spelling of a backend's name, or of "auto"."""
    canonical = name.strip().upper().replace("-", "_")
    if canonical == AUTO.upper():
        return AUTO
    if canonical not in BACKENDS:
        raise Refusal(f"{name!r} is not an attention backend. {suggest(canonical, (*NAMES, AUTO))}")
    return canonical


def resolve(name: str, training: bool, device: torch.device | str, dtype: torch.dtype, head_dim: int) -> Backend:
    """`dtype` is the one that attention computes in: under autocast, autocast's."""
    requested = check_name(name)
    target = Target.of(torch.device(device), dtype, head_dim)
    if requested == AUTO:
        return _flash_or_sdpa(requested, target, "chosen automatically")
    entry = BACKENDS[requested]
    if training and not entry.has_backward:
        trainable = ", ".join(other for other in NAMES if BACKENDS[other].has_backward)
        raise Refusal(
            f"Attention backend {requested} has no backward pass, so it cannot train. Use one of {trainable}."
        )
    try:
        kernel = entry.kernel_for(target)
    except Unavailable as cause:
        problem = f"{requested} is unavailable: {cause}"
        if training or not entry.falls_back:
            raise Refusal(
                f"Attention backend {problem}.\nA training backend never falls back. Fix that, or choose one that"
                " `python -m workflows.collect_env` lists as available."
            ) from None
        backend = _flash_or_sdpa(requested, target, problem)
        log.warning("Attention backend %s. Running %s instead.", problem, backend.name)
        return backend
    reason = f"as requested; runs {kernel.description}"
    return Backend(requested, requested, reason, kernel.attend, kernel.uses_triton)


def _flash_or_sdpa(requested: str, target: Target, reason: str) -> Backend:
    try:
        return Backend(requested, "FLASH_ATTN", reason, BACKENDS["FLASH_ATTN"].kernel_for(target).attend)
    except Unavailable as cause:
        if requested != "FLASH_ATTN":
            reason += f"; FLASH_ATTN is unavailable: {cause}"
        return Backend(requested, "TORCH_SDPA", reason, BACKENDS["TORCH_SDPA"].kernel_for(target).attend)


def availability(device: torch.device | str, dtype: torch.dtype, head_dim: int) -> dict[str, Kernel | str]:
    """For each backend, the kernel that it would run, or the reason why it cannot run."""
    target = Target.of(torch.device(device), dtype, head_dim)
    found: dict[str, Kernel | str] = {}
    for name, entry in BACKENDS.items():
        try:
            found[name] = entry.kernel_for(target)
        except (Unavailable, Refusal) as cause:
            found[name] = str(cause)
    return found
