"""Real ranks over gloo. Each launch costs two imports of torch, so each test checks several things."""

import json
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch
from PIL import Image

from tests.workflows import tiny
from tests.workflows.datasets.helpers import open_store, write_clip
from workflows.core.geometry import Geometry
from workflows.datasets.sample import SHOTS, film
from workflows.training.batches import Batches

pytestmark = pytest.mark.slow

BATCH = ("stage1.global_batch=2", "stage2.global_batch=2")
# Muon and AdamW with a first moment in stage 1; AdamW without one, and Muon without momentum, in stage 2.
EVERYTHING = (
    *BATCH,
    "stage1.optimizer.name=muon",
    "stage2.student.name=adamw",
    "stage2.student.betas=[0,0.999]",
    "stage2.critic.name=muon",
    "method.teacher_guidance=2",
    "method.gan_weight=0.1",
    "model.activation_checkpointing=true",
    "validation.every=4",
)


def start(command, log):
    with log.open("w") as file:
        return subprocess.Popen(command, stdout=file, stderr=file, env=tiny.environment(OMP_NUM_THREADS="1"))


def finish(process, log, status=0):
    try:
        assert process.wait(600) == status, log.read_text()
    finally:
        process.kill()
    return log.read_text()


def assert_same_student(one, other, component="transformer"):
    """Measured against how far training moved the weights: they differ only by the order of sums.

    With no first moment, Adam turns the rounding of a gradient near zero into a whole step the other way. So the
    student's worst weight in a thousand is left out.
    """
    for pipeline, origin, share in (("teacher", "base", 1), ("student", "teacher", 0.999)):
        ours, theirs = (
            {
                name: value - tiny.weights(root, origin, component)[name]
                for name, value in tiny.weights(root, pipeline, component).items()
            }
            for root in (one, other)
        )
        errors = torch.cat([(ours[name] - theirs[name]).flatten() for name in ours]).square().sort().values
        error = errors[: round(share * len(errors))].sum()
        assert (error / sum(value.square().sum() for value in ours.values())).sqrt() < 0.01
    for ours, theirs in zip(tiny.figures(one), tiny.figures(other), strict=True):
        assert ours.pop("stage") == theirs.pop("stage")
        assert ours == pytest.approx(theirs, rel=2e-3)


@pytest.fixture(scope="module")
def alone(tiny_base, tmp_path_factory):
    return tiny.finish("e2e", tiny_base, tmp_path_factory.mktemp("alone"), *EVERYTHING).root


def test_two_data_parallel_ranks_train_the_student_of_one(tiny_base, alone, tmp_path):
    root, log = tmp_path / "run", tmp_path / "log"
    finish(start(tiny.command("e2e", tiny_base, root, *EVERYTHING, "distributed.nproc=2"), log), log)
    assert len(list((root / "stage2" / "checkpoint-4").glob("*.safetensors"))) == 2
    assert_same_student(root, alone)


@pytest.mark.parametrize(
    "trained",
    [("model.lora_rank=4", "model.base_dtype=float8"), pytest.param((), marks=pytest.mark.long)],
    ids=["lora", "all"],
)
def test_two_ranks_enter_the_same_expert_and_train_the_student_of_one(trained, tmp_path):
    keys = ("+recipe=wan_a14b", "model.mini.width=64", "model.mini.blocks=2", *EVERYTHING, *trained)
    keys += ("stage1.steps=6", "stage2.steps=6", "stage2.global_batch=4", "method.generator_update_interval=1")
    keys += ("stage2.student.lr=1e-3", "validation.every=6")
    base, log = tiny.finish("e2e", "null", tmp_path / "alone", *keys).root / "base", tmp_path / "log"
    finish(start(tiny.command("e2e", base, tmp_path / "two", *keys, "distributed.nproc=2"), log), log)
    for expert in ("transformer", "transformer_2"):
        assert_same_student(tmp_path / "two", tmp_path / "alone", expert)


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "then"), [(4, 1), (2, 4)])
def test_ranks_that_split_a_sample_train_the_same_student_and_hand_on_their_checkpoint(
    tiny_base, alone, tmp_path, ranks, then
):
    root, log = tmp_path / "run", tmp_path / "log"

    def run(count):
        keys = (
            f"distributed.nproc={count}",
            f"distributed.sequence_parallel={min(count, 2)}",
            "checkpoint.every=2",
            "resume=true",
        )
        if count == 1:
            return tiny.finish("e2e", tiny_base, root, *EVERYTHING, *keys).out
        return finish(start(tiny.command("e2e", tiny_base, root, *EVERYTHING, *keys), log), log)

    assert ("sum their gradients once a step" in run(ranks)) == (ranks == 2)
    assert len(list((root / "stage2" / "checkpoint-4").glob("*.safetensors"))) == ranks
    assert_same_student(root, alone)
    shutil.rmtree(root / "stage2" / "checkpoint-4")
    assert "checkpoint-2" in run(then)
    assert_same_student(root, alone)


