"""What only a GPU can show. `make test-cuda` runs these."""

import gc
import json
import subprocess

import pytest
import torch
from diffusers import AutoencoderKLWan

from tests.workflows import rig, tiny
from workflows import benchmark, models
from workflows.core.config.schema import MiniSize
from workflows.driver.preflight import hardware
from workflows.methods.protocol import RoleSpec
from workflows.models import experts, source
from workflows.training import compiling
from workflows.training.memory.estimate import estimate

pytestmark = pytest.mark.cuda

GIB = 2**30
ONE_STEP = ("scale=nightly", "device=cuda", "stage1.steps=1", "stage2.steps=1")
SMALL = ("video.height=128", "video.width=128", "video.num_frames=9", "attention.backend=TORCH_SDPA")
ARCHITECTURE = rig.FAMILY.mini_architecture(MiniSize(128, 256, 2))


@pytest.fixture(autouse=True)
def empty_gpu():
    gc.collect()
    torch.cuda.empty_cache()


def student_gradient(folder, *overrides):
    loop = rig.Rig(rig.configure(*ONE_STEP, *SMALL, *overrides), ARCHITECTURE).stage2(folder)
    loop.method.student_loss(loop.batches.at(1)[0]).total.sum().backward()
    return torch.cat([weight.grad.flatten().cpu() for weight in loop.train_states["student"].weights.values()])


