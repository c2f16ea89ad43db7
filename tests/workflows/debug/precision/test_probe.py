"""The probe on the real transformer, through a few optimiser steps."""

import json

import pytest
import torch
from peft import LoraConfig

from tests.workflows.debug import tiny
from tests.workflows.debug.precision.helpers import attach, one_layer, randn, step
from workflows.core.errors import RunError
from workflows.debug.precision.casts import INPUTS, TENSORS

DELAYED = "fp8_delayed_scaling"
LOGGING = {
    "LogTensorStats": {"tensors": list(TENSORS), "stats": ["l1_norm", "std"]},
    "LogFp8TensorStats": {"tensors": list(INPUTS), "stats": ["mxfp8_mse"]},
}
FEED_FORWARD = {"layer_types": ["feed_forward"]}


def trained(folder, recipe=None, checkpointing=False, autocast=False, layers=None, **features):
    model = tiny.transformer(num_visual_blocks=1)
    if checkpointing:
        model.enable_gradient_checkpointing()
    probe = attach(folder, model, recipe, layers, **features) if recipe or features else None
    return model, tiny.train(model, probe, autocast=autocast)


@pytest.mark.parametrize(("checkpointing", "autocast"), [(False, False), (True, True)])
def test_logging_alone_leaves_training_bit_identical(tmp_path, checkpointing, autocast):
    plain, _ = trained(tmp_path, None, checkpointing, autocast)
    logged, figures = trained(tmp_path, None, checkpointing, autocast, **LOGGING)
    assert not tiny.same_weights(plain, tiny.transformer(num_visual_blocks=1))
    assert tiny.same_weights(plain, logged)
    assert figures[1]["debug/visual_transformer_blocks.0.feed_forward.in_layer_wgrad_l1_norm"] > 0


def test_logging_does_not_disturb_stochastic_rounding(tmp_path):
    logged, _ = trained(tmp_path, "nvfp4", LogNvfp4TensorStats={"tensors": ["gradient"], "stats": ["mse"]})
    assert tiny.same_weights(trained(tmp_path, "nvfp4")[0], logged)


def test_fake_quant_changes_training(tmp_path):
    feature = {"gemms": ["wgrad"], "tensors": ["gradient"], "quant_format": "FP8E5M2"}
    assert not tiny.same_weights(trained(tmp_path)[0], trained(tmp_path, layers=FEED_FORWARD, FakeQuant=feature)[0])


@pytest.mark.parametrize("recipe", [None, DELAYED, "nvfp4"])
def test_activation_checkpointing_changes_no_figure_and_no_weight(tmp_path, recipe):
    once, figures = trained(tmp_path, recipe, False, True, FEED_FORWARD, **LOGGING)
    recomputed, again = trained(tmp_path, recipe, True, True, FEED_FORWARD, **LOGGING)
    assert figures == again
    assert tiny.same_weights(once, recomputed)


def test_only_selected_layers_are_touched_and_the_state_dict_keeps_its_keys(tmp_path):
    def touched():
        return [name for name, module in model.named_modules() if "forward" in vars(module) or module._forward_hooks]

    model = tiny.transformer()
    keys = list(model.state_dict())
    probe = attach(tmp_path, model, layers={"layer_types": ["visual_embeddings"]}, **LOGGING)
    assert touched() == ["visual_embeddings.in_layer"]
    assert list(model.state_dict()) == keys
    assert probe.state_dict() == {}


def test_lora_adapters_follow_the_section_of_their_layer(tmp_path):
    layer = "visual_transformer_blocks.1.self_attention.to_query"
    model = tiny.transformer()
    model.add_adapter(LoraConfig(r=2, target_modules=["to_query"]))
    feature = {"tensors": ["gradient", "wgrad"], "stats": ["max"]}
    probe = attach(tmp_path, model, "mxfp8", {"exact_layer_names": [layer]}, LogTensorStats=feature)
    (figures,) = tiny.train(model, probe, steps=[1], seeds=[0])
    adapters = [f"lora_{half}.default_{tensor}" for half in "AB" for tensor in ("gradient", "wgrad")]
    assert list(figures) == [f"debug/{layer}.{part}_max" for part in ("base_layer_gradient", *adapters)]


