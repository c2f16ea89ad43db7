import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.workflows import rig, tiny
from tests.workflows.rig import FAMILY
from workflows import models
from workflows.core.errors import RunError
from workflows.models import weights
from workflows.models.protocol import denoising_components

FILE = "transformer/diffusion_pytorch_model.safetensors"


def loaded(pipeline, dtype=torch.float32):
    transformer = weights.empty(FAMILY, pipeline, dtype)
    weights.SafetensorsWeights(pipeline).fill(transformer, torch.device("cpu"))
    return transformer


def tensors_of(transformer):
    return {**transformer.state_dict(), **dict(transformer.named_buffers())}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loading_gives_what_diffusers_loads(tiny_base, dtype):
    ours = tensors_of(loaded(tiny_base, dtype))
    theirs = tensors_of(rig.load_transformer(tiny_base, dtype))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_writing_gives_the_bytes_that_diffusers_writes(tiny_base, tmp_path):
    theirs = rig.load_transformer(tiny_base, torch.float32)
    theirs.register_to_config(_name_or_path="")
    theirs.save_pretrained(tmp_path / "theirs/transformer")
    weights.write(
        tmp_path / "ours", weights.empty(FAMILY, tiny_base, torch.float32), weights.SafetensorsWeights(tiny_base).get
    )
    assert tiny.snapshot(tmp_path / "ours") == tiny.snapshot(tmp_path / "theirs")


def test_a_large_model_is_split_into_files_that_diffusers_loads(tiny_base, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "FILE_BYTES", 300_000)
    weights.write(tmp_path, weights.empty(FAMILY, tiny_base, torch.float32), weights.SafetensorsWeights(tiny_base).get)
    assert len(list(tmp_path.glob("transformer/*.safetensors"))) > 2
    for again in (rig.load_transformer(tmp_path, torch.float32), loaded(tmp_path)):
        assert tiny.largest_difference(again.state_dict(), tiny.weights(tiny_base, "")) == 0


def test_a_family_names_its_denoising_components():
    for name in models.FAMILIES:
        assert denoising_components(models.outline(name)) == ["transformer"]
    two_experts = SimpleNamespace(components={**FAMILY.components, "transformer_2": "transformer"})
    assert denoising_components(two_experts) == ["transformer", "transformer_2"]


def test_another_denoising_component_is_written_and_read_in_its_own_folder(tiny_base, tmp_path):
    original = weights.SafetensorsWeights(tiny_base)
    weights.write(tmp_path, weights.empty(FAMILY, tiny_base, torch.float32), original.get, "transformer_2")
    assert [path.name for path in tmp_path.iterdir()] == ["transformer_2"]
    second = weights.empty(FAMILY, tmp_path, torch.float32, "transformer_2")
    weights.SafetensorsWeights(tmp_path, "transformer_2").fill(second, torch.device("cpu"))
    assert tiny.largest_difference(second.state_dict(), dict(original)) == 0


@pytest.mark.parametrize("fault", ["missing", "mismatched", "unexpected"])
def test_weights_that_do_not_fit_are_named(tiny_base, tmp_path, fault):
    shutil.copytree(tiny_base / "transformer", tmp_path / "transformer")
    tensors, name = load_file(tiny_base / FILE), "out_layer.out_layer.bias"
    changed = {
        "missing": {},
        "mismatched": {name: torch.zeros(1)},
        "unexpected": {name: tensors[name], "more": torch.zeros(1)},
    }
    save_file({key: x for key, x in tensors.items() if key != name} | changed[fault], tmp_path / FILE)
    with pytest.raises(RunError, match=f"{fault} keys"):
        loaded(tmp_path)
