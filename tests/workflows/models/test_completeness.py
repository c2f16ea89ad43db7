"""A pipeline that would not load whole is refused before any work."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.workflows import tiny


def as_variant(file):
    file.rename(file.with_name(f"{file.stem}.bf16.safetensors"))


def without_a_tensor(file):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    del tensors[max(name for name in tensors if "norm" in name or "bias" in name)]
    save_file(tensors, file)


def with_other_names(file):
    save_file({f"other.{name}.x": tensor.clone() for name, tensor in load_file(file).items()}, file)


@pytest.mark.parametrize("component", ["transformer", "vae", "text_encoder_2"])
@pytest.mark.parametrize(
    ("spoil", "cause"), [(as_variant, "variant"), (without_a_tensor, "lacks"), (with_other_names, "other names")]
)
def test_a_component_that_is_not_whole_is_named(tiny_base, tmp_path, component, spoil, cause):
    pipeline = shutil.copytree(tiny_base, tmp_path / "pipeline")
    spoil(next((pipeline / component).glob("*.safetensors")))
    outcome = tiny.run("e2e", pipeline, tmp_path / "run")
    assert (outcome.status, outcome.root.exists()) == (2, False), outcome.err
    assert component in outcome.err and cause in outcome.err
