"""Our families conform, one from outside can, and each check fails on the fault that it is for."""

import sys

import pytest
import torch

from tests.workflows import rig, tiny
from workflows import conformance, models
from workflows.core import plugins
from workflows.core.errors import Refusal
from workflows.models import experts
from workflows.models.kandinsky5.i2v import family as kandinsky_i2v
from workflows.models.wan import attention
from workflows.models.wan import family as wan
from workflows.models.wan.denoiser import WanDenoiser
from workflows.tools.conformance import checks

NAMES = ["wan", "wan 5B", "wan_i2v", "wan_i2v 5B", "wan_i2v 14B", "kandinsky5_i2v", "wan_a14b", "wan_a14b_i2v"]


@pytest.mark.parametrize("name", NAMES)
def test_it_conforms(tiny_pipeline_of, name):
    """Among the checks: training feeds the transformer exactly what the stock pipeline does."""
    for check in checks.CHECKS.values():
        if not (name.endswith("5B") and check is checks.latents_decode_to_their_clip):  # That form's VAE is random.
            assert check(tiny_pipeline_of(name)) is None


def rounded_timestep(patch):
    real = WanDenoiser.run
    patch.setattr(WanDenoiser, "run", lambda self, **x: real(self, **x | {"timestep": x["timestep"].bfloat16()}))


def padding_counted_once(patch):
    patch.setattr(attention, "_attend", lambda q, k, v, bias=None, real=attention._attend: real(q, k, v))


def unscaled_latents(patch):
    patch.setattr(wan.parts, "unscaled", lambda latents, _: latents)


def image_left_out(patch):
    patch.setattr(kandinsky_i2v, "from_first_frame", lambda predict, noisy, *_: predict(noisy))


def names_of_diffusers(patch):
    patch.setattr(wan, "OWN_NAMES", {})


def experts_swapped(patch):
    patch.setattr(experts, "is_high", lambda sigma, boundary: bool(sigma[0] < boundary))


def feeds(tiny_pipeline):
    checks.training_feeds_what_sampling_does(tiny_pipeline, torch.float32)


@pytest.mark.parametrize(
    ("name", "fault", "check", "said"),
    [
        ("wan", rounded_timestep, feeds, "timestep"),
        ("wan", padding_counted_once, feeds, "the velocity differs"),
        ("wan", unscaled_latents, checks.latents_decode_to_their_clip, "mean colour"),
        ("wan", names_of_diffusers, checks.adapters_train_and_load, "does not load"),
        ("wan_a14b", experts_swapped, feeds, "the velocity differs"),
        ("kandinsky5_i2v", image_left_out, feeds, "hidden_states"),
        ("kandinsky5_i2v", image_left_out, checks.samples_are_independent, "the given frame"),
    ],
)
def test_a_fault_is_named(tiny_pipeline_of, monkeypatch, name, fault, check, said):
    tiny_pipeline = tiny_pipeline_of(name)
    assert tiny_pipeline.folder.exists()
    fault(monkeypatch)
    with pytest.raises((checks.Breach, Refusal), match=said):
        check(tiny_pipeline)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a distribution with these entry points where Python finds it."""

    def write(*entries):
        (record := tmp_path / "outside-1.0.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: outside\nVersion: 1.0\n")
        (record / "entry_points.txt").write_text("\n".join(["[distillgate.families]", *entries]))
        monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
        plugins.installed.cache_clear()

    yield write
    plugins.installed.cache_clear()


def test_a_family_from_an_entry_point_brings_its_recipe_and_runs_the_test(install, capsys):
    install("sketch = tests.workflows.sketch")
    status = conformance.main(["+recipe=sketch", "model.mini.width=16", "video.num_frames=7"])
    said = capsys.readouterr().out
    assert (status, said.count("ok  "), said.splitlines()[-1]) == (0, 7, "sketch: it conforms."), said


def test_a_broken_or_twice_named_family_stops_only_its_own_runs(install):
    install("broken = no_such_package.family", "wan = tests.workflows.sketch")
    assert models.outline(rig.configure().model.family).text_limit == 512
    with pytest.raises(Refusal, match="broken does not load from no_such_package"):
        models.outline("broken")
    with pytest.raises(Refusal, match=r"Both workflows\.models\.wan and tests\.workflows\.sketch"):
        models.outline("wan")
    assert "Did you mean broken" in tiny.run("e2e", "null", "unused", "model.family=brokn").err
