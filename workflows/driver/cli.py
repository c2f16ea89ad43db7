"""From a command line to an exit status."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import yaml

from oracle.errors import OracleError
from oracle.files import say
from workflows.core import logs
from workflows.core.errors import Refusal, RunError
from workflows.driver import help_texts
from workflows.driver.command import Command
from workflows.driver.resolve import ResolvedConfig, resolve
from workflows.driver.run import run
from workflows.driver.sweep import runner

log = logging.getLogger(__name__)


def main(name: str, description: str | None = None, argv: Sequence[str] | None = None) -> int:
    made = parser(name, description)
    sweeps = "make a run for each value of key=a,b,c" if name == "e2e" else argparse.SUPPRESS
    made.add_argument("--multirun", "-m", action="store_true", help=sweeps)
    arguments = made.parse_intermixed_args(argv)
    if arguments.multirun:
        return guarded(lambda: _sweep(Command(name, arguments.overrides, arguments.config_dir), arguments.cfg))
    return carry_out(name, arguments, lambda resolved: run(resolved).exit_status)


def _sweep(command: Command, only_prints: bool) -> int:
    if command.name != "e2e":
        raise Refusal("-m sweeps whole runs, so it is for `python -m workflows.e2e`.")
    root, trials = runner.prepare(command)
    if not only_prints:
        return runner.run(root, trials)
    say("\n---\n".join(_as_yaml(trial.resolved) for trial in trials))
    return 0


def _as_yaml(resolved: ResolvedConfig) -> str:
    return yaml.safe_dump(asdict(resolved.config), sort_keys=False, allow_unicode=True).rstrip("\n")


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(
        prog=f"python -m workflows.{name}" if sys.argv[0].endswith(".py") else None,
        description=description,
        epilog=help_texts.epilog(name),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    made.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="the keys to change")
    made.add_argument("--config-dir", "-cd", type=Path, help="a folder with your own recipe/ or scale/ files")
    made.add_argument("--cfg", "-c", choices=["job"], help="print the keys that would be used, and run nothing")
    return made


def carry_out(
    name: str,
    arguments: argparse.Namespace,
    work: Callable[[ResolvedConfig], int],
    adjust: Callable[[Command], Command] | None = None,
) -> int:
    """Resolve the keys, and do `work` with them. `adjust` adds a tool's own keys to the user's."""

    def resolve_and_work() -> int:
        command = Command(name, arguments.overrides, arguments.config_dir)
        resolved = resolve(adjust(command) if adjust else command)
        if not arguments.cfg:
            return work(resolved)
        say(_as_yaml(resolved))
        return 0

    return guarded(resolve_and_work)


def guarded(work: Callable[[], int]) -> int:
    """The exit status of `work`. An error that we can name is printed without a traceback."""
    try:
        logs.set_up()
        return work()
    except (RunError, OracleError, OSError) as error:
        say(logs.plain(f"error: {error}", keep="\n"), sys.stderr)
        return error.exit_status if isinstance(error, RunError) else Refusal.exit_status
    except KeyboardInterrupt:
        say("error: interrupted", sys.stderr)
    except Exception:  # Python would exit 1, which means that the video was judged bad.
        log.exception("Unexpected error")
    return RunError.exit_status
