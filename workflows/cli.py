"""What every entry point does: compose, check, claim the root, launch."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from oracle.errors import OracleError
from workflows import logs
from workflows.config import rules
from workflows.config.compose import compose
from workflows.config.schema import Config
from workflows.errors import Refusal, RunError

if TYPE_CHECKING:
    from workflows.plan import Plan

log = logging.getLogger(__name__)


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description, epilog="The keys are in docs/configuration.md.")
    made.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="+recipe=kandinsky5, then any keys to change")
    made.add_argument("--config-dir", "-cd", type=Path, help="a folder with your own recipe/ or scale/ files")
    made.add_argument("--cfg", "-c", choices=["job"], help="print the composed keys, and run nothing")
    return made


def guarded(work: Callable[[], int]) -> int:
    """The exit status of `work`. An error that we can name is printed without a traceback."""
    try:
        logs.set_up()
        return work()
    except (RunError, OracleError, OSError) as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        return error.exit_status if isinstance(error, RunError) else Refusal.exit_status
    except KeyboardInterrupt:
        print("error: interrupted", file=sys.stderr)
        return RunError.exit_status
    except Exception:  # Python would exit 1, which means that the video was judged bad.
        log.exception("Unexpected error")
        return RunError.exit_status


def main(
    description: str | None, stages: Sequence[str], judged: bool = False, argv: Sequence[str] | None = None
) -> int:
    arguments = parser(description).parse_intermixed_args(argv)

    def work() -> int:
        if arguments.cfg:
            config, _ = _at_scale(arguments.overrides, arguments.config_dir, judged)
            print(yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True), end="")
            return 0
        return _run(settle(arguments.overrides, arguments.config_dir, judged), stages, judged, arguments.config_dir)

    return guarded(work)


def settle(overrides: Sequence[str], config_dir: Path | None, judged: bool) -> Config:
    """The checked config, with its scale and device chosen. The run's first line says which, and why."""
    config, why = _at_scale(overrides, config_dir, judged)
    from workflows.preflight.machine import settle_device

    settle_device(config)
    log.info("scale=%s (%s), on %s, in %s", config.scale, why, config.device, config.root)
    return config


def _at_scale(overrides: Sequence[str], config_dir: Path | None, judged: bool) -> tuple[Config, str]:
    def at(scale: str) -> Config:
        return compose(
            [*(each for each in overrides if not each.lstrip("+").startswith("scale=")), f"scale={scale}"], config_dir
        )

    config, why = compose(overrides, config_dir), "as asked"
    if config.scale == "auto":
        from workflows.preflight.scale import choose

        config, why = choose(at, judged)
    rules.check(config)
    return config, why


def _run(config: Config, stages: Sequence[str], judged: bool, config_dir: Path | None) -> int:
    logs.quieten_libraries()
    from workflows.execute import execute, record_failure
    from workflows.launch import launch
    from workflows.runtime.world import join

    with join(config.device) as world, ExitStack() as held:
        plan = world.on_main(lambda: _prepare(config, stages, judged, config_dir, held))
        world.on_all(lambda: _require_shared_root(plan))
        if world.size == config.distributed.nproc or not {"preprocess", "pretrain", "distill"} & set(stages):
            return execute(plan, world)
        try:
            return launch(plan)
        except RunError as error:
            if judged:
                record_failure(plan, error)
            raise


def _prepare(config: Config, stages: Sequence[str], judged: bool, config_dir: Path | None, held: ExitStack) -> "Plan":
    from workflows.preflight.checks import make_plan
    from workflows.verdict import OUTPUTS

    try:
        plan = make_plan(config, stages, judged, config_dir)
    except OracleError as error:
        raise Refusal(str(error)) from None
    for note in plan.notes:
        log.info(note)
    held.enter_context(plan.run.claim(config.scale, plan.clears_root))
    if judged:  # A run that is killed must not leave an earlier verdict standing.
        for name in OUTPUTS:
            (plan.run / name).unlink(missing_ok=True)
    plan.save()
    return plan


def _require_shared_root(plan: "Plan") -> None:
    if not (plan.run / "plan.json").exists():
        raise Refusal(f"root={plan.run.root} is not the same folder on every node. Put it on a shared file system.")
