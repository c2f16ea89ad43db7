"""Starting several ranks with torchrun's own agent. Run as a module, this is one such rank."""

import logging
import os
import signal
import sys
import threading
import time
import uuid
from pathlib import Path

from workflows import logs, records
from workflows.errors import JudgedBad, Refusal, RunError
from workflows.plan import Plan
from workflows.runtime import signals

ERRORS = {kind.exit_status: kind for kind in (JudgedBad, Refusal, RunError)}
# After SIGTERM, or another rank's death, a rank has this long to finish its step and save.
SHUTDOWN_SECONDS = 300


def launch(plan: Plan) -> int:
    """Returns the exit status, or raises the error of the rank that failed first."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    outcomes, nproc = plan.run / "ranks", plan.config.distributed.nproc
    records.discard(outcomes)
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // nproc, 1)))
    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=nproc,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        shutdown_timeout=SHUTDOWN_SECONDS,
    )
    try:
        elastic_launch(config, sys.executable)("-u", "-m", "workflows.launch", str(plan.run.root), str(os.getpid()))
    except SignalException as stop:
        raise _first_error(outcomes) or RunError(f"Stopped by {stop.sigval.name}. {signals.RESUME}") from None
    except ChildFailedError as error:
        for rank, failure in error.failures.items():
            # A rank that was killed outright says nothing, and the others only see a closed connection.
            if (
                failure.exitcode < 0
                and not (outcomes / f"{rank}.json").exists()
                and rank == error.get_first_failure()[0]
            ):
                raise RunError(f"Rank {rank} was killed by {failure.signal_name()}. {signals.RESUME}") from None
        raise _first_error(outcomes) or RunError(f"A rank failed before it began: {error}") from None
    return int((records.read_record(outcomes / "0.json") or {"status": 3})["status"])


def _first_error(outcomes: Path) -> RunError | None:
    failed = [record for path in outcomes.glob("*.json") if (record := records.read_record(path)) and "error" in record]
    if not failed:
        return None
    first = min(failed, key=lambda record: record["time"])
    return ERRORS[first["status"]](f"Rank {first['rank']}: {first['error']}")


def _die_with(parent: int) -> None:
    """The parent holds the root's lock. If it is killed, its ranks must not train on unprotected."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


def _work(root: Path, parent: int) -> int:
    threading.Thread(target=_die_with, args=(parent,), daemon=True).start()
    logs.set_up()
    logs.quieten_libraries()
    from workflows.execute import execute
    from workflows.runtime.world import join

    plan, rank = Plan.load(root), int(os.environ["RANK"])
    outcome = root / "ranks" / f"{rank}.json"
    try:
        with join(plan.config.device) as world:
            records.write_record(outcome, {"status": execute(plan, world)})
    except RunError as error:
        records.write_record(
            outcome, {"rank": rank, "status": error.exit_status, "error": str(error), "time": error.time}
        )
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(_work(Path(sys.argv[1]), int(sys.argv[2])))
