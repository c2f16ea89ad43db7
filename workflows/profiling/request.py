"""What is to be measured. Ranks get it whole, and decide nothing again."""

from dataclasses import dataclass, field
from pathlib import Path

from workflows.config.schema import Config


@dataclass
class Request:
    config: Config
    benchmark_id: str
    model_path: str | None = None
    """A pipeline's folder or hub name. None: an untrained mini pipeline, built for the occasion."""
    model_short_name: str = ""
    config_path: str | None = None
    steps: int | None = None
    guidance: float | None = None
    flow_shift: float | None = None
    warmup_runs: int = 1
    ignored: list[str] = field(default_factory=list)
    output: Path = Path()
