"""Folders of clips, `accept`, and the pytest fixture."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import oracle
from oracle.video import probe, write_video
from tests.oracle.clips import encode, pan
from tests.oracle.test_command import run


def shot(photo="astronaut"):
    return pan(photo, 9, (64, 64))


@pytest.fixture
def home(tmp_path, monkeypatch):
    """out/ holds three clips, and gold/ their goldens."""
    monkeypatch.chdir(tmp_path)
    for folder in ("out", "gold"):
        Path(folder, "more").mkdir(parents=True)
        for name, photo in {"a.mp4": "astronaut", "<b>.MKV": "coffee", "more/c.mp4": "rocket"}.items():
            encode(Path(folder, name), shot(photo))
    return tmp_path


def verdicts(capsys, *extra):
    capsys.readouterr()
    status = run("check", "out", "--reference", "gold", "--json", *extra)
    return status, {clip["name"]: clip["verdict"] for clip in json.loads(capsys.readouterr().out)["clips"]}


def test_clips_and_goldens_pair_by_name_and_none_may_be_missing(home, capsys):
    Path("out/a.mp4").rename("out/a.mov")
    assert verdicts(capsys) == (0, {"<b>": "pass", "a": "pass", "more/c": "pass"})
    encode(Path("out/new.mp4"), shot())
    assert verdicts(capsys) == (2, {"<b>": "pass", "a": "pass", "more/c": "pass", "new": "refused"})
    Path("out/a.mov").unlink()
    encode(Path("out/<b>.MKV"), shot())
    status, found = verdicts(capsys, "--junit", "a.xml", "--report", "a.html")
    assert (status, found) == (1, {"<b>": "fail", "a": "fail", "more/c": "pass", "new": "refused"})
    suite = ElementTree.parse("a.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["4", "2", "1"]
    assert oracle.check_suite("out", "gold").to_dict()["clips"][0]["checks"][4]["passed"] is False
    page = Path("a.html").read_text()
    assert (page.count("<video"), "<b>" in page, "&lt;b&gt;" in page) == (2, False, True)


def test_an_empty_or_ambiguous_folder_is_refused(home, capsys):
    Path("empty").mkdir()
    Path("empty/a.bin").touch()
    assert run("check", "empty") == 2 and "a.bin" in capsys.readouterr().err
    assert run("check", "empty", "--reference", "gold") == 1
    encode(Path("out/a.mkv"), shot())
    assert run("check", "out") == 2 and "both be the clip" in capsys.readouterr().err


def test_goldens_may_lie_inside_the_clips_folder_and_a_clip_may_be_frames(home):
    Path("gold").rename("out/gold")
    Path("out/a.mp4").unlink()
    Path("out/a").mkdir()
    Path("out/more/up").symlink_to("..")
    for index, frame in enumerate(oracle.video.read_video("out/gold/a.mp4")):
        Image.fromarray(frame).save(f"out/a/{index}.png")
    assert [case.line().split() for case in oracle.check_suite("out", "out/gold").cases] == [
        ["PASS", name] for name in ("<b>", "a", "more/c")
    ]
    assert (
        run("check", "out/a", "--reference", "out/gold/a.mp4") == run("check", "out/a", "--reference", "out/gold") == 0
    )


@pytest.mark.slow
def test_accept_records_updates_and_keeps_the_old_golden(home, capsys):
    assert run("accept", "out", "--reference", "fresh") == 0
    assert capsys.readouterr().out.count("NEW") == 3
    old = Path("fresh/a.mp4").read_bytes()
    encode(Path("out/a.mp4"), shot("chelsea"))
    encode(Path("out/more/c.mp4"), shot() * 0)
    assert run("accept", "out", "--reference", "fresh", "--report", "a.html") == 1
    outcomes = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line[0] != " "]
    assert outcomes == ["UNCHANGED", "UPDATED", "REJECTED"] and Path("a.html").read_text().count("<video") == 2
    for extra in (["--tolerance", "exact"], []):
        assert run("accept", "out/a.mp4", "--reference", "fresh", *extra) == 0
        assert Path("fresh/a.previous.mp4").read_bytes() == old and Path("fresh/a.review.png").exists()
    suite = oracle.check_suite("out", "fresh")
    assert [(case.verdict, case.result.tolerance) for case in suite.cases] == [
        ("pass", "rerun"),
        ("pass", "exact"),
        ("fail", "rerun"),
    ]


USERS_TEST = """
import os, pytest
from tests.oracle.clips import pan

@pytest.mark.parametrize("prompt", ["a/b", "a:b"])
def test_model(video_golden, prompt):
    video_golden(pan(os.environ["PHOTO"], 9, (64, 64)), fps=16)
"""


@pytest.mark.slow
def test_the_fixture_fails_without_a_golden_records_on_request_and_then_judges(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TEST)

    def pytest_run(photo, *flags):
        ours = {
            "PHOTO": photo,
            "PYTHONPATH": str(Path(oracle.__file__).parents[1]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        command = [sys.executable, "-m", "pytest", "-p", "oracle.plugin", *flags]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | ours, capture_output=True, text=True).stdout

    assert "Record it with `pytest --update-goldens`" in pytest_run("coffee")
    recorded = pytest_run("coffee", "--update-goldens", "-q")
    assert "2 passed" in recorded and recorded.partition("goldens that changed")[2].count("NEW") == 2
    assert {probe(golden).fps for golden in tmp_path.glob("goldens/test_mine/*.mp4")} == {16}
    assert len(list(tmp_path.glob("goldens/test_mine/*.mp4"))) == 2
    assert "2 passed" in pytest_run("coffee")
    assert "2 failed" in pytest_run("rocket")
    replaced = pytest_run("rocket", "--update-goldens", "-q").partition("goldens that changed")[2]
    assert replaced.count("UPDATED") == replaced.count("Against the old golden it fails") == 2


def test_a_clip_whose_name_starts_with_underscores_is_judged(tmp_path):
    write_video(tmp_path / "good.mp4", pan("coffee", 9, (64, 64)), 12)
    write_video(tmp_path / "__Scene-0.mp4", np.zeros((9, 64, 64, 3), np.uint8), 12)
    verdicts = {case.name: case.verdict for case in oracle.check_suite(tmp_path).cases}
    assert verdicts == {"__Scene-0": "fail", "good": "pass"}
