"""What each of two ranks holds while a model is loaded, and one process while it is written.

python -m tests.benchmarks.loading [BLOCKS]

The model has Kandinsky Lite's width. With the default of 3 blocks it takes 1.1 GB.
"""

import re
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from tests.workflows import rig
from workflows.methods.protocol import RoleSpec
from workflows.models import source, weights
from workflows.runtime import sharding
from workflows.runtime.world import World

# The most that a rank may hold while it loads, as a share of the model.
TARGET = 0.75
TEACHER = RoleSpec("teacher", attention="teacher")
CONFIG = rig.configure("scale=full", "device=cpu", "model.dtype=float32", "video={height:32,width:32,num_frames:5}")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def growth(work):
    """The peak of the process's resident memory, mapped files included, above where it began."""
    before = resident("VmRSS")
    result = work()
    return resident("VmHWM") - before, result


@torch.no_grad()
def velocity(denoise, roles):
    return denoise(rig.channels_last(roles.rows[0].latent)[None], torch.tensor([0.5]), [roles.negative])


def load(rank, folder, architecture):
    dist.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=rank, world_size=2)
    roles = rig.Rig(CONFIG, architecture, world=World(torch.device("cpu"), rank, 2))
    roles.cast.empty = partial(weights.empty, rig.FAMILY, folder)
    roles.cast.fill = weights.SafetensorsWeights(folder).fill
    peak, denoise = growth(lambda: roles.cast.role(TEACHER))
    held = sum(sharding.local(weight).nbytes for weight in roles.teacher.transformer.parameters())
    torch.save((peak, held, velocity(denoise, roles)), folder / f"{rank}.pt")
    dist.destroy_process_group()


def write(_, folder):
    skeleton = weights.empty(rig.FAMILY, folder, torch.float32)
    peak, _ = growth(lambda: weights.write(folder / "copy", skeleton, weights.SafetensorsWeights(folder).get))
    torch.save(peak, folder / "written.pt")


def main(blocks=3):
    architecture = {"transformer": source.architecture(CONFIG)["transformer"] | {"num_visual_blocks": int(blocks)}}
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        roles = rig.Rig(CONFIG, architecture)
        expected = velocity(roles.cast.role(TEACHER), roles)
        roles.teacher.transformer.save_pretrained(folder / "transformer")
        size = source.sizes(folder)["transformer"]
        torch.multiprocessing.spawn(load, (folder, architecture), nprocs=2)
        torch.multiprocessing.spawn(write, (folder,))
        ranks = [torch.load(folder / f"{rank}.pt") for rank in range(2)]
        written = torch.load(folder / "written.pt")
    print(f"The model takes {size / 1e9:.2f} GB. Writing it peaks at {written / size:.2f} of that.")
    status = 0
    for rank, (peak, held, output) in enumerate(ranks):
        difference = (output - expected).abs().max()
        print(
            f"Rank {rank} peaks at {peak / size:.2f}, keeps {held / size:.2f}, and its output is off by {difference:g}."
        )
        if peak >= TARGET * size or not torch.allclose(output, expected, atol=1e-5):
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