def test_adapters_train_alike_on_a_split_sample_and_save_on_sigusr1(tiny_base, tmp_path):
    keys = (
        *EVERYTHING,
        "model.lora_rank=4",
        "model.lora_layers=all",
        "stage2.steps=12",
        "checkpoint.every=2",
        "validation.every=0",
        "resume=true",
    )
    root, log = tmp_path / "run", tmp_path / "log"
    parent = start(
        tiny.command("e2e", tiny_base, root, *keys, "distributed.nproc=2", "distributed.sequence_parallel=2"), log
    )
    while not (root / "stage2" / "checkpoint-2").exists() and parent.poll() is None:
        time.sleep(0.01)
    parent.send_signal(signal.SIGUSR1)
    assert "Stopped by SIGUSR1, after saving stage2" in finish(parent, log, status=3)
    tiny.finish("e2e", tiny_base, root, *keys, "distributed.nproc=1", "distributed.sequence_parallel=1")
    assert_same_student(root, tiny.finish("e2e", tiny_base, tmp_path / "alone", *keys).root)


@pytest.mark.parametrize(
    ("keys", "undivided", "fitting"),
    [
        (("distributed.nproc=3", "distributed.sequence_parallel=2"), "the 3 ranks of distributed.nproc.", "1."),
        (("distributed.nproc=4", "distributed.sequence_parallel=4"), "the 2 attention heads.", "1, 2."),
        (("distributed.nproc=2", "distributed.sequence_parallel=2", "data.buckets=[48x48x9]"), "the 27 tokens", "1."),
    ],
)
def test_a_degree_that_does_not_divide_is_refused_with_those_that_do(tiny_base, tmp_path, keys, undivided, fitting):
    outcome = tiny.run("e2e", tiny_base, tmp_path / "run", *keys)
    assert outcome.status == 2 and f"does not divide {undivided}" in outcome.err, outcome.err
    assert outcome.err.strip().endswith(f"the tokens: {fitting}") and not (tmp_path / "run").exists()


