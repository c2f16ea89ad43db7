"""The table of estimates in docs/memory.md: python -m tests.benchmarks.estimates [MODEL ...]"""

import sys

from tests.workflows import rig
from workflows.core import gpus
from workflows.driver.preflight.machine import CONTEXT_BYTES, HEADROOM
from workflows.models import source
from workflows.training import cost
from workflows.training.memory.estimate import estimate

GIB, STAGES, CARDS = 2**30, ("stage1", "stage2"), {24: 23.5, 32: 31.3, 40: 39.4, 48: 44.4, 80: 79.1, 141: 139.7}
LORA, SPLIT = "model.lora_rank=64", "distributed.sequence_parallel="
KANDINSKY = "model.init_from=kandinskylab/Kandinsky-5.0-T2V-{}-sft-5s-Diffusers"
MODELS = {
    "Lite": [KANDINSKY.format("Lite")],
    "Pro": [KANDINSKY.format("Pro")],
    "Wan 1.3B": ["+recipe=wan"],
    "Wan 5B, I2V": ["+recipe=wan_i2v"],
    "Wan 14B": ["+recipe=wan", "model.init_from=Wan-AI/Wan2.1-T2V-14B-Diffusers"],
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
}


def main(*names):
    print("| model | GPUs | other keys | GiB a GPU, by stage | smallest card | host GiB a rank | hours, by stage |")
    print("|---|---|---|---|---|---|---|")
    for name in names or SETUPS:
        for ranks, *keys in SETUPS[name]:
            config = rig.configure("scale=full", *MODELS[name], f"distributed.nproc={ranks}", *keys)
            architecture = source.architecture(config)
            footprints = [estimate(config, architecture, stage) for stage in STAGES]
            hours = (cost.estimate(config, architecture, stage).hours(gpus.named("H100"), ranks) for stage in STAGES)
            needed = (max(each.peak for each in footprints) * HEADROOM + CONTEXT_BYTES) / GIB
            card = next((f"{sold} GB" for sold, usable in CARDS.items() if needed <= usable), "none")
            cells = [
                name,
                ranks,
                f"`{' '.join(keys)}`" * bool(keys),
                ", ".join(f"{x.peak / GIB:.1f}" for x in footprints),
                card,
            ]
            cells += [f"{footprints[1].host / GIB:.1f}", ", ".join(f"{each:,.0f}" for each in hours)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
