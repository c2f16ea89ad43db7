"""What a user can name as a model: a run, a pipeline, an adapter or a checkpoint."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workflows import models
from workflows.core import records, sampling_record, saved_settings
from workflows.core.config.compose import KEYS, is_under
from workflows.core.config.printing import command
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.experts import adapter_files, adapters_in
from workflows.core.folder import ADAPTER, MARKER, RunFolder
from workflows.core.sampling_record import SamplingRecord
from workflows.evaluation.early_stopping import BEST
from workflows.models.overlay import Mark, Overlay
from workflows.models.protocol import denoising_components
from workflows.training import checkpoints

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelRef:
    """A pipeline's folder or hub name, an adapter's file, a folder of two experts' adapters, or a checkpoint."""

    key: str
    """The key that named it, for messages."""
    path: Path
    base: Path | None = None
    """The pipeline that an adapter's or a checkpoint's weights go into. `with_base` finds it."""
    overlay: Overlay = field(default_factory=Overlay)
    """What is laid over that pipeline's transformer. `with_overlay` finds it."""

    def __str__(self) -> str:
        return f"{self.key}={self.path}"

    @property
    def is_adapter(self) -> bool:
        return self.path.is_file() or bool(adapters_in(self.path))

    @property
    def is_checkpoint(self) -> bool:
        return (self.path / checkpoints.MANIFEST).exists()

    @property
    def pipeline(self) -> Path:
        return self.base or self.path

    @property
    def run(self) -> RunFolder | None:
        """The root that it lies in."""
        if self.path.exists():
            for place in self.path.absolute().parents[:3]:
                if (place / MARKER).is_file():
                    return RunFolder(place)
        return None

    def record(self) -> SamplingRecord | None:
        if self.is_adapter:
            return sampling_record.of_adapter(next(iter(adapter_files(self.path).values())))
        return sampling_record.of_pipeline(self.path)

    def run_settings(self) -> dict[str, Any]:
        """Every key of the run that it lies in. There are none if it lies in no run."""
        saved = saved_settings.read(self.run) if self.run else None
        return saved.as_seen_from_here() if saved else {}

    def merged_files(self) -> list[Mark]:
        """The files that a pipeline's weights already hold, or that an adapter was trained over."""
        if record := self.record():
            return record.beneath
        return self.run.merged_files if self.run else []

    def sampling_settings(self) -> dict[str, Any]:
        """The size, precision and so on that it was made for, as far as it or its run says."""
        record = self.record()
        stored = self.run_settings() | (record.settings if record else {})
        return {key: stored[key] for key in stored if key in KEYS and is_under(key, sampling_record.KEYS)}


def to_generate_from(config: Config) -> ModelRef:
    found = find("generation.pipeline", config.generation.pipeline or config.root)
    if len(found) > 1:
        raise Refusal(f"generation.pipeline names {len(found)} checkpoints. Choose one, such as {found[-1].path}.")
    return found[0]


def students_to_compare(config: Config) -> list[ModelRef]:
    named = config.evaluation.student
    return find("evaluation.student", config.root if named is None else named)


def teacher_to_compare(config: Config, student: ModelRef) -> ModelRef:
    """`evaluation.teacher`, or else the teacher of the student's run."""
    if config.evaluation.teacher:
        path = Path(config.evaluation.teacher).expanduser()
        is_run = RunFolder(path).manifest("pretrain")
        return ModelRef("evaluation.teacher", path / "teacher" if is_run else path)
    run = student.run or RunFolder(Path(config.root))
    if not run.manifest("pretrain"):
        raise Refusal(f"{student} lies in no run, so its teacher is unknown. Give evaluation.teacher.")
    return ModelRef("evaluation.teacher", run / "teacher")


def find(key: str, value: Any) -> list[ModelRef]:
    """The models that `value` names. It is one name, or a list of them."""
    names = value if isinstance(value, list) else [value]
    if not names:
        raise Refusal(f"{key} is an empty list. Name a pipeline, a run, a checkpoint or an adapter.")
    paths = []
    for name in names:
        paths += _expand(key, Path(str(name)).expanduser())
    return [ModelRef(key, path) for path in dict.fromkeys(paths)]


