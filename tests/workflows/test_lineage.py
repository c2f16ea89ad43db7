"""No result outlives what it was made from."""

import json
import os
import shutil
import stat
import subprocess

import pytest

from tests.workflows import rig, tiny
from workflows.core.chain import MADE_BY, STAGES, reads

pytestmark = pytest.mark.slow

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def alone(entry, root, *keys):
    return tiny.call(entry, [f"root={root}", *keys], root)


def manifest(root, stage):
    return json.loads((root / "manifests" / f"{stage}.json").read_text())


def skipped(outcome):
    return [name for name in STAGES if f"== {name}: already finished" in outcome.out]


def test_each_manifest_reads_the_digest_that_its_source_wrote(finished_run):
    summary = json.loads((finished_run / "summary.json").read_text())
    for name, stage in STAGES.items():
        if name != "evaluate":
            wrote = {
                part: manifest(finished_run, MADE_BY[part])["wrote"][part]
                for part in reads(name, rig.configure("scale=mini"))
            }
            assert manifest(finished_run, name)["read"] == wrote
            assert summary["read"][stage.writes] == manifest(finished_run, name)["wrote"][stage.writes]
    assert len(set(summary["read"].values())) == 6


@pytest.mark.parametrize(
    ("file", "kept"),
    [
        (f"student/{WEIGHTS}", ["pretrain", "distill", "generate"]),
        ("student/scheduler/scheduler_config.json", ["pretrain", "distill", "generate"]),
        ("student/text_encoder/model.safetensors", ["pretrain", "distill", "generate"]),
        (f"teacher/{WEIGHTS}", ["distill", "export", "generate"]),
        ("base/vae/config.json", ["pretrain", "distill", "export", "generate"]),
        ("generated/video.mp4", ["pretrain", "distill", "export"]),
    ],
)
def test_a_resume_makes_again_only_what_was_damaged(finished_run, copied_run, file, kept):
    (copied_run / file).write_bytes((copied_run / file).read_bytes()[:100])
    outcome = alone("e2e", copied_run, "resume=true")
    assert skipped(outcome) == kept, outcome.out + outcome.err
    assert (copied_run / file).read_bytes() == (finished_run / file).read_bytes()


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        ("pretrain", "stage2/, student/, generated/, the verdict"),
        ("distill", "student/, generated/, the verdict"),
        ("export", "generated/, the verdict"),
        ("generate", "the verdict"),
    ],
)
def test_a_stage_run_alone_withdraws_all_that_follows_it(finished_run, copied_run, entry, named):
    outcome = alone(entry, copied_run)
    assert f"Now out of date: {named}." in outcome.out, outcome.out + outcome.err
    assert (outcome.summary["verdict"], outcome.summary["oracle"]) == ("stale", None)
    assert 'errors="1"' in (copied_run / "junit.xml").read_text()
    assert 'class="badge stale"' in (copied_run / "report.html").read_text()
    before = json.loads((finished_run / "summary.json").read_text())
    assert alone("e2e", copied_run, "resume=true").summary["oracle"]["checks"] == before["oracle"]["checks"]
    assert not any(manifest(copied_run, name).get("outdated_by") for name in STAGES if name != "evaluate")


def test_generate_after_a_new_distill_is_refused_until_export(copied_run):
    assert alone("distill", copied_run, "stage2.steps=6").status == 0
    for entry in ("generate", "evaluate"):
        outcome = alone(entry, copied_run)
        assert (outcome.status, f"Run `python -m workflows.export root={copied_run}` first" in outcome.err) == (2, True)
    assert [alone(entry, copied_run).status for entry in ("export", "generate")] == [0, 0]


def test_the_same_data_withdraws_nothing_and_other_data_everything(copied_run, tmp_path):
    assert alone("preprocess", copied_run).summary["verdict"] != "stale"
    raw = shutil.copytree(copied_run / "raw", tmp_path / "other")
    (raw / "videos" / "cat.mp4").unlink()
    assert alone("preprocess", copied_run, f"data.raw_dir={raw}").summary["verdict"] == "stale"
    stages = ", then ".join(
        f"`python -m workflows.{name} root={copied_run}`" for name in ("pretrain", "distill", "export")
    )
    assert stages in alone("generate", copied_run).err
    assert alone("pretrain", copied_run).status == 0
    assert skipped(outcome := alone("e2e", copied_run, "resume=true")) == ["pretrain"]
    assert outcome.summary["data"]["kept"] == 3


def test_a_command_needs_only_what_it_reads(copied_run):
    video = (copied_run / "generated/video.mp4").read_bytes()
    for name in ("raw", "preprocessed", "base", "stage1"):
        shutil.rmtree(copied_run / name)
    assert alone("export", copied_run).status == 0
    for name in ("teacher", "stage2", "generated"):
        shutil.rmtree(copied_run / name)
    assert alone("generate", copied_run, "distributed.nproc=1").status == 0
    assert (copied_run / "generated/video.mp4").read_bytes() == video


def test_a_cut_student_is_not_sampled(copied_run):
    os.truncate(copied_run / "student" / WEIGHTS, 1000)
    outcome = alone("generate", copied_run)
    assert (outcome.status, "cut short" in outcome.err, "workflows.export" in outcome.err) == (2, True, True)


def test_a_missing_shard_is_refused_and_the_restored_one_is_used(tiny_base, tmp_path):

    start = shutil.copytree(tiny_base, tmp_path / "start", ignore=shutil.ignore_patterns("transformer"))
    rig.load_transformer(tiny_base, None).save_pretrained(start / "transformer", max_shard_size="300KB")
    shard = max(start.glob("transformer/*.safetensors"))
    aside = shard.rename(tmp_path / "aside")
    outcome = tiny.run("e2e", start, tmp_path / "run", "resume=true")
    assert (outcome.status, f"{shard.name} is missing" in outcome.err, outcome.root.exists()) == (2, True, False)
    aside.rename(shard)
    tiny.finish("e2e", start, tmp_path / "run", "resume=true")


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_exports_follow_the_umask(copied_run, umask):
    before = os.umask(umask)
    try:
        assert alone("export", copied_run).status == 0
    finally:
        os.umask(before)
    files = [path for path in (copied_run / "student").rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o666 & ~umask}


@pytest.mark.long
def test_a_pass_stands_when_the_reader_of_stdout_has_gone(tiny_base, trained_run, tmp_path):
    root = shutil.copytree(trained_run, tmp_path / "run")
    reader, writer = os.pipe()
    os.close(reader)
    command = [*tiny.command("e2e", tiny_base, root)[:3], f"root={root}", "resume=true"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True, env=tiny.environment())
    os.close(writer)
    assert (done.returncode, done.stderr, json.loads((root / "summary.json").read_text())["verdict"]) == (0, "", "pass")
