"""Whether the download and the run's files fit on their disks."""

from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import constants

from workflows import models
from workflows.core.chain import STAGES
from workflows.core.errors import Refusal
from workflows.driver.preflight import hardware
from workflows.evaluation import early_stopping
from workflows.models import hub, source
from workflows.stages.plan import Plan
from workflows.training.memory.estimate import MemoryEstimate, size


def check(plan: Plan, footprints: Mapping[str, MemoryEstimate], info: source.PipelineInfo | None) -> None:
    """Counts weights and checkpoints. Preprocessed data is not counted: it is a cache, and is written first."""
    config, root = plan.config, plan.run.root
    origin, disk = config.model.init_from, hardware.disk(root)
    planned = _written(plan, footprints)
    download = 0
    if origin and info:
        download, cache = info.to_download, constants.HF_HUB_CACHE
        home = hardware.disk(Path(origin if hub.is_folder(origin) else cache))
        if download > home.free:
            raise Refusal(
                f"Too little disk: {origin} has {size(download)} to download, and {cache} has {size(home.free)} "
                "free.\nMake room, or point HF_HOME at a larger disk."
            )
        if home.identity != disk.identity:  # Nothing can be hard-linked.
            planned["base"], download = info.size, 0

    # What a folder holds now is either kept as part of its total, or removed before it is written again.
    more = {name: max(total - _held(root / name), 0) for name, total in planned.items()} | {"the download": download}
    if (needed := sum(more.values())) > disk.free:
        parts = ", ".join(f"{name} {size(count)}" for name, count in more.items() if count)
        savings = ["checkpoint.keep=1"] * (config.checkpoint.keep > 1)
        savings += ["model.lora_rank=64"] * (not config.model.lora_rank)
        raise Refusal(
            f"Too little disk: root={root} needs {size(needed)} ({parts}), and has {size(disk.free)} free.\n"
            f"Make room, or put root on a larger disk{'. These write less: ' * bool(savings)}{', '.join(savings)}."
        )


def _written(plan: Plan, footprints: Mapping[str, MemoryEstimate]) -> dict[str, int]:
    config, planned = plan.config, {}
    for name, footprint in footprints.items():
        steps, every = getattr(config, name).steps, config.checkpoint.every
        saves = -(-steps // every) if every else 1
        # An old checkpoint goes only once the new one is whole.
        planned[name] = footprint.checkpoint * min(saves, config.checkpoint.keep + 1)
        # The best student, and the next best while it is written, are together no larger than one more.
        planned[name] += footprint.checkpoint * (name == "stage2" and early_stopping.is_on(config))
    if exports := [STAGES[name].writes for name in plan.stages if STAGES[name].writes in ("teacher", "student")]:
        with torch.device("meta"):
            transformer = models.family(config.model.family).new_transformer(plan.architecture)
        planned |= dict.fromkeys(exports, sum(weight.nbytes for weight in transformer.parameters()))
    return planned


def _held(folder: Path) -> int:
    """A file with another hard link frees nothing when it goes."""
    files = (path.lstat() for path in folder.rglob("*") if path.is_file())
    return sum(file.st_size for file in files if file.st_nlink == 1)
