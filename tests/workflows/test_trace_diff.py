import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.workflows.debug import tiny
from workflows import trace_diff
from workflows.debug import trace

RECORD = {"module": "a", "tensor": "out", "step": 0, "abs_mean": 1.0}


@pytest.fixture
def record(tmp_path, monkeypatch):
    def sample(name, disturb=lambda model, step: None):
        monkeypatch.setenv("DISTILLGATE_TRACE_ACTIVATIONS", "1")
        monkeypatch.setenv("DISTILLGATE_TRACE_OUTPUT", str(tmp_path / name))
        model = tiny.transformer()
        with torch.no_grad(), trace.tracing(model) as tracer:
            for tracer.step in range(3):
                disturb(model, tracer.step)
                tiny.call(model, tracer.step)
        return str(tracer.path)

    return sample


@pytest.fixture
def diff(tmp_path, capsys):
    def run(a, b, *options):
        paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
        for path, content in zip(paths, (a, b), strict=True):
            path.write_bytes(content if isinstance(content, bytes) else "\n".join(map(json.dumps, content)).encode())
        return trace_diff.main([*map(str, paths), *options]), "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(
    ("layer", "step"),
    [
        ("visual_transformer_blocks.1.feed_forward.in_layer", 0),
        ("text_transformer_blocks.0.self_attention.to_key", 2),
        ("visual_transformer_blocks.0.cross_attention.query_norm", 1),
    ],
)
def test_it_names_the_layer_whose_weights_were_disturbed(record, capsys, layer, step):
    def disturb(model, now):
        if now == step:
            weight = model.get_submodule(layer).weight
            weight += 1e-3 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))

    assert trace_diff.main([record("a"), record("b", disturb)]) == 1
    assert capsys.readouterr().out.startswith(f"First divergence: {layer} (out) at step {step}\n")


def test_the_command_passes_two_runs_of_one_model_without_importing_torch(record):
    command = [sys.executable, "-X", "importtime", "-m", "workflows.trace_diff", record("a"), record("b")]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).resolve().parents[2])
    assert (done.returncode, done.stdout.partition(":")[0]) == (0, "No divergence")
    assert " torch\n" not in done.stderr


def test_rounding_noise_in_a_sum_that_cancels_is_not_divergence(diff):
    assert diff([RECORD | {"sum": 1e-6}], [RECORD | {"sum": -2e-6}])[0] == 0
    assert diff([RECORD | {"sum": 1e-6}], [RECORD | {"sum": 0.1}])[0] == 1
    assert diff([RECORD | {"sum": 0, "shape": [4]}], [RECORD | {"sum": 1e-3, "shape": [4]}])[0] == 1


def test_tolerances(diff):
    a, b = [RECORD], [RECORD | {"abs_mean": 1.01}]
    assert [diff(a, b, *options)[0] for options in ([], ["--rtol", "0.02"], ["--atol", "0.02"])] == [1, 0, 0]
    with pytest.raises(SystemExit, match="2"):
        diff(a, b, "--rtol", "nan")


def test_a_repeated_call_and_an_earlier_small_difference_are_named(diff):
    _, output = diff([RECORD, RECORD], [RECORD | {"abs_mean": 1 + 1e-7}, RECORD | {"abs_mean": 2}])
    assert "First divergence: a (out) at step 0, call 2\n  abs_mean: 1.0 against 2\n" in output
    assert "A smaller difference starts earlier, in a (out) at step 0." in output


@pytest.mark.parametrize("change", [{"abs_mean": math.nan}, {"abs_mean": math.inf}, {"shape": [3]}, {"dtype": "other"}])
def test_nan_shape_and_dtype_diverge_at_any_tolerance(diff, change):
    plain = RECORD | {"shape": [2], "dtype": "torch.float32"}
    assert diff([plain], [plain | change], "--rtol", "10")[0] == 1


def test_nan_on_both_sides_agrees_and_is_pointed_out(diff):
    status, output = diff(*2 * [[RECORD | {"abs_mean": math.nan}]])
    assert status == 0
    assert "first holds NaN or infinity in a (out) at step 0" in output


def test_a_trace_that_stops_early_does_not_pass(diff):
    status, output = diff([RECORD], [RECORD, RECORD | {"step": 1}])
    assert status == 1
    assert "Only the second trace has a (out) at step 1" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_saved_on_windows(diff, encoding):
    assert diff([RECORD], (json.dumps(RECORD) + "\r\n\r\n").encode(encoding))[0] == 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b'{"module": "a", "ten', "line 1 is not a whole JSON record"),
        (b"\x89PNG", "not UTF-8"),
        ([RECORD, [1]], "line 2 is not from an activation trace"),
        ([RECORD | {"abs_mean": "1"}], '"abs_mean" must be a number'),
        ([RECORD | {"shape": 3}], '"shape" must be a list'),
        ([RECORD | {"version": 2}], "format version 2"),
        ([RECORD | {"module": "b"}], "share no layer and step"),
        ([{"module": "a", "tensor": "out", "step": 0, "max": 1}], "share no statistic"),
    ],
)
def test_bad_input_exits_2(diff, content, message):
    status, output = diff([RECORD], content)
    assert status == 2
    assert message in output


def test_a_missing_file_exits_2(tmp_path, capsys):
    assert trace_diff.main([str(tmp_path / "absent"), str(tmp_path)]) == 2
    assert "Cannot read" in capsys.readouterr().err
