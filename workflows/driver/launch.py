"""Starting several ranks with torchrun's own agent. Run as a module, this is one such rank."""

import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from workflows.core import logs, records
from workflows.core.environment import changed_environment
from workflows.core.errors import Diverged, JudgedBad, OtherFamily, Refusal, RunError, Stopped, notes_of, with_notes
from workflows.runtime import process
from workflows.runtime.world import World, join

ERRORS = {kind.__name__: kind for kind in (Diverged, JudgedBad, OtherFamily, Refusal, RunError, Stopped)}
# After SIGTERM, or another rank's death, a rank has this long to finish its step and save.
SHUTDOWN_SECONDS = 300


def on_ranks(work: Callable[[Any, World], Any], task: Any, world: World, ranks: int) -> Any:
    """Here, or in new processes if there are to be more `ranks` than the world has."""
    return work(task, world) if world.size >= ranks else launch(work, task)


def launch(work: Callable[[Any, World], Any], task: Any) -> Any:
    """Rank 0's result of `work(task, world)`, or the error of the rank that failed first.

    `task` has a `config` and a count of `threads`. The result travels back as JSON.
    """
    for name in logs.AGENT_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
    agent = elastic_launch(_launch_config(task.config.distributed.nproc), sys.executable)
    # With -P, ranks import what this process does, whatever lies in the working directory.
    variables = {"OMP_NUM_THREADS": str(task.threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(prefix="distillgate-") as temporary, changed_environment(variables):
        folder = Path(temporary)
        (folder / "task").write_bytes(pickle.dumps((work, task)))  # Only its owner can write to the folder.
        try:
            agent("-P", "-u", "-m", __name__, temporary, str(os.getpid()))
        except SignalException as stop:
            raise _first_error(folder) or Stopped(f"Stopped by {stop.sigval.name}. {process.RESUME}") from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            # A rank that was killed outright says nothing, and the others only see a closed connection.
            if failure.exitcode < 0 and not (folder / f"{rank}.json").exists():
                killed = RunError(f"Rank {rank} was killed by {failure.signal_name()}. {process.RESUME}")
                raise with_notes(killed, _notes_on(rank, folder)) from None
            raise _first_error(folder) or RunError(f"A rank failed before it began: {error}") from None
        return (records.read_record(folder / "0.json") or {})["result"]


def _launch_config(ranks: int) -> LaunchConfig:
    options: dict[str, Any] = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    # Older releases of torch lack these two.
    if hasattr(LaunchConfig, "shutdown_timeout"):
        options["shutdown_timeout"] = SHUTDOWN_SECONDS
    if hasattr(LaunchConfig, "signals_to_handle"):  # The agent hands each on to the ranks, and waits for them.
        handled = (signal.SIGINT, signal.SIGQUIT, *process.stop_signals())
        options["signals_to_handle"] = ",".join(each.name for each in handled)
    return LaunchConfig(1, 1, ranks, run_id=uuid.uuid4().hex, max_restarts=0, **options)


def _failures(folder: Path) -> list[dict[str, Any]]:
    outcomes = [records.read_record(path) or {} for path in folder.glob("*.json")]
    return [outcome for outcome in outcomes if "error" in outcome]


def _first_error(folder: Path) -> RunError | None:
    first = min(_failures(folder), key=lambda failure: failure["time"], default=None)
    if first is None:
        return None
    return with_notes(ERRORS.get(first["kind"], RunError)(first["error"]), first["notes"])


def _notes_on(rank: int, folder: Path) -> list[str]:
    """What the others say that it was at."""
    notes = {note for failure in _failures(folder) for note in failure["notes"]}
    return sorted(note for note in notes if note.startswith(f"Rank {rank} "))


def _die_with(parent: int) -> None:
    """The parent holds the root's lock. If it is killed, its ranks must not train on unprotected."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


def _end_unless_failing(*_: object) -> None:
    """A rank that has lost another is told to stop just as it writes down what it knows."""
    if sys.exception() is None:
        sys.exit(RunError.exit_status)


def _rank(folder: str, parent: str) -> int:
    signal.signal(signal.SIGTERM, _end_unless_failing)
    threading.Thread(target=_die_with, args=(int(parent),), daemon=True).start()
    logs.set_up()
    work, task = pickle.loads(Path(folder, "task").read_bytes())
    rank = os.environ["RANK"]
    outcome = Path(folder, f"{rank}.json")
    try:
        with join(task.config.device) as world:
            records.write_record(outcome, {"result": work(task, world)})
    except RunError as error:
        failure = {"kind": type(error).__name__, "error": f"Rank {rank}: {error.args[0]}", "time": error.time}
        records.write_record(outcome, failure | {"notes": notes_of(error)})
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(_rank(*sys.argv[1:]))
