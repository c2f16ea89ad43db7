"""SIGTERM, as a pre-empted machine sends it: stop at once, or, during training, after saving."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

RESUME = "Run the same command with resume=true to continue."


@contextmanager
def _handling(action: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: action())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


@contextmanager
def stop_at_once() -> Iterator[None]:
    def stop() -> None:
        # Not an Exception, which a library on the way up could take for a failure of its own.
        raise KeyboardInterrupt("SIGTERM")

    with _handling(stop):
        yield


@contextmanager
def stop_when_ready() -> Iterator[threading.Event]:
    asked = threading.Event()
    with _handling(asked.set):
        yield asked
