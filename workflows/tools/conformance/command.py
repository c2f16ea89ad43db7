"""From a command line to a line for each check."""

import contextlib
import io
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from oracle.files import say
from workflows import models
from workflows.core import logs, records
from workflows.core.errors import JudgedBad, RunError, first_line
from workflows.driver import cli
from workflows.driver.command import Command
from workflows.driver.resolve import ResolvedConfig, resolve
from workflows.driver.run import run_stages
from workflows.tools.conformance.checks import CHECKS, Breach
from workflows.tools.conformance.tiny_pipeline import TinyPipeline


def run(resolved: ResolvedConfig) -> int:
    config = resolved.config
    models.outline(config.model.family).check_geometry(config.video)
    logs.quieten_libraries()
    with tempfile.TemporaryDirectory(prefix="distillgate-") as scratch:
        pipeline = TinyPipeline(config, Path(scratch, "pipeline"))
        root = Path(config.root) if "root" in resolved.composed.typed else Path(scratch, "run")
        checks = {name: partial(check, pipeline) for name, check in CHECKS.items()}
        checks["the whole chain reaches a verdict"] = partial(_chain, resolved.command, pipeline, root)
        failed = [name for name, check in checks.items() if not _passes(name, check)]
    if failed:
        say(f"{config.model.family}: {len(failed)} of {len(checks)} checks failed.")
        return 1
    say(f"{config.model.family}: it conforms.")
    return 0


def _passes(name: str, check: Callable[[], None]) -> bool:
    try:
        check()
    except (Breach, RunError) as error:
        say(f"FAIL  {name}: {error}")
    except Exception as error:  # The family's own code, whose author needs the place.
        place = traceback.extract_tb(error.__traceback__)[-1]
        say(f"FAIL  {name}: {type(error).__name__}: {first_line(error)} ({place.filename}, line {place.lineno})")
    else:
        say(f"ok    {name}")
        return True
    return False


def _chain(command: Command, pipeline: TinyPipeline, root: Path) -> None:
    """A few steps make no good student, so either verdict will do."""
    e2e = replace(command, name="e2e", values={"root": root, "model.init_from": pipeline.folder})
    said = io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        status = cli.guarded(lambda: run_stages(resolve(e2e)).exit_status)
    if status > JudgedBad.exit_status or not (records.read_record(root / "summary.json") or {}).get("oracle"):
        raise Breach("\n".join(said.getvalue().splitlines()[-15:]))
