import subprocess
import sys
import zipfile

import pytest

from tests.test_docs import REPOSITORY


@pytest.mark.slow
def test_the_wheel_holds_the_four_packages_and_the_goldens(tmp_path):
    command = [sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, REPOSITORY]
    built = subprocess.run(command, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    packages = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert packages == {"distillgate", "oracle", "recipes", "workflows"}
    assert "distillgate/py.typed" in names and sum(name.endswith("video.mp4") for name in names) == 14
