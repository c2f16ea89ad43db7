"""Reading the YAML: what it selects, when it logs, and what is refused."""

import re
from pathlib import Path

import pytest
import torch

from tests.workflows.debug import tiny
from tests.workflows.debug.precision.helpers import ALONE, attach, load, one_layer, randn, section, step
from workflows.core.errors import Refusal
from workflows.debug import precision
from workflows.debug.precision.plan import EXAMPLES

MAX = {"tensors": ["activation"], "stats": ["max"]}
FAKE = {"gemms": ["fprop"], "tensors": ["weight"], "quant_format": "FP8E4M3"}
PER_TENSOR = {"gemms": ["fprop"], "tensors": ["weight"]}
DELAYED = "fp8_delayed_scaling"
TEXT = """\
main:
  enabled: True
  layers: {layer_types: [feed_forward]}
  transformer_engine:
    LogTensorStats: {enabled: True, tensors: activation, stats: [max]}
"""


@pytest.fixture(scope="module")
def meta_model():
    with torch.device("meta"):
        return tiny.transformer(num_visual_blocks=12)


def feed_forward_inputs(kind, *blocks):
    return [f"{kind}_transformer_blocks.{block}.feed_forward.in_layer" for block in blocks]


def test_no_config_and_no_recipe_is_no_plan():
    assert precision.load(None, None) is None


