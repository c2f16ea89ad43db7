"""The base that LoRA's roles share: sharded, and in 8 bits."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.workflows import rig, tiny
from workflows.models import source
from workflows.runtime.float8 import FLOAT8, Float8Linear
from workflows.runtime.world import World

SMALL = ("scale=mini", "device=cpu", "video.height=32", "video.width=32", "video.num_frames=5", "model.lora_rank=2")
SMALL += (
    "model.mini.width=64",
    "model.mini.feed_forward=96",
    "model.mini.blocks=2",
    "method.generator_update_interval=1",
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_row_keeps_three_bits_whatever_its_size(dtype):
    layer = torch.nn.Linear(512, 4, dtype=dtype).requires_grad_(False)
    rows = torch.randn(4, 512, generator=torch.Generator().manual_seed(0))
    layer.weight.copy_(rows * torch.tensor([[1e-5], [0.01], [1000], [0]]))
    stored = Float8Linear.like(layer)
    stored.bias = None
    errors = (stored(torch.eye(512, dtype=dtype)).T - layer.weight).float().norm(dim=1)
    assert stored.weight.dtype == FLOAT8 and (errors <= 0.03 * layer.weight.float().norm(dim=1)).all()


@pytest.mark.parametrize(("ranks", "shares"), [(1, {1}), (2, {1 / 2}), (3, {1, 1 / 3})])
@pytest.mark.parametrize("stored", ["null", "float8"])
def test_the_three_roles_hold_one_shard_between_them(tmp_path, ranks, shares, stored):
    """After a step, as the last rank, whose shard FSDP would pad. Three ranks divide only the 96 rows."""
    config = rig.configure(
        *SMALL, f"distributed.nproc={ranks}", f"stage2.global_batch={ranks}", f"model.base_dtype={stored}"
    )
    dist.init_process_group("fake", store=FakeStore(), rank=ranks - 1, world_size=ranks)
    try:
        roles = rig.Rig(config, source.architecture(config), world=World(torch.device("cpu"), ranks - 1, ranks))
        loop = roles.stage2(tmp_path)
        loop.world, loop._require_finite = World(torch.device("cpu")), lambda *_: None
        loop.step(1, loop.method.phases(1))
    finally:
        dist.destroy_process_group()

    found = set()
    for name, layer in roles.cast.base.large.items():
        own = [role.transformer.get_submodule(name).weight for role in roles.cast.roles.values()]
        (storage,) = {getattr(weight, "_local_tensor", weight).untyped_storage() for weight in (*own, layer.weight)}
        found.add(storage.nbytes() / (layer.weight.numel() * (1 if stored == "float8" else 4)))
    assert found == shares


def test_a_base_in_8_bits_trains_nearly_the_same_adapter_and_is_exported_whole(finished_run, tmp_path):
    keys = ("stage1.steps=0", "model.lora_rank=2", "stage2.student.lr=1e-2")
    teacher = finished_run / "teacher"
    whole = tiny.finish("e2e", teacher, tmp_path / "whole", *keys).root
    narrow = tiny.finish("e2e", teacher, tmp_path / "narrow", *keys, "model.base_dtype=float8").root
    losses = [tiny.figures(root)[0]["critic/loss"] for root in (whole, narrow)]
    assert losses[0] != losses[1] and losses[0] == pytest.approx(losses[1], rel=0.02)
    assert tiny.largest_difference(tiny.weights(narrow, "teacher"), tiny.weights(finished_run, "teacher")) == 0


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["model.base_dtype=float8"], "model.lora_rank"),
        (["model.base_dtype=int8", "model.lora_rank=2"], "float8"),
        (["model.base_dtype=float8", "model.lora_rank=2", "debug.recipe=nvfp4"], "precision features"),
    ],
)
def test_what_cannot_be_stored_so_is_refused(tiny_base, tmp_path, keys, cause):
    outcome = tiny.run("e2e", tiny_base, tmp_path / "run", *keys)
    assert outcome.status == 2 and cause in outcome.err
