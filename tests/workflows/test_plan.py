"""`plan`, and the estimates of what runs besides training."""

import json
import shlex

import distillgate
import pytest
import torch
from diffusers import AutoencoderKLHunyuanVideo, AutoencoderKLWan
from torch.utils.flop_counter import FlopCounterMode

from tests.workflows import rig, tiny
from workflows import models
from workflows.core import gpus
from workflows.core.errors import Refusal
from workflows.driver.preflight import hardware, machine
from workflows.evaluation import workload
from workflows.models import source
from workflows.runtime.attention.external import through_diffusers
from workflows.stages.plan import Plan
from workflows.training.memory.tracker import MemoryTracker
from workflows.training.night import SAMPLING_BYTES, Night

GIB = 2**30
WAN_2_2 = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
VAES = {
    "wan": (AutoencoderKLWan, {}),
    "wan_i2v": (AutoencoderKLWan, WAN_2_2 | {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}),
    "kandinsky5": (AutoencoderKLHunyuanVideo, {}),
}
I2V_14B = "model.init_from=Wan-AI/Wan2.1-I2V-14B-720P-Diffusers"


def night_of(*keys):
    config = rig.configure("scale=full", *keys)
    return Night(config, source.architecture(config))


@pytest.mark.parametrize(
    ("typed", "gibibytes"),
    [("H100", 79.1), ("24GB", 23.5), ("A100-40GB", 39.4), ("a100 80gb", 79.1), ("L4", 22), ("141GB", 139.7)],
)
def test_a_cards_memory(typed, gibibytes):
    assert gpus.memory_of(typed) == pytest.approx(gibibytes * GIB)


@pytest.mark.parametrize(("typed", "card", "gibibytes"), [("96GB", "H100", 88.8), ("16gb", "RTX 4090", 14.8)])
def test_any_size_is_a_card(typed, card, gibibytes):
    assert (gpus.named(typed).name, gpus.memory_of(typed)) == (card, pytest.approx(gibibytes * GIB))


@pytest.mark.parametrize("typed", ["500", "0GB", "V100"])
def test_a_card_of_unknown_memory_is_refused(typed):
    with pytest.raises(Refusal, match=f"cost.gpu={typed}"):
        gpus.memory_of(typed)


def test_a_published_model_brings_its_video_unless_one_is_given():
    keys = ("+recipe=wan_i2v", I2V_14B)
    assert str(rig.configure(*keys, "scale=full").video).startswith("81 frames of 1280x720")
    assert str(rig.configure(*keys, "scale=full", "video.num_frames=49").video).startswith("49 frames of 1280x720")
    assert rig.configure(*keys, "scale=mini").video == rig.configure("+recipe=wan_i2v", "scale=mini").video


@pytest.mark.parametrize("recipe", VAES)
def test_the_vaes_figures_are_those_of_diffusers_class(recipe):
    night = night_of(f"+recipe={recipe}", "video.height=256", "video.width=256", "video.num_frames=33")
    frames, rows, columns, channels = models.outline(recipe).shapes(night.architecture, night.config.video).latent
    kind, config = VAES[recipe]
    with torch.no_grad(), torch.device("meta"):
        vae, tracker = kind(**config), MemoryTracker()
        tracker.charge(vae.parameters(), 0)
        tracker.phase = "decoding"
        with FlopCounterMode(display=False) as counter, tracker:
            vae.decode(torch.empty(1, channels, frames, rows, columns))
    assert night.frozen.vae_weights == sum(weight.numel() for weight in vae.parameters())
    assert night.frozen.decoding_values * 4 * 256**2 == pytest.approx(max(tracker.peaks.values()), rel=0.03)
    assert night.frozen.decoding_flops * 33 * 256**2 == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize("recipe", VAES)