@pytest.mark.parametrize(
    ("layers", "selected"),
    [
        ({"exact_layer_names": ["out_layer.out_layer"], "layer_types": ["all"]}, ["out_layer.out_layer"]),
        (
            {"layer_name_regex_pattern": r"1[01]\.feed.*\.in", "layer_numbers": [0]},
            feed_forward_inputs("visual", 10, 11),
        ),
        ({"layer_types": ["forward.in"], "layer_numbers": [1, "3-4"]}, feed_forward_inputs("visual", 1, 3, 4)),
        (
            {"layer_types": "forward.in", "layer_numbers": 0},
            feed_forward_inputs("text", 0) + feed_forward_inputs("visual", 0),
        ),
        ({"layer_types": ["visual_embed"], "layer_numbers": ["all"]}, ["visual_embeddings.in_layer"]),
    ],
)
def test_selectors_and_their_precedence(tmp_path, meta_model, layers, selected):
    rules = load(tmp_path, main=section(layers, LogTensorStats=MAX)).rules_by_layer(meta_model)
    assert [name for name in rules if rules[name].logs] == selected


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            {"layer_types": ["to_key", "feed_foward"]},
            "'feed_foward' matches no linear layer. Did you mean feed_forward?",
        ),
        ({"layer_types": ["fc1"]}, "Layer names are made of: time_embeddings, in_layer"),
        ({"exact_layer_names": ["visual_embedding.in_layer"]}, "Did you mean visual_embeddings.in_layer?"),
        ({"layer_name_regex_pattern": "self_attn"}, "Did you mean self_attention?"),
        ({"layer_name_regex_pattern": "(to_key"}, "is not a regular expression"),
        ({"layer_numbers": [1, 12]}, "12 matches no linear layer. The blocks are numbered 0 to 11."),
        ({"layer_types": ["text_transformer"], "layer_numbers": [3]}, "among those that layer_types selects"),
        ({"layer_numbers": ["5-2"]}, "expected a block index"),
        ({"layer_types": []}, "the list is empty"),
        ({"layer_type": ["all"]}, "Did you mean layer_types?"),
    ],
)
def test_a_bad_selector_is_refused(tmp_path, meta_model, layers, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        load(tmp_path, main=section(layers, LogTensorStats=MAX)).rules_by_layer(meta_model)


def test_a_layer_belongs_to_one_enabled_section(tmp_path, meta_model):
    first, second = section(LogTensorStats=MAX), section({"layer_types": ["to_key"]}, FakeQuant=FAKE)
    load(tmp_path, first=first, second=second | {"enabled": False}).rules_by_layer(meta_model)
    with pytest.raises(Refusal, match=r"second: .*to_key is also selected by section first"):
        load(tmp_path, first=first, second=second).rules_by_layer(meta_model)


@pytest.mark.parametrize(
    ("recipe", "features", "message"),
    [
        ("mxfp", {"LogTensorStats": MAX}, "Did you mean mxfp8?"),
        (None, {"LogTensorStat": MAX}, "unknown feature 'LogTensorStat'. Did you mean LogTensorStats?"),
        (None, {"LogTensorStats": MAX | {"frq": 2}}, "LogTensorStats: unknown key 'frq'. Did you mean freq?"),
        (None, {"LogTensorStats": MAX | {"stats": ["l2norm"]}}, "Did you mean l2_norm?"),
        (None, {"LogTensorStats": MAX | {"stats": [{}]}}, "expected a name"),
        (None, {"LogTensorStats": MAX | {"tensors": ["weights"]}}, "Did you mean weight?"),
        (None, {"LogTensorStats": {"stats": ["max"]}}, "`tensors` is missing"),
        (None, {"LogTensorStats": MAX | {"enabled": None}}, "`enabled` is missing"),
        (None, {"LogTensorStats": MAX | {"enabled": "maybe"}}, "expected True or False"),
        (None, {"LogTensorStats": MAX | {"freq": 0}}, "freq: expected a whole number of 1 or more"),
        (None, {"LogTensorStats": MAX | {"freq": True}}, "expected a whole number"),
        (None, {"LogTensorStats": MAX | {"start_step": 5, "end_step": 2}}, "end before they start"),
        (None, {"LogTensorStats": MAX | {"start_end_list": [1, 2]}}, "expected pairs of steps"),
        (None, {"LogTensorStats": MAX | {"tensors_struct": [{"tensor": "weight"}]}}, "both tensors and tensors_struct"),
        (None, {"LogTensorStats": {"tensors_struct": [{"tensor": "weight", "stat": "max"}]}}, "Did you mean stats?"),
        (None, {"FakeQuant": FAKE | {"quant_format": "E4M3"}}, "Did you mean FP8E4M3?"),
        (None, {"FakeQuant": FAKE | {"gemms": ["fprob"]}}, "Did you mean fprop?"),
        (None, {"FakeQuant": FAKE | {"tensors": ["gradient"]}}, "fprop has no tensor gradient"),
        (None, {"FakeQuant": PER_TENSOR}, "`quant_format` is missing"),
        ("mxfp8", {"PerTensorScaling": PER_TENSOR}, "needs debug.recipe=fp8_delayed_scaling"),
        (DELAYED, {"PerTensorScaling": PER_TENSOR, "FakeQuant": FAKE}, "already changed by PerTensorScaling"),
        (DELAYED, {"PerTensorScaling": PER_TENSOR, "DisableFP8Layer": {}}, "two features decide the weight of fprop"),
        (None, {"LogFp8TensorStats": MAX | {"stats": ["underflows"]}}, "Did you mean underflows%?"),
        ("mxfp8", {"LogFp8TensorStats": MAX | {"stats": ["overflows%"]}}, "exists only for fp8_delayed_scaling"),
        (DELAYED, {"LogFp8TensorStats": MAX | {"stats": ["mxfp8_overflows%"]}}, "exists only for"),
        ("mxfp8", {"LogFp8TensorStats": MAX | {"stats": [f"{DELAYED}_mse"]}}, "needs the amax history"),
        (DELAYED, {"LogFp8TensorStats": MAX | {"stats": ["mse_columnwise"]}}, "one scale for the whole tensor"),
        ("mxfp8", {"LogFp8TensorStats": {"tensors": ["output"], "stats": ["mse"]}}, "unknown tensor 'output'"),
        ("nvfp4", {"LogNvfp4TensorStats": MAX | {"stats": ["overflows%"]}}, "unknown statistic 'overflows%'"),
        (None, {}, "it has no feature"),
    ],
)
def test_a_bad_feature_is_refused(tmp_path, recipe, features, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        load(tmp_path, recipe, main=section(**features))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "found nothing"),
        (b"- a\n", "expected indented"),
        (b"\xe9t\xe9: 1\n", "Save it as UTF-8"),
        (TEXT.replace("  layers", "\tlayers").encode(), "line 3: not valid YAML"),
        ((TEXT + TEXT.splitlines()[-1]).encode(), "line 6: not valid YAML: LogTensorStats appears twice"),
        (TEXT.replace("  enabled: True\n", "").encode(), "main: `enabled` is missing"),
        (TEXT.replace("transformer_engine", "transformer-engine").encode(), "Did you mean transformer_engine?"),
        ((TEXT + "    DisableFP8Layer:\n").encode(), "DisableFP8Layer: `enabled` is missing"),
        (b"main: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, content, message):
    (tmp_path / "bad.yaml").write_bytes(content)
    with pytest.raises(Refusal, match=re.escape(message)):
        precision.load(tmp_path / "bad.yaml", None)


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("True", '"true"').encode(),
        TEXT.replace("  transformer_engine:\n  ", "").encode(),
        (TEXT + "    FakeQuant: {enabled: False}\nunused:\n  enabled: False\n").encode(),
        (TEXT.replace("main:", "main: &base") + "copy:\n  <<: *base\n  enabled: False\n").encode(),
    ],
)
def test_other_spellings_of_the_same_file(tmp_path, content):
    (tmp_path / "plain.yaml").write_text(TEXT)
    (tmp_path / "other.yaml").write_bytes(content)
    (plain,), (other,) = (precision.load(tmp_path / name, None).sections for name in ("plain.yaml", "other.yaml"))
    assert other.rules == plain.rules


