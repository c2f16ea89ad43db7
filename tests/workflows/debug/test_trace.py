import json
import os

import pytest
import torch

from tests.workflows.debug import tiny
from workflows.core.errors import Refusal
from workflows.debug import trace


@pytest.fixture
def environment(monkeypatch, tmp_path):
    def use(**variables):
        for name in trace.VARIABLES:
            monkeypatch.delenv(name, raising=False)
        for name, value in ({"ACTIVATIONS": "1", "OUTPUT": tmp_path / "new" / "t_<pid>.jsonl"} | variables).items():
            monkeypatch.setenv(trace.PREFIX + name, str(value))

    return use


def records(tracer):
    return [json.loads(line) for line in tracer.path.read_text().splitlines()]


def hooks(model):
    return sum(len(module._forward_hooks) for module in model.modules())


@pytest.mark.parametrize("off", ["0", "", "False"])
def test_no_hook_and_no_file_when_off(environment, tmp_path, off):
    environment(ACTIVATIONS=off)
    model = tiny.transformer()
    with trace.tracing(model) as tracer:
        tracer.step = 0
        assert hooks(model) == 0
    assert not list(tmp_path.iterdir())


def test_it_appends_the_chosen_layers_at_the_chosen_steps_and_changes_nothing(environment):
    environment(LAYERS=r"^visual_transformer_blocks\.\d+$", STEPS="0, 2")
    model = tiny.transformer()
    untraced = tiny.call(model)
    for _ in range(2):
        with trace.tracing(model) as tracer:
            for tracer.step in (None, 0, 1, 2):
                assert torch.equal(tiny.call(model), untraced)
    assert hooks(model) == 0
    assert tracer.path.name == f"t_{os.getpid()}.jsonl"
    once = [(f"visual_transformer_blocks.{block}", step) for step in (0, 2) for block in (0, 1)]
    assert [(record["module"], record["step"]) for record in records(tracer)] == 2 * once
    assert list(records(tracer)[0]) == ["module", "tensor", "step", "abs_mean", "sum"]


def test_a_second_run_in_one_process_follows_the_variables_and_says_when_it_shares_a_file(
    environment, tmp_path, caplog
):
    def traced():
        module = torch.nn.Identity()
        with trace.tracing(module) as tracer:
            module(torch.ones(1))
        return [list(record)[3:] for record in records(tracer)]

    environment(STATS="max")
    assert traced() == [["max"]]
    environment(STATS="min", OUTPUT=tmp_path / "other.jsonl")
    assert traced() == [["min"]]
    assert "already holds a trace" not in caplog.text
    environment(STATS="sum")
    assert traced() == [["max"], ["sum"]]
    assert "already holds a trace" in caplog.text


def test_every_statistic_of_nested_outputs(environment):
    environment(STATS=",".join(trace.STATS))
    module = torch.nn.Identity()
    with trace.tracing(module) as tracer:
        module((torch.tensor([-3.0, 1, 5]).bfloat16(), None, {"key": [torch.ones(1), torch.ones(0)]}))
    first, single, empty = records(tracer)
    assert first == {
        **{"module": "", "tensor": "out[0]", "step": None, "shape": [3], "dtype": "torch.bfloat16"},
        **{"abs_mean": 3, "sum": 3, "min": -3, "max": 5, "mean": 1, "std": 4},
    }
    assert (single["tensor"], single["std"]) == ("out[2].key[0]", 0)
    assert (empty["shape"], empty["max"]) == ([0], None)


def test_a_crash_keeps_the_records_and_removes_the_hooks(environment):
    environment()
    model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(2, 2))
    with pytest.raises(RuntimeError), trace.tracing(model) as tracer:
        model(torch.ones(3))
    assert [record["module"] for record in records(tracer)] == ["0"]
    assert hooks(model) == 0


def test_a_step_that_never_comes_is_reported(environment, caplog):
    environment(STEPS="9")
    module = torch.nn.Identity()
    with trace.tracing(module):
        module(torch.ones(1))
    assert "Nothing was traced" in caplog.text


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"STATS": "sum,absmean"}, "Did you mean abs_mean"),
        ({"STEPS": "first"}, "must list denoising steps"),
        ({"STEPS": "-1"}, "must list denoising steps"),
        ({"LAYERS": "blocks.(0"}, "not a regular expression"),
        ({"LAYER": "x"}, "Did you mean DISTILLGATE_TRACE_LAYERS"),
        ({"OUTPUT": "."}, "cannot be written"),
        ({"OUTPUT": f"{__file__}/trace.jsonl"}, "cannot be written"),
    ],
)
def test_bad_variables_are_refused(environment, variables, message):
    environment(**variables)
    with pytest.raises(Refusal, match=message):
        trace.check_environment()


@pytest.mark.parametrize(
    ("pattern", "nearest"),
    [("visual_transformer_block.0", "visual_transformer_blocks.0"), ("feed_foward", "feed_forward")],
)
def test_a_pattern_that_matches_nothing_is_refused(environment, pattern, nearest):
    environment(LAYERS=pattern)
    with pytest.raises(Refusal, match=f"Did you mean {nearest}"):
        trace.check_layers(tiny.transformer())
