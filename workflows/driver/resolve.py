"""From a command line, and what its root remembers, to checked keys at a known scale."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from workflows.core import saved_settings
from workflows.core.chain import STAGES, TRAINING, stages_of, trained_by
from workflows.core.config import rules
from workflows.core.config.cases import SCALES
from workflows.core.config.compose import NO_RECIPE, Composed, compose, settings_of, with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.folder import RunFolder
from workflows.core.saved_settings import SavedSettings
from workflows.driver.threads import Load
from workflows.methods import rules as method_rules

log = logging.getLogger(__name__)

# With any of these, `generate` or `evaluate` works on the models that it is given, and not as a stage of a run.
ELSEWHERE = (
    "generation.pipeline",
    "generation.seeds",
    "generation.output_dir",
    "evaluation.teacher",
    "evaluation.student",
)


@dataclass(frozen=True)
class Command:
    name: str
    overrides: Sequence[str]
    config_dir: Path | None = None
    load: Load = field(default_factory=Load)

    def stages(self, config: Config) -> list[str]:
        return stages_of({"benchmark": "generate", "memory": "e2e"}.get(self.name, self.name), config)

    def ranks(self, config: Config) -> int:
        shared = self.name == "benchmark" or any(STAGES[name].on_all_ranks for name in self.stages(config))
        return config.distributed.nproc if shared else 1

    def at(self, scale: str | None = None) -> Composed:
        return compose([*self.overrides, *[f"scale={scale}"] * bool(scale)], self.config_dir)


@dataclass(frozen=True)
class ResolvedConfig:
    config: Config
    composed: Composed
    why: str
    memory: SavedSettings | None = None

    def announce(self, device: str) -> None:
        log.info("scale=%s (%s), on %s, in %s", self.config.scale, self.why, device, self.config.root)
        typed = settings_of(self.composed.config)
        if taken := [f"{key}={value!r}" for key, value in settings_of(self.config).items() if value != typed[key]]:
            log.info("Taken from the root: %s", ", ".join(taken))


def works_elsewhere(name: str, config: Config) -> bool:
    section = "generation" if name == "generate" else "evaluation"
    return any(value is not None for key, value in settings_of(config, section).items() if key in ELSEWHERE)


def settle(command: Command) -> ResolvedConfig:
    composed = command.at()
    resolved = _continued(command, composed)
    if "recipe" not in composed.given and not (resolved and resolved.memory):
        raise Refusal(NO_RECIPE)
    if resolved is None:
        resolved = (
            _chosen(command)
            if composed.config.scale == "auto"
            else ResolvedConfig(composed.config, composed, "as asked")
        )
    trained = trained_by(command.stages(resolved.config), resolved.config)
    rules.check(resolved.config, trained)
    method_rules.check(resolved.config, trained)
    return resolved


def _continued(command: Command, composed: Composed) -> ResolvedConfig | None:
    """None for a command that starts a run of its own."""
    run = RunFolder(Path(composed.config.root))
    scale, asked = run.scale, composed.config.scale
    resumes = composed.config.resume or (scale == "full" and "resume" not in composed.given)
    if not scale or asked not in ("auto", scale) or command.name == "memory" or (command.name == "e2e" and not resumes):
        return None
    memory = saved_settings.read(run)
    if memory and "recipe" in composed.given:
        now, (name, family) = composed.config, (memory.settings[key] for key in ("name", "model.family"))
        if name != now.name and family != now.model.family:
            raise Refusal(f"root={run.root} holds a {name} run, and the recipe is {now.name}. Choose another root.")
    if asked == "auto" and (scale in SCALES or command.config_dir or not memory):
        composed = command.at(scale)
    taken = memory.recall(composed, run, None if resumes else TRAINING.get(command.name)) if memory else {}
    config = with_settings(composed.config, taken | {"root": str(run.root), "scale": scale, "resume": resumes})
    return ResolvedConfig(
        config, composed, "auto: the root holds such a run" if asked == "auto" else "as asked", memory
    )


def _chosen(command: Command) -> ResolvedConfig:
    from workflows.driver.preflight import machine

    nightly = command.at("nightly")
    if command.name != "memory" and (obstacle := machine.why_not_nightly(nightly.config)):
        mini = command.at("mini")
        return ResolvedConfig(mini.config, mini, f"auto: {obstacle}")
    return ResolvedConfig(
        nightly.config, nightly, "auto: the GPUs have the memory, and the golden exists or is being recorded"
    )
