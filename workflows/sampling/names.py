"""From what a user names as a model to what is sampled. A student's steps are read or given, and never guessed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from workflows import models
from workflows.core import records, sampling_record, saved_settings
from workflows.core.chain import LORA
from workflows.core.config.compose import ADDED_KEYS
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.folder import ADAPTER, MARKER, RunFolder
from workflows.core.sampling_record import SamplingRecord
from workflows.evaluation.early_stopping import BEST
from workflows.methods.flow import Schedule
from workflows.models import adapters, hub, source
from workflows.models.protocol import Architecture
from workflows.sampling.model import ResolvedModel, renoises
from workflows.stages.resume import SETTINGS
from workflows.training import checkpoints

STEPS, SHIFT = "method.student_steps", "method.schedule_shift"


@dataclass(frozen=True)
class ModelRef:
    """A pipeline's folder or hub name, an adapter's file, or a checkpoint's folder."""

    key: str
    path: Path

    def __str__(self) -> str:
        return f"{self.key}={self.path}"

    @property
    def is_adapter(self) -> bool:
        return self.path.is_file()

    @property
    def is_checkpoint(self) -> bool:
        return (self.path / checkpoints.MANIFEST).exists()

    @property
    def run(self) -> RunFolder | None:
        """The root that it lies in."""
        places = self.path.absolute().parents[:3] if self.path.exists() else ()
        return next((RunFolder(place) for place in places if (place / MARKER).is_file()), None)

    def usage(self) -> SamplingRecord | None:
        return sampling_record.of_adapter(self.path) if self.is_adapter else sampling_record.of_pipeline(self.path)

    def habits(self) -> dict[str, Any]:
        """The keys that it was sampled with, as far as it or its root says."""
        memory, found = self.run and saved_settings.read(self.run), self.usage()
        stored = (memory.settings if memory else {}) | (found.settings if found else {})
        under = tuple(f"{key}." for key in sampling_record.KEYS)
        return {key: value for key, value in stored.items() if f"{key}.".startswith(under)}


def listed(key: str, value: Any) -> list[ModelRef]:
    """A root stands for its student, and a `stage2/` for all its checkpoints."""
    paths: list[Path] = []
    for path in (Path(str(each)).expanduser() for each in (value if isinstance(value, list) else [value])):
        if (path / MARKER).is_file():
            if not RunFolder(path).manifest("export"):
                raise Refusal(f"{key}={path} is a run with no finished student/. Export one, or name {path}/stage2.")
            paths.append(path / "student")
        elif found := [*reversed(checkpoints.numbered(path).values()), *checkpoints.numbered(path / BEST).values()]:
            paths += found
        else:
            is_adapter = (path / ADAPTER).is_file() and not (path / "model_index.json").exists()
            paths.append(path / ADAPTER if is_adapter else path)
    if not paths:
        raise Refusal(f"{key} is an empty list. Name a pipeline, a run, a checkpoint or an adapter.")
    return [ModelRef(key, path) for path in dict.fromkeys(paths)]


def pipeline_of(named: ModelRef, otherwise: str | None) -> ModelRef:
    """The pipeline that it is, or that its weights go into."""
    if not (named.is_adapter or named.is_checkpoint):
        return named
    if run := named.run:
        return ModelRef(named.key, run / ("base" if named.is_adapter else "teacher"))
    if otherwise is None:
        raise Refusal(f"{named} holds only weights. Name the pipeline that they go into with model.init_from.")
    return ModelRef(f"the pipeline under {named.key}", Path(otherwise))


def survey(pipeline: ModelRef, config: Config) -> Architecture:
    outline = models.outline(config.model.family)
    architecture = source.inspect(str(pipeline.path), outline, pipeline.key).architecture
    outline.shapes(architecture, config.video)  # Refuses a size that this model of the family cannot take.
    return architecture


def check_adapter(named: ModelRef, config: Config, architecture: Architecture) -> None:
    family = models.family(config.model.family)
    with torch.device("meta"):
        skeleton = family.new_transformer(architecture)
    adapters.attach(family, skeleton, named.path)


def fetched(pipeline: ModelRef, config: Config) -> Path:
    name, outline = str(pipeline.path), models.outline(config.model.family)
    return pipeline.path if hub.is_folder(name) else source.fetch(name, outline, "sampling.json", "README.md")


def subject(named: ModelRef, pipeline: Path, config: Config, given: set[str], may_teach: bool) -> ResolvedModel:
    """With `may_teach`, a pipeline that nothing marks as a student is sampled as a teacher."""
    bare, method = ResolvedModel(str(named.path), pipeline, config.method.student_steps), config.method
    if named.is_checkpoint:
        return _of_checkpoint(named, bare, config)
    found = named.usage() if named.is_adapter else sampling_record.of_pipeline(pipeline)
    if named.is_adapter:
        if not found and not {STEPS, SHIFT} <= given:
            raise Refusal(f"{named} does not say how it is sampled. Give {STEPS} and {SHIFT}.")
        schedule = Schedule(found.steps, found.shift or 1.0, found.renoise) if found else Schedule.of(method)
        return replace(bare, steps=schedule.steps, schedule=schedule, adapter=named.path)
    if found or STEPS in given:
        return replace(bare, steps=found.steps) if found else bare
    if not may_teach or renoises(pipeline):
        raise Refusal(f"{named} does not say how many steps it takes. Give them, as in {STEPS}=4.")
    return replace(bare, steps=config.evaluation.teacher_steps, guidance=config.evaluation.teacher_guidance[0])


def _of_checkpoint(named: ModelRef, bare: ResolvedModel, config: Config) -> ResolvedModel:
    stage = named.path.absolute().parent
    began = records.read_record((stage.parent if stage.name == BEST else stage) / SETTINGS)
    if not began or STEPS not in began["settings"]:
        raise Refusal(f"{named} has no {SETTINGS} of stage 2 beside it, so its steps are unknown. Keep it in stage2/.")
    if began["start"] != records.digest(bare.pipeline / "transformer"):
        raise Refusal(f"{named} was distilled from another teacher than {bare.pipeline}.")
    if not checkpoints.read(named.path):
        raise Refusal(f"{named} is damaged or half-written.")
    settings = ADDED_KEYS | began["settings"]
    schedule = Schedule(settings[STEPS], settings[SHIFT])
    prefix = "student.ema" if config.export.weights == "ema" and settings["method.ema_decay"] else "student.model"
    lora = adapters.Lora(*(settings[key] for key in LORA))
    return replace(bare, steps=schedule.steps, schedule=schedule, checkpoint=named.path, prefix=prefix, lora=lora)
