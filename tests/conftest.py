import os
from pathlib import Path

import pytest

REAL_CLIPS = Path(__file__).resolve().parents[2] / "shared" / "clips"


@pytest.fixture(scope="session")
def real_clips():
    if not REAL_CLIPS.is_dir():
        pytest.skip("the real Kandinsky 5 clips are not beside this checkout")
    return REAL_CLIPS


def pytest_configure():
    """Before any fixture: with the shell's output folder set, a test run would preprocess over the user's data."""
    for name in [name for name in os.environ if name.startswith(("KANDINSKY5_", "DISTILLGATE_"))]:
        del os.environ[name]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