@pytest.mark.long
def test_two_nodes_under_the_users_torchrun_with_hybrid_sharding(tiny_base, alone, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job = tiny.command("e2e", tiny_base, tmp_path / "run", *EVERYTHING, "distributed.shard_size=1")[1:]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    logs = [tmp_path / f"node{node}" for node in range(2)]
    nodes = [start([*torchrun, f"--node-rank={node}", *job], log) for node, log in enumerate(logs)]
    for node, log in zip(nodes, logs, strict=True):
        finish(node, log)
    assert "Verdict:" in logs[0].read_text(), logs[0].read_text()
    assert_same_student(tmp_path / "run", alone)


def test_the_nightly_recipe_runs_on_two_ranks_in_bfloat16(tiny_base, tmp_path):
    nightly = (
        "scale=nightly",
        "stage1.steps=2",
        "stage2.steps=2",
        "video.fps=12",
        "distributed.nproc=2",
        "distributed.sequence_parallel=2",
    )
    log = tmp_path / "log"
    assert "Verdict:" in finish(start(tiny.command("e2e", tiny_base, tmp_path / "run", *nightly), log), log)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    assert (summary["attention"]["student"]["name"], summary["stage2"]["student_updates"]) == ("ATTN_QAT_TRAIN", 1)


@pytest.mark.long
def test_a_dead_rank_stops_all_and_the_run_resumes_with_lora_on_one_clip(tiny_base, finished_run, tmp_path):
    raw = shutil.copytree(finished_run / "raw", tmp_path / "raw")
    (raw / "videos2caption.json").write_text(json.dumps([{"path": "cat.mp4", "cap": "A cat."}]))
    settings = (
        *BATCH,
        f"data.raw_dir={raw}",
        "model.lora_rank=4",
        "stage2.steps=16",
        "checkpoint.every=2",
        "resume=true",
    )
    root, log = tmp_path / "run", tmp_path / "log"
    command = tiny.command("e2e", tiny_base, root, *settings, "distributed.nproc=2")
    parent, deadline = start(command, log), time.monotonic() + 600
    while not (root / "stage2" / "checkpoint-2").exists() and parent.poll() is None and time.monotonic() < deadline:
        time.sleep(0.01)
    assert parent.poll() is None, log.read_text()
    ranks = {child.environ().get("RANK"): child for child in psutil.Process(parent.pid).children()}
    ranks["1"].send_signal(signal.SIGKILL)
    said = finish(parent, log, status=3)
    assert "Rank 1 was killed by SIGKILL" in said
    assert "they repeat" in said
    assert not ranks["0"].is_running()
    assert json.loads((root / "summary.json").read_text())["verdict"] == "error"

    assert "Continuing from" in finish(start(command, log), log)
    assert_same_student(root, tiny.finish("e2e", tiny_base, tmp_path / "alone", *settings).root)


def mixed_folder(raw):
    """A landscape clip, a portrait one, a minute and a still."""
    sizes = {"wide.mov": (36, 64, 8), "tall.mov": (64, 36, 12), "minute.mov": (32, 48, 720), "still.png": (60, 40, 1)}
    for shot, (name, size) in zip(SHOTS, sizes.items(), strict=True):
        frames = film(shot.photograph, shot.start, shot.end, Geometry(*size[:2], min(size[2], 12), 12))
        there_and_back = np.resize(np.concatenate([frames, frames[::-1]]), (size[2], *frames.shape[1:]))
        write_clip(raw / name, there_and_back, 12) if size[2] > 1 else Image.fromarray(frames[0]).save(raw / name)
        (raw / name).with_suffix(".txt").write_text(shot.caption)
    return raw


@pytest.mark.long
def test_a_mixed_folder_trains_alike_on_one_rank_and_two_and_resumes_bit_for_bit(tiny_base, tmp_path, monkeypatch):
    keys = (
        *BATCH,
        f"data.raw_dir={mixed_folder(tmp_path / 'raw')}",
        "data.buckets=[48x32x5,32x48x9]",
        "data.windows=2",
    )
    keys += ("stage1.steps=8", "stage2.steps=8", "checkpoint.every=3", "method.gan_weight=0.1", "seed=1")
    seen, at = [], Batches.at
    monkeypatch.setattr(Batches, "at", lambda *given: seen.append((made := at(*given))[0].shape[1:4]) or made)
    one = tiny.finish("e2e", tiny_base, tmp_path / "one", *keys)
    assert set(seen[:8]) == set(seen[8:]) == {(2, 4, 6), (3, 6, 4), (1, 6, 4)}
    assert (one.summary["data"]["kept"], len(open_store(one.root / "preprocessed"))) == (4, 5)

    log = tmp_path / "log"
    finish(start(tiny.command("e2e", tiny_base, tmp_path / "two", *keys, "distributed.nproc=2"), log), log)
    assert_same_student(tmp_path / "two", one.root)

    unbroken = tiny.weights(one.root)
    shutil.rmtree(one.root / "stage2" / "checkpoint-8")
    assert "Continuing from" in tiny.call("e2e", [f"root={one.root}", "resume=true"]).out
    assert tiny.largest_difference(tiny.weights(one.root), unbroken) == 0


@pytest.mark.long
@pytest.mark.parametrize(("recipe", "status"), [("wan", 0), ("wan_i2v", 1)])
def test_wan_trains_alike_on_a_split_sample_and_runs_sharded_in_bfloat16(recipe, status, tmp_path):
    """After four steps, a video does not yet start at its image, and so fails."""
    keys, log = (f"+recipe={recipe}", "model.mini.width=64", "model.mini.blocks=2", *EVERYTHING), tmp_path / "log"
    ranks = ("distributed.nproc=2", "distributed.sequence_parallel=2")
    base = tiny.finish("e2e", "null", tmp_path / "alone", *keys, status=status).root / "base"
    finish(start(tiny.command("e2e", base, tmp_path / "split", *keys, *ranks), log), log, status)
    assert_same_student(tmp_path / "split", tmp_path / "alone")
    nightly = (f"+recipe={recipe}", "scale=nightly", "stage1.steps=2", "stage2.steps=2", "video.fps=12", ranks[0])
    assert "Verdict:" in finish(start(tiny.command("e2e", base, tmp_path / "nightly", *nightly), log), log, status)
