"""One LoRA stage-2 step of the real architecture, with random weights and a small clip.

python -m tests.benchmarks.real_architecture [KEY=VALUE ...]
"""

import json
import sys
import tempfile
import time
from pathlib import Path

from tests.workflows import rig
from workflows.models import source
from workflows.training.memory.estimate import estimate, size
from workflows.training.train_state import trainable

CAPTION_TOKENS = 512
SETTINGS = (
    "scale=nightly",
    "device=cpu",
    "model.lora_rank=16",
    "stage2.steps=1",
    "video.height=128",
    "video.width=128",
    "video.num_frames=5",
)


def main():
    config = rig.configure(*SETTINGS, *sys.argv[1:])
    architecture = source.architecture(config)
    roles = rig.Rig(config, architecture, CAPTION_TOKENS)
    seconds = []
    with tempfile.TemporaryDirectory() as folder:

        def work():
            loop = roles.stage2(folder)
            started = time.perf_counter()
            print(f"Updates: {rig.train(loop)}")
            seconds.append(time.perf_counter() - started)

        measured = rig.peak_bytes(work)
        figures = json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])
    print(f"{sum(weight.numel() for weight in roles.teacher.transformer.parameters()):,} parameters, {config.video}")
    print(f"{seconds[0]:.0f} s for the step and its checkpoint, under the memory profiler: {figures}")

    # Each B starts at zero, so one that is not zero has been updated.
    updated = [bool(weight.any()) for name, weight in trainable(roles.student.transformer).items() if "lora_B" in name]
    print(f"{sum(updated)} of the student's {len(updated)} adapters moved.")
    estimated = estimate(config, architecture, "stage2").peak
    print(f"Tensor memory: {size(measured)} measured, {size(estimated)} estimated ({estimated / measured - 1:+.1%}).")
    return 0 if updated and all(updated) else 1


if __name__ == "__main__":
    sys.exit(main())
