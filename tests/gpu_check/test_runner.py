import sys
import time

import pytest

from tests.gpu_check.__main__ import ROUNDS, run


@pytest.mark.parametrize(
    ("code", "seconds", "said"),
    [("raise SystemExit('no kernel')", 60, "status 1: no kernel"), ("import time; time.sleep(60)", 0.2, "out of time")],
)
def test_a_part_that_dies_or_hangs_fails_alone(code, seconds, said, tmp_path):
    (tmp_path / "toy.json").write_text('{"status": "passed", "said": "an earlier run"}')
    found = run("toy", tmp_path, time.monotonic() + seconds, (sys.executable, "-c", code))
    assert found["status"] == "failed" and said in found["said"]


def test_the_rounds_fit_in_ten_minutes():
    assert sum(seconds for _, seconds in ROUNDS) < 600
