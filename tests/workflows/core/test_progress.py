import io
import logging
import sys
from types import SimpleNamespace

import pytest

from workflows.core import logs


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def clock(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr("tqdm.std.time", lambda: clock.now)
    return clock


def work(clock, total, seconds_each, **options):
    with logs.progress("stage1", total, **options) as bar:
        for _ in range(options.get("start", 0), total):
            clock.now += seconds_each
            bar.set_postfix(loss=0.123456, refresh=False)
            bar.update()


def test_a_log_gets_a_plain_line_twice_a_minute_with_the_time_left(clock, caplog):
    work(clock, 1000, 1)
    assert caplog.messages[0] == "stage1 30/1000, 00:30 elapsed, 16:10 left, loss=0.123"
    assert caplog.messages[-1] == "stage1 1000/1000, 16:40 elapsed, 00:00 left, loss=0.123"
    assert len(caplog.messages) == 34


def test_quick_work_says_one_line(clock, caplog):
    work(clock, 1000, 0.001)
    assert len(caplog.messages) == 1


def test_a_resumed_run_estimates_from_its_own_steps(clock, caplog):
    work(clock, 100, 10, start=90)
    assert caplog.messages[0].startswith("stage1 93/100, 00:30 elapsed, 01:10 left")


@pytest.mark.parametrize(("ci", "has_bar"), [("", True), ("false", True), ("true", False)])
def test_a_terminal_gets_a_bar_except_in_ci(clock, caplog, monkeypatch, ci, has_bar):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(sys, "stderr", Terminal())
    work(clock, 3, 1)
    assert ("3/3 [00:03<00:00" in sys.stderr.getvalue()) == has_bar
    assert len(caplog.messages) == (0 if has_bar else 1)


def test_a_log_line_does_not_tear_the_bar(monkeypatch):
    terminal = Terminal()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(sys, "stdout", terminal)
    logs.set_up()
    with logs.progress("stage1", 3):
        logging.getLogger("workflows.x").info("saved")
    assert "\rsaved\n" in terminal.getvalue()


def test_other_ranks_say_nothing(clock, caplog, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    work(clock, 3, 100, enabled=False)
    assert (sys.stderr.getvalue(), caplog.messages) == ("", [])
