import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from tests.workflows import tiny
from workflows.driver import threads


@pytest.fixture
def choose(monkeypatch, tmp_path):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(threads, "CGROUP_QUOTA", tmp_path / "cpu.max")

    def on(cores, busy, ranks=1, kept=None):
        monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
        return threads.choose(SimpleNamespace(cores=range(cores), busy=lambda: busy), ranks, kept)

    return on


@pytest.mark.parametrize(
    ("cores", "busy", "ranks", "count"),
    [(2, 0.0, 1, 2), (2, 0.2, 1, 2), (2, 0.4, 1, 1), (2, 1.0, 1, 1), (2, 2.0, 1, 1), (16, 3.0, 4, 3), (2, 0.0, 4, 1)],
)
def test_the_free_cores_are_shared_among_the_ranks(choose, cores, busy, ranks, count):
    assert choose(cores, busy, ranks)[0] == count


def test_it_says_why(choose):
    assert choose(2, 1.0)[1] == "Using 1 thread: 1 of 2 cores are free. OMP_NUM_THREADS changes it."


@pytest.mark.parametrize(("quota", "count"), [("200000 100000\n", 2), ("50000 100000\n", 1), ("max 100000\n", 64)])
def test_a_containers_quota_is_the_most(choose, quota, count):
    threads.CGROUP_QUOTA.write_text(quota)
    assert choose(64, 0.0)[0] == count


def test_the_roots_count_holds_where_it_fits_and_the_variable_wins(choose, monkeypatch):
    assert [choose(4, 0.0, kept=kept)[0] for kept in (1, 8)] == [1, 4]
    monkeypatch.setenv("OMP_NUM_THREADS", "4")
    assert choose(4, 3.0, kept=1) == (4, "Using 4 threads: OMP_NUM_THREADS is set.")


def test_the_load_is_that_of_others_on_our_cores(monkeypatch):
    now = SimpleNamespace(seconds=0.0)

    def cores(percpu):
        return [SimpleNamespace(user=share * now.seconds, nice=0, system=0) for share in (1.0, 0.5, 1.0)]

    monkeypatch.setattr(threads.psutil, "cpu_times", cores)
    monkeypatch.setattr(threads, "time", SimpleNamespace(monotonic=lambda: now.seconds, sleep=lambda _: None))
    ours = SimpleNamespace(sched_getaffinity=lambda _: {0, 1}, times=lambda: (now.seconds, 0, 0, 0, 99))
    monkeypatch.setattr(threads, "os", ours)
    load, now.seconds = threads.Load(), 4.0
    assert load.busy() == 0.5


@pytest.mark.slow
def test_a_root_keeps_its_count(copied_run):
    assert json.loads((copied_run / "settings.json").read_text())["threads"] == 1
    variables = {name: value for name, value in tiny.environment().items() if name != "OMP_NUM_THREADS"}
    command = [sys.executable, "-m", "workflows.export", f"root={copied_run}"]
    assert "Using 1 thread: the root's" in subprocess.check_output(command, env=variables, text=True)
