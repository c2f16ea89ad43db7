"""Reads a FastVideo benchmark file onto a benchmark."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from workflows import models
from workflows.core.config.compose import flatten, with_settings
from workflows.core.errors import Refusal
from workflows.datasets.text import read_text, tidy
from workflows.tools.benchmark.measure import Benchmark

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


class _File:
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
        if not (is_number and kind(value) == value if kind in (int, float) else isinstance(value, kind)):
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


def read(path: Path, benchmark: Benchmark, typed: Collection[str]) -> None:
    """`typed` are the keys given on the command line, which beat the file's."""
    file = _File(path, benchmark.config.data.encoding)
    settings = {ours: value for key, (ours, kind) in SETTINGS.items() if (value := file.take(key, kind)) is not None}
    benchmark.benchmark_id, benchmark.config_path = file.take("benchmark_id", str), str(path)
    if not benchmark.benchmark_id or not settings.get("model.init_from"):
        raise Refusal(f"{path} has no {'model.model_path' if benchmark.benchmark_id else 'benchmark_id'}. Add one.")
    for key, ours in DTYPES.items():
        if (precision := file.take(key, str)) is not None:
            if precision not in PRECISIONS:
                raise Refusal(f"{path}: {key} is {precision!r}. Use {' or '.join(PRECISIONS)}.")
            settings[ours] = PRECISIONS[precision]
    if offloaded := [kind for name, kind in OFFLOADS.items() if file.take(f"init_kwargs.{name}_cpu_offload", bool)]:
        components = models.outline(benchmark.config.model.family).components
        settings["offload.components"] = [name for name, kind in components.items() if kind in offloaded]
    if counts := [n for key in ("run_config.required_gpus", "init_kwargs.num_gpus") if (n := file.take(key, int, 1))]:
        settings["distributed.nproc"] = max(counts)
    if prompts := file.unread.pop("test_prompts", None):
        file.unread["test_prompts[0]"] = prompts[0] if isinstance(prompts, list) else prompts
        if "generation.prompt_file" not in typed:
            settings["generation.prompt"] = file.take("test_prompts[0]", str)

    benchmark.config = with_settings(benchmark.config, {key: settings[key] for key in settings.keys() - set(typed)})
    benchmark.model_short_name = file.take("model.model_short_name", str) or ""
    benchmark.steps = file.take("generation_kwargs.num_inference_steps", int, 1)
    benchmark.guidance = file.take("generation_kwargs.guidance_scale", float)
    benchmark.flow_shift = file.take("init_kwargs.flow_shift", float, 1)
    if (runs := file.take("run_config.num_warmup_runs", int)) is not None:
        benchmark.warmup_runs = runs
    benchmark.ignored = sorted({"thresholds" if key.startswith("thresholds.") else key for key in file.unread})
