"""From a named model to the weights, steps and guidance that it is sampled with. Steps are never guessed."""

import json
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workflows import models
from workflows.core import records, sampling_record, saved_settings
from workflows.core.chain import LORA, SCHEDULE
from workflows.core.config.compose import ADDED_KEYS
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.experts import EXPERTS, adapter_files, adapters_in, in_words
from workflows.core.logs import counted
from workflows.datasets.shards import content_key
from workflows.evaluation.early_stopping import BEST
from workflows.methods import expert_rules
from workflows.methods.flow import Schedule
from workflows.models import completeness, hub, source
from workflows.models.adapters import Lora
from workflows.models.overlay import Overlay
from workflows.models.protocol import Architecture, denoising_components
from workflows.sampling.names import ModelRef
from workflows.training import checkpoints

log = logging.getLogger(__name__)

STEPS, SHIFT, SAMPLER = SCHEDULE


@dataclass(frozen=True)
class ResolvedModel:
    """A pipeline on this disk, alone or with an adapter's or a checkpoint's weights in its transformer."""

    name: str
    pipeline: Path
    steps: int
    guidance: float = 1.0
    is_teacher: bool = False
    schedule: Schedule | None = None
    """In place of the pipeline's own scheduler."""
    base: str | None = None
    """The name of `pipeline`, where other weights go into it."""
    adapter: Path | None = None
    checkpoint: checkpoints.Checkpoint | None = None
    prefix: str = ""
    """Of the checkpoint's tensors that are meant: the student's, or its moving average's."""
    lora: Lora = field(default_factory=Lora)
    """What the checkpoint trained."""
    overlay: Overlay = field(default_factory=Overlay)
    guidance_2: float | None = None
    """The low-noise expert's."""
    shift: float | None = None
    """In place of that of a teacher's own scheduler."""

    @property
    def title(self) -> str:
        title = f"{self.name} over {self.base}" if self.base else self.name
        return f"{title} with {self.overlay}" if self.overlay else title

    @property
    def method(self) -> str:
        """How it is sampled, in words."""
        text = f"{counted(self.steps, 'step')} at guidance {self.guidance:g}"
        if self.guidance_2 and self.guidance > 1:
            text += f", then {self.guidance_2:g}"
        if self.schedule or self.shift:
            text += f" and shift {self.schedule.shift if self.schedule else self.shift:g}"
        if self.schedule and not self.schedule.renoise:
            text += ", by Euler's method"
        return text

    def digest(self) -> str:
        """Stored samples and folders of videos are recognised by this, so its value must never change."""
        files = [self.pipeline / "model_index.json", *sorted(self.pipeline.glob("*/*"))]
        if self.adapter:
            files += adapter_files(self.adapter).values()
        elif self.checkpoint:
            files += sorted(self.checkpoint.folder.glob("*"))
        more = self.overlay.digest() if self.overlay else []
        if self.guidance_2 or self.shift:
            more += [self.guidance_2, self.shift]
        return content_key(records.digest_of(files), self.schedule, self.prefix, *more)


def check(model: ModelRef, config: Config) -> Architecture:
    """Refuse a model that would not load, as far as that can be known without downloading its weights."""
    family = models.family(config.model.family)
    key = f"the pipeline under {model.key}" if model.base else model.key
    replaced = model.overlay.transformers
    architecture = source.inspect(str(model.pipeline), family, key, replaced).architecture
    family.shapes(architecture, config.video)  # Refuses a size that this model of the family cannot take.
    if hub.is_folder(str(model.pipeline)):
        completeness.require(model.pipeline, family, f"{key}={model.pipeline}", replaced)
    overlay = model.overlay
    if model.is_adapter:
        _require_a_file_for_each(model, len(denoising_components(family)))
        overlay = overlay.with_adapter(model.path)
    if overlay:
        overlay.check(family, architecture)
    return architecture


