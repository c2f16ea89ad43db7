"""Reads a FastVideo benchmark file."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workflows import models
from workflows.core.config.compose import flatten
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.datasets.text import read_text, tidy

PRECISIONS = {"bf16": "bfloat16", "fp32": "float32"}
KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}
# The file's key: the config's key, and its type.
SETTINGS: dict[str, tuple[str, type]] = {
    **{f"generation_kwargs.{name}": (f"video.{name}", int) for name in ("height", "width", "num_frames")},
    "generation_kwargs.fps": ("video.fps", float),
    "generation_kwargs.seed": ("generation.seed", int),
    "generation_kwargs.neg_prompt": ("generation.negative_prompt", str),
    "generation_kwargs.negative_prompt": ("generation.negative_prompt", str),
    "init_kwargs.vae_tiling": ("model.vae_tiling", bool),
    "model.model_path": ("model.init_from", str),
}
DTYPES = {"init_kwargs.dit_precision": "model.dtype", "init_kwargs.vae_precision": "model.vae_dtype"}
# The file's name for a kind of component, and ours.
OFFLOADS = {"dit": "transformer", "vae": "vae", "text_encoder": "text_encoder"}
SECTIONS = ("model", "init_kwargs", "generation_kwargs", "run_config")


@dataclass(frozen=True)
class BenchmarkFile:
    """The defaults stand for no file."""

    path: Path | None = None
    benchmark_id: str = ""
    model_short_name: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """What it says that we have keys for."""
    steps: int | None = None
    guidance: float | None = None
    flow_shift: float | None = None
    warmup_runs: int | None = None
    ignored: list[str] = field(default_factory=list)


class _Reader:
    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        try:
            content = json.loads(read_text(path, encoding), object_pairs_hook=self._unique)
        except (ValueError, RecursionError) as error:
            raise Refusal(f"{path} is not JSON: {error}.") from None
        if not isinstance(content, dict):
            raise Refusal(f'{path} must hold one object, such as {{"benchmark_id": ..., "model": ...}}.')
        for name in SECTIONS:
            if not isinstance(content.get(name) or {}, dict):
                raise Refusal(f"{path}: {name} must be an object, not {json.dumps(content[name])}.")
        self.unread = {key: value for key, value in flatten(content).items() if value is not None}

    def take(self, key: str, kind: type, least: float = 0) -> Any:
        value = self.unread.pop(key, None)
        if value is None:
            return None
        is_number = type(value) in (int, float) and abs(value) < 2**63
        if kind in (int, float):
            fits = is_number and kind(value) == value
        else:
            fits = isinstance(value, kind)
        if not fits:
            raise Refusal(f"{self.path}: {key} must be {KINDS[kind]}, not {json.dumps(value, ensure_ascii=False)}.")
        if is_number and value < least:
            raise Refusal(f"{self.path}: {key} is {value}, and must be at least {least}.")
        return tidy(value) if kind is str else kind(value)

    def _unique(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise Refusal(f"{self.path} gives {key} twice, with different values. Keep one.")
            found[key] = value
        return found


def read(path: Path, config: Config) -> BenchmarkFile:
    reader = _Reader(path, config.data.encoding)
    benchmark_id = reader.take("benchmark_id", str)
    if not benchmark_id:
        raise Refusal(f"{path} has no benchmark_id. Add one.")
    settings = _settings(reader, config)
    if not settings.get("model.init_from"):
        raise Refusal(f"{path} has no model.model_path. Add one.")
    return BenchmarkFile(
        path,
        benchmark_id,
        reader.take("model.model_short_name", str) or "",
        settings,
        steps=reader.take("generation_kwargs.num_inference_steps", int, least=1),
        guidance=reader.take("generation_kwargs.guidance_scale", float),
        flow_shift=reader.take("init_kwargs.flow_shift", float, least=1),
        warmup_runs=reader.take("run_config.num_warmup_runs", int),
        ignored=sorted({"thresholds" if key.startswith("thresholds.") else key for key in reader.unread}),
    )


def _settings(reader: _Reader, config: Config) -> dict[str, Any]:
    settings = {}
    for theirs, (ours, kind) in SETTINGS.items():
        value = reader.take(theirs, kind)
        if value is not None:
            settings[ours] = value
    for theirs, ours in DTYPES.items():
        precision = reader.take(theirs, str)
        if precision is None:
            continue
        if precision not in PRECISIONS:
            raise Refusal(f"{reader.path}: {theirs} is {precision!r}. Use {' or '.join(PRECISIONS)}.")
        settings[ours] = PRECISIONS[precision]

    offloaded = [kind for name, kind in OFFLOADS.items() if reader.take(f"init_kwargs.{name}_cpu_offload", bool)]
    if offloaded:
        components = models.outline(config.model.family).components
        settings["offload.components"] = [name for name, kind in components.items() if kind in offloaded]
    gpus = max(reader.take(key, int, least=1) or 0 for key in ("run_config.required_gpus", "init_kwargs.num_gpus"))
    if gpus:
        settings["distributed.nproc"] = gpus
    prompts = reader.unread.pop("test_prompts", None)
    if prompts:
        reader.unread["test_prompts[0]"] = prompts[0] if isinstance(prompts, list) else prompts
        if not config.generation.prompt_file:
            settings["generation.prompt"] = reader.take("test_prompts[0]", str)
    return settings
