"""What a training stage's checkpoints depend on, recorded when it starts and compared when it resumes."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from workflows.core import records
from workflows.core.chain import LORA, SCHEDULE, STAGES
from workflows.core.config.compose import changes, settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.ownership import unused_name
from workflows.debug import precision
from workflows.models import source
from workflows.training import checkpoints

log = logging.getLogger(__name__)

SETTINGS = "settings.json"


def chosen(config: Config, keys: Sequence[str]) -> dict[str, Any]:
    """The values under `keys`. `debug.config` counts by what it does to the numbers, so logging is free."""
    values = settings_of(config, *keys) if keys else {}
    if "debug.config" in values:
        features = precision.load(config.debug.config, config.debug.recipe)
        values["debug.config"] = features.numerics() if features else []
    return values


def _settings(config: Config, folder: Path) -> dict[str, Any]:
    """How a batch is split changes only the rounding, so `micro_batch` and the number of ranks are free."""
    keys = next(stage.keys for stage in STAGES.values() if stage.trains == folder.name)
    return {key: value for key, value in chosen(config, keys).items() if not key.endswith(".micro_batch")}


def obstacles(config: Config, folder: Path, dataset: str) -> list[str]:
    """Why the stage in `folder` cannot go on with these settings."""
    recorded = records.read_record(folder / SETTINGS)
    if recorded is None:
        return []
    reached = max(checkpoints.numbered(folder), default=0)
    now = _settings(config, folder)
    steps = now.pop(f"{folder.name}.steps")
    changed = changes(recorded["settings"], now)
    if recorded["dataset"] != dataset:
        changed.append("the dataset's clips or captions, or the prompts")
    if steps < reached:
        changed.append(f"{folder.name}.steps: {steps} is below the {reached} already done")
    return changed


def check_resumable(config: Config, folder: Path, dataset: str) -> None:
    if checkpoints.numbered(folder) and (changed := obstacles(config, folder, dataset)):
        going_back = (
            " stage2.init_from goes on from a checkpoint with other settings." if folder.name == "stage2" else ""
        )
        raise Refusal(
            f"{folder} was trained with other settings:\n  " + "\n  ".join(changed) + "\n"
            f"Put them back (raising the steps is allowed), or start again in another root.{going_back}"
        )


def check_exportable(config: Config, folder: Path, teacher: Path) -> None:
    """The export's scheduler comes from the config and its frozen weights from `teacher`. Both must fit."""
    recorded = records.read_record(folder / SETTINGS)
    if recorded is None:
        return
    if recorded["start"] != source.digest_of_transformers(teacher):
        raise Refusal(f"{folder} was distilled from another teacher than {teacher}. Run workflows.distill again.")
    now = settings_of(config, *SCHEDULE, *LORA)
    if changed := changes(recorded["settings"], now):
        raise Refusal(f"{folder} was trained with other settings ({'; '.join(changed)}). Export with the same ones.")


def begin(config: Config, folder: Path, dataset: str, start: str) -> None:
    """Make `folder` ready to train in. `start` names the weights that the stage starts from."""
    recorded = records.read_record(folder / SETTINGS)
    reached = max(checkpoints.numbered(folder), default=0)
    why = None
    if config.resume and recorded and recorded["start"] != start:
        why = "started from other weights"
    elif not config.resume and reached != (recorded or {}).get("settings", {}).get(f"{folder.name}.steps"):
        why = "is unfinished, and resume=true was not given"
    if reached and why:
        aside = place_to_keep(folder)
        log.warning("%s %s, so it starts again. Its checkpoints are now in %s.", folder, why, aside)
        folder.rename(aside)
    elif not config.resume:
        if reached:
            log.info("Clearing the finished %s, to train it again.", folder)
        records.discard(folder)
    record = record_of(config, folder, dataset, start)
    if config.stage2.init_from and recorded and "init_from" in recorded:
        record["init_from"] = recorded["init_from"]
    records.write_record(folder / SETTINGS, record)


def record_of(config: Config, folder: Path, dataset: str, start: str) -> dict[str, Any]:
    return {"settings": _settings(config, folder), "dataset": dataset, "start": start}


def place_to_keep(folder: Path) -> Path:
    return unused_name(folder, "{name}.superseded-{number}")