def _require_a_file_for_each(adapter: ModelRef, transformers: int) -> None:
    if transformers == 1:
        record = adapter.record()
        if adapter.path.is_dir() or (record and record.expert):
            raise Refusal(f"{adapter} is for two experts, and this model has one transformer. Use wan_a14b's recipe.")
        return
    way_out = "Name a folder that holds two files, one with high_noise in its name and one with low_noise."
    if adapter.path.is_file():
        raise Refusal(f"{adapter} is one adapter alone, and this model has two experts. {way_out}")
    found = adapters_in(adapter.path)
    for component in EXPERTS:
        if (count := len(found.get(component, ()))) != 1:
            raise Refusal(f"{adapter} holds {counted(count, 'adapter')} for the {in_words(component)}. {way_out}")


def resolve_model(model: ModelRef, config: Config, given: Collection[str]) -> ResolvedModel:
    """A student, or a teacher if nothing marks it as a student. `given` are the keys that the user gave."""
    pipeline = fetch(model, config)
    if model.base or STEPS in given or is_student(pipeline):
        return _student(model, pipeline, config, given)
    return _teacher(model, pipeline, config)


def resolve_students(students: Sequence[ModelRef], config: Config, given: Collection[str]) -> list[ResolvedModel]:
    """Where some of them do not say how they are sampled, the given schedule is meant for those alone."""
    pipelines = [fetch(student, config) for student in students]
    silent = [not _trained_schedule(*pair) for pair in zip(students, pipelines, strict=True)]
    resolved = []
    for student, pipeline, is_silent in zip(students, pipelines, silent, strict=True):
        meant = given if is_silent or not any(silent) else ()
        resolved.append(_student(student, pipeline, config, meant))
    return resolved


def resolve_teacher(model: ModelRef, config: Config) -> ResolvedModel:
    return _teacher(model, fetch(model, config), config)


def is_student(pipeline: Path) -> bool:
    """An Euler student has a teacher's kind of scheduler, so only its record tells them apart."""
    return sampling_record.of_pipeline(pipeline) is not None or renoises(pipeline)


def renoises(pipeline: Path) -> bool:
    """Whether its scheduler adds fresh noise between steps, as only a student's does."""
    try:
        scheduler = json.loads((pipeline / "scheduler/scheduler_config.json").read_bytes())
        return bool(scheduler.get("stochastic_sampling"))
    except (OSError, ValueError, AttributeError) as error:
        raise Refusal(f"{pipeline} has no readable scheduler: {error}") from None


def fetch(model: ModelRef, config: Config) -> Path:
    name = str(model.pipeline)
    if hub.is_folder(name):
        return model.pipeline
    outline = models.outline(config.model.family)
    replaced = model.overlay.transformers
    folder = source.fetch(name, outline, sampling_record.FILE, "README.md", replaced=replaced)
    completeness.require(folder, outline, name, replaced)
    return folder


def _teacher(model: ModelRef, pipeline: Path, config: Config) -> ResolvedModel:
    evaluation = config.evaluation
    return ResolvedModel(
        str(model.path),
        pipeline,
        evaluation.teacher_steps,
        evaluation.teacher_guidance[0],
        is_teacher=True,
        overlay=model.overlay,
        guidance_2=evaluation.teacher_guidance_2,
        shift=evaluation.teacher_shift,
    )


