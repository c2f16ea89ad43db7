"""Wan A14B: routing, training each expert, and the two adapters."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from scipy.stats import ks_2samp

from oracle.video import read_video, write_video
from tests.workflows import rig, tiny
from tests.workflows.test_named_models import generate, video
from workflows import models
from workflows.core import sampling_record
from workflows.core.errors import Refusal, RunError
from workflows.evaluation import signature
from workflows.methods import expert_rules
from workflows.methods.draws import Draws
from workflows.methods.flow import Schedule, guided, shifted
from workflows.methods.protocol import Batch
from workflows.models import experts, source
from workflows.models.overlay import LoraFile
from workflows.runtime import process
from workflows.training.optimizer import Optimizer

HIGH, LOW = "transformer", "transformer_2"
LORA = ("+recipe=wan_a14b", "model.lora_rank=2", "stage2.steps=6", "method.generator_update_interval=1")
LORA += ("stage2.student.lr=1e-2", "method.teacher_guidance=2", "method.teacher_guidance_2=1.5", "stage1.rival_clips=0")
LAYER = "blocks.0.ffn.net.2.weight"


def expert(pipeline, component):
    return load_file(pipeline / component / "diffusion_pytorch_model.safetensors")


@pytest.fixture(scope="module")
def base(tiny_pipeline_of):
    return tiny_pipeline_of("wan_a14b").folder


@pytest.fixture(scope="module")
def root(base, tmp_path_factory):
    keys = (*LORA, "export.single_file=true", "checkpoint.every=3")
    return tiny.finish("e2e", base, tmp_path_factory.mktemp("experts") / "run", *keys).root


def batch_at(step, samples, boundary=0.875):
    draws = Draws(0, "test", step, tuple(samples))
    return Batch([], None, (), torch.device("cpu"), ["caption"], ["negative"], draws, boundary=boundary)


def test_a_steps_sigmas_share_an_expert_on_every_rank_and_keep_their_distribution():
    def drawn(step, samples, boundary=0.875):
        return batch_at(step, samples, boundary).sigmas("sigma", lambda levels: shifted(torch.tensor(levels), 5))

    whole = torch.stack([drawn(step, range(4)) for step in range(600)])
    assert ((whole >= 0.875) == (whole[:, :1] >= 0.875)).all()
    assert torch.equal(drawn(7, [1, 3]), whole[7, 1::2])
    plain = torch.cat([drawn(step, range(4), None) for step in range(600, 1200)])
    assert ks_2samp(whole[:, 2], plain).pvalue > 0.01


def test_a_call_goes_by_its_sigma_in_float32_and_never_spans_both():
    model = experts.Routed(lambda *_: "high", lambda *_: "low", 0.9)
    assert [model(None, torch.tensor([sigma]), []) for sigma in (1, 0.9, 0.899)] == ["high", "high", "low"]
    with pytest.raises(RunError, match="both sides"):
        model(None, torch.tensor([0.95, 0.5]), [])


@pytest.mark.parametrize(("sigma", "weight"), [(0.9, 4), (0.8, 3)])
def test_each_expert_has_its_own_guidance(sigma, weight):
    def model(noisy, sigma, conditions):
        return torch.tensor([float(condition == "caption") for condition in conditions])

    assert guided(model, torch.zeros(1), torch.tensor([sigma]), batch_at(0, [0]), (4.0, 3.0)) == weight


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_an_expert_that_waits_is_updated_as_if_it_were_alone(name):
    config = replace(rig.configure("scale=full").stage2.student, name=name, betas=[0.9, 0.999])
    weights = {name: torch.nn.Parameter(torch.ones(3, 3)) for name in ("a.weight", "b.weight", "alone")}
    both = Optimizer(
        config, {name: weights[name] for name in list(weights)[:2]}, weights.values(), experts=["a.", "b."]
    )
    alone = Optimizer(config, {"alone": weights["alone"]}, weights.values())
    for optimizer, turn in [(both, "a.weight")] * 5 + [(both, "b.weight"), (alone, "alone")]:
        weights[turn].grad = torch.eye(3)
        optimizer.step(0.1)
    assert torch.equal(weights["b.weight"], weights["alone"]) and not torch.equal(weights["alone"], torch.ones(3, 3))


@pytest.mark.parametrize(
    ("steps", "shift", "boundary", "cause"),
    [
        (4, 7, 0.875, "on the boundary"),
        (4, 3, 0.9, "on the boundary"),
        (2, 10, 0.875, "no step"),
        (1, 5, 0.9, "no step"),
    ],
)
def test_a_schedule_that_fails_an_expert_is_refused_with_one_that_works(steps, shift, boundary, cause):
    with pytest.raises(Refusal, match=cause) as refusal:
        expert_rules.check_schedule(Schedule(steps, shift), boundary)
    offered = re.search(r"Set (.*)\.$", str(refusal.value))[1].split()
    config = rig.configure("scale=full", f"method.student_steps={steps}", *offered)
    expert_rules.check_schedule(Schedule.of(config.method), boundary)


@pytest.mark.parametrize("scale", ["toy", "mini", "nightly", "full"])
@pytest.mark.parametrize("recipe", ["wan_a14b", "wan_a14b_i2v"])
def test_every_scale_takes_two_euler_steps_on_each_expert(recipe, scale):
    config = rig.configure(f"+recipe={recipe}", f"scale={scale}")
    boundary = models.outline(recipe).boundary(source.architecture(config))
    expert_rules.check_training(config, boundary)
    schedule = Schedule.of(config.method)
    assert ([sigma >= boundary for sigma in schedule.sigmas], schedule.renoise) == ([True, True, False, False], False)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["method.schedule_shift=7"], "Set method.schedule_shift=5"),
        (["stage2.steps=1"], "would never update the student's"),
        (["+recipe=wan", "method.teacher_guidance_2=null"], "+recipe=wan_a14b"),
        (["+recipe=wan"], "method.teacher_guidance_2 is for a low-noise expert"),
    ],
)
def test_bad_keys_are_refused_before_any_work(base, tmp_path, keys, cause):
    outcome = tiny.run("e2e", base, tmp_path / "run", *LORA, *keys)
    assert (outcome.status, cause in outcome.err, outcome.root.exists()) == (2, True, False), outcome.err


def test_a_pipeline_needs_both_experts(base, tiny_pipeline_of, tmp_path):
    shutil.rmtree(shutil.copytree(base, tmp_path / "half") / LOW)
    for pipeline, cause in (
        (tmp_path / "half", "lacks its low-noise"),
        (tiny_pipeline_of("wan").folder, "+recipe=wan "),
    ):
        outcome = tiny.run("e2e", pipeline, tmp_path / "run", *LORA)
        assert outcome.status == 2 and cause in outcome.err, outcome.err


def test_trained_is_asked_of_each_expert(root, tmp_path):
    student = shutil.copytree(root / "student", tmp_path / "student")
    draws = {"stage1.steps": 4, "stage2.steps": 6}

    def failed():
        signed = signature.sign(root / "teacher", student, [], draws)
        return [check.name for check in signature.checks(signed, None, 1e-4) if not check.passed]

    assert failed() == []
    shutil.copytree(root / "teacher" / LOW, student / LOW, dirs_exist_ok=True)
    assert failed() == ["moved_low_noise"]


def test_an_expert_that_its_optimiser_leaves_alone_stops_the_run(base, tmp_path, monkeypatch):
    real = Optimizer._adamw
    monkeypatch.setattr(
        Optimizer, "_adamw", lambda self, found, *rest: real(self, {n: found[n] for n in found if LOW not in n}, *rest)
    )
    outcome = tiny.run("e2e", base, tmp_path / "run", *LORA, "stage1.steps=0")
    assert outcome.status == 1 and "low-noise expert's weights are the same" in outcome.err, outcome.err


def test_each_file_names_its_expert(root):
    for name in ("high_noise", "low_noise"):
        for file in (root / "lora" / f"{name}.safetensors", root / f"student.{name}.safetensors"):
            assert sampling_record.of_adapter(file).expert == name
    nodes = json.loads((root / "lora/comfyui.json").read_text())
    spans = []
    for node in nodes.values():
        if node["class_type"] == "KSamplerAdvanced":
            lora = nodes[nodes[node["inputs"]["model"][0]]["inputs"]["model"][0]]["inputs"]["lora_name"]
            spans.append((lora, node["inputs"]["start_at_step"], node["inputs"]["end_at_step"]))
    assert spans == [("high_noise.safetensors", 0, 2), ("low_noise.safetensors", 2, 4)]


@pytest.mark.slow
def test_the_cards_snippets_give_the_judged_video_with_nothing_of_ours(root, tmp_path):
    code = "import numpy, sys\n"
    for folder in ("lora", "student"):
        code += re.search(r"(?s)```python\n(.*?)```", (root / folder / "README.md").read_text())[1]
        code += f"numpy.save({folder!r}, numpy.stack(frames))\n"
    code += "sys.exit(any(name.startswith(('workflows', 'oracle.video')) for name in sys.modules))"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    judged = read_video(root / "generated/video.mp4")
    for folder in ("lora", "student"):
        write_video(tmp_path / "video.mp4", (np.load(tmp_path / f"{folder}.npy") * 255).round().astype(np.uint8), 12)
        # Fusing an adapter rounds otherwise than the export's merge does.
        assert np.abs(read_video(tmp_path / "video.mp4").astype(int) - judged).mean() <= (
            0.5 if folder == "lora" else 0
        )


def test_a_run_its_checkpoint_and_its_single_files_give_one_video(root, base, tmp_path):
    files = [f"model.{HIGH}={root}/student.high_noise.safetensors", f"model.{LOW}={root}/student.low_noise.safetensors"]
    few_steps = ["method.student_steps=4", "method.schedule_shift=5", "method.sampler=euler"]
    own = video(root, tmp_path / "run")
    assert video(root / "stage2/checkpoint-6", tmp_path / "checkpoint") == own
    assert video(root / "teacher", tmp_path / "files", *files, *few_steps) == own
    swapped = [files[0].replace("high", "low"), files[1].replace("low", "high")]
    outcome = generate(root / "teacher", tmp_path / "swapped", *swapped, *few_steps)
    assert outcome.status == 2 and "swapped" in outcome.err


def test_the_adapters_go_together_and_each_on_its_own_expert(root, tmp_path):
    theirs, swapped, alone = (tmp_path / name for name in ("theirs", "swapped", "alone"))
    for folder in (theirs, swapped, alone):
        folder.mkdir()
    for name, other in (("high", "low"), ("low", "high")):
        file = root / "lora" / f"{name}_noise.safetensors"
        save_file(load_file(file), theirs / f"fast_{name.upper()}-noise_v1.safetensors")
        shutil.copy(file, swapped / f"{other}_noise.safetensors")
    shutil.copy(file, alone)
    keys = ["+recipe=wan_a14b", f"model.init_from={root}/base", "scale=mini", "device=cpu", "video.height=32"]
    keys += ["video.width=48", "video.num_frames=5", "method.student_steps=4", "method.schedule_shift=5"]
    keys += ["method.sampler=euler"]
    for model, cause in ((swapped, "swapped"), (alone, "0 adapters for the high"), (file, "one adapter alone")):
        outcome = generate(model, tmp_path / "refused", *keys)
        assert outcome.status == 2 and cause in outcome.err, outcome.err

    found = []
    for model in (root / "lora", theirs):
        assert generate(model, tmp_path / f"of {model.name}", *keys).status == 0
        found += [read_video(path).astype(int) for path in (tmp_path / f"of {model.name}").iterdir()]
    assert np.abs(found[0] - found[1]).mean() < 0.5


@pytest.mark.parametrize(
    ("name", "changed"),
    [("style.safetensors", {HIGH, LOW}), ("style.safetensors:1@low", {LOW}), ("style_HighNoise.safetensors", {HIGH})],
)
def test_a_style_goes_on_either_expert_or_both(base, tmp_path, name, changed):
    style = {"lora_unet_blocks_0_ffn_2.lora_up.weight": torch.ones(64, 1)}
    save_file(
        style | {"lora_unet_blocks_0_ffn_2.lora_down.weight": torch.ones(1, 64)},
        LoraFile.read(str(tmp_path / name)).path,
    )
    keys = (*LORA, "stage1.steps=0", f"model.loras=[{tmp_path / name}]", f"data.prompts={tmp_path}/prompts.txt")
    (tmp_path / "prompts.txt").write_text("A kite.")
    tiny.finish("preprocess", base, tmp_path / "run", *keys)
    for component in (HIGH, LOW):
        assert torch.equal(
            expert(tmp_path / "run/base", component)[LAYER], expert(base, component)[LAYER] + (component in changed)
        )


def test_the_teacher_takes_its_shift_and_its_second_guidance(root, tmp_path):
    keys = ([], ["evaluation.teacher_shift=12"], ["evaluation.teacher_guidance_2=4"])
    videos = [
        video(root / "teacher", tmp_path / str(n), "evaluation.teacher_guidance=[2]", *each)
        for n, each in enumerate(keys)
    ]
    assert videos[0] != videos[1] and videos[0] != videos[2]


def test_experts_that_do_not_fit_take_turns_and_give_the_same_video(root, tmp_path, monkeypatch):
    together = video(root, tmp_path / "together")
    monkeypatch.setattr(process, "free_on_device", lambda device: 1000)
    outcome = generate(root, tmp_path / "turns")
    assert "each waits on the host" in outcome.out and video(root, tmp_path / "turns") == together

    moves, turns = [], experts.Turns("device")
    pair = {name: torch.nn.Identity() for name in ("high", "low")}
    for name, module in pair.items():
        module.to = lambda place, name=name: moves.append((name, place)) or pair[name]
        turns.add(module)
    for name in ("high", "high", "low", "low"):
        pair[name](None)
    assert moves == [("high", "device"), ("high", "cpu"), ("low", "device")]


def test_two_real_experts_fit_a_card_of_80_gb_and_not_one_of_48():
    config = rig.configure("+recipe=wan_a14b", "scale=full")
    with torch.device("meta"):
        one = models.family("wan_a14b").new_transformer(source.architecture(config)).bfloat16()
    assert [experts.two_fit(one, size * 2**30) for size in (78, 47)] == [True, False]


def test_a_resumed_run_is_the_unbroken_one_bit_for_bit(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "run")
    shutil.rmtree(copy / "stage2/checkpoint-6")
    outcome = tiny.call("e2e", [f"root={copy}", "resume=true"])
    assert outcome.status == 0 and "checkpoint-3" in outcome.out
    (saved,) = (root / "stage2/checkpoint-6").glob("*.safetensors")
    for file in (saved, *root.glob("lora/*.safetensors")):
        assert tiny.largest_difference(load_file(file), load_file(copy / file.relative_to(root))) == 0
