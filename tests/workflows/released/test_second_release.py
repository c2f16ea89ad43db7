"""What commit 0c941c9 stored opens whole.

The archive holds what that commit wrote, less a picture and a page. `run/` is an image-to-video run with LoRA, on the
pairs in `pairs.csv`. It was judged at step 4 of stage 2, continued towards step 8, and stopped by SIGTERM at step 5.
`adapter/` is its adapter of step 4, and `videos/` was generated from that. `unbroken.jsonl` holds the metrics of the
same job left to finish.
"""

import json
import shutil
from pathlib import Path

import pytest

from oracle.metrics import ms_ssim
from oracle.video import read_video
from tests.workflows import tiny


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    shutil.unpack_archive(Path(__file__).with_name("0c941c9.tar.xz"), tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def test_a_stopped_run_resumes_and_uses_all_that_it_had_stored():
    samples = {path: path.stat().st_mtime_ns for path in Path("run/evaluation/samples").iterdir()}
    outcome = tiny.call("e2e", ["root=run", "resume=true"], "run")
    # Thirty steps of stage 1 make no sound video, as in the release.
    assert (outcome.status, outcome.summary["proves"]) == (1, ["trained"]), outcome.out + outcome.err
    assert "Continuing from run/stage2/checkpoint-5" in outcome.out
    assert not Path("run/kept").exists()
    assert "Prompts: 0 encoded, 3 cached." in outcome.out and "Images: 0 encoded, 3 cached." in outcome.out
    reused = [path for path, time in samples.items() if path.exists() and path.stat().st_mtime_ns == time]
    assert len(reused) >= 8  # Two prompts, by the teacher and by its three samplers that re-noise.
    unbroken = map(json.loads, Path("unbroken.jsonl").read_text().splitlines())
    for ours, theirs in zip(tiny.figures("run"), unbroken, strict=True):
        stage = theirs.pop("stage")
        assert ours.pop("stage") == stage
        if stage == "stage2" and "validation/edges" in theirs:
            continue  # That release validated the student itself, and not the average that is exported.
        assert {name: ours[name] for name in theirs} == pytest.approx(theirs, rel=0.02, abs=1e-4)


def test_its_adapter_continues_its_folder_of_videos():
    lost = sorted(Path("videos").iterdir())[0]
    before = read_video(lost)
    lost.unlink()
    keys = ["generation.pipeline=adapter", "model.init_from=run/base", "generation.prompt_file=pairs.csv"]
    outcome = tiny.call("generate", [*keys, "generation.output_dir=videos", "device=cpu"])
    assert (outcome.status, "2 of 3 videos are there already" in outcome.out) == (0, True), outcome.out + outcome.err
    assert ms_ssim(read_video(lost), before).mean() > 0.99
