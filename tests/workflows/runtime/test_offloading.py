"""Offloading to a CPU from a CPU cannot fail, so these go to disk, where a released weight becomes NaN."""

import gc
import logging
import shutil
from contextlib import contextmanager

import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn
from transformers import SiglipVisionConfig, SiglipVisionModel

from tests.workflows import rig, tiny
from workflows.core.config.schema import MiniSize, OffloadConfig
from workflows.core.errors import Refusal, RunError
from workflows.core.geometry import Geometry
from workflows.models.protocol import Loading
from workflows.runtime import offloading

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
LEVELS = ["block", "leaf"]


@pytest.fixture(autouse=True)
def released_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def placer(scratch, level, components=("all",), exclude=(), group=1):
    return offloading.placer(OffloadConfig(list(components), list(exclude), level, group, "disk"), CPU, scratch)


def released(module):
    return all(weight.isnan().all() for weight in module.parameters())


def siglip():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return SiglipVisionModel(SiglipVisionConfig(**sizes, image_size=8, patch_size=4)).eval().requires_grad_(False)


def pooled(model):
    return model(torch.linspace(-1, 1, 192).view(1, 3, 8, 8)).pooler_output


@contextmanager
def warnings_of(caplog):
    offloading.log.addHandler(caplog.handler)
    try:
        with caplog.at_level(logging.WARNING, offloading.log.name):
            yield
    finally:
        offloading.log.removeHandler(caplog.handler)


@pytest.fixture(scope="module")
def pipeline(tiny_base, tmp_path_factory):
    folder = shutil.copytree(tiny_base, tmp_path_factory.mktemp("random") / "pipeline")
    rig.random_transformer(rig.FAMILY.mini_architecture(MiniSize(64, 64, 3))).save_pretrained(folder / "transformer")
    return folder


def everything(folder, place):
    """The output of each component, twice over, and whether the component was released afterwards."""
    placed, family = {}, rig.FAMILY
    loading = Loading(CPU, torch.float32, torch.float32, False, lambda n, m: (placed.update({n: m}), place(n, m)))
    torch.manual_seed(0)
    with family.text_encoder(folder, loading) as encode:
        texts = [encode("a red kite"), encode("")]
    with family.video_encoder(folder, loading) as encode:
        encoded = [encode(torch.rand(3, 5, 16, 16)) for _ in range(2)]
    with family.sampler(folder, loading, None) as sample:
        latents = sample(*texts, Geometry(32, 32, 5, 8), 2, 3.0, lambda _: None)
    with family.video_decoder(folder, loading) as decode:
        videos = [decode(latents) for _ in range(2)]
    return [*texts, *encoded, latents, *videos], {name for name, module in placed.items() if released(module)}


@pytest.mark.parametrize(("level", "group"), [("block", 2), ("leaf", 1)])
def test_every_component_gives_its_plain_output(pipeline, level, group, tmp_path):
    plain, _ = everything(pipeline, lambda *_: None)
    offloaded, gone = everything(pipeline, placer(tmp_path, level, group=group))
    assert gone == {"transformer", "vae", "text_encoder", "text_encoder_2"}
    torch.testing.assert_close(offloaded, plain, atol=1e-5, rtol=1e-5)
    gc.collect()
    assert not list(tmp_path.iterdir())


def test_block_level_holds_one_layer_of_a_text_encoder_at_a_time(pipeline, tmp_path):
    place, seen = placer(tmp_path, "block"), []

    def watch(name, module):
        place(name, module)
        if name == "text_encoder":
            first, second = module.model.language_model.layers
            first.mlp.register_forward_hook(lambda *_: seen.append((released(first), released(second))))

    with rig.FAMILY.text_encoder(pipeline, Loading(CPU, torch.float32, torch.float32, False, watch)) as encode:
        encode("a red kite")
    assert seen == [(False, True)]


def test_only_the_components_asked_for(tmp_path):
    modules = {name: nn.Linear(2, 2).requires_grad_(False) for name in ("vae", "transformer", "text_encoder")}
    for name, module in modules.items():
        placer(tmp_path, "leaf", components=["vae", "transformer"], exclude=["transformer"])(name, module)
    assert [released(module) for module in modules.values()] == [True, False, False]


