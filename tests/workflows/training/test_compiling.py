"""Blocks are traced as for a real run. Only the last step, the making of kernels, is left out."""

import logging

import pytest
import torch

from tests.workflows import rig
from workflows.models import source
from workflows.training import compiling

SMALL = ("scale=mini", "device=cpu", "video.height=32", "video.width=32", "video.num_frames=5", "model.mini.blocks=2")
TRAINING = ("method.teacher_guidance=3", "method.generator_update_interval=1", "stage2.steps=30", "model.mini.width=64")


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", "eager")
    yield
    torch.compiler.reset()
    compiling.compiler_of.cache_clear()


def losses(folder, steps, *keys):
    config = rig.configure(*SMALL, *TRAINING, *keys)
    made = rig.Rig(config, source.architecture(config), caption_tokens=range(3, 33))
    loop = made.stage2(folder)
    found = [loop.step(step, loop.method.phases(step))["student/loss"] for step in range(1, steps + 1)]
    return found, {type(block).__name__ for block in made.cast.family.blocks(made.student.transformer)}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["kandinsky5", "wan"])
@pytest.mark.parametrize(
    "keys", [(), ("model.lora_rank=4", "model.activation_checkpointing=true")], ids=["all", "lora"]
)
def test_thirty_caption_lengths_take_at_most_four_graphs_a_block(recipe, keys, tmp_path):
    compiled, blocks = losses(tmp_path, 30, f"+recipe={recipe}", *keys, "model.compile=true")
    graphs = {name: compiling.compiler_of(name).graphs for name in blocks}
    assert all(2 <= count <= 4 for count in graphs.values()), graphs
    assert compiled[:3] == pytest.approx(losses(tmp_path, 3, f"+recipe={recipe}", *keys)[0], rel=0.01)


def test_the_run_says_when_the_limit_is_reached(monkeypatch, caplog):
    monkeypatch.setattr(compiling, "MOST_GRAPHS", 2)
    monkeypatch.setattr(logging.getLogger("workflows"), "propagate", True)

    class Block(torch.nn.Module):
        def forward(self, x):
            return x.sin()

    block = Block()
    compiling.compile_block(block)
    block(torch.ones(2))
    assert "limit" not in caplog.text
    for dtype in (torch.float64, torch.bfloat16):
        assert torch.equal(block(torch.ones(2, dtype=dtype)), torch.ones(2, dtype=dtype).sin())
    assert caplog.text.count("Block has been compiled 2 times, which is the limit") == 1


def test_an_older_torch_gets_its_recompile_limit_only_during_a_call(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.0"))
    monkeypatch.setattr(torch, "compile", lambda forward, backend: forward)
    before = torch._dynamo.config.recompile_limit
    block = torch.nn.Module()
    block.forward = lambda: torch._dynamo.config.recompile_limit
    compiling.compile_block(block)
    assert block() == compiling.MOST_GRAPHS != before == torch._dynamo.config.recompile_limit
