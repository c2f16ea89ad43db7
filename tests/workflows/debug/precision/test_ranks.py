"""Two real ranks under FSDP2 give what one process gives for the same samples."""

import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from tests.workflows.debug import tiny
from tests.workflows.debug.precision.helpers import ALONE, attach
from workflows.debug.precision.casts import INPUTS, TENSORS
from workflows.debug.precision.statistics import PLAIN
from workflows.runtime.world import World

pytestmark = pytest.mark.long

RECIPES = (None, "fp8_delayed_scaling")
LOGGING = {
    "LogTensorStats": {"tensors": list(TENSORS), "stats": list(PLAIN)},
    "LogFp8TensorStats": {"tensors": list(INPUTS), "stats": ["mxfp8_scale_inv_std", "mxfp8_underflows%"]},
}
LAYERS = {"layer_types": ["feed_forward", "visual_embeddings", "out_layer.out_layer"]}


def run(folder, recipe, world, seeds, lr=0.0, logging=True):
    """By default the weights stand still, so that averaging over ranks and summing over microbatches agree."""
    folder.mkdir(parents=True)
    model = tiny.transformer(num_visual_blocks=1)
    model.enable_gradient_checkpointing()
    probe = attach(folder, model, recipe, LAYERS, world, **LOGGING) if logging else None
    if world.size > 1:
        mesh = init_device_mesh("cpu", (world.size,))
        for module in (*model.text_transformer_blocks, *model.visual_transformer_blocks, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return model, probe, tiny.train(model, probe, seeds=seeds, autocast=True, lr=lr)


def on_rank(rank, root):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=(root / "rendezvous").as_uri(), rank=rank, world_size=2)
    world, folder, found = World(torch.device("cpu"), rank, 2), root / f"rank{rank}", {}
    for recipe in RECIPES:
        _, probe, figures = run(folder / str(recipe), recipe, world, seeds=[rank, rank + 2])
        found[recipe] = figures, probe.state_dict()
    for logging in (False, True):
        model, _, _ = run(folder / str(logging), None, world, [rank], lr=0.05, logging=logging)
        found[logging] = [parameter.to_local() for parameter in model.parameters()]
    torch.save(found, folder / "found.pt")
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    root = tmp_path_factory.mktemp("ranks")
    torch.multiprocessing.spawn(on_rank, args=(root,), nprocs=2)
    return root, [torch.load(root / f"rank{rank}" / "found.pt") for rank in range(2)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_merged_statistics_and_delayed_scales_equal_those_of_one_process(ranks, tmp_path, recipe):
    root, found = ranks
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        _, probe, expected = run(tmp_path / "alone", recipe, ALONE, seeds=range(4))
    finally:
        torch.set_num_threads(threads)
    for figures, state in (of_rank[recipe] for of_rank in found):
        assert figures == [pytest.approx(of_step, rel=1e-9) for of_step in expected]
        torch.testing.assert_close(state, probe.state_dict(), rtol=0, atol=0)

    lines = (root / "rank0" / str(recipe) / "statistics.jsonl").read_text().splitlines()
    assert [json.loads(line)["value"] for line in lines] == [v for step in found[0][recipe][0] for v in step.values()]
    assert not (root / "rank1" / str(recipe) / "statistics.jsonl").exists()


def test_logging_leaves_sharded_training_bit_identical(ranks):
    for of_rank in ranks[1]:
        torch.testing.assert_close(of_rank[True], of_rank[False], rtol=0, atol=0)
