"""The memory estimate against the allocator's own record.

python -m tests.benchmarks.memory
"""

import tempfile

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.workflows import rig
from workflows.models import source
from workflows.runtime.world import World
from workflows.training.memory.estimate import estimate, size

HERE = (
    "scale=nightly",
    "device=cpu",
    "model.init_from=null",
    "stage1.steps=1",
    "stage2.steps=1",
    "model.mini.width=256",
    "model.mini.feed_forward=1024",
    "model.mini.blocks=8",
    "attention.backend=TORCH_SDPA",
    "video.height=192",
    "video.width=192",
    "video.num_frames=13",
    "model.dtype=float32",  # Many CPUs take minutes over a step in bfloat16.
)
MEASURED = [
    ("stage1",),
    ("stage2",),
    ("stage2", "model.lora_rank=16"),
    ("stage2", "method.gan_weight=0.03"),
    ("stage2", "attention.backend=ATTN_QAT_TRAIN"),
    ("stage2", "model.activation_checkpointing=false"),
    ("stage2", "distributed.nproc=4"),
    ("stage2", "model.lora_rank=16", "distributed.nproc=4"),
    ("stage2", "+recipe=wan_a14b", "model.lora_rank=16"),
    ("stage2", "+recipe=wan_a14b", "model.lora_rank=16", "model.base_dtype=float8"),
    ("stage2", "+recipe=wan_a14b", "model.lora_rank=16", "distributed.nproc=2"),
]


def measure(config, architecture, stage):
    """Several ranks are real FSDP as rank 0 sees it, over collectives that move nothing."""
    ranks = config.distributed.nproc
    if ranks > 1:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)

    def work():
        with tempfile.TemporaryDirectory() as folder:
            roles = rig.Rig(config, architecture, 512, world=World(torch.device("cpu"), 0, ranks))
            loop = getattr(roles, stage)(folder)
            loop.world = World(torch.device("cpu"))
            loop._require_finite = lambda *_: None  # Gathers that move nothing leave garbage in the weights.
            # One step, without the checkpoint that would follow it.
            loop.step(1, loop.method.phases(1))

    peak = rig.peak_bytes(work)
    if ranks > 1:
        dist.destroy_process_group()
    return peak


def main():
    for stage, *overrides in MEASURED:
        config = rig.configure(*HERE, *overrides)
        architecture = source.architecture(config)
        measured = measure(config, architecture, stage)
        estimated = estimate(config, architecture, stage).peak
        label = " ".join([stage, *overrides])
        print(f"{label:46} measured {size(measured)}, estimated {size(estimated)} ({estimated / measured - 1:+.1%})")


if __name__ == "__main__":
    main()