def _expand(key: str, path: Path) -> list[Path]:
    """A root means its student, `stage2/` all its checkpoints, and an adapter's folder the file in it."""
    if (path / MARKER).is_file():
        run = RunFolder(path)
        if not run.manifest("export"):
            raise Refusal(f"{key}={path} is a run with no finished student/. Export one, or name {path}/stage2.")
        if cause := run.outdated_by("export"):
            raise Refusal(
                f"{run / 'student'} is out of date: {cause} ran after it was made. Bring it up to date with "
                f"`{command('e2e', {'root': path, 'resume': True})}`. To sample the old one, name {run / 'student'}."
            )
        return [run / "student"]
    saved = [*reversed(checkpoints.numbered(path).values()), *checkpoints.numbered(path / BEST).values()]
    if saved:
        return saved
    if (path / ADAPTER).is_file() and not (path / "model_index.json").exists():
        return [path / ADAPTER]
    return [path]


def warn_if_outdated(model: ModelRef) -> None:
    run = model.run
    if run and model.path.absolute() in (run / "student", run.adapter) and (cause := run.outdated_by("export")):
        log.warning("%s is out of date: %s ran after it was made. It is sampled as it is.", model.path, cause)


def with_base(model: ModelRef, config: Config, chosen: Collection[str], teacher: ModelRef | None = None) -> ModelRef:
    """Find the pipeline under an adapter or a checkpoint. `chosen` are the keys that the user set."""
    if not (model.is_adapter or model.is_checkpoint):
        return model
    named = config.model.init_from
    # The run holds a copy of the model that it started from, so naming that again changes nothing.
    if "model.init_from" in chosen and named and named != model.run_settings().get("model.init_from"):
        return replace(model, base=Path(named).expanduser())
    if model.run:
        return replace(model, base=model.run / ("base" if model.is_adapter else "teacher"))
    if teacher:
        return replace(model, base=teacher.path)
    if named:
        return replace(model, base=Path(named))
    raise Refusal(f"{model} holds only weights. Name the pipeline that they go into with model.init_from.")


def with_overlay(model: ModelRef, config: Config, keeps_its_weights: bool = False) -> ModelRef:
    """Add `model.transformer` and `model.loras`, but for the files that the pipeline already holds."""
    given = Overlay.of(config.model)
    given.check_headers()
    held = ModelRef(model.key, model.pipeline).merged_files()

    def held_as(file: Path) -> list[str]:
        """A large file takes long to hash, and is not yet known to fit."""
        return [name for name, sha in held if sha == records.file_hash(file).hex()]

    transformers = {}
    if not keeps_its_weights:
        transformers = {component: file for component, file in given.transformers.items() if not held_as(file)}
    if transformers and model.is_checkpoint:
        raise Refusal(f"{model} brings its own transformer. Leave model.transformer out, or export an adapter.")
    if transformers and held:
        if len(transformers) < len(denoising_components(models.outline(config.model.family))):
            raise Refusal(f"{model.pipeline} already holds {held[0][0]}. Give both experts' files, or another base.")
        held = []
    loras = []
    for lora in given.loras:
        names = held_as(lora.path)
        if not names:
            loras.append(lora)
        elif not any(name.endswith(f":{lora.how}") for name in names):
            raise Refusal(f"{model.pipeline} already holds {names[0]}, and model.loras gives it another strength.")
    overlay = Overlay(transformers, tuple(loras))

    beneath = model.merged_files() if model.is_adapter else []
    if beneath:
        present = {sha for _, sha in (*held, *overlay.marks())}
        if absent := [name for name, sha in beneath if sha not in present]:
            log.warning("%s was trained over %s, and is sampled without.", model.path, " and ".join(absent))
    return replace(model, overlay=overlay)
