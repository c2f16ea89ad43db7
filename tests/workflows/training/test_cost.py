import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tests.workflows import rig, tiny
from workflows.core import gpus
from workflows.core.errors import Refusal
from workflows.memory import main
from workflows.models import source
from workflows.training import cost
from workflows.training.memory import estimate as memory_estimate
from workflows.training.tracking import read_metrics

SMALL = ("scale=mini", "device=cpu", "video.height=64", "video.width=96", "model.mini.blocks=2", "checkpoint.every=0")


@pytest.mark.parametrize("rank", [0, 1], ids=["every weight", "lora"])
def test_the_flop_counter_counts_what_torch_counts(rank, tmp_path):
    config = rig.configure(*SMALL, "video.height=256", "model.mini.blocks=4", f"model.lora_rank={rank}")
    loop = rig.Rig(config, source.architecture(config)).stage2(tmp_path)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counted:
        loop.method.critic_loss(loop.batches.at(1)[0]).total.sum().backward()
    assert loop.flop_counter.flops == pytest.approx(counted.get_total_flops(), rel=0.02)


@pytest.mark.parametrize(
    "keys", [("method.gan_weight=0.1",), ("method.teacher_guidance=2", "method.regression_steps=2")]
)
def test_the_estimate_is_what_a_run_logs(keys, tmp_path):
    config = rig.configure(
        *SMALL, "stage2.steps=6", "method.student_steps=1", "method.generator_update_interval=2", *keys
    )
    architecture = source.architecture(config)
    roles = rig.Rig(config, architecture, caption_tokens=512)
    roles.negative = roles.rows[0].condition
    rig.train(roles.stage2(tmp_path))
    logged = sum(row["speed/tflops"] * row["speed/seconds"] * 1e12 for row in read_metrics(tmp_path))
    assert logged == pytest.approx(cost.estimate(config, architecture, "stage2").flops)


@pytest.mark.parametrize(
    ("flops", "hours", "said"),
    [
        (5e8, 0.02, "0.5 GFLOP, or a minute or less"),
        (2.5e15, 0.5, "2.5 PFLOP, or 30 minutes"),
        (1e21, 12, "1 ZFLOP, or 12.0 hours"),
    ],
)
def test_work_and_time_are_said_in_fitting_units(flops, hours, said):
    speed = gpus.named("H100")._replace(flops=flops / (hours * 3600 * cost.ASSUMED_UTILISATION))
    assert said in cost.describe(rig.configure(*SMALL), "stage1", cost.Cost(flops, 0), speed)


def test_a_call_of_the_real_model_is_660_teraflop():
    config = rig.configure("scale=full")
    architecture = source.architecture(config)
    call = rig.FAMILY.flops(architecture, rig.FAMILY.shapes(architecture, config.video))
    assert sum(call) == pytest.approx(660e12, rel=0.01)


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA GB200", "GB200"),
        ("rtx4090", "RTX 4090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA L40", None),
    ],
)
def test_a_card_is_known_by_whole_words(card, name):
    speed = gpus.of_card(card)
    assert (speed.name if speed else None) == name


@pytest.mark.parametrize("typed", ["H1000", "0", "nan", ""])
def test_an_unknown_gpu_is_refused_with_the_known_ones(typed):
    with pytest.raises(Refusal, match="TFLOP/s, a size such as 48GB, or one of: A10"):
        gpus.named(typed)


def test_hours_follow_the_gpu_and_their_number(capsys, monkeypatch):
    # Tracing the memory takes seconds, and has its own tests.
    monkeypatch.setattr(memory_estimate, "_trace", lambda *_: memory_estimate.MemoryEstimate(0, 0, 0, 0))
    monkeypatch.setattr(memory_estimate, "_cache", {})

    def hours(*keys):
        assert main(["+recipe=kandinsky5", *SMALL, "stage2.global_batch=2", "--json", *keys]) == 0
        return json.loads(capsys.readouterr().out)["stage2"]["hours"]

    assert hours("cost.gpu=a100") == pytest.approx(4 * hours("cost.gpu=624", "distributed.nproc=2"))


def test_a_run_prints_its_work_and_logs_its_speed(tiny_base, tmp_path):
    out = tiny.finish("e2e", tiny_base, tmp_path, "cost.gpu=H100", "stage1.global_batch=3").out
    assert "Estimated work for stage2" in out and "on 1 x H100" in out
    first = read_metrics(tmp_path)[0]
    assert first["speed/tokens_per_second"] * first["speed/seconds"] == pytest.approx(3 * 2 * 2 * 3)


def test_an_average_kept_by_a_thread_is_the_same(tmp_path):
    config = rig.configure(*SMALL, "stage2.steps=4")
    averages = []
    for worker in (None, ThreadPoolExecutor(1)):
        loop = rig.Rig(config, source.architecture(config)).stage2(tmp_path / str(len(averages)))
        loop.train_states["student"].average.worker = worker
        rig.train(loop)
        averages.append(loop.train_states["student"].ema)
    assert averages[0] and all(torch.equal(value, averages[1][name]) for name, value in averages[0].items())
