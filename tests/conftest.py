import logging
import os

import pytest

from tests.real_clips import REAL_CLIPS


@pytest.fixture(scope="session")
def real_clips():
    if REAL_CLIPS is None:
        pytest.skip("DISTILLGATE_TEST_CLIPS does not name a folder of real Kandinsky 5 clips")
    return REAL_CLIPS


@pytest.fixture(autouse=True)
def logging_as_it_was():
    """A command that runs in this process sets up its log."""
    logger = logging.getLogger("workflows")
    handlers, propagate, level = logger.handlers, logger.propagate, logger.level
    yield
    logger.handlers, logger.propagate = handlers, propagate
    logger.setLevel(level)


def pytest_configure():
    """Before any fixture: with the shell's output folder set, a test run would preprocess over the user's data."""
    for name in [name for name in os.environ if name.startswith(("KANDINSKY5_", "DISTILLGATE_"))]:
        if name != "DISTILLGATE_TEST_CLIPS":
            del os.environ[name]
    # Tests compare runs bit for bit, so the count must not follow the machine's load.
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
