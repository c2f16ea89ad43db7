"""How an export is to be sampled. A pipeline stores none of this, so it travels beside the weights."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from workflows.core import records
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal

FILE = "sampling.json"
HEADER_KEY = "distillgate"
KEYS = (
    "scale",
    "video",
    "model.family",
    "model.dtype",
    "model.vae_dtype",
    "model.vae_tiling",
    "data.sample",
    "generation.negative_prompt",
    "evaluation.teacher_steps",
    "evaluation.teacher_guidance",
    "evaluation.teacher_guidance_2",
    "evaluation.teacher_shift",
)


@dataclass(frozen=True)
class SamplingRecord:
    steps: int
    shift: float | None = None
    renoise: bool = True
    settings: dict[str, Any] = field(default_factory=dict)
    """The run's values under `KEYS`."""
    beneath: list[list[str]] = field(default_factory=list)
    """The name and the SHA-256 of each file that was merged into its base."""
    expert: str | None = None
    """high_noise or low_noise, in a file that is for one of two."""

    @classmethod
    def of(cls, config: Config, beneath: Sequence[list[str]] = ()) -> "SamplingRecord":
        method = config.method
        renoise = method.sampler == "renoise"
        return cls(method.student_steps, method.schedule_shift, renoise, settings_of(config, *KEYS), list(beneath))

    def write(self, pipeline: Path) -> None:
        records.write_record(pipeline / FILE, asdict(self))

    def as_header(self) -> dict[str, str]:
        return {"format": "pt", HEADER_KEY: json.dumps({"version": records.VERSION} | asdict(self))}


def of_pipeline(folder: Path) -> SamplingRecord | None:
    """The first release wrote the steps only into the model card."""
    if (folder / FILE).exists():
        return _parsed((folder / FILE).read_bytes(), folder / FILE)
    card = (folder / "README.md").read_bytes() if (folder / "README.md").is_file() else b""
    steps = re.search(rb"(?s)tags: \[distillgate, dmd2\].*\n    num_inference_steps=(\d+),\n", card)
    return SamplingRecord(int(steps[1])) if steps else None


def of_adapter(file: Path) -> SamplingRecord | None:
    try:
        with safe_open(file, "numpy") as opened:
            stored = (opened.metadata() or {}).get(HEADER_KEY)
    except SafetensorError as error:
        raise Refusal(f"{file} is not a whole safetensors file ({error}). Pickles are never loaded.") from None
    return _parsed(stored, file) if stored else None


def is_in(file: Path) -> bool:
    try:
        return file.is_file() and of_adapter(file) is not None
    except Refusal:
        return False


def _parsed(text: str | bytes, source: Path) -> SamplingRecord:
    try:
        found = SamplingRecord(**records.parse_record(text, source) or {})
        if not (isinstance(found.steps, int) and found.steps > 0 and isinstance(found.settings, dict)):
            raise TypeError
    except TypeError:
        raise Refusal(f"The sampling record in {source} is damaged. Export the student again.") from None
    return found
