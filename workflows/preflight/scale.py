"""What `scale=auto` becomes."""

from collections.abc import Callable
from pathlib import Path

from workflows.config.schema import Config
from workflows.preflight import machine
from workflows.run import RunFolder


def choose(at: Callable[[str], Config], judged: bool) -> tuple[Config, str]:
    """`at(scale)` composes the user's command at that scale. Returns the config, and the reason."""
    mini = at("mini")
    existing = RunFolder(Path(mini.root)).scale
    if existing and (mini.resume or not judged):
        return at(existing), "auto: the root holds such a run"
    nightly = at("nightly")
    if obstacle := machine.why_not_nightly(nightly):
        return mini, f"auto: {obstacle}"
    return nightly, "auto: the GPUs have the memory, and the golden exists or is being recorded"
