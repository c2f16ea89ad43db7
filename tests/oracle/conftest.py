import shutil

import pytest

import oracle
from oracle.video import read_video, write_video
from tests.oracle.clips import pan


@pytest.fixture(scope="session")
def golden(tmp_path_factory):
    """Without a sidecar. Read only."""
    path = tmp_path_factory.mktemp("plain") / "video.mp4"
    write_video(path, pan(), 24)
    return path


@pytest.fixture(scope="session")
def calibrated(golden, tmp_path_factory):
    """The same golden, with a sidecar. Read only."""
    path = tmp_path_factory.mktemp("calibrated") / "video.mp4"
    shutil.copy(golden, path)
    oracle.calibrate(path, provenance={"prompt": "an astronaut"})
    return path


@pytest.fixture
def own(calibrated, tmp_path):
    """A calibrated golden that the test may change."""
    return shutil.copytree(calibrated.parent, tmp_path / "references") / "video.mp4"


@pytest.fixture
def frames(golden):
    return read_video(golden)
