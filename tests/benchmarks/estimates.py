"""The table of estimates in docs/memory.md: python -m tests.benchmarks.estimates [MODEL ...]"""

import sys

from tests.workflows import rig
from workflows.core import gpus
from workflows.driver.preflight.machine import room_in
from workflows.models import source
from workflows.training import cost
from workflows.training.memory.estimate import estimate

GIB = 2**30
STAGES = ("stage1", "stage2")
LORA = "model.lora_rank=64"
FLOAT8 = "model.base_dtype=float8"
SPLIT = "distributed.sequence_parallel="
KANDINSKY = "model.init_from=kandinskylab/Kandinsky-5.0-T2V-{}-sft-5s-Diffusers"
MODELS = {
    "Lite": [KANDINSKY.format("Lite")],
    "Pro": [KANDINSKY.format("Pro")],
    "Wan 1.3B": ["+recipe=wan"],
    "Wan 5B, I2V": ["+recipe=wan_i2v"],
    "Wan 14B": ["+recipe=wan", "model.init_from=Wan-AI/Wan2.1-T2V-14B-Diffusers"],
    "Wan A14B": ["+recipe=wan_a14b"],
    "Wan A14B, I2V": ["+recipe=wan_a14b_i2v"],
}
# Ranks, then other keys.
SETUPS = {
    "Lite": [
        (1,),
        (1, "offload.components=[all]"),
        (1, "method.gan_weight=0.03"),
        (2,),
        (8,),
        (4, f"{SPLIT}4"),
        (1, LORA),
    ],
    "Pro": [
        (4, f"{SPLIT}4"),
        (8,),
        (8, f"{SPLIT}2"),
        (8, f"{SPLIT}8"),
        (16,),
        (1, LORA),
        (2, LORA, f"{SPLIT}2"),
        (8, LORA, f"{SPLIT}8"),
    ],
    "Wan 1.3B": [(1,), (8,), (1, LORA)],
    "Wan 5B, I2V": [(1,), (4,), (8,), (1, LORA)],
    "Wan 14B": [(8,), (8, f"{SPLIT}8"), (1, LORA), (2, LORA, f"{SPLIT}2")],
    "Wan A14B": [(8, f"{SPLIT}8"), (1, LORA), (1, LORA, FLOAT8), (2, LORA), (2, LORA, FLOAT8, f"{SPLIT}2")],
    "Wan A14B, I2V": [(1, LORA, FLOAT8), (2, LORA)],
}


def smallest_card(peak):
    return next((f"{size} GB" for size in gpus.SIZES if peak <= room_in(gpus.memory_of(f"{size}GB"))), "none")


def cells(name, ranks, keys):
    config = rig.configure("scale=full", *MODELS[name], f"distributed.nproc={ranks}", *keys)
    architecture = source.architecture(config)
    memory = [estimate(config, architecture, stage) for stage in STAGES]
    hours = [cost.estimate(config, architecture, stage).hours(gpus.named("H100"), ranks) for stage in STAGES]
    return [
        name,
        str(ranks),
        f"`{' '.join(keys)}`" if keys else "",
        ", ".join(f"{stage.peak / GIB:.1f}" for stage in memory),
        smallest_card(max(stage.peak for stage in memory)),
        f"{memory[1].host / GIB:.1f}",
        ", ".join(f"{stage:,.0f}" for stage in hours),
    ]


def main(*names):
    print("| model | GPUs | other keys | GiB a GPU, by stage | smallest card | host GiB a rank | hours, by stage |")
    print("|---|---|---|---|---|---|---|")
    for name in names or SETUPS:
        for ranks, *keys in SETUPS[name]:
            print("|", " | ".join(cells(name, ranks, keys)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
