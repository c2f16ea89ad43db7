import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import oracle
from oracle.__main__ import main
from oracle.measure import kernels
from oracle.video import write_video
from tests.oracle.clips import encode, pan


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path(oracle.__file__).parents[1])


def run(*arguments):
    try:
        return main([str(argument) for argument in arguments])
    except SystemExit as stop:
        return stop.code


def test_the_real_process_prints_json_and_writes_both_reports(calibrated, tmp_path):
    done = python(
        *("-m", "oracle", "check", calibrated, "--reference", calibrated, "--json"),
        *("--frames", 17, "--size", "176x176", "--fps", "48/2"),
        *("--report", tmp_path / "out" / "a.html", "--junit", tmp_path / "out" / "a.xml"),
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert json.loads(done.stdout)["verdict"] == "pass"
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"a.html", "a.xml"}


def test_judging_imports_neither_torch_nor_the_workflows(golden):
    script = (
        "import sys, oracle; oracle.check(sys.argv[1]); oracle.report, oracle.golden, oracle.metrics, oracle.calibrate"
    )
    done = python("-c", f"{script}; print({{'torch', 'workflows'}} & sys.modules.keys())", golden)
    assert done.stdout == "set()\n"


@pytest.mark.parametrize("expected", [("--frames", 16), ("--size", "176x170"), ("--fps", 25)])
def test_a_wrong_geometry_exits_1(expected, golden):
    assert run("check", golden, *expected) == 1


def test_a_clip_that_does_not_decode_exits_1_and_such_a_golden_2(golden, tmp_path, capsys):
    (tmp_path / "a.mp4").write_text("not a video")
    assert run("check", tmp_path / "a.mp4", "--reference", golden) == 1
    assert "is not a video" in capsys.readouterr().out
    assert run("check", golden, "--reference", tmp_path / "a.mp4", "--junit", tmp_path / "a.xml") == 2
    assert "golden is unusable" in capsys.readouterr().err
    assert 'errors="1"' in (tmp_path / "a.xml").read_text()


@pytest.mark.parametrize(
    "line",
    [
        "check missing.mp4",
        "check . --reference video.mp4",
        "check . --junit video.json",
        "check video.mp4 --tolerance loose",
        "compare . --reference .",
        "accept missing.mp4 --reference video.mp4",
        "accept video.mp4 --reference video.json",
        "calibrate .",
        "check video.mp4 --reference missing.mp4",
        "check video.mp4 --size 176",
        "check video.mp4 --frames 0",
        "check video.mp4 --fps nan",
        "check video.mp4 --report video.mp4",
        "check video.mp4 --reference video.mp4 --junit video.json",
        "calibrate missing.mp4",
        "calibrate video.mp4 --good missing.mp4",
        "calibrate video.mp4 --bad missing.mp4",
    ],
)
def test_bad_usage_exits_2_and_changes_nothing(line, own, monkeypatch, capsys):
    monkeypatch.chdir(own.parent)
    before = {path: path.read_bytes() for path in own.parent.iterdir()}
    assert run(*line.split()) == 2
    assert "error" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in own.parent.iterdir()} == before


def test_calibrate_prints_its_power(tmp_path, capsys):
    clip = encode(tmp_path / "a.mkv", pan(size=(64, 48)))
    assert run("calibrate", clip, "--good", clip, clip, "--good", clip) == 0
    assert "This golden exposes" in capsys.readouterr().out
    assert "good clip 3 (a.mkv)" in (tmp_path / "a.json").read_text()


def test_kernels_run_where_no_folder_can_hold_their_cache():
    namespace = {}
    exec("def double(x): return 2 * x", namespace)  # has no source file, so numba finds no place for it
    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        assert kernels._kernel(namespace["double"])(4) == 8


def test_a_crash_exits_3_and_leaves_no_green_report(golden, tmp_path, monkeypatch, capsys):
    junit = tmp_path / "a.xml"
    assert run("check", golden, "--junit", junit) == 0
    monkeypatch.setattr(oracle, "check", lambda *_, **__: 1 / 0)
    assert run("check", golden, "--junit", junit) == 3
    assert "ZeroDivisionError" in capsys.readouterr().err and 'errors="1"' in junit.read_text()


@pytest.mark.parametrize("report", [".", "file/a.html"])
def test_a_green_junit_file_does_not_survive_an_unwritable_report(golden, tmp_path, report):
    junit = tmp_path / "a.xml"
    (tmp_path / "file").touch()
    assert run("check", golden, "--junit", junit) == 0
    assert run("check", golden, "--junit", junit, "--report", tmp_path / report) == 2
    assert 'errors="1"' in junit.read_text()


def test_a_closed_stdout_changes_neither_the_verdict_nor_the_junit_file(golden, tmp_path):
    junit = tmp_path / "a.xml"
    assert run("check", golden, "--junit", junit) == 0
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "oracle", "check", golden, "--frames", "3", "--junit", junit]
    status = subprocess.run(command, stdout=writer, cwd=Path(oracle.__file__).parents[1]).returncode
    os.close(writer)
    assert (status, 'failures="1"' in junit.read_text()) == (1, True)


@pytest.mark.parametrize("is_stale", [False, True], ids=["no sidecar", "a stale one"])
def test_the_printed_command_calibrates(calibrated, tmp_path, capsys, is_stale):
    golden = tmp_path / "my golden.mp4"
    write_video(golden, pan()[::-1], 24)
    if is_stale:
        shutil.copy(calibrated.with_suffix(".json"), golden.with_suffix(".json"))
    run("check", golden, "--reference", golden)
    (command,) = re.findall(r"`python -m oracle (calibrate [^`]+)`", "".join(capsys.readouterr()))
    assert run(*shlex.split(command)) == 0
    assert run("check", golden, "--reference", golden) == 0 and "Calibrated limits" in capsys.readouterr().out
