"""A script that torchrun starts can make several runs, one after another. One start of two ranks tries each way."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from workflows.core.errors import Refusal
from workflows.runtime.world import join

pytestmark = pytest.mark.slow


def collectives(world):
    """What the default group and the host group each make of the ranks' numbers."""
    total = torch.tensor(world.rank + 1)
    dist.all_reduce(total)
    return [total.item(), world.gather(world.rank)]


def refuse():
    raise Refusal("Bad input.")


def on_rank(folder):
    found = {}
    excepthook = sys.excepthook
    for run in ("first", "second", "third"):
        with join("cpu") as world:
            found[run] = collectives(world)
            world.disband()
        # One rank comes early to the next run, and then the other does.
        if world.rank == (0 if run == "first" else 1):
            time.sleep(0.3)
    found["group is left"] = dist.is_initialized()
    found["excepthook is changed"] = sys.excepthook is not excepthook

    dist.init_process_group("gloo")
    callers_group = dist.group.WORLD
    with join("cpu") as world:
        found["in the caller's group"] = collectives(world)
        world.disband()
    found["caller's group is kept"] = dist.group.WORLD is callers_group
    dist.barrier()
    dist.destroy_process_group()

    with suppress(Refusal), join("cpu") as world:
        world.on_main(refuse)
    with join("cpu") as world:
        found["after a refusal"] = collectives(world)
    dist.barrier()
    dist.destroy_process_group()
    Path(folder, f"{world.rank}.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, *rendezvous, "-m", __name__, folder],
        cwd=Path(__file__).resolve().parents[3],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_every_run_reaches_both_ranks(ranks):
    for found in ranks:
        for run in ("first", "second", "third", "in the caller's group", "after a refusal"):
            assert found[run] == [3, [0, 1]], run


def test_the_process_is_left_as_it_was_found(ranks):
    for found in ranks:
        assert not found["group is left"]
        assert not found["excepthook is changed"]
        assert found["caller's group is kept"]


if __name__ == "__main__":
    on_rank(sys.argv[1])