@pytest.mark.parametrize(
    ("schedule", "steps"),
    [
        ({}, list(range(10))),
        ({"freq": 3, "start_step": 1, "end_step": 6}, [3, 6]),
        ({"start_step": 8, "end_step": -1}, [8, 9]),
        ({"start_end_list": [[1, 2], [7, 7]], "start_step": 5}, [1, 2, 7]),
    ],
)
def test_schedules_and_a_struct_that_overrides_them(tmp_path, schedule, steps):
    own = {"tensor": "weight", "stats": ["min"], "freq": 1, "start_end_list": [[4, 4]]}
    model = one_layer()
    feature = {"stats": ["max"], "tensors_struct": [{"tensor": "activation"}, own], **schedule}
    probe = attach(tmp_path, model, LogTensorStats=feature)
    figures = [step(probe, model, randn(2, 40), number=number) for number in range(10)]
    assert [number for number in range(10) if "activation_max" in figures[number]] == steps
    assert [number for number in range(10) if "weight_min" in figures[number]] == [4]


@pytest.mark.parametrize(
    ("recipe", "logged", "warnings"),
    [
        ("nvfp4", ["mxfp8_mse", "nvfp4_mse"], ["drops underflows%, mse, because the weight is NVFP4"]),
        ("mxfp8", ["underflows%", "mse", "mxfp8_mse"], ["skips the weight, which is not NVFP4"]),
        (None, ["mxfp8_mse"], ["drops underflows%, mse, because the weight is not quantised", "skips the weight"]),
    ],
)
def test_statistics_of_another_recipe_are_dropped_with_a_warning_unless_prefixed(
    tmp_path, caplog, recipe, logged, warnings
):
    model = one_layer()
    fp8, fp4 = ({"tensors": ["weight"], "stats": stats} for stats in (["underflows%", "mse", "mxfp8_mse"], ["mse"]))
    probe = attach(tmp_path, model, recipe, LogFp8TensorStats=fp8, LogNvfp4TensorStats=fp4)
    assert list(step(probe, model, randn(2, 40))) == [f"weight_{stat}" for stat in logged]
    assert all(part in message for part, message in zip(warnings, caplog.messages, strict=True))


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_shipped_example_runs_by_name_without_a_warning(tmp_path, caplog, example):
    recipe = re.search(r"Run with debug.recipe=(\w+)", example.read_text())
    model = tiny.transformer()
    probe = precision.load(example.stem, recipe and recipe[1]).attach(model, tmp_path / "log.jsonl", ALONE)
    (figures,) = tiny.train(model, probe, steps=[10], seeds=[0])
    assert bool(figures) == ("Log" in example.read_text().partition("\n")[2])
    assert all(torch.tensor(list(figures.values())).isfinite())
    assert not caplog.messages


def test_the_example_in_the_docs_fits_the_model(tmp_path, meta_model):
    page = (Path(__file__).resolve().parents[4] / "docs" / "precision.md").read_text()
    (tmp_path / "docs.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    rules = precision.load(tmp_path / "docs.yaml", None).rules_by_layer(meta_model)
    assert sum(layer.changes_numbers for layer in rules.values()) == 4


def test_a_missing_file_leads_to_the_examples():
    with pytest.raises(Refusal, match=r"Did you mean tensor_stats\?"):
        precision.load("tensor_stat", None)