def test_siglip_fails_at_leaf_level_unless_excluded(tmp_path, caplog):
    control, excluded, other = siglip(), siglip(), nn.Linear(2, 2).requires_grad_(False)
    apply_group_offloading(control, CPU, offload_type="leaf_level", offload_to_disk_path=str(tmp_path / "control"))
    assert pooled(control).isnan().all()

    place = placer(tmp_path, "leaf", exclude=["text_encoder_2"])
    with warnings_of(caplog):
        place("text_encoder_2", excluded)
        place("vae", other)
    torch.testing.assert_close(pooled(excluded), pooled(siglip()))
    assert released(other) and not caplog.records


def test_siglip_is_recognised_and_works_at_block_level(tmp_path, caplog):
    at_leaf, at_block = siglip(), siglip()
    with warnings_of(caplog):
        placer(tmp_path, "leaf")("encoder", at_leaf)
    assert "encoder cannot be offloaded at leaf level" in caplog.text
    assert "head.attention is a MultiheadAttention" in caplog.text and "offload.level=block" in caplog.text
    placer(tmp_path, "block")("encoder", at_block)
    assert released(at_block)
    torch.testing.assert_close([pooled(at_leaf), pooled(at_block)], [pooled(siglip())] * 2)


@pytest.mark.parametrize("level", LEVELS)
def test_two_loads_of_one_component_keep_their_own_tied_weights(level, tmp_path):
    x, twins = torch.ones(4), [nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2)]
    for model in twins:
        model[1].weight = model[0].weight
    expected = [model.requires_grad_(False)(x) for model in twins]
    for model in twins:
        model.blocks = nn.Sequential(*model)
        del model[:2]
        placer(tmp_path, level)("transformer", model)
    torch.testing.assert_close([model(x) for model in twins], expected)


def test_no_gradient_meets_an_offloaded_model(tmp_path):
    layer = nn.Linear(2, 2)
    with pytest.raises(RunError, match="Only a frozen model"):
        placer(tmp_path, "leaf")("transformer", layer)
    placer(tmp_path, "leaf")("transformer", layer.requires_grad_(False))
    with pytest.raises(RunError, match="No gradient can pass"):
        layer(torch.ones(2, requires_grad=True))


def test_unknown_component_is_refused(tiny_base, tmp_path):
    outcome = tiny.run("e2e", tiny_base, tmp_path / "run", "offload.exclude_modules=[text_encodr]")
    assert outcome.status == 2
    assert "Did you mean text_encoder?" in outcome.err


def test_several_ranks_are_explained_or_refused():
    keys = ("scale=nightly", "device=cuda", "distributed.nproc=2", "offload.components=[all]")
    assert (
        "each of the 2 ranks keeps a whole one"
        in offloading.check(rig.configure(*keys), rig.FAMILY.components, distilling=True)[0]
    )
    with pytest.raises(Refusal, match=r"offload\.to=cpu"):
        offloading.check(rig.configure(*keys, "offload.to=disk"), rig.FAMILY.components, distilling=True)


def test_the_stages_train_the_same_student(tiny_base, finished_run, tmp_path, monkeypatch):
    offloaded, apply = [], offloading._offload
    monkeypatch.setattr(offloading, "_offload", lambda name, *rest: (offloaded.append(name), apply(name, *rest)))
    tiny.finish("e2e", tiny_base, tmp_path / "run", "offload.components=[all]", "offload.to=disk")
    assert offloaded.count("transformer") == 2  # The teacher, and the exported student.
    assert tiny.largest_difference(tiny.weights(tmp_path / "run"), tiny.weights(finished_run)) < 1e-3
    assert not list((tmp_path / "run/offload").iterdir())


def test_a_lora_teacher_stays_with_the_base_that_it_shares(tmp_path):
    config = rig.configure(
        *("scale=mini", "device=cpu", "model.lora_rank=2", "offload.components=[all]", "offload.to=disk")
    )
    assert "shares the student's frozen weights" in offloading.check(config, rig.FAMILY.components, distilling=True)[0]
    roles = rig.Rig(config, rig.FAMILY.mini_architecture(MiniSize(64, 64, 1)), scratch=tmp_path)
    roles.stage2(tmp_path)
    assert all(weight.isfinite().all() for weight in roles.student.transformer.parameters())
