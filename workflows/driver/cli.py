"""What every command does: settle the keys, check, claim the root, and run."""

import argparse
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import yaml

from oracle.errors import OracleError
from oracle.files import say
from workflows.core import logs
from workflows.core.errors import Refusal, RunError
from workflows.core.torchrun import refuse_lone_tasks
from workflows.driver.resolve import Command, settle, works_elsewhere

log = logging.getLogger(__name__)

HELP = """example:
  %(prog)s +recipe=kandinsky5 scale=mini root=runs/first

main keys (docs/configuration.md has them all):
  +recipe=NAME                   kandinsky5, kandinsky5_i2v, wan or wan_i2v
  scale=toy|mini|nightly|full    the size of the model, the video and the training
  root=FOLDER                    where the run is kept
  resume=true                    continue the run in the root
  data.raw_dir=FOLDER            your clips and captions
  model.init_from=FOLDER|NAME    the diffusers pipeline to start from
  data.prompts=FILE              distil on prompts; with stage1.steps=0 no clips are needed
  export.lora_rank=N             also write the student as an adapter; model.lora_rank=N trains one
  stage1.steps=N stage2.steps=N  how long to fine-tune, and to distil
  generation.prompt=TEXT         the prompt of the video that is judged
  oracle.reference=FILE|null     the golden; DISTILLGATE_WRITE_REFERENCE=1 records it
  distributed.nproc=N            how many GPUs to train on

on any models, with no run (docs/handover.md):
  generate  generation.pipeline=MODEL generation.prompt_file=FILE generation.seeds=N generation.output_dir=FOLDER
  evaluate  evaluation.teacher=MODEL 'evaluation.student=[MODEL,...]'

A resumed run, and a stage run alone, take each key that you do not give from the root.
Exit status: 0 passed, 1 judged bad, 2 refused, 3 broke."""


def parser(name: str, description: str | None) -> argparse.ArgumentParser:
    prog = f"python -m workflows.{name}" if sys.argv[0].endswith(".py") else None
    made = argparse.ArgumentParser(prog, None, description, HELP, formatter_class=argparse.RawDescriptionHelpFormatter)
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
        say(logs.plain(f"error: {error}", keep="\n"), sys.stderr)
        return error.exit_status if isinstance(error, RunError) else Refusal.exit_status
    except KeyboardInterrupt:
        say("error: interrupted", sys.stderr)
    except Exception:  # Python would exit 1, which means that the video was judged bad.
        log.exception("Unexpected error")
    return RunError.exit_status


def carry_out(name: str, arguments: argparse.Namespace, work: Callable[[Command], int]) -> int:
    command = Command(name, arguments.overrides, arguments.config_dir)
    return guarded(lambda: _print_keys(command) if arguments.cfg else work(command))


def main(name: str, description: str | None = None, argv: Sequence[str] | None = None) -> int:
    return carry_out(name, parser(name, description).parse_intermixed_args(argv), _run)


def _print_keys(command: Command) -> int:
    say(yaml.safe_dump(asdict(settle(command).config), sort_keys=False, allow_unicode=True).rstrip("\n"))
    return 0


def _run(command: Command) -> int:
    if command.name in ("generate", "evaluate") and works_elsewhere(command.name, (composed := command.at()).config):
        return int(import_module(f"workflows.driver.standalone.{command.name}").run(command, composed))
    refuse_lone_tasks()
    resolved = settle(command)
    # Only now, as torch takes seconds to import.
    from workflows.driver import execute
    from workflows.driver.preflight import checks, machine
    from workflows.runtime.world import join

    config = machine.on_device(resolved.config, command.ranks(resolved.config))
    resolved.announce(config.device)
    with join(config.device) as world, ExitStack() as held:
        plan = world.on_main(lambda: checks.prepare(command, resolved, config, held))
        world.on_all(lambda: checks.require_shared_root(plan))
        return execute.start(plan, world, command.ranks(config))
