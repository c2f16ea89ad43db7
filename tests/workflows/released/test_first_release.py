"""What commit 1a9967b stored opens whole.

The archive holds what that commit wrote, less two pictures: `run/`, stopped by SIGTERM in stage 2, with its Parquet;
and the golden and the metrics of the same job left unbroken. It trains adapters, which keeps the archive small.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.workflows import tiny


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("1a9967b.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def resume():
    outcome = tiny.call("e2e", ["root=run", "resume=true"], "run")
    assert (outcome.status, outcome.summary["verdict"]) == (0, "pass"), outcome.out + outcome.err
    return outcome


def test_a_stopped_run_resumes_with_no_key_retyped_and_passes_its_golden():
    parquet = {path: path.read_bytes() for path in Path("run/preprocessed").glob("*.parquet")}
    out = resume().out
    assert "Latents: 0 encoded, 4 cached. Captions: 0 encoded" in out and "pretrain: already finished" in out
    assert "Continuing from run/stage2/checkpoint-3" in out and "Judged against golden/video.mp4" in out
    assert parquet and all(path.read_bytes() == content for path, content in parquet.items())
    unbroken = map(json.loads, Path("unbroken.jsonl").read_text().splitlines())
    for ours, theirs in zip(tiny.figures("run"), unbroken, strict=True):
        assert ours.pop("stage") == theirs.pop("stage")
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=0.02)


def test_a_check_that_the_sidecar_lacks_is_skipped_with_a_note():
    sidecar = json.loads(Path("golden/video.json").read_text())
    del sidecar["limits"]["flicker"]
    Path("golden/video.json").write_text(json.dumps(sidecar))
    outcome = resume()
    assert [note for note in outcome.summary["oracle"]["notes"] if "flicker" in note] and "flicker" in outcome.out


def test_its_stages_run_alone():
    assert [tiny.call(entry, ["root=run"]).status for entry in ("generate", "export", "generate")] == [2, 0, 0]
    resume()


def test_a_full_root_keeps_its_settings_though_the_defaults_have_changed():
    for path in (Path("run/run.json"), Path("run/plan.json")):
        path.write_text(path.read_text().replace('"scale": "mini"', '"scale": "full"'))
    began = json.loads(Path("run/stage2/settings.json").read_text())["settings"]
    outcome = tiny.call("e2e", ["+recipe=kandinsky5", "scale=full", "root=run"], "run")
    assert outcome.status == 0 and "Continuing from run/stage2/checkpoint-3" in outcome.out, outcome.out + outcome.err
    assert began.items() <= json.loads(Path("run/stage2/settings.json").read_text())["settings"].items()
