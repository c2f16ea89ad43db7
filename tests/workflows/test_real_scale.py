"""What only the large scales switch on, on a small pipeline: bfloat16, checkpointed blocks, LoRA and compilation."""

import json
import os

import pytest
import torch

from tests.workflows import rig, tiny
from workflows.core.config.schema import MiniSize
from workflows.models.adapters import Lora
from workflows.training import checkpoints
from workflows.training.roles import add_lora
from workflows.training.train_state import trainable

pytestmark = pytest.mark.slow

ARCHITECTURE = rig.FAMILY.mini_architecture(MiniSize(64, 64, 2))
STEP = (
    *("scale=nightly", "device=cpu", "video.height=32", "video.width=48", "video.num_frames=5"),
    *("attention.backend=TORCH_SDPA", "stage2.steps=2", "stage2.student.lr=1e-3"),
)
# The nightly recipe's own steps and interval.
ITS_OWN = ("stage1.steps", "stage2.steps", "method.generator_update_interval", "method.regression_steps")


def student_gradient(tmp_path, *overrides):
    loop = rig.Rig(rig.configure(*STEP, *overrides), ARCHITECTURE).stage2(tmp_path)
    loop.method.student_loss(loop.batches.at(1)[0]).total.sum().backward()
    weights = loop.train_states["student"].weights.values()
    assert {weight.dtype for weight in weights} == {torch.float32}
    return torch.cat([weight.grad.flatten() for weight in weights])


def test_the_nightly_recipe_runs_in_bfloat16(tiny_base, tmp_path):
    judged = ("evaluation.enabled=true", "evaluation.feature_model=null", "evaluation.teacher_steps=2")
    outcome = tiny.finish("e2e", tiny_base, tmp_path / "run", "scale=nightly", *judged, without=ITS_OWN)
    plan = json.loads((tmp_path / "run/plan.json").read_text())
    assert (plan["config"]["model"]["dtype"], plan["attention"]["student"]["name"]) == ("bfloat16", "ATTN_QAT_TRAIN")
    assert (outcome.summary["stage2"]["student_updates"], outcome.summary["stage2"]["critic_updates"]) == (3, 3)
    assert outcome.out.index("Estimated memory for stage2") < outcome.out.index("== pretrain")
    # Three steps at 2e-6 are far below bfloat16's resolution: only float32 master weights keep them.
    student, teacher = tiny.weights(outcome.root), tiny.weights(outcome.root, "teacher")
    assert 1e-6 < tiny.largest_difference(student, teacher) < 2e-5


def test_checkpointed_blocks_give_the_same_gradient(tmp_path):
    """With guidance, so that the teacher's padded pair runs between the student's forward and its recomputation."""
    plain = student_gradient(tmp_path, "model.activation_checkpointing=false")
    assert plain.norm() > 0
    torch.testing.assert_close(student_gradient(tmp_path), plain)


def test_bfloat16_follows_float32(tmp_path):
    rounded, exact = student_gradient(tmp_path), student_gradient(tmp_path, "model.dtype=float32")
    assert not torch.equal(rounded, exact)
    assert torch.cosine_similarity(rounded, exact, dim=0) > 0.99


def test_lora_roles_share_one_base_and_train_only_their_own_adapters(tmp_path):
    roles = rig.Rig(rig.configure(*STEP, "model.lora_rank=4"), ARCHITECTURE)
    loop = roles.stage2(tmp_path)
    student, critic, teacher = (role.transformer for role in (roles.student, roles.critic, roles.teacher))
    base = {weight.data_ptr() for weight in teacher.parameters()}
    for learner in (student, critic):
        assert {weight.data_ptr() for weight in learner.parameters() if not weight.requires_grad} == base
    assert not trainable(teacher)
    assert not set(trainable(student).values()) & set(trainable(critic).values())

    batch = loop.batches.at(1)[0]

    @torch.no_grad()
    def outputs():
        denoisers = (roles.student.denoiser, roles.critic.denoiser, roles.teacher.denoiser)
        return [denoise(batch.latents, torch.tensor([0.5]), batch.conditions) for denoise in denoisers]

    before = outputs()
    assert torch.equal(before[0], before[2])
    rig.train(loop)
    assert [torch.equal(*pair) for pair in zip(before, outputs(), strict=True)] == [False, False, True]


@pytest.mark.parametrize("layers", ["blocks", "all"])
def test_lora_exports_a_merged_pipeline_equal_to_the_adapted_model(tiny_base, tmp_path, layers):
    keys = ("model.lora_rank=4", f"model.lora_layers={layers}", "stage2.student.lr=1e-2", "export.weights=student")
    root = tiny.finish("e2e", tiny_base, tmp_path / "run", *keys).root
    assert tiny.weights(root).keys() == tiny.weights(tiny_base, "").keys()
    assert not [path for path in (root / "student").rglob("*.json") if "lora" in path.read_text().lower()[:2000]]

    teacher, adapted = (rig.load_transformer(root / "teacher", torch.float32) for _ in range(2))
    add_lora(adapted, rig.FAMILY, Lora(4, layers))
    adapters = {f"student.model.{name}": weight.detach() for name, weight in trainable(adapted).items()}
    checkpoints.latest(root / "stage2").load(adapters)
    merged = rig.load_transformer(root / "student", torch.float32)
    inputs = rig.Rig(rig.configure(*STEP, "model.dtype=float32"), ARCHITECTURE)

    @torch.no_grad()
    def velocity(transformer):
        denoise = rig.FAMILY.denoiser(transformer, inputs.attend("teacher"), torch.float32)
        return denoise(inputs.rows[0].latent.permute(1, 2, 3, 0)[None], torch.tensor([0.5]), [inputs.negative])

    expected = velocity(adapted)
    assert (velocity(merged) - expected).norm() < 0.01 * (velocity(teacher) - expected).norm()


@pytest.mark.skipif(not os.environ.get("RUN_SLOW"), reason="compiles for a minute; set RUN_SLOW=1")
def test_compiled_blocks_give_the_same_gradient(tmp_path):
    from torch._dynamo.utils import counters

    eager = student_gradient(tmp_path, "model.dtype=float32")
    counters.clear()
    compiled = student_gradient(tmp_path, "model.dtype=float32", "model.compile=true")
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert (compiled - eager).norm() < 0.01 * eager.norm()
