"""Distil a video diffusion model, generate with the result, and compare students. See docs/python.md.

`keys` are those of the command line, flat (`{"stage2.steps": 500}`) or nested. Values need no quoting.
"""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oracle.errors import OracleError
from workflows.core.config.compose import GROUPS, flatten
from workflows.core.errors import JudgedBad, Refusal, RunError, Stopped
from workflows.core.folder import RunFolder
from workflows.core.torchrun import under_torchrun
from workflows.driver import caller_state, run
from workflows.driver.command import Command
from workflows.driver.resolve import ResolvedConfig, resolve
from workflows.driver.results import Distilled, Evaluated, Generated, Planned

__all__ = [
    "Distilled",
    "Evaluated",
    "Generated",
    "Planned",
    "Refusal",
    "RunError",
    "distil",
    "evaluate",
    "generate",
    "plan",
]

log = logging.getLogger("workflows.api")

Keys = Mapping[str, Any]
Name = str | os.PathLike[str]


def distil(recipe: str, keys: Keys | None = None, *, config_dir: Name | None = None) -> Distilled:
    """Run the whole chain, as `python -m workflows.e2e` does. A bad student is a result with `passed` false."""
    with _resolved("e2e", keys, {}, recipe, config_dir) as resolved:
        try:
            run.run_stages(resolved)
        except JudgedBad as verdict:  # The run was stopped early, and its summary says why.
            log.warning("%s", verdict)
        return Distilled.read(RunFolder(Path(resolved.config.root)))


def generate(
    model: Name, keys: Keys | None = None, *, recipe: str | None = None, config_dir: Name | None = None
) -> Generated:
    """Make a video of every prompt at every seed. `model` is a run, a pipeline, an adapter or a checkpoint."""
    with _resolved("generate", keys, {"generation.pipeline": model}, recipe, config_dir) as resolved:
        return run.generate(resolved)


def evaluate(
    students: Name | Sequence[Name],
    keys: Keys | None = None,
    *,
    recipe: str | None = None,
    config_dir: Name | None = None,
) -> Evaluated:
    """Compare students with their teacher, and rank them."""
    with _resolved("evaluate", keys, {"evaluation.student": students}, recipe, config_dir) as resolved:
        return run.evaluate(resolved)


def plan(recipe: str, keys: Keys | None = None, *, config_dir: Name | None = None) -> Planned:
    """Say whether that job fits the GPUs that `cost.gpu` names, and what it takes. It needs no GPU."""
    with _resolved("plan", keys, {}, recipe, config_dir) as resolved:
        from workflows.driver import planning

        return planning.plan(resolved)


@contextmanager
def _resolved(
    name: str, keys: Keys | None, from_arguments: Keys, recipe: str | None, config_dir: Name | None
) -> Iterator[ResolvedConfig]:
    if under_torchrun():
        raise Refusal("Call distillgate from one process, without torchrun. distributed.nproc starts the ranks.")
    command = _command(name, keys, {**from_arguments, "recipe": recipe}, config_dir)
    with caller_state.kept():
        try:
            yield resolve(command)
        except Stopped as stop:  # So that Ctrl-C ends a loop that catches `RunError`.
            raise KeyboardInterrupt(str(stop)) from None
        except (OracleError, OSError) as error:
            raise Refusal(str(error)) from error


def _command(name: str, keys: Keys | None, from_arguments: Keys, config_dir: Name | None) -> Command:
    if not isinstance(keys, Mapping | None):
        raise Refusal(f'keys must be a dict, such as {{"scale": "toy"}}, and not a {type(keys).__name__}.')
    values = flatten(keys or {})
    for key, value in from_arguments.items():
        if value is None:
            if key not in GROUPS:
                raise Refusal(f"{name}() needs a model, and was given None.")
        elif key in values:
            raise Refusal(f"{key} is given twice: as an argument of the call, and among its keys. Keep the argument.")
        else:
            values[key] = value
    groups = [f"{group}={values.pop(group)}" for group in GROUPS if group in values]
    return Command(name, groups, Path(config_dir) if config_dir else None, values)
