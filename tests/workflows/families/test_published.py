"""The published models, by their names and configs alone."""

import json
import re
import shutil
from dataclasses import replace

import huggingface_hub
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.workflows import rig, tiny
from workflows import models
from workflows.core.errors import Refusal
from workflows.debug import precision
from workflows.debug.precision.plan import EXAMPLES
from workflows.models import source, weights
from workflows.models.kandinsky5.outline import LITE, PRO
from workflows.tools.conformance import checks
from workflows.tools.conformance.tiny_pipeline import TinyPipeline, loading


@pytest.mark.parametrize(
    ("recipe", "name", "parameters", "tokens"),
    [
        ("wan", "2.1-T2V-1.3B", 1_418_996_800, 32_760),
        ("wan", "2.1-T2V-14B", 14_288_491_584, 32_760),
        ("wan", "2.2-TI2V-5B", 4_999_787_712, 27_280),
        ("wan_i2v", "2.1-I2V-14B-480P", 16_394_878_784, 32_760),
        ("wan_a14b", "2.2-T2V-A14B", 14_288_491_584, 32_760),  # Of each expert.
        ("wan_a14b_i2v", "2.2-I2V-A14B", 14_288_901_184, 32_760),
    ],
)
def test_sizes(recipe, name, parameters, tokens):
    config = rig.configure(f"+recipe={recipe}", "scale=full", f"model.init_from=Wan-AI/Wan{name}-Diffusers")
    family, architecture = models.family(recipe), source.architecture(config)
    with torch.device("meta"):
        assert sum(each.numel() for each in family.new_transformer(architecture).parameters()) == parameters
    assert family.shapes(architecture, config.video).tokens == tokens


@pytest.mark.parametrize("name", ["wan", "wan_i2v", "wan_i2v 14B"])
def test_the_count_of_work_is_near_torchs(tiny_pipeline_of, name):
    tiny_pipeline = tiny_pipeline_of(name)
    condition, denoiser = tiny_pipeline.conditions()[0], tiny_pipeline.denoiser(tiny_pipeline.transformer())
    with FlopCounterMode(display=False) as counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        denoiser(tiny_pipeline.noise(1), torch.ones(1), [condition])
    shapes = replace(tiny_pipeline.shapes, condition={key: x.shape for key, x in condition.items()})
    assert sum(tiny_pipeline.family.flops(tiny_pipeline.architecture, shapes)) == pytest.approx(
        counter.get_total_flops(), 0.03
    )


def test_a_frozen_wan_has_the_stock_loaders_types(tiny_pipeline_of):
    tiny_pipeline = tiny_pipeline_of("wan")
    both = tiny_pipeline.transformer(torch.bfloat16), rig.load_transformer(tiny_pipeline.folder, torch.bfloat16)
    ours, theirs = ({name: x.dtype for name, x in each.named_parameters()} for each in both)
    assert ours == theirs and ours["scale_shift_table"] == torch.float32


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (["+recipe=wan", "model.init_from=Wan-AI/Wan2.2-T2V-A14B-Diffusers"], "two-expert"),
        (["+recipe=wan_i2v", "model.init_from=Wan-AI/Wan2.2-I2V-A14B-Diffusers@main"], "two-expert"),
        (["model.init_from=kandinskylab/Kandinsky-5.0-T2V-Lite-sft-10s-Diffusers"], "NABLA"),
        (["+recipe=kandinsky5_i2v", "video.num_frames=13"], "at least 17 frames"),
        (["+recipe=wan", "video.width=40"], "Wan takes multiples of 16"),
        (["+recipe=wan", "video.num_frames=8"], "4k + 1 frames"),
        (["+recipe=wan_i2v", "data.buckets=[48x32x1]"], "The bucket of stills"),
        (["+recipe=wan_i2v", "stage1.rival_clips=2"], "an image leaves only one"),
    ],
)
def test_what_cannot_work_is_refused_before_the_hub_is_asked(keys, said, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *given, **_: asked.append(given))
    outcome = tiny.run("e2e", "null", tmp_path / "run", *keys)
    assert (outcome.status, asked, (tmp_path / "run").exists()) == (2, [], False) and said in outcome.err, outcome.err


def test_a_folder_is_refused_by_what_its_configs_say(tiny_pipeline_of, tmp_path):
    folder = shutil.copytree(tiny_pipeline_of("wan").folder, tmp_path / "pipeline")
    assert "needs a WanImageToVideoPipeline" in tiny.run("e2e", folder, tmp_path / "run", "+recipe=wan_i2v").err
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"boundary_ratio": 0.875}))
    assert "two-expert" in tiny.run("e2e", folder, tmp_path / "run", "+recipe=wan").err
    wide = tiny.run("e2e", tiny_pipeline_of("wan 5B").folder, tmp_path / "run", "+recipe=wan")
    assert wide.status == 2 and "video.width=48: this Wan model takes multiples of 32" in wide.err
    shutil.rmtree(shutil.copytree(tiny_pipeline_of("wan_i2v 14B").folder, tmp_path / "14B") / "image_processor")
    assert "lacks image_processor" in tiny.run("e2e", tmp_path / "14B", tmp_path / "run", "+recipe=wan_i2v").err


@pytest.mark.parametrize(
    ("config", "name", "is_taken"), [(PRO, "Pro-sft-5s", True), (PRO, "Pro-sft-10s", False), (LITE, "mine", False)]
)
def test_only_a_five_second_pro_may_ask_for_nabla(config, name, is_taken, caplog):
    sparse = {
        "model_index": {"_class_name": "Kandinsky5T2VPipeline"},
        "transformer": config | {"attention_type": "nabla"},
    }
    if is_taken:
        rig.FAMILY.check_architecture(sparse, name)
        assert "runs dense" in caplog.text
    else:
        with pytest.raises(Refusal, match="NABLA"):
            rig.FAMILY.check_architecture(sparse, name)


def test_a_model_that_asks_for_nabla_is_sampled_and_exported_dense(tiny_pipeline_of, tmp_path):
    dense = tiny_pipeline_of("kandinsky5_i2v")
    (sparse := TinyPipeline(dense.config, tmp_path)).folder = shutil.copytree(dense.folder, tmp_path / "pipeline")
    sparse.architecture, file = dense.architecture, sparse.folder / "transformer/config.json"
    file.write_text(json.dumps(config := json.loads(file.read_text()) | {"attention_type": "nabla"}))
    checks.training_feeds_what_sampling_does(sparse, torch.float32)
    assert weights.empty(sparse.family, sparse.folder, torch.float32).config.attention_type == "regular"
    assert 'attention_type="regular"' in sparse.family.handover({"transformer": config}, loading()).setup


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_precision_example_finds_its_layers_in_wan(tiny_pipeline_of, example):
    recipe = re.search(r"Run with debug.recipe=(\w+)", example.read_text())
    plan = precision.load(example.stem, recipe and recipe[1])
    found = plan.rules_by_layer(tiny_pipeline_of("wan_i2v 14B").transformer())
    assert any(found["blocks.0.ffn.net.2"] is section.rules for section in plan.sections)
