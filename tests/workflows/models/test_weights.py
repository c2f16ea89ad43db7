import pytest
import torch

from tests.workflows import rig, tiny
from tests.workflows.rig import FAMILY
from workflows import models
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
        expected = ["transformer", "transformer_2"] if "a14b" in name else ["transformer"]
        assert denoising_components(models.outline(name)) == expected
