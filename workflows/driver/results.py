"""What the commands return. The Python API hands all but the first to its caller."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workflows.core import records
from workflows.core.errors import RunError
from workflows.core.folder import RunFolder


@dataclass(frozen=True)
class Finished:
    """Stages that ran in a root."""

    exit_status: int


@dataclass(frozen=True)
class Distilled:
    """A run that reached its verdict."""

    verdict: str
    """`pass`, `recorded` or `fail`."""
    root: Path
    student: Path | None
    """A diffusers pipeline. There is none if the run was stopped as bad before its export."""
    lora: Path | None
    """The folder of the adapter, if one was asked for."""
    report: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of summary.json."""

    @property
    def passed(self) -> bool:
        return self.verdict != "fail"

    @classmethod
    def read(cls, run: RunFolder) -> "Distilled":
        summary = records.read_record(run / "summary.json")
        if summary is None:
            raise RunError(f"{run / 'summary.json'} could not be written, so the run has no verdict.")
        student = run / "student" if "export" in summary["seconds"] else None
        lora = run / "lora" if summary["adapter"] else None
        return cls(summary["verdict"], run.root, student, lora, run / "report.html", summary)


@dataclass(frozen=True)
class Generated:
    """A folder of videos."""

    model: str
    """What was sampled. For an adapter or a checkpoint, it names the base too."""
    videos: list[Path]
    """In the order of the prompts, and for each prompt in that of the seeds."""
    page: Path

    @property
    def exit_status(self) -> int:
        return 0


@dataclass(frozen=True)
class Evaluated:
    """Students that were compared with one teacher."""

    best: str
    tied: list[str]
    """The others that cannot be told from the best."""
    good: dict[str, bool | None]
    """By student, from the best to the worst. None means that the evidence proves nothing."""
    passed: bool
    """False if even the best is not good, unless evaluation.gate is false."""
    report: Path
    summary: dict[str, Any] = field(repr=False)
    """The content of summary.json."""

    @property
    def exit_status(self) -> int:
        return 0 if self.passed else 1


@dataclass(frozen=True)
class Planned:
    """What a job would take. All sizes are in bytes."""

    fits: bool
    gpu: str
    gpu_memory: int
    peaks: dict[str, int]
    """On each GPU, by part of the run."""
    hours: dict[str, float]
    download: int
    """An upper bound."""
    disk: int
    """Of the root, without the preprocessed data."""
    changes: dict[str, Any] | None
    """The keys with which it fits. They are empty if it does as it is, and None if nothing fits."""
    command: str | None
    """The job with those keys."""
    text: str = field(repr=False)
    """What the command prints."""
