from pathlib import Path

import pytest

REAL_CLIPS = Path(__file__).resolve().parents[2] / "shared" / "clips"


@pytest.fixture(scope="session")
def real_clips():
    if not REAL_CLIPS.is_dir():
        pytest.skip("the real Kandinsky 5 clips are not beside this checkout")
    return REAL_CLIPS


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs an NVIDIA GPU")