def test_a_compiled_module_gives_the_same_figures_without_recompiling(tmp_path):
    def figures(compiled):
        model = torch.nn.ModuleDict({"fc": torch.nn.Sequential(one_layer().fc, torch.nn.GELU())})
        probe = attach(tmp_path, model, DELAYED, **LOGGING)
        if compiled:
            model.fc.compile(backend="eager")
        first = step(probe, model, randn(3, 40))
        with torch.compiler.set_stance("fail_on_recompile"):
            return first, step(probe, model, randn(3, 40), number=2)

    assert figures(compiled=True) == figures(compiled=False)


def test_microbatches_add_up_and_the_weight_counts_once(tmp_path):
    model = one_layer()
    probe = attach(tmp_path, model, LogTensorStats={"tensors": list(INPUTS), "stats": ["l1_norm"]})
    with torch.no_grad():
        figures = step(probe, model, torch.ones(1, 40), torch.ones(2, 40))
    assert figures == pytest.approx({"activation_l1_norm": 120, "weight_l1_norm": model.fc.weight.abs().sum().item()})


def test_delayed_scales_follow_the_largest_amax_and_move_only_between_steps(tmp_path):
    model = one_layer(1)
    feature = {"tensors": ["activation"], "stats": ["scale_inv_min", "scale_inv_max"]}
    probe = attach(tmp_path, model, DELAYED, LogFp8TensorStats=feature)
    steps = [[[[3]], [[-7]]], [[[14]], [[1]]], [], [[[1]]], [[[1]]]]
    scales = [{1 / value for value in step(probe, model, *batches).values()} for batches in steps]
    assert scales == [{1}, {64}, set(), {32}, {32}]
    assert probe.state_dict()["amax_history"][0, 0, :5].tolist() == [1, 1, 14, 7, 0]


def test_calls_while_paused_or_between_steps_are_cast_but_leave_no_mark(tmp_path):
    model, x = one_layer(), randn(2, 40)
    stock = model.fc(x)
    probe = attach(tmp_path, model, DELAYED, **LOGGING)
    before = probe.state_dict()
    model.fc(x)
    probe.begin_step(1)
    with probe.paused():
        assert not torch.equal(model.fc(x), stock)
    assert probe.end_step() == {}
    torch.testing.assert_close(probe.state_dict(), before, rtol=0, atol=0)
    assert not (tmp_path / "statistics.jsonl").exists()


@pytest.mark.parametrize("recipe", [DELAYED, "nvfp4"])
def test_a_resumed_run_equals_an_unbroken_one_and_so_does_its_log(tmp_path, recipe):
    def fresh():
        model = tiny.transformer(num_visual_blocks=1)
        return model, attach(tmp_path, model, recipe, FEED_FORWARD, **LOGGING)

    log = tmp_path / "statistics.jsonl"
    unbroken, probe = fresh()
    tiny.train(unbroken, probe, steps=[1], seeds=[0])
    weights, state = {name: x.clone() for name, x in unbroken.state_dict().items()}, probe.state_dict()
    tiny.train(unbroken, probe, steps=[2, 3], seeds=[0])
    whole_log = log.read_text()
    log.write_text(whole_log[:-20])

    resumed, probe = fresh()
    resumed.load_state_dict(weights)
    probe.load_state_dict(state)
    probe.rewind(1)
    tiny.train(resumed, probe, steps=[2, 3], seeds=[0])
    assert tiny.same_weights(unbroken, resumed)
    assert log.read_text() == whole_log


def test_the_log_has_one_versioned_record_a_figure(tmp_path):
    model = one_layer(2)
    step(attach(tmp_path, model, LogTensorStats={"tensors": "activation", "stats": "max"}), model, [[1, 2]], number=7)
    record = {"version": 1, "step": 7, "layer": "fc", "tensor": "activation", "stat": "max", "value": 2}
    assert json.loads((tmp_path / "statistics.jsonl").read_text()) == record


@pytest.mark.parametrize(("line", "message"), [('{"version": 2, "step": 9}', "version 2"), ("notes", "not a record")])
def test_a_log_that_is_not_understood_is_left_as_it_is(tmp_path, line, message):
    log = tmp_path / "statistics.jsonl"
    log.write_text(line + "\n")
    with pytest.raises(RunError, match=message):
        attach(tmp_path, one_layer(), **LOGGING).rewind(0)
    assert log.read_text() == line + "\n"


def test_delayed_scaling_does_not_resume_without_its_state(tmp_path):
    with pytest.raises(RunError, match="no delayed-scaling state"):
        attach(tmp_path, one_layer(), DELAYED).load_state_dict({})
