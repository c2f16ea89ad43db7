"""Everything that was decided before the work began. Workers get it as JSON, and decide nothing again."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from workflows import records
from workflows.config.compose import from_dict
from workflows.config.schema import Config
from workflows.errors import RunError
from workflows.run import RunFolder

TRAINING = {"pretrain": "stage1", "distill": "stage2"}


@dataclass
class Plan:
    config: Config
    """With no `auto` left, and the prompt and both data folders filled in."""
    stages: list[str]
    judged: bool
    transformer_config: dict[str, Any] = field(default_factory=dict)
    embedded_sample: bool = False
    foreign_parquet: bool = False
    dataset: str = ""
    """A fingerprint of the clips and captions."""
    first_caption: str = ""
    evaluation_prompts: list[str] | None = None
    attention: dict[str, dict[str, str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.config.root))

    @property
    def clears_root(self) -> bool:
        return self.judged and not self.config.resume and self.config.scale != "full"

    @property
    def training_folders(self) -> list[str]:
        return [TRAINING[name] for name in self.stages if name in TRAINING]

    def save(self) -> None:
        records.write_record(self.run / "plan.json", asdict(self))

    @classmethod
    def load(cls, root: Path) -> "Plan":
        record = records.read_record(root / "plan.json")
        if record is None:
            raise RunError(f"{root / 'plan.json'} is missing or damaged.")
        return cls(from_dict(record.pop("config")), **record)
