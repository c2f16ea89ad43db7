"""What the user asked for, on the command line or through the Python API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workflows.core.chain import STAGES, stages_of
from workflows.core.config.compose import Composed, compose, settings_of
from workflows.core.config.schema import Config
from workflows.driver.threads import Load

# With one of its keys, a command works on the models that it is given, and not as a stage of a run.
STANDALONE_KEYS = {
    "generate": ("generation.pipeline", "generation.seeds", "generation.output_dir"),
    "evaluate": ("evaluation.teacher", "evaluation.student"),
    "benchmark": ("generation.pipeline",),
}
# These tools do not run stages. They take the keys of the command beside them.
STANDS_FOR = {"benchmark": "generate", "memory": "e2e", "plan": "e2e", "conformance": "e2e"}


@dataclass(frozen=True)
class Command:
    name: str
    overrides: Sequence[str]
    """In Hydra's syntax."""
    config_dir: Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)
    """Keys from the Python API, by their flat names. They count as typed."""
    from_file: Mapping[str, Any] | None = None
    """The keys of a benchmark file. They take the place of a scale."""
    load: Load = field(default_factory=Load)

    def compose(self, scale: str | None = None) -> Composed:
        overrides = [*self.overrides, f"scale={scale}"] if scale else self.overrides
        return compose(overrides, self.config_dir, self.values)

    def is_standalone(self, config: Config) -> bool:
        settings = settings_of(config)
        return any(settings[key] is not None for key in STANDALONE_KEYS.get(self.name, ()))

    def stages(self, config: Config) -> list[str]:
        return stages_of(STANDS_FOR.get(self.name, self.name), config)

    def ranks(self, config: Config) -> int:
        uses_all = self.name == "benchmark" or any(STAGES[name].on_all_ranks for name in self.stages(config))
        return config.distributed.nproc if uses_all else 1
