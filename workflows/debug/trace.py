"""The activation trace: a line of JSON for each tensor that a module of the transformer returns."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from workflows.core.errors import Refusal, suggest
from workflows.debug import suggest_layer

if TYPE_CHECKING:
    from torch import Tensor, nn

log = logging.getLogger(__name__)

PREFIX = "DISTILLGATE_TRACE_"
VARIABLES = tuple(PREFIX + name for name in ("ACTIVATIONS", "LAYERS", "STATS", "OUTPUT", "STEPS"))
OFF = ("", "0", "false", "no", "off")

NUMERIC_STATS: dict[str, Callable[["Tensor"], "Tensor"]] = {
    "abs_mean": lambda x: x.abs().mean(),
    "sum": lambda x: x.sum(),
    "min": lambda x: x.min(),
    "max": lambda x: x.max(),
    "mean": lambda x: x.mean(),
    "std": lambda x: x.std(correction=min(1, x.numel() - 1)),
}
STATS = (*NUMERIC_STATS, "shape", "dtype")


@dataclass(frozen=True)
class Settings:
    layers: re.Pattern[str]
    stats: tuple[str, ...]
    output: Path
    steps: frozenset[int] | None  # None for all


@dataclass
class Tracer:
    step: int | None = None
    path: Path | None = None  # None when tracing is off
    records: int = 0

    def begin_step(self, step: int) -> None:
        self.step = step


def check_environment() -> Settings | None:
    """What the variables ask for, or None when tracing is off."""
    for name in os.environ:
        if name.startswith(PREFIX) and name not in VARIABLES:
            raise Refusal(f"{name} is set, and is not one of the trace's variables. {suggest(name, VARIABLES)}")
    if _variable("ACTIVATIONS").lower() in OFF:
        return None
    try:
        layers = re.compile(_variable("LAYERS"))
    except re.error as error:
        raise Refusal(f"{PREFIX}LAYERS={_variable('LAYERS')} is not a regular expression: {error}.") from None
    stats = _items("STATS") or ("abs_mean", "sum")
    for stat in stats:
        if stat not in STATS:
            raise Refusal(f"{PREFIX}STATS names {stat!r}, which is not a statistic. {suggest(stat, STATS)}")
    if not all(step.isdecimal() for step in _items("STEPS")):
        raise Refusal(f"{PREFIX}STEPS={_variable('STEPS')} must list denoising steps, counted from 0, such as 0,3.")
    steps = frozenset(int(step) for step in _items("STEPS"))
    return Settings(layers, stats, _output(), steps or None)


def check_layers(transformer: "nn.Module") -> None:
    """Refuse a pattern that would trace nothing. The transformer may be on the meta device."""
    settings = check_environment()
    if settings is not None:
        _selected(transformer, settings)


@contextmanager
def tracing(*transformers: "nn.Module") -> Iterator[Tracer]:
    """Trace the calls made in here, if the variables ask for it. Tell the tracer when each denoising step begins."""
    settings = check_environment()
    if settings is None:
        yield Tracer()
        return
    # Two experts have the same names, and the step tells them apart.
    modules = [named for transformer in transformers for named in _selected(transformer, settings).items()]
    tracer = Tracer(path=settings.output)
    settings.output.parent.mkdir(parents=True, exist_ok=True)
    # The default name holds the process's id, so two runs in one notebook share a file.
    if settings.output.is_file() and settings.output.stat().st_size:
        log.warning(
            "%s already holds a trace, and this one is appended to it. To keep them apart, set %sOUTPUT to a new file.",
            settings.output,
            PREFIX,
        )
    with ExitStack() as stack:
        # A line at a time, so that the trace of a run that crashes ends at the last layer that returned.
        file = stack.enter_context(settings.output.open("a", encoding="utf-8", buffering=1))
        for name, module in modules:
            stack.enter_context(module.register_forward_hook(partial(_record, tracer, settings, file, name)))
        yield tracer
    if tracer.records:
        log.info("Appended %d records to the activation trace %s", tracer.records, settings.output)
    else:
        log.warning("Nothing was traced: no module that %sLAYERS selects ran at a step in %sSTEPS.", PREFIX, PREFIX)


def _variable(name: str) -> str:
    return os.environ.get(PREFIX + name, "").strip()


def _items(name: str) -> tuple[str, ...]:
    return tuple(_variable(name).lower().replace(",", " ").split())


def _output() -> Path:
    template = _variable("OUTPUT") or os.path.join(tempfile.gettempdir(), "distillgate_trace_<pid>.jsonl")
    path = Path(os.path.expanduser(template.replace("<pid>", str(os.getpid())))).absolute()
    if not _can_write(path):
        raise Refusal(f"The activation trace cannot be written to {path}. Set {PREFIX}OUTPUT to a writable file.")
    return path


def _can_write(path: Path) -> bool:
    if os.path.exists(path):
        return not path.is_dir() and os.access(path, os.W_OK)
    nearest = next(parent for parent in path.parents if os.path.exists(parent))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _selected(transformer: "nn.Module", settings: Settings) -> dict[str, "nn.Module"]:
    modules = dict(transformer.named_modules())
    selected = {name: module for name, module in modules.items() if settings.layers.search(name)}
    if not selected:
        pattern = settings.layers.pattern
        hint = suggest_layer(pattern, [name for name in modules if name])
        raise Refusal(f"{PREFIX}LAYERS={pattern} matches no module of the transformer. {hint}")
    return selected


def _record(
    tracer: Tracer, settings: Settings, file: TextIO, name: str, module: "nn.Module", inputs: Any, output: Any
) -> None:
    if settings.steps is not None and tracer.step not in settings.steps:
        return
    for label, tensor in _tensors(output, "out"):
        record = {"module": name, "tensor": label, "step": tracer.step, **_statistics(tensor, settings.stats)}
        file.write(json.dumps(record) + "\n")
        tracer.records += 1


def _tensors(value: Any, label: str) -> Iterator[tuple[str, "Tensor"]]:
    import torch  # Not at the top: checking the variables must stay cheap.

    if isinstance(value, torch.Tensor):
        yield label, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _tensors(item, f"{label}.{key}")
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _tensors(item, f"{label}[{index}]")


def _statistics(tensor: "Tensor", stats: tuple[str, ...]) -> dict[str, Any]:
    values = tensor.detach().float()
    found: dict[str, Any] = {"shape": list(tensor.shape), "dtype": str(tensor.dtype)}
    if values.numel():
        found |= {stat: NUMERIC_STATS[stat](values).item() for stat in stats if stat in NUMERIC_STATS}
    return {stat: found.get(stat) for stat in stats}
