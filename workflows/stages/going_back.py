"""`stage2.init_from`: stage 2 begins again, from a checkpoint or from the teacher. The stage that was there is kept."""

import logging
import shutil
from pathlib import Path
from typing import Any

import torch

from workflows import models
from workflows.core import records
from workflows.core.chain import LORA, MODEL
from workflows.core.config.compose import changes, settings_of
from workflows.core.errors import Refusal
from workflows.models import experts, source
from workflows.models.adapters import Lora
from workflows.models.protocol import denoising_components
from workflows.stages import lineage, resume
from workflows.stages.plan import Plan
from workflows.training import checkpoints
from workflows.training.checkpoints import Checkpoint
from workflows.training.roles import add_lora
from workflows.training.train_state import trainable

log = logging.getLogger(__name__)

KEY = "stage2.init_from"
TEACHER = "teacher"
# The stage keeps its own links to the checkpoint here, as the old stage moves, and may be deleted.
ORIGIN = "origin"


def is_due(plan: Plan) -> bool:
    """False if the stage that is there began so already, and can be resumed. So the same command can be run twice."""
    config, folder = plan.config, plan.run / "stage2"
    if config.stage2.init_from is None:
        return False
    recorded = _recorded(folder)
    if not config.resume or recorded.get("settings", {}).get(KEY) != config.stage2.init_from:
        return True
    if recorded["start"] != source.digest_of_transformers(plan.run / "teacher"):
        return True
    return KEY in plan.given and bool(resume.obstacles(config, folder, plan.trained_on("stage2")))


def origin_in(stage: Path) -> Checkpoint | None:
    """What the stage starts from. None if that is the teacher."""
    if not origin_step(stage):
        return None
    if origin := checkpoints.latest(stage / ORIGIN):
        return origin
    raise Refusal(f"{stage / ORIGIN} is damaged. Name another {KEY}.")


def record_in(stage: Path) -> dict[str, Any] | None:
    """Where the stage began, and where the one before it now is."""
    return _recorded(stage).get("init_from")


def origin_step(stage: Path) -> int:
    """Of the checkpoint that the stage began from, or 0 if it began from the teacher."""
    return int((record_in(stage) or {}).get("step", 0))


def record_beside(checkpoint: Checkpoint) -> dict[str, Any] | None:
    return _settings_beside(checkpoint).get("init_from")


def check(plan: Plan) -> None:
    """Before any work."""
    origin = _origin(plan)
    if origin is None:
        return
    name = f"{KEY}={plan.config.stage2.init_from}"
    theirs = _settings_beside(origin)
    if changed := changes(theirs.get("settings", {}), settings_of(plan.config, "model.family", *LORA)):
        raise Refusal(f"{name} is of another model or rank ({'; '.join(changed)}). Use the settings that it had.")
    stored = {key: shape for key, shape in origin.shapes().items() if key.startswith("student.model.")}
    if not stored:
        raise Refusal(f"{name} holds no student. Name a checkpoint of stage 2.")
    if stored != _student_shapes(plan):
        raise Refusal(f"{name} is of another model or rank: its tensors are not those that this run trains.")
    if not plan.clears_root and lineage.read(plan, "pretrain"):
        _require_teacher(plan, origin, source.digest_of_transformers(plan.run / "teacher"))
    elif changed := changes(theirs.get("settings", {}), settings_of(plan.config, *MODEL)):
        log.warning("%s was trained with %s. It is refused if the teacher turns out another.", name, "; ".join(changed))


def begin(plan: Plan, teacher: str) -> None:
    """`teacher` is its digest. The new stage is whole before the old one moves."""
    config, folder = plan.config, plan.run / "stage2"
    origin, new = _origin(plan), records.partial_of(folder)
    records.remove(new)
    if origin:
        _require_teacher(plan, origin, teacher)
        records.link_folder(origin.folder, new / ORIGIN / f"checkpoint-{origin.step}")
    for path in (folder / "validation").glob("teacher-*.safetensors") if _has_the_same_samples(plan, teacher) else ():
        records.link_file(path, new / "validation" / path.name)
    aside = resume.place_to_keep(folder) if folder.exists() else None
    began = {
        "checkpoint": config.stage2.init_from,
        "step": origin.step if origin else 0,
        "earlier_stage": aside.name if aside else None,
    }
    record = resume.record_of(config, folder, plan.trained_on("stage2"), teacher)
    records.write_record(new / resume.SETTINGS, record | {"init_from": began})
    if aside:
        log.info("Stage 2 begins again. The earlier one is now in %s.", aside)
        folder.rename(aside)
        if (plan.run / "metrics.jsonl").exists():
            shutil.copyfile(plan.run / "metrics.jsonl", aside / "metrics.jsonl")
    records.publish(folder)


def _has_the_same_samples(plan: Plan, teacher: str) -> bool:
    """Whether the old stage's teacher drew what the new one's would."""
    folder = plan.run / "stage2"
    changed = resume.obstacles(plan.config, folder, plan.trained_on("stage2"))
    return _recorded(folder).get("start") == teacher and all(x.startswith(("stage2.", "method.")) for x in changed)


def _origin(plan: Plan) -> Checkpoint | None:
    named, stage = plan.config.stage2.init_from, plan.run / "stage2"
    if named in (None, TEACHER):
        return None
    found = None
    is_remembered = _recorded(stage).get("settings", {}).get(KEY) == named
    if KEY in plan.given or not is_remembered:
        found = checkpoints.read(Path(str(named)).expanduser())
    if found is None and is_remembered:
        found = checkpoints.latest(stage / ORIGIN)
    if found is None:
        there = [*checkpoints.numbered(stage).values(), *checkpoints.numbered(stage / "best").values(), TEACHER]
        raise Refusal(f"{KEY}={named} is no whole checkpoint. This root has: {', '.join(map(str, there))}.")
    return found


def _recorded(stage: Path) -> dict[str, Any]:
    return records.read_record(stage / resume.SETTINGS) or {}


def _settings_beside(origin: Checkpoint) -> dict[str, Any]:
    """Of its stage. A checkpoint that was copied alone has none."""
    parent = origin.folder.parent
    return _recorded(parent.parent if parent.name in ("best", ORIGIN) else parent)


def _require_teacher(plan: Plan, origin: Checkpoint, teacher: str) -> None:
    if _settings_beside(origin).get("start", teacher) != teacher:
        raise Refusal(
            f"{KEY}={plan.config.stage2.init_from} is of another model: its teacher was not {plan.run / 'teacher'}. "
            "Set it to teacher, or go back in its own root, or set model.init_from to its teacher/ and stage1.steps=0."
        )


def _student_shapes(plan: Plan) -> dict[str, tuple[int, ...]]:
    family, lora = models.family(plan.config.model.family), Lora.of(plan.config.model)
    with torch.device("meta"):
        transformer = family.new_transformer(plan.architecture)
        if lora.rank:
            add_lora(transformer, family, lora)
    return {
        f"student.model.{experts.prefix(family, component)}{name}": tuple(weight.shape)
        for component in denoising_components(family)
        for name, weight in trainable(transformer).items()
    }
