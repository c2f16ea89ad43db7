import io
import logging
import sys
from types import SimpleNamespace

import pytest

from workflows import progress
from workflows.progress import Progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def clock(monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.delenv("CI", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def work(clock, total, seconds_each, **options):
    with Progress("stage1", total, **options) as bar:
        for _ in range(options.get("start", 0), total):
            clock.now += seconds_each
            bar.advance(loss=0.123456)


def test_a_log_gets_a_few_plain_lines_with_the_time_left(clock, caplog):
    work(clock, 1000, 1)
    assert caplog.messages[0] == "stage1 10/1000, 00:10 elapsed, 16:30 left, loss 0.1235"
    assert caplog.messages[-1] == "stage1 1000/1000, 16:40 elapsed, 00:00 left, loss 0.1235"
    assert len(caplog.messages) == 11


def test_slow_work_is_never_silent_for_long_and_quick_work_says_one_line(clock, caplog):
    work(clock, 1000, 60)
    assert len(caplog.messages) == 201
    caplog.clear()
    work(clock, 1000, 0.001)
    assert len(caplog.messages) == 1


def test_a_resumed_run_estimates_from_its_own_steps(clock, caplog):
    work(clock, 100, 10, start=90)
    assert caplog.messages[0].startswith("stage1 91/100, 00:10 elapsed, 01:30 left")


@pytest.mark.parametrize(("ci", "has_bar"), [("", True), ("false", True), ("true", False)])
def test_a_terminal_gets_a_bar_except_in_ci(clock, caplog, monkeypatch, ci, has_bar):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setattr(sys, "stderr", Terminal())
    work(clock, 3, 1)
    assert ("3/3 [00:00<00:00" in sys.stderr.getvalue()) == has_bar
    assert len(caplog.messages) == (0 if has_bar else 1)


def test_a_log_line_does_not_tear_the_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    handler = logging.StreamHandler(sys.stderr)
    monkeypatch.setattr(logging.getLogger(), "handlers", [handler])
    with Progress("stage1", 3):
        logging.getLogger("workflows.x").info("saved")
    assert "\rsaved\n" in sys.stderr.getvalue()
    assert handler.stream is sys.stderr


def test_other_ranks_say_nothing(clock, caplog, monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    work(clock, 3, 100, enabled=False)
    assert (sys.stderr.getvalue(), caplog.messages) == ("", [])
