"""Whether the download and the run's files fit on their disks."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from huggingface_hub import constants

from workflows.core.chain import STAGES
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.driver.preflight import hardware
from workflows.evaluation import early_stopping
from workflows.models import hub, source
from workflows.models.overlay import Overlay
from workflows.models.protocol import denoising_components
from workflows.stages.plan import Plan
from workflows.training.memory.estimate import MemoryEstimate, size
from workflows.training.night import Night


def check(plan: Plan, estimates: Mapping[str, MemoryEstimate], info: source.PipelineInfo | None) -> None:
    """Counts weights, checkpoints and samples. Preprocessed data is left out: it is a cache, and is written first."""
    config, root = plan.config, plan.run.root
    origin = config.model.init_from
    disk = hardware.disk(root)
    planned = written(plan, estimates)
    download = 0
    if origin and info:
        cache = constants.HF_HUB_CACHE
        home = hardware.disk(Path(origin if hub.is_folder(origin) else cache))
        if info.to_download > home.free:
            raise Refusal(
                f"Too little disk: {origin} has {size(info.to_download)} to download, and {cache} has "
                f"{size(home.free)} free.\nMake room, or point HF_HOME at a larger disk."
            )
        if home.identity == disk.identity:
            download = info.to_download
        else:  # Nothing can be hard-linked.
            planned["base"] = planned.get("base", 0) + info.size

    # What a folder holds now is either kept as part of its total, or removed before it is written again.
    more = {name: max(total - _held(root / name), 0) for name, total in planned.items()} | {"the download": download}
    needed = sum(more.values())
    if needed > disk.free:
        parts = ", ".join(f"{name} {size(count)}" for name, count in more.items() if count)
        raise Refusal(
            f"Too little disk: root={root} needs {size(needed)} ({parts}), and has {size(disk.free)} free.\n"
            f"Make room, or put root on a larger disk.{_savings(config)}"
        )


def _savings(config: Config) -> str:
    keys = []
    if config.checkpoint.keep > 1:
        keys.append("checkpoint.keep=1")
    if not config.model.lora_rank:
        keys.append("model.lora_rank=64")
    return f" These write less: {', '.join(keys)}." if keys else ""


def written(plan: Plan, estimates: Mapping[str, MemoryEstimate]) -> dict[str, int]:
    """The bytes that each folder of the root will hold."""
    config = plan.config
    planned = {}
    for name, estimate in estimates.items():
        every = config.checkpoint.every
        saves = math.ceil(getattr(config, name).steps / every) if every else 1
        # An old checkpoint goes only once the new one is whole.
        held: float = min(saves, config.checkpoint.keep + 1)
        if name == "stage2" and early_stopping.is_on(config):
            # The best one, and the next best while it is written, lack the optimisers' two fifths or more.
            held += 1.2
        planned[name] = round(held * estimate.checkpoint)
    exports = [STAGES[name].writes for name in plan.stages if STAGES[name].writes in ("teacher", "student")]
    if "base" in plan.stages and Overlay.of(config.model):
        exports.append("base")
    if exports:
        values = len(denoising_components(plan.outline)) * Night(config, plan.architecture).transformer_weights
        planned |= dict.fromkeys(exports, values * torch.float32.itemsize)
        if "export" in plan.stages and config.export.single_file:
            planned["student"] += values * getattr(torch, config.model.dtype).itemsize
    if plan.evaluation:
        planned["evaluation"] = plan.evaluation.drawn * math.prod(plan.shapes.latent) * torch.float32.itemsize
    return planned


def _held(folder: Path) -> int:
    """A file with another hard link frees nothing when it goes."""
    files = (path.lstat() for path in folder.rglob("*") if path.is_file())
    return sum(file.st_size for file in files if file.st_nlink == 1)
