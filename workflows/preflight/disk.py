"""Whether the download and the run's files fit on their disks."""

from collections.abc import Mapping
from pathlib import Path

import torch

from workflows import models
from workflows.errors import Refusal
from workflows.memory import Footprint, size
from workflows.models import hub, source
from workflows.plan import Plan
from workflows.preflight import hardware


def check(plan: Plan, footprints: Mapping[str, Footprint]) -> None:
    """Counts weights and checkpoints. Preprocessed data is not counted: it is a cache, and is written first."""
    from huggingface_hub.constants import HF_HUB_CACHE

    config, root = plan.config, plan.run.root
    origin, disk = config.model.init_from, hardware.disk(root)
    planned = _written(plan, footprints)
    download = 0
    if origin and "base" in plan.stages and (plan.clears_root or not plan.run.manifest("base")):
        whole, download = source.sizes(origin, models.family(config.model.family))
        home = hardware.disk(Path(origin if hub.is_folder(origin) else HF_HUB_CACHE))
        if download > home.free:
            raise Refusal(
                f"Too little disk: {origin} has {size(download)} to download, and {HF_HUB_CACHE} has {size(home.free)} "
                "free.\nMake room, or point HF_HOME at a larger disk."
            )
        if home.identity != disk.identity:  # Nothing can be hard-linked.
            planned["base"], download = whole, 0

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


def _written(plan: Plan, footprints: Mapping[str, Footprint]) -> dict[str, int]:
    config, planned = plan.config, {}
    for name, footprint in footprints.items():
        steps, every = getattr(config, name).steps, config.checkpoint.every
        saves = -(-steps // every) if every else 1
        # An old checkpoint goes only once the new one is whole.
        planned[name] = footprint.checkpoint * min(saves, config.checkpoint.keep + 1)
    if exports := [
        folder for stage, folder in (("pretrain", "teacher"), ("export", "student")) if stage in plan.stages
    ]:
        with torch.device("meta"):
            transformer = models.family(config.model.family).new_transformer(plan.transformer_config)
        planned |= dict.fromkeys(exports, sum(weight.nbytes for weight in transformer.parameters()))
    return planned


def _held(folder: Path) -> int:
    """A file with another hard link frees nothing when it goes."""
    files = (path.lstat() for path in folder.rglob("*") if path.is_file())
    return sum(file.st_size for file in files if file.st_nlink == 1)
