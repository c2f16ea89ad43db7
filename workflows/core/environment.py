"""Environment variables that are set for a while, then put back."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager


@contextmanager
def changed_environment(values: Mapping[str, str], removed: Iterable[str] = ()) -> Iterator[None]:
    """Unset the variables in `removed`, then set `values`. On exit, these alone get back what they had."""
    unset = list(removed)
    before = {name: os.environ.get(name) for name in [*unset, *values]}
    try:
        for name in unset:
            os.environ.pop(name, None)
        os.environ.update(values)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
