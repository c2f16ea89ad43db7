import json
import socket
from importlib import import_module

import pytest
import torch

from tests.benchmarks import estimates, memory
from tests.workflows import rig
from workflows.memory import main
from workflows.models import source
from workflows.training.memory.estimate import advice, estimate
from workflows.training.memory.tracker import MemoryTracker

pytestmark = pytest.mark.slow

GIB = 2**30
HERE = ("scale=mini", "device=cpu", "video.height=96", "video.width=96", "video.num_frames=13")
ONE_UPDATE = ("stage1.steps=1", "stage2.steps=1", "method.generator_update_interval=1", "method.regression_steps=0")
PLAIN = ("stage1.position_aid=0", "method.gan_weight=0", "stage1.optimizer.name=adamw")
LIKE_NIGHTLY = ("model.dtype=bfloat16", "model.activation_checkpointing=true", "method.teacher_guidance=4.5")


def memory_of(stage, *overrides):
    config = rig.configure(*overrides)
    return estimate(config, source.architecture(config), stage)


def test_the_tracker_counts_a_storage_once_and_until_it_is_freed():
    with MemoryTracker() as tracker:
        tracker.phase = "only"
        whole = torch.zeros(1000)
        view = whole[:10]
        other = whole + 1
        del whole, other
        assert tracker.live == 4000
        del view
    assert (tracker.live, max(tracker.peaks.values())) == (0, 8000)


@pytest.mark.parametrize(("name", "count"), [("Lite", 2_007_702_848), ("Pro", 19_311_325_248)])
def test_published_architecture_is_the_real_one(name, count):
    config = rig.configure("scale=nightly", f"model.init_from=kandinskylab/Kandinsky-5.0-T2V-{name}-sft-5s-Diffusers")
    with torch.device("meta"):
        transformer = rig.FAMILY.new_transformer(source.architecture(config))
    assert sum(weight.numel() for weight in transformer.parameters()) == count


def test_splitting_the_sequence_splits_what_is_not_weights():
    # The real width, and so few blocks that one trace does.
    config = rig.configure("scale=nightly")
    architecture = {"transformer": source.architecture(config)["transformer"] | {"num_visual_blocks": 2}}
    whole = estimate(rig.configure("scale=nightly", "distributed.nproc=4"), architecture, "stage1")
    split_config = rig.configure("scale=nightly", "distributed.nproc=4", "distributed.sequence_parallel=4")
    split = estimate(split_config, architecture, "stage1")
    assert 0.25 < (split.peak - split.resident) / (whole.peak - whole.resident) < 0.6


@pytest.mark.parametrize(("rank", "least", "most"), [(0, 34, 56), (64, 9, 22)])
def test_real_stage2_fits(rank, least, most):
    """The lower bounds: four float32 copies and a teacher; a base and each block's saved input."""
    assert least * GIB < memory_of("stage2", "scale=nightly", f"model.lora_rank={rank}").peak <= most * GIB


@pytest.mark.parametrize(
    ("stage", "overrides"),
    [
        ("stage1", ()),
        ("stage2", (*LIKE_NIGHTLY, "model.mini.blocks=7")),
        ("stage2", ("model.lora_rank=8", "method.gan_weight=0.03", "stage2.global_batch=2", "model.mini.blocks=2")),
    ],
    ids=["stage1", "deep bfloat16", "lora gan accumulation"],
)
def test_within_15_percent_of_the_allocator(stage, overrides, tmp_path):
    config = rig.configure(*HERE, *ONE_UPDATE, *PLAIN, *overrides)
    architecture = source.architecture(config)
    measured = rig.peak_bytes(lambda: rig.train(getattr(rig.Rig(config, architecture, 512), stage)(tmp_path)))
    estimated = estimate(config, architecture, stage)
    assert estimated.peak == pytest.approx(measured, rel=0.15)
    saved = sum(path.stat().st_size for path in (tmp_path / stage).rglob("*.safetensors"))
    assert estimated.checkpoint == pytest.approx(saved, rel=0.15)


@pytest.mark.parametrize("key", ["model.base_dtype=float8", "distributed.nproc=2"])
def test_two_experts_over_a_smaller_base_are_near_the_allocator_and_fit_80_gb(key):
    config = rig.configure(*memory.HERE, "+recipe=wan_a14b", "model.lora_rank=16", "model.mini.blocks=6", key)
    architecture = source.architecture(config)
    measured = memory.measure(config, architecture, "stage2")
    assert estimate(config, architecture, "stage2").peak == pytest.approx(measured, rel=0.15)
    real = memory_of("stage2", "+recipe=wan_a14b", "scale=full", "model.lora_rank=64", key)
    assert estimates.smallest_card(real.peak) == "80 GB"


def test_extrapolation_equals_tracing_every_block(monkeypatch):
    deep = (*HERE, *PLAIN, "model.mini.blocks=7", "model.activation_checkpointing=true")
    extrapolated = memory_of("stage1", *deep)
    module = import_module("workflows.training.memory.estimate")
    monkeypatch.setattr(module, "DEPTHS", (2, 7))
    monkeypatch.setattr(module, "_cache", {})
    assert memory_of("stage1", *deep) == extrapolated


def test_sharding_offloading_and_the_average_leave_the_gpu():
    small = ("scale=mini", "model.mini.blocks=1", "method.regression_steps=0", "method.gan_weight=0")
    config = rig.configure(*small)
    weights = sum(weight.nbytes for weight in rig.random_transformer(source.architecture(config)).parameters())
    plain = memory_of("stage2", *small)
    assert plain.host == weights

    offloaded = memory_of("stage2", *small, "offload.components=[transformer]")
    assert (offloaded.host, offloaded.resident) == (2 * weights, plain.resident - weights)

    # Student and critic, a second moment for each, and the teacher: split over two ranks, and repeated twice.
    sharded = memory_of("stage2", *small, "distributed.nproc=4", "distributed.shard_size=2")
    assert plain.resident - sharded.resident == pytest.approx(5 * weights / 2, rel=0.001)
    assert sharded.checkpoint == plain.checkpoint


def test_advice_leaves_out_what_is_already_set():
    assert "1. offload.components=[all]\n  2. more GPUs" in advice(rig.configure("scale=nightly"))
    assert "2. model.base_dtype=float8\n  3. fewer" in advice(rig.configure("scale=nightly", "model.lora_rank=8"))


def test_command_needs_no_gpu_and_no_network(capsys, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("asked the network"))
    assert main(["+recipe=kandinsky5", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (printed["scale"], printed["stage2"]["peak"]) == ("nightly", memory_of("stage2", "scale=nightly").peak)
    assert main(["+recipe=kandinsky5", "video.height=500"]) == 2
    assert "multiples of 16" in capsys.readouterr().err


def test_the_5b_from_an_image_is_extrapolated_exactly(monkeypatch):
    from workflows.training.memory import estimate as module

    config = rig.configure("+recipe=wan_i2v", "scale=full")
    architecture = source.architecture(config)
    architecture = architecture | {"transformer": architecture["transformer"] | {"num_layers": 8}}
    extrapolated = module._trace(config, architecture, "stage1")
    monkeypatch.setattr(module, "DEPTHS_WITH_GIVEN_FRAMES", (4, 8))
    assert extrapolated.peak == pytest.approx(module._trace(config, architecture, "stage1").peak, rel=1e-3)
