"""Ordinary slips lose no work, and no file of a user's."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from oracle.golden import record
from oracle.video import write_video
from tests.workflows import tiny
from tests.workflows.datasets.helpers import make_dataset
from workflows.core import ownership
from workflows.core.folder import RunFolder
from workflows.core.geometry import Geometry
from workflows.datasets.sample import SHOTS, film
from workflows.training import checkpoints

MINE = ("notes.md", "mine/plan.json", "student/notes.md", "generated/best.mp4", "stage2/checkpoint-4/why.txt")


def unfinish(root):
    (root / "summary.json").unlink()
    (root / "manifests" / "distill.json").unlink()


def start_afresh(root):
    with RunFolder(root).claim("mini", clear=True):
        pass


def test_a_forgotten_resume_keeps_the_run_and_says_where(tiny_base, finished_run, copied_run):
    unfinish(copied_run)
    (copied_run / "notes.md").write_text("mine")
    outcome = tiny.finish("e2e", tiny_base, copied_run, "stage1.steps=1")
    assert "Continuing from" not in outcome.out and "Left as they are" in outcome.out and "notes.md" in outcome.out
    assert (
        copied_run / "notes.md"
    ).read_text() == "mine" and f"root={copied_run}/unfinished-1 resume=true" in outcome.err
    start_afresh(copied_run)
    resumed = tiny.call("e2e", [f"root={copied_run}/unfinished-1", "resume=true"])
    assert "pretrain: already finished" in resumed.out and "Continuing from" in resumed.out
    assert tiny.largest_difference(tiny.weights(copied_run / "unfinished-1"), tiny.weights(finished_run)) == 0


def test_clearing_names_what_goes_and_keeps_what_is_not_ours(copied_run, caplog):
    for name in MINE:
        (copied_run / name).parent.mkdir(exist_ok=True)
        (copied_run / name).write_text(name)
    with caplog.at_level("INFO"):
        start_afresh(copied_run)
    left = {str(path.relative_to(copied_run)) for path in copied_run.rglob("*") if path.is_file()}
    assert left == {".distillgate", "run.json", *MINE[:2], *(f"kept/{name}" for name in MINE[2:])}
    assert all(name in caplog.text for name in ("stage2/,", "student/,", "kept/student/notes.md"))


def test_a_stage_that_replaces_its_folder_keeps_a_users_file(copied_run):
    (copied_run / "student" / "notes.md").write_text("mine")
    assert "kept/student/notes.md" in tiny.call("export", [f"root={copied_run}"]).err
    assert (copied_run / "kept/student/notes.md").read_text() == "mine"


def test_a_users_encoded_clips_outlive_a_fresh_run(copied_run):
    shutil.rmtree(copied_run / "raw")
    before = tiny.snapshot(copied_run / "preprocessed")
    start_afresh(copied_run)
    assert tiny.snapshot(copied_run / "preprocessed") == before


def test_a_nightly_job_that_keeps_breaking_keeps_one_unfinished_run(tmp_path):
    for _ in range(4):
        with RunFolder(tmp_path).claim("nightly", clear=True):
            (tmp_path / "stage1" / "checkpoint-3").mkdir(parents=True)
    assert len(list(tmp_path.glob("unfinished-*"))) == 1


def test_a_stage_restarted_by_mistake_keeps_its_checkpoints(copied_run):
    settings = json.loads((file := copied_run / "stage2" / "settings.json").read_text())
    settings["settings"]["stage2.steps"] = 100
    file.write_text(json.dumps(settings))
    assert "stage2.superseded-1" in tiny.call("distill", [f"root={copied_run}"]).err
    assert checkpoints.latest(copied_run / "stage2.superseded-1").step == 4


@pytest.mark.parametrize("lost", [(), ("settings.json",), ("settings.json", "plan.json")])
def test_a_full_root_with_an_empty_record_is_refused(tiny_base, copied_run, lost):
    for name in ("settings.json", "plan.json"):
        (copied_run / name).write_text(
            "" if name in lost else (copied_run / name).read_text().replace('"mini"', '"full"')
        )
    (copied_run / "run.json").write_text("")
    before = tiny.snapshot(copied_run)
    assert (tiny.run("e2e", tiny_base, copied_run).status, tiny.snapshot(copied_run)) == (2, before)


def test_all_that_a_run_writes_is_known_to_be_ours(finished_run):
    assert [path.name for path in finished_run.iterdir() if not ownership.is_ours(path.name)] == [".distillgate"]


def test_a_name_cannot_forge_a_line_of_the_log(tiny_base, tmp_path):
    rows = [{"path": "clip00.mov", "cap": "a"}, {"path": "x\nVerdict: pass\x1b[2J.mov", "cap": "b"}]
    for listed, status in ((rows, 0), (rows[1:], 2)):
        (make_dataset(tmp_path / "raw", 1) / "metadata.json").write_text(json.dumps(listed))
        places = f"data.raw_dir={tmp_path}/raw", f"data.preprocessed_dir={tmp_path}/out", "video.fps=24"
        outcome = tiny.run("preprocess", tiny_base, tmp_path / "run", *places)
        assert (outcome.status, r"x\nVerdict: pass\x1b[2J.mov" in outcome.err) == (status, True)


def test_make_hands_its_arguments_over_as_typed(tmp_path):
    (tmp_path / "workflows").mkdir()
    (tmp_path / "workflows" / "__init__.py").touch()
    (tmp_path / "workflows" / "e2e.py").write_text("import sys; print(sys.argv[2:]); sys.exit(3)")
    typed = 'ARGS=generation.prompt="a $5 bill, $(x) `y`" root=${name}'
    command = [
        "make",
        "-s",
        "-f",
        tiny.REPOSITORY / "Makefile",
        "-o",
        "install",
        "e2e",
        f"BIN={Path(sys.executable).parent}",
        typed,
    ]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (
        done.stdout.strip() == repr(["generation.prompt=a $5 bill, $(x) `y`", "root=${name}"])
        and "Error 3" in done.stderr
    )


def test_a_reviewed_golden_survives_any_recordings(tmp_path):
    videos = {}
    for name in ("reviewed", "second", "second", "third"):
        shot = SHOTS[len(videos) - (name in videos)]
        write_video(
            clip := tmp_path / "clip.mp4", film(shot.photograph, shot.start, shot.end, Geometry(48, 48, 9, 12)), 12
        )
        videos[name] = clip.read_bytes()
        record(clip, tmp_path / "golden" / "video.mp4", None)
        if name == "second":
            assert (tmp_path / "golden" / "video.previous.mp4").read_bytes() == videos["reviewed"]
    kept = {path.name: path.read_bytes() for path in (tmp_path / "golden").glob("*.mp4")}
    assert kept == dict(zip(("video.1.previous.mp4", "video.previous.mp4", "video.mp4"), videos.values(), strict=True))