def test_a_call_with_no_gradient_stays_under_its_bound(recipe):
    night = night_of(f"+recipe={recipe}")
    family = models.family(recipe)
    shapes = family.shapes(night.architecture, night.config.video)
    small = night.architecture["transformer"] | (
        {"num_visual_blocks": 2} if recipe == "kandinsky5" else {"num_layers": 2}
    )
    with torch.no_grad(), torch._subclasses.FakeTensorMode(), MemoryTracker() as tracker:
        transformer = family.new_transformer(night.architecture | {"transformer": small})
        tracker.charge([*transformer.parameters(), *transformer.buffers()], 0)
        tracker.phase = "call"
        denoiser = family.denoiser(transformer, through_diffusers("native"), torch.bfloat16)
        condition = {name: torch.empty(shape) for name, shape in shapes.condition.items()}
        denoiser(torch.empty(1, *shapes.latent), torch.ones(1), [condition])
    bound = SAMPLING_BYTES * shapes.tokens * shapes.width
    assert bound / 4 < max(tracker.peaks.values()) < bound


@pytest.mark.parametrize(
    ("gibibytes", "fixed", "tiles"), [(79.1, (), False), (23.5, (), True), (23.5, ("model.vae_tiling",), False)]
)
def test_the_5bs_vae_is_tiled_where_that_makes_it_fit(gibibytes, fixed, tiles, monkeypatch):
    monkeypatch.setattr(hardware, "gpus", lambda: [hardware.Gpu("card", int(gibibytes * GIB), GIB)])
    night = night_of("+recipe=wan_i2v", "device=cuda")
    plan = Plan(night.config, ["generate"], False, architecture=night.architecture)
    machine.make_room(plan, fixed)
    assert plan.config.model.vae_tiling == tiles == any("model.vae_tiling=true" in note for note in plan.notes)


def test_more_ranks_shorten_validation_and_the_evaluation():
    hours = {}
    for ranks in (1, 4):
        night = night_of(f"distributed.nproc={ranks}")
        hours[ranks] = night.hours(gpus.named("H100"), ["stage2"], workload.estimate(night.config, [0] * 16), 0)
    assert hours[1]["evaluation"] == pytest.approx(4 * hours[4]["evaluation"]) and hours[1]["evaluation"] > 2
    assert 3.5 < hours[1]["validation"] / hours[4]["validation"] < 4


@pytest.mark.slow
def test_a_job_that_does_not_fit_gets_a_command_that_does(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    outcome = tiny.call("plan", ["+recipe=wan", "stage1.steps=0", "cost.gpu=24GB"])
    assert outcome.status == 1 and "It does not fit: stage2 takes" in outcome.out and "Download: at most" in outcome.out
    (command,) = tiny.printed_commands(outcome.out)
    assert "model.lora_rank=64" in command and "float8" not in command
    assert tiny.paste(f"{command} --cfg job").status == 0
    again = tiny.call("plan", [*shlex.split(command)[3:], "--json"])
    assert again.status == 0 and json.loads(again.out)["hours"].keys() == {
        "stage2",
        "encoding",
        "validation",
        "evaluation",
    }

    planned = distillgate.plan("wan", {"stage1.steps": 0, "cost.gpu": "H100"})
    assert (planned.fits, planned.changes) == (True, {}) and 25 * GIB < planned.download < 30 * GIB


@pytest.mark.slow
def test_where_nothing_fits_it_says_so():
    keys = [
        "+recipe=wan_a14b",
        "stage1.steps=0",
        "model.lora_rank=64",
        "model.base_dtype=float8",
        "distributed.nproc=8",
    ]
    keys += ["distributed.sequence_parallel=8", "video.height=1440", "video.width=2560", "cost.gpu=24GB"]
    outcome = tiny.call("plan", keys)
    assert outcome.status == 1 and "Nothing fits" in outcome.out and not tiny.printed_commands(outcome.out)


def test_a_root_keeps_its_own_video(finished_run):
    outcome = tiny.call("plan", [f"root={finished_run}", "device=auto"])
    assert outcome.status == 0 and "5 frames of 48x32" in outcome.out, outcome.err
