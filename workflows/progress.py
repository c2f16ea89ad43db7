"""Progress with the time left: a bar on a terminal, and a few plain lines in a log."""

import logging
import os
import sys
import time
from contextlib import ExitStack
from typing import Any, Self

from tqdm import tqdm

log = logging.getLogger(__name__)

# A line comes at each tenth of the work, but no sooner than the first interval and no later than the second.
SHORTEST_INTERVAL, LONGEST_INTERVAL = 10.0, 300.0


class Progress:
    """Counts from `start` to `total`. The rate, and so the time left, comes only from the work seen here."""

    def __init__(self, label: str, total: int, start: int = 0, enabled: bool = True) -> None:
        self.label, self.total, self.start, self.enabled = label, total, start, enabled
        self.done = self._reported = start
        self._began = self._reported_at = time.monotonic()
        self._bar: Any = None
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        self._began = self._reported_at = time.monotonic()
        if self.enabled and _is_watched() and self.start < self.total:
            bar = tqdm(desc=self.label, total=self.total, initial=self.start, dynamic_ncols=True, smoothing=0.05)
            self._bar = self._stack.enter_context(bar)
            for handler in logging.getLogger().handlers + logging.getLogger("workflows").handlers:
                if isinstance(handler, logging.StreamHandler) and handler.stream in (sys.stdout, sys.stderr):
                    self._stack.callback(handler.setStream, handler.setStream(_AboveBar(handler.stream)))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def advance(self, **figures: float | str) -> None:
        self.done += 1
        if self._bar is not None:
            self._bar.set_postfix_str(_format(figures), refresh=False)
            self._bar.update()
        elif self.enabled and self._is_due(now := time.monotonic()):
            self._reported, self._reported_at = self.done, now
            elapsed = now - self._began
            left = elapsed / (self.done - self.start) * max(self.total - self.done, 0)
            times = f"{tqdm.format_interval(elapsed)} elapsed, {tqdm.format_interval(left)} left"
            log.info(
                "%s %d/%d, %s", self.label, self.done, self.total, ", ".join(filter(None, [times, _format(figures)]))
            )

    def _is_due(self, now: float) -> bool:
        waited = now - self._reported_at
        is_a_tenth_further = self.done - self._reported >= self.total / 10
        is_first = self._reported == self.start
        return (
            self.done == self.total
            or waited >= LONGEST_INTERVAL
            or (waited >= SHORTEST_INTERVAL and (is_first or is_a_tenth_further))
        )


class _AboveBar:
    """A stream whose lines appear above the bar instead of tearing it."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def write(self, text: str) -> None:
        tqdm.write(text, file=self.stream, end="")

    def flush(self) -> None:
        self.stream.flush()


def _is_watched() -> bool:
    in_ci = os.environ.get("CI", "").casefold() not in ("", "0", "false")
    return not in_ci and os.environ.get("TERM") != "dumb" and sys.stderr is not None and sys.stderr.isatty()


def _format(figures: dict[str, float | str]) -> str:
    return ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in figures.items()
    )