def _student(model: ModelRef, pipeline: Path, config: Config, given: Collection[str]) -> ResolvedModel:
    trained = _trained_schedule(model, pipeline)
    steps = config.method.student_steps if STEPS in given else trained.get(STEPS)
    shift = config.method.schedule_shift if SHIFT in given else trained.get(SHIFT)
    if model.is_adapter and (steps is None or shift is None):
        raise Refusal(f"{model} does not say how it is sampled. Give {STEPS} and {SHIFT}.")
    if steps is None:
        raise Refusal(f"{model} does not say how many steps it takes. Give them, as in {STEPS}=4.")

    sampler = config.method.sampler if SAMPLER in given else _usual_sampler(model, pipeline, trained)
    asked = {STEPS: steps, SHIFT: shift, SAMPLER: sampler}
    for key, value in trained.items():
        if asked[key] != value:
            log.warning(
                "%s was trained with %s=%s, and is sampled with %s as asked.",
                model.path,
                key,
                _shown(value),
                _shown(asked[key]),
            )
    student = ResolvedModel(str(model.path), pipeline, int(steps), overlay=model.overlay)
    if not model.base and (asked == trained or shift is None):
        # The pipeline's own scheduler will do. Ours is built for one number of steps.
        if trained and steps != trained[STEPS]:
            raise Refusal(f"{model} does not say which shift it takes. With other steps, give {SHIFT} too.")
        if sampler == _sampler_name(renoises(pipeline)):
            return student
        if shift is None:
            raise Refusal(f"The scheduler of {model} takes another kind of step than {sampler}. Give {SHIFT} too.")

    schedule = Schedule(int(steps), float(shift or 1), renoise=sampler == "renoise")
    outline = models.outline(config.model.family)
    if len(denoising_components(outline)) > 1:
        expert_rules.check_schedule(schedule, outline.boundary(source.describe(pipeline, outline, str(pipeline))))
    student = replace(student, schedule=schedule)
    if model.is_adapter:
        return replace(student, base=str(model.base), adapter=model.path)
    if model.is_checkpoint:
        return _with_checkpoint(model, student, config)
    return student


def _usual_sampler(model: ModelRef, pipeline: Path, trained: dict[str, Any]) -> str:
    if SAMPLER in trained:
        return trained[SAMPLER]
    if not model.is_adapter:
        return _sampler_name(renoises(pipeline))
    log.warning(
        "%s does not say which kind of step it takes, and is sampled by re-noising. Give %s=euler or renoise.",
        model.path,
        SAMPLER,
    )
    return "renoise"


def _sampler_name(renoise: bool) -> str:
    return "renoise" if renoise else "euler"


def _shown(value: float | str | None) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def _trained_schedule(model: ModelRef, pipeline: Path) -> dict[str, Any]:
    """The steps, shift and sampler that a student of ours was trained with. The first release stored no shift."""
    if model.is_checkpoint:
        settings = ADDED_KEYS | _stage_record(model)["settings"]
        return {key: settings[key] for key in SCHEDULE}
    record = model.record() if model.is_adapter else sampling_record.of_pipeline(pipeline)
    if record is None:
        return {}
    trained = {STEPS: record.steps, SHIFT: record.shift, SAMPLER: _sampler_name(record.renoise)}
    return {key: value for key, value in trained.items() if value is not None}


def _stage_record(checkpoint: ModelRef) -> dict:
    """What the stage that saved it was started with."""
    stage = checkpoint.path.absolute().parent
    if stage.name == BEST:
        stage = stage.parent
    record = records.read_record(stage / saved_settings.FILE)
    if not record or STEPS not in record["settings"]:
        raise Refusal(
            f"{checkpoint} has no {saved_settings.FILE} of stage 2 beside it, so its steps are unknown. "
            "Keep it in stage2/."
        )
    return record


def _with_checkpoint(model: ModelRef, student: ResolvedModel, config: Config) -> ResolvedModel:
    record = _stage_record(model)
    if record["start"] != source.digest_of_transformers(student.pipeline):
        raise Refusal(f"{model} was distilled from another teacher than {model.base}.")
    checkpoint = checkpoints.read(model.path)
    if checkpoint is None:
        raise Refusal(f"{model} is damaged or half-written.")
    settings = ADDED_KEYS | record["settings"]
    has_ema = bool(settings["method.ema_decay"])
    prefix = "student.ema" if config.export.weights == "ema" and has_ema else "student.model"
    lora = Lora(*(settings[key] for key in LORA))
    return replace(student, base=str(model.base), checkpoint=checkpoint, prefix=prefix, lora=lora)
