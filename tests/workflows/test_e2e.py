"""The chain, on a pipeline too small and a training too short to make a good video. `make e2e` does that."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from oracle.video import read_video, write_video
from tests.workflows import tiny
from tests.workflows.faults import FAULTS
from workflows.training.optimizer import Optimizer
from workflows.training.tracking import read_metrics

STOCK_CALL = """
import json, sys, numpy, torch
from diffusers import DiffusionPipeline
call = json.load(open("summary.json"))["generation"]
pipe = DiffusionPipeline.from_pretrained("student")
torch.manual_seed(call.pop("seed"))
numpy.save(sys.argv[1], pipe(**call, output_type="np").frames[0])
print(sorted({name.split(".")[0] for name in sys.modules} & {"workflows", "oracle", "recipes"}))
"""


def same_video(frames, judged, tmp_path):
    write_video(tmp_path / "again.mp4", frames, 12)
    return np.abs(read_video(tmp_path / "again.mp4").astype(int) - read_video(judged)).mean() < 0.5


def test_a_run_leaves_what_the_manual_lists(finished_run):
    expected = "raw preprocessed base stage1/checkpoint-4 teacher stage2/checkpoint-4 student/README.md"
    expected += " generated/video.mp4 summary.json report.html junit.xml metrics.jsonl"
    assert [name for name in expected.split() if not (finished_run / name).exists()] == []
    summary = json.loads((finished_run / "summary.json").read_text())
    assert summary["stage2"] == {"student_updates": 2, "critic_updates": 4, "regression_updates": 0}
    assert {"geometry", "luma_std", "temporal_diff", "ms_ssim"} <= {
        each["name"] for each in summary["oracle"]["checks"]
    }
    assert "without a golden" in summary["message"]
    steps = [(record["stage"], record["step"], "student/loss" in record) for record in read_metrics(finished_run)]
    assert steps[3:] == [("stage1", 4, False), *(("stage2", step, step % 2 == 0) for step in range(1, 5))]


@pytest.mark.slow
def test_stock_diffusers_gives_the_judged_video(finished_run, tmp_path):
    call = [sys.executable, "-c", STOCK_CALL, tmp_path / "stock.npy"]
    assert subprocess.run(call, cwd=finished_run, capture_output=True, text=True, check=True).stdout.strip() == "[]"
    assert same_video(np.load(tmp_path / "stock.npy"), finished_run / "generated" / "video.mp4", tmp_path)


def test_the_model_cards_code_gives_the_judged_video(finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (finished_run / "student/README.md").read_text(), re.S)[1], names)
    assert same_video(np.stack(names["frames"]), finished_run / "generated" / "video.mp4", tmp_path)


@pytest.mark.slow
def test_each_stage_alone_gives_the_same_student(tiny_base, finished_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(finished_run / "raw", "data/kandinsky5_overfit")
    for entry in ("preprocess", "pretrain", "distill", "export", "generate"):
        assert tiny.run(entry, tiny_base, "run").status == 0
    assert tiny.largest_difference(tiny.weights("run"), tiny.weights(finished_run)) == 0
    assert np.array_equal(read_video("run/generated/video.mp4"), read_video(finished_run / "generated" / "video.mp4"))
    assert sorted(map(str, Path().glob("*/kand*"))) == [
        "data/kandinsky5_overfit",
        "data/kandinsky5_overfit_preprocessed",
    ]
    assert sorted(map(str, Path().iterdir())) == ["data", "run"]


@pytest.mark.slow
def test_a_fresh_run_clears_its_root_and_nothing_else(tiny_base, finished_run, copied_run, tmp_path, monkeypatch):
    raw, out = shutil.copytree(finished_run / "raw", tmp_path / "raw"), tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    (copied_run / "link").symlink_to(out)
    monkeypatch.setenv("KANDINSKY5_OVERFIT_DATA_DIR", str(raw))
    monkeypatch.setenv("KANDINSKY5_OVERFIT_OUTPUT_DIR", str(out))
    before = tiny.snapshot(raw)
    tiny.finish("e2e", tiny_base, copied_run)
    assert (tiny.snapshot(raw), (out / "notes.txt").read_text()) == (before, "mine")
    assert [(copied_run / name).exists() for name in ("link", "raw", "preprocessed")] == [True, False, False]


@pytest.mark.parametrize(
    "override",
    [
        "validation.every=2",
        "debug.config=LOGGING",
        "checkpoint.every=1",
        "model.activation_checkpointing=true",
    ],
)
@pytest.mark.slow
def test_watching_and_saving_do_not_change_the_student(tiny_base, finished_run, tmp_path, override):
    logging = tmp_path / "log.yaml"
    logging.write_text(
        "all: {enabled: true, layers: {layer_types: [to_query]}, transformer_engine: "
        "{LogTensorStats: {enabled: true, stats: [std], tensors: [activation, gradient]}}}"
    )
    root = tiny.finish("e2e", tiny_base, tmp_path / "run", override.replace("LOGGING", str(logging))).root
    assert tiny.largest_difference(tiny.weights(root), tiny.weights(finished_run)) == 0
    if override.startswith("validation"):
        assert [r["step"] for r in read_metrics(root) if "validation/fidelity" in r] == [2, 4, 2, 4]
        assert read_video(root / "stage2" / "validation" / "step-2.mp4").shape == (5, 32, 48, 3)
    if override.startswith("debug"):
        assert (root / "debug" / "stage2.jsonl").stat().st_size
        assert any("to_query" in name for name in read_metrics(root)[-1])


@pytest.mark.parametrize(
    "override",
    ["attention.backend=ATTN_QAT_TRAIN", "debug.config=FAKE", "method.gan_weight=0.5", "method.regression_steps=2"],
)
@pytest.mark.slow
def test_these_do_change_the_student(tiny_base, finished_run, copied_run, tmp_path, override):
    fake = tmp_path / "fake.yaml"
    fake.write_text(
        "all: {enabled: true, layers: {layer_types: [to_query]}, transformer_engine: "
        "{FakeQuant: {enabled: true, gemms: [fprop], tensors: [weight], quant_format: FP8E5M2}}}"
    )
    for entry in ("distill", "export"):
        assert tiny.run(entry, tiny_base, copied_run, override.replace("FAKE", str(fake))).status == 0
    assert tiny.largest_difference(tiny.weights(copied_run), tiny.weights(finished_run)) > 0


@pytest.mark.slow
def test_an_inference_backend_falls_back_and_the_summary_says_so(tiny_base, copied_run, monkeypatch):
    monkeypatch.setenv("DISTILLGATE_ATTENTION_BACKEND", "ATTN_QAT_INFER")
    outcome = tiny.finish("e2e", tiny_base, copied_run)
    ran = outcome.summary["attention"]["sampling"]
    assert (ran["requested"], ran["name"]) == ("ATTN_QAT_INFER", "TORCH_SDPA")
    assert outcome.err.count("Running TORCH_SDPA instead") == 1


@pytest.mark.slow
def test_an_export_equal_to_the_teacher_fails_the_run(tiny_base, tmp_path):
    with FAULTS["teacher weights exported"].inject():
        outcome = tiny.run("e2e", tiny_base, tmp_path / "run")
    assert (outcome.status, outcome.summary["verdict"]) == (1, "fail")
    assert "equal the teacher's" in outcome.err
    assert "equal the teacher" in (outcome.root / "junit.xml").read_text()


@pytest.mark.parametrize(
    ("fault", "status", "named"),
    [
        ("the student's optimiser never steps", 1, "student's weights are the same"),
        ("the critic never trains", 1, "critic's weights are the same"),
        ("the teacher's scheduler exported", 3, "takes Euler steps"),
        ("a tensor dropped from the export", 3, "missing keys"),
    ],
)
@pytest.mark.slow
def test_these_faults_need_no_golden_to_be_caught(tiny_base, copied_run, fault, status, named):
    FAULTS[fault].reopen(copied_run)
    with FAULTS[fault].inject():
        outcome = tiny.run("e2e", tiny_base, copied_run, "resume=true")
    assert (outcome.status, named in outcome.err) == (status, True), outcome.err


def test_an_export_that_lost_a_tensor_is_not_sampled(tiny_base, copied_run):
    tensors = tiny.weights(copied_run)
    del tensors["out_layer.out_layer.bias"]
    save_file(
        {k: v.clone() for k, v in tensors.items()}, next((copied_run / "student/transformer").glob("*.safetensors"))
    )
    outcome = tiny.run("generate", tiny_base, copied_run)
    assert (outcome.status, "out_layer.out_layer.bias" in outcome.err) == (3, True)


@pytest.mark.slow
def test_trace_diff_names_the_disturbed_layer(tiny_base, copied_run, tmp_path, monkeypatch):
    monkeypatch.setenv("DISTILLGATE_TRACE_ACTIVATIONS", "1")
    layer = "visual_transformer_blocks.1.feed_forward.in_layer"
    for name in ("good", "bad"):
        monkeypatch.setenv("DISTILLGATE_TRACE_OUTPUT", str(tmp_path / f"{name}.jsonl"))
        assert tiny.run("generate", tiny_base, copied_run).status == 0
        tensors = {key: value.clone() for key, value in tiny.weights(copied_run).items()}
        tensors[f"{layer}.weight"] *= 1.05
        save_file(tensors, next((copied_run / "student/transformer").glob("*.safetensors")))
    assert {json.loads(line)["step"] for line in (tmp_path / "good.jsonl").read_text().splitlines()} == {0, 1, 2, 3}
    call = [sys.executable, "-m", "workflows.trace_diff", tmp_path / "good.jsonl", tmp_path / "bad.jsonl"]
    compared = subprocess.run(call, capture_output=True, text=True, env=tiny.environment())
    assert (compared.returncode, layer in compared.stdout) == (1, True)


def foreign_copy(finished_run, folder, change=lambda rows: None):
    """One Parquet file with none of our metadata, as FastVideo writes it."""
    table = pq.read_table(sorted((finished_run / "preprocessed").rglob("*.parquet"))).replace_schema_metadata()
    rows = table.to_pylist()
    change(rows)
    folder.mkdir()
    pq.write_table(type(table).from_pylist(rows, table.schema), folder / "data_00000.parquet")
    return f"data.preprocessed_dir={folder}"


@pytest.mark.slow
def test_fastvideos_parquet_trains_as_it_is(tiny_base, finished_run, tmp_path):
    data = foreign_copy(finished_run, tmp_path / "theirs")
    before = tiny.snapshot(tmp_path / "theirs")
    outcome = tiny.finish("e2e", tiny_base, tmp_path / "run", data, "evaluation.enabled=true")
    assert tiny.snapshot(tmp_path / "theirs") == before
    assert tiny.largest_difference(tiny.weights(outcome.root), tiny.weights(finished_run)) == 0
    assert "decoded training latents" in outcome.err


@pytest.mark.slow
def test_a_nan_in_a_latent_names_the_sample_and_keeps_the_checkpoint(tiny_base, finished_run, tmp_path):
    def poison(rows):
        row = next(row for row in rows if row["id"].endswith("cat.mp4"))
        row["vae_latent_bytes"] = np.float32("nan").tobytes() + row["vae_latent_bytes"][4:]

    data = foreign_copy(finished_run, tmp_path / "theirs", poison)
    outcome = tiny.run("e2e", tiny_base, tmp_path / "run", data, "checkpoint.every=1")
    step = int(re.search(r"not finite at step (\d) of stage1, on sample \S*cat.mp4", outcome.err)[1])
    assert (outcome.status, outcome.summary["verdict"], step > 1) == (3, "error", True)
    assert (outcome.root / "stage1" / f"checkpoint-{step - 1}" / "checkpoint.json").exists()
    assert not (outcome.root / "stage1" / f"checkpoint-{step}").exists()


@pytest.mark.slow
def test_out_of_memory_names_the_settings_to_try(tiny_base, tmp_path, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Optimizer, "step", exhausted)
    outcome = tiny.run("e2e", tiny_base, tmp_path / "run")
    assert (outcome.status, "model.lora_rank" in outcome.err, "Traceback" in outcome.err) == (3, True, False)


def test_stage_timing_and_log_levels(tiny_base, copied_run, monkeypatch):
    monkeypatch.setenv("DISTILLGATE_STAGE_LOGGING", "1")
    assert re.search(r"\[export\] execution time: [\d.]+ ms", tiny.run("export", tiny_base, copied_run).out)
    monkeypatch.setenv("DISTILLGATE_LOGGING_LEVEL", "warning")
    assert tiny.run("export", tiny_base, copied_run).out == ""
