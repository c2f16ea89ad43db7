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
from workflows.core.config.compose import NO_RECIPE
from workflows.core.errors import Refusal, RunError, first_line
from workflows.driver import cli
from workflows.driver.resolve import Command
from workflows.tools.conformance.checks import CHECKS, Breach
from workflows.tools.conformance.tiny_pipeline import TinyPipeline

SMALL = (
    *("scale=mini", "device=cpu", "video.height=32", "video.width=64", "wandb.mode=disabled", "oracle.reference=null"),
    *("model.mini.width=64", "model.mini.feed_forward=64", "model.mini.blocks=2", "data.raw_dir=null"),
    *("data.preprocessed_dir=null", "distributed.nproc=1", "oracle.write_reference=false"),
)
BRIEF = (
    *("stage1.steps=2", "stage2.steps=3", "method.generator_update_interval=1", "method.teacher_guidance=2"),
    *("method.regression_steps=1", "method.regression_substeps=1", "method.gan_weight=0.1", "export.lora_rank=2"),
    *("evaluation.teacher_steps=2", "evaluation.max_prompts=1", "evaluation.samples_per_clip=1"),
    *("evaluation.teacher_guidance=[2]", "validation.every=3"),
)


def run(command: Command) -> int:
    if "recipe" not in command.at().given:
        raise Refusal(NO_RECIPE)
    command = replace(command, overrides=[*SMALL, *BRIEF, *command.overrides])
    config = command.at().config
    models.outline(config.model.family).check_geometry(config.video)
    logs.quieten_libraries()
    with tempfile.TemporaryDirectory(prefix="distillgate-") as scratch:
        tiny_pipeline = TinyPipeline(config, Path(scratch, "pipeline"))
        checks = {name: partial(check, tiny_pipeline) for name, check in CHECKS.items()}
        checks["the whole chain reaches a verdict"] = partial(_chain, command, tiny_pipeline, Path(scratch, "run"))
        failed = sum(not _passes(name, check) for name, check in checks.items())
    say(f"{config.model.family}: {f'{failed} of {len(checks)} checks failed' if failed else 'it conforms'}.")
    return int(failed > 0)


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


def _chain(command: Command, tiny_pipeline: TinyPipeline, root: Path) -> None:
    """A few steps make no good student, so either verdict will do."""
    arguments = [*command.overrides, f"root='{root}'", f"model.init_from='{tiny_pipeline.folder}'"]
    arguments += [f"--config-dir={command.config_dir}"] * bool(command.config_dir)
    with contextlib.redirect_stdout(said := io.StringIO()), contextlib.redirect_stderr(said):
        cli.main("e2e", argv=arguments)
    logs.set_up()
    if not (records.read_record(root / "summary.json") or {}).get("oracle"):
        raise Breach("\n".join(said.getvalue().splitlines()[-15:]))