def test_the_cards_are_described():
    cards = hardware.gpus()
    assert [card.name for card in cards] == [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    free, _ = torch.cuda.mem_get_info(0)
    assert hardware.gpus()[0].free == pytest.approx(free, abs=GIB)


@pytest.mark.parametrize(
    ("overrides", "least"),
    [(("model.dtype=float32",), 0.999), ((), 0.98), (("model.compile=true",), 0.98)],
    ids=["float32", "bfloat16", "compiled"],
)
def test_the_gradient_is_the_cpus(overrides, least, tmp_path):
    exact = student_gradient(tmp_path, "device=cpu", "model.dtype=float32")
    assert torch.cosine_similarity(student_gradient(tmp_path, *overrides), exact, dim=0) > least


@pytest.mark.parametrize(
    "overrides",
    [(), ("model.lora_rank=4",), ("offload.components=[all]",), ("offload.components=[all]", "offload.level=leaf")],
    ids=["plain", "lora", "block offloading", "leaf offloading"],
)
def test_the_nightly_recipe_runs(tiny_base, overrides, tmp_path):
    outcome = tiny.finish("e2e", tiny_base, tmp_path / "run", "scale=nightly", "device=cuda", *overrides)
    assert "on one GPU" in outcome.out
    assert outcome.summary["stage2"]["student_updates"] == 2
    assert tiny.largest_difference(tiny.weights(outcome.root), tiny.weights(outcome.root, "teacher")) > 0


@pytest.mark.parametrize("recipe", ["kandinsky5", "wan"])
def test_compiled_blocks_take_any_caption_in_four_graphs(recipe, tmp_path):
    torch.compiler.reset()
    compiling.compiler_of.cache_clear()
    keys = (f"+recipe={recipe}", "model.init_from=null", "model.mini.blocks=2", "model.compile=true", "stage2.steps=12")
    config = rig.configure(*ONE_STEP, *SMALL, *keys)
    made = rig.Rig(config, source.architecture(config), caption_tokens=range(5, 17))
    rig.train(made.stage2(tmp_path))
    blocks = {type(block).__name__ for block in made.cast.family.blocks(made.student.transformer)}
    assert all(2 <= compiling.compiler_of(name).graphs <= 4 for name in blocks)


def test_two_experts_train_over_float8_validate_and_take_turns(tmp_path, monkeypatch):
    monkeypatch.setattr(experts, "two_fit", lambda *_: False)
    keys = ("+recipe=wan_a14b", "device=cuda", "model.dtype=bfloat16", "model.mini.width=64", "model.mini.blocks=2")
    keys += ("model.lora_rank=4", "model.base_dtype=float8", "stage2.steps=6", "method.generator_update_interval=1")
    keys += ("stage2.student.lr=1e-3", "validation.every=3", "evaluation.enabled=true", "evaluation.gate=false")
    outcome = tiny.run("e2e", "null", tmp_path / "run", *keys)
    assert outcome.status < 2 and outcome.summary["evaluation"], outcome.err
    assert "waits on the host" in outcome.out and "Validation at step 3" in outcome.out


def test_decoding_takes_what_was_estimated():
    config = rig.configure("+recipe=wan", "scale=full", "video.height=256", "video.width=256", "video.num_frames=17")
    frozen = models.outline("wan").frozen(source.architecture(config))
    vae = AutoencoderKLWan().cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.no_grad():
        vae.decode(torch.randn(1, 16, 5, 32, 32, device="cuda"))
    # cuDNN's workspace comes on top.
    assert 0.9 < (torch.cuda.max_memory_allocated() - before) / (frozen.decoding_values * 4 * 256**2) < 1.5


def test_two_gpus_generate_the_videos_of_one(finished_run, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    keys = [
        f"generation.pipeline={finished_run}",
        "device=cuda",
        "deterministic=true",
        "generation.prompt=a",
        "generation.seeds=3",
    ]
    for ranks in (1, 2):
        outcome = tiny.call(
            "generate", [*keys, f"generation.output_dir={tmp_path / str(ranks)}", f"distributed.nproc={ranks}"]
        )
        assert outcome.status == 0, outcome.err
    assert tiny.snapshot(tmp_path / "1") == tiny.snapshot(tmp_path / "2")


def test_the_average_stays_off_the_gpu(tmp_path):
    student = rig.Rig(rig.configure(*ONE_STEP, *SMALL), ARCHITECTURE).stage2(tmp_path).train_states["student"]
    assert {weight.device.type for weight in student.weights.values()} == {"cuda"}
    assert {average.device.type for average in student.ema.values()} == {"cpu"}


@pytest.mark.parametrize("to", ["cpu", "disk"])
@pytest.mark.parametrize("level", ["block", "leaf"])
def test_an_offloaded_teacher_leaves_the_gpu_and_answers_the_same(level, to, tmp_path):
    away = ("offload.components=[all]", f"offload.level={level}", f"offload.to={to}")
    rigs = [rig.Rig(rig.configure(*ONE_STEP, *SMALL, *keys), ARCHITECTURE, scratch=tmp_path) for keys in ((), away)]
    for roles in rigs:
        roles.cast.role(RoleSpec("teacher", attention="teacher"))
    plain, offloaded = (roles.teacher for roles in rigs)
    inputs = torch.randn(1, *roles.shapes.latent, device="cuda"), torch.tensor([0.5], device="cuda"), [roles.negative]
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(offloaded.denoiser(*inputs), plain.denoiser(*inputs), rtol=0.02, atol=0.02)
    assert {weight.device.type for weight in offloaded.transformer.parameters()} == {"cpu"}


@pytest.mark.parametrize(
    ("overrides", "most"),
    [(("video.num_frames=17", "model.lora_rank=64"), 22), (("model.lora_rank=64",), 22), ((), 56)],
    ids=["short clip", "lora", "every weight"],
)
def test_the_real_architecture_takes_what_was_estimated(overrides, most, tmp_path):
    config = rig.configure(*ONE_STEP, *overrides)
    architecture = source.architecture(config)
    estimated = estimate(config, architecture, "stage2").peak
    if torch.cuda.mem_get_info(0)[0] < 1.15 * estimated:
        pytest.skip(f"needs {1.15 * estimated / GIB:.0f} GiB free on the GPU")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    loop = rig.Rig(config, architecture, caption_tokens=512).stage2(tmp_path)
    loop.step(1, loop.method.phases(1))  # Not the whole loop, whose checkpoint would take 37 GiB of disk.
    measured = torch.cuda.max_memory_allocated() - before
    assert estimated == pytest.approx(measured, rel=0.15)
    assert measured <= most * GIB


def test_two_gpus_train_the_student_of_one(tiny_base, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    keys = ("device=cuda", "stage1.global_batch=2", "stage2.global_batch=2")
    one = tiny.finish("e2e", tiny_base, tmp_path / "one", *keys).root
    command = tiny.command("e2e", tiny_base, tmp_path / "two", *keys, "distributed.nproc=2")
    done = subprocess.run(command, env=tiny.environment(), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr

    # Adam turns the rounding of a gradient near zero into a whole step, so the largest difference says little.
    def flat(root, pipeline="student"):
        return torch.cat([weight.flatten() for _, weight in sorted(tiny.weights(root, pipeline).items())])

    assert (flat(one) - flat(tmp_path / "two")).norm() < 0.05 * (flat(one) - flat(tiny_base, "")).norm()


def test_the_benchmark_uses_cudas_range(tiny_base, tmp_path):
    arguments = tiny.overrides(tiny_base, tmp_path / "run", "device=cuda", "evaluation.teacher_guidance=[2.0]")
    assert benchmark.main(arguments) == 0
    summary = json.loads((tmp_path / "run/benchmark/summary.json").read_text())
    events = [event["event"] for event in summary["worker_start_events"] + summary["worker_stop_events"]]
    assert events == ["cudaProfilerStart", "cudaProfilerStop"]
    assert summary["device_names"][0] == torch.cuda.get_device_name(0)
    assert summary["model_calls"] == 12 and summary["peak_memory_mb"] > 0 and not summary["traces"]
