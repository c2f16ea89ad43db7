"""Starting several ranks with torchrun's own agent. Run as a module, this is one such rank."""

import logging
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from workflows.core import logs, records
from workflows.core.config.compose import from_dict
from workflows.core.errors import JudgedBad, Refusal, RunError
from workflows.runtime import process
from workflows.runtime.world import World, join

ERRORS = {kind.exit_status: kind for kind in (JudgedBad, Refusal, RunError)}
# After SIGTERM, or another rank's death, a rank has this long to finish its step and save.
SHUTDOWN_SECONDS = 300


def launch(work: Callable[[Any, World], Any], task: Any) -> Any:
    """Rank 0's result of `work(task, world)`, or the error of the rank that failed first.

    `task` is a dataclass with `config` and `threads`. It and the result travel as JSON.
    """
    for name in ("torch.distributed.elastic", "torch.distributed.elastic.multiprocessing.api"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    options: dict[str, Any] = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    options |= {"shutdown_timeout": SHUTDOWN_SECONDS} if hasattr(LaunchConfig, "shutdown_timeout") else {}
    # The agent hands each of these on to the ranks, and waits for them.
    signals = ",".join(each.name for each in (signal.SIGINT, signal.SIGQUIT, *process.stop_signals()))
    options |= {"signals_to_handle": signals} if hasattr(LaunchConfig, "signals_to_handle") else {}
    config = LaunchConfig(1, 1, task.config.distributed.nproc, run_id=uuid.uuid4().hex, max_restarts=0, **options)
    # With -P, ranks import what this process does, whatever lies in the working directory.
    variables = {"OMP_NUM_THREADS": str(task.threads), "PYTHONPATH": os.pathsep.join(sys.path)}
    names = (f"{each.__module__}:{each.__name__}" for each in (work, type(task)))
    with tempfile.TemporaryDirectory(prefix="distillgate-") as temporary, mock.patch.dict(os.environ, variables):
        records.write_record((folder := Path(temporary)) / "task", asdict(task))
        try:
            elastic_launch(config, sys.executable)("-P", "-u", "-m", __name__, *names, temporary, str(os.getpid()))
        except SignalException as stop:
            raise _first_error(folder) or RunError(f"Stopped by {stop.sigval.name}. {process.RESUME}") from None
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            # A rank that was killed outright says nothing, and the others only see a closed connection.
            if failure.exitcode < 0 and not (folder / f"{rank}.json").exists():
                raise RunError(f"Rank {rank} was killed by {failure.signal_name()}. {process.RESUME}") from None
            raise _first_error(folder) or RunError(f"A rank failed before it began: {error}") from None
        return (records.read_record(folder / "0.json") or {})["result"]


def _first_error(folder: Path) -> RunError | None:
    failed = [record for path in folder.glob("*.json") if (record := records.read_record(path)) and "error" in record]
    first = min(failed, key=lambda record: record["time"], default=None)
    return ERRORS[first["status"]](first["error"]) if first else None


def _die_with(parent: int) -> None:
    """The parent holds the root's lock. If it is killed, its ranks must not train on unprotected."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


def _rank(work: str, kind: str, folder: str, parent: str) -> int:
    threading.Thread(target=_die_with, args=(int(parent),), daemon=True).start()
    logs.set_up()
    record, rank = records.read_record(Path(folder, "task")) or {}, os.environ["RANK"]
    task = pkgutil.resolve_name(kind)(**record | {"config": from_dict(record["config"])})
    outcome = Path(folder, f"{rank}.json")
    try:
        with join(task.config.device) as world:
            records.write_record(outcome, {"result": pkgutil.resolve_name(work)(task, world)})
    except RunError as error:
        records.write_record(
            outcome, {"status": error.exit_status, "error": f"Rank {rank}: {error}", "time": error.time}
        )
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(_rank(*sys.argv[1:]))
