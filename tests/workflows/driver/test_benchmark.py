import json
from argparse import Namespace

import pytest
import torch

from tests.workflows import tiny
from workflows import benchmark
from workflows.core.errors import Refusal
from workflows.driver.command import Command
from workflows.driver.resolve import resolve
from workflows.models.kandinsky5.pipeline import KandinskySampler
from workflows.tools.benchmark.measure import profiler_range

pytestmark = pytest.mark.slow


def write(folder, model="folder", **changes):
    content = {
        "benchmark_id": "tiny",
        "description": "A small clip",
        "model": {"model_path": str(model), "model_short_name": "Tiny"},
        "init_kwargs": {"flow_shift": 7.0, "sp_size": 2, "dit_precision": "fp32"},
        "generation_kwargs": {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 3}
        | {"guidance_scale": 3, "seed": 7, "fps": 8, "neg_prompt": "grey, ${still}"},
        "test_prompts": ["Café, #1", "unused"],
        "run_config": {"num_warmup_runs": 0, "required_gpus": 1},
        "thresholds": {"default": {"max_generation_time_s": 1}},
    }
    (folder / "benchmark.json").write_text(json.dumps(content | changes))
    return folder / "benchmark.json"


def read(path, *typed):
    """The keys that the command would use."""
    tool = benchmark._Tool(Namespace(config=path, model=None))
    return resolve(tool.add_file(Command("benchmark", typed)))


def test_a_fastvideo_file_gives_a_summary_and_a_trace(tiny_base, tmp_path):
    arguments = ["--config", write(tmp_path, tiny_base), "--output-dir", tmp_path / "out", "device=cpu"]
    assert benchmark.main([*map(str, arguments), "--summary-path", str(tmp_path / "s.json")]) == 0
    summary = json.loads((tmp_path / "s.json").read_text())
    assert summary["generation_kwargs"] == json.loads(arguments[1].read_text())["generation_kwargs"]
    assert (summary["benchmark_id"], summary["prompt"], summary["model_calls"]) == ("tiny", "Café, #1", 6)
    assert summary["ignored_keys"] == ["description", "init_kwargs.sp_size", "thresholds"]
    parts, seconds = summary["component_times_s"], summary["profiled_generation_time_s"]
    assert list(parts) == ["text_encoder_time_s", "dit_time_s", "vae_decode_time_s"]
    assert min(parts.values()) > 0 and sum(parts.values()) <= seconds + 0.002
    assert summary["throughput_fps"] == pytest.approx(5 / seconds, rel=0.05)
    with open(summary["traces"][0]) as file:
        names = [event["name"] for event in json.load(file)["traceEvents"]]
    assert [names.count(name) for name in ("generation", "text_encoder", "dit", "vae_decode")] == [1, 1, 1, 1]


def test_the_recipe_profiles_the_student_after_a_warm_up(tiny_base, copied_run, monkeypatch):
    profiled, sample = [], KandinskySampler.__call__
    monkeypatch.setattr(
        KandinskySampler,
        "__call__",
        lambda *given: (profiled.append(torch.autograd._profiler_enabled()), sample(*given))[1],
    )
    assert benchmark.main([*tiny.overrides(tiny_base, copied_run), "--warmup", "2"]) == 0
    summary = json.loads((copied_run / "benchmark/summary.json").read_text())
    assert profiled == [False, False, True]
    assert (summary["model_path"], summary["model_calls"]) == (str(copied_run / "student"), 4)
    assert (copied_run / "benchmark/video.mp4").read_bytes() == (copied_run / "generated/video.mp4").read_bytes()


def test_a_failed_generation_closes_the_range(tiny_base, tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(KandinskySampler, "__call__", fail)
    assert benchmark.main(["--config", str(write(tmp_path, tiny_base)), f"root={tmp_path / 'run'}", "device=cpu"]) == 3
    assert "Out of memory" in capsys.readouterr().err
    assert not torch.autograd._profiler_enabled()
    assert [path.name for path in (tmp_path / "run/benchmark").iterdir()] == ["trace-rank0.json"]


def test_cudas_range_closes_after_a_failure(monkeypatch, tmp_path):
    calls = []
    for name in ("start", "stop"):
        monkeypatch.setattr(torch.cuda.profiler, name, lambda name=name: calls.append(name))
    with pytest.raises(ZeroDivisionError), profiler_range(torch.device("cuda"), tmp_path / "unused", lambda _: None):
        calls.append(1 / 0)
    assert calls == ["start", "stop"]


@pytest.mark.long
def test_every_rank_is_profiled(tiny_base, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    file = write(tmp_path, tiny_base, run_config={"num_warmup_runs": 0, "required_gpus": 2})
    assert benchmark.main(["--config", str(file), "--output-dir", str(tmp_path), "device=cpu"]) == 0
    summary = json.loads((tmp_path / "summary.json").read_text())
    for events in (summary["worker_start_events"], summary["worker_stop_events"]):
        assert [event["rank"] for event in events] == [0, 1] and events[0]["pid"] != events[1]["pid"]
    assert sorted(path.name for path in tmp_path.glob("trace-*")) == ["trace-rank0.json", "trace-rank1.json"]


def test_too_few_gpus_and_a_missing_student_are_refused(tiny_base, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("workflows.driver.preflight.hardware.gpus", list)
    assert benchmark.main(["--config", str(write(tmp_path, tiny_base, run_config={"required_gpus": 2}))]) == 2
    assert "requires 2 GPUs" in capsys.readouterr().err
    assert benchmark.main(["+recipe=kandinsky5", "scale=mini", f"root={tmp_path / 'run'}", "--model", "student"]) == 2
    assert "no finished student/" in capsys.readouterr().err


def test_a_typed_key_beats_the_file(tmp_path):
    path = write(tmp_path, init_kwargs={"text_encoder_cpu_offload": True, "dit_cpu_offload": False})
    path.write_bytes(path.read_text().replace("48", "48.0").encode("utf-16"))
    config = read(path, "video.height=64").config
    assert (config.video.height, config.video.width, type(config.video.width)) == (64, 48, int)
    assert config.offload.components == ["text_encoder", "text_encoder_2"]
    assert read(path, "model.family=wan").config.offload.components == ["text_encoder"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"benchmark_id": None}, "has no benchmark_id"),
        ({"model": {}}, "has no model.model_path"),
        ({"model": "name"}, "model must be an object"),
        ({"generation_kwargs": {"height": "32"}}, 'height must be a whole number, not "32"'),
        ({"generation_kwargs": {"num_frames": 5.5}}, "num_frames must be a whole number"),
        ({"generation_kwargs": {"seed": True}}, "seed must be a whole number"),
        ({"generation_kwargs": {"num_inference_steps": 0}}, "must be at least 1"),
        ({"init_kwargs": {"flow_shift": float("nan")}}, "must be a number, not NaN"),
        ({"init_kwargs": {"vae_precision": "fp16"}}, "Use bf16 or fp32"),
        ({"test_prompts": [3]}, "must be text"),
    ],
)
def test_a_bad_file_names_its_key(changes, message, tmp_path):
    path = write(tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(Refusal, match=message):
        read(path)
