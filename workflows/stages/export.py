"""A stage-2 checkpoint to `student/`, a pipeline that stock diffusers samples correctly."""

import logging
from pathlib import Path
from typing import Any

from oracle.files import atomic_path
from workflows.core import records
from workflows.core.errors import JudgedBad, Refusal
from workflows.core.experts import in_words
from workflows.core.folder import SINGLE_FILES
from workflows.core.sampling_record import SamplingRecord
from workflows.evaluation.early_stopping import BEST
from workflows.methods.flow import Schedule
from workflows.models import weights
from workflows.models.adapters import Lora
from workflows.models.schedulers import few_step_scheduler, require_student_scheduler
from workflows.sampling import checkpoint_weights
from workflows.stages import adapter, model_card
from workflows.stages.job import Job
from workflows.stages.pipelines import same_weights, write_pipeline
from workflows.training import checkpoints

log = logging.getLogger(__name__)


def run(job: Job) -> dict[str, Any]:
    config, teacher = job.config, job.run / "teacher"
    checkpoint = _checkpoint(job)
    prefix = "student.ema" if config.export.weights == "ema" else "student.model"
    student = checkpoint_weights.of_each(job.family, teacher, checkpoint, prefix, Lora.of(config.model))
    with records.atomic_folder(job.run / "student") as partial:
        schedule = Schedule.of(config.method)
        write_pipeline(job, teacher, partial, student, few_step_scheduler(*schedule))
        for component in student:
            if same_weights(partial, teacher, component):
                where = f" for the {in_words(component)}" if len(student) > 1 else ""
                raise JudgedBad(
                    f"The student's weights in {checkpoint.folder} equal the teacher's{where}: stage 2 changed "
                    "nothing.\nLook at student/grad_norm and student/lr in metrics.jsonl."
                )
        require_student_scheduler(partial, schedule.sigmas, schedule.renoise)
        model_card.write_for_student(job, partial, checkpoint)
        SamplingRecord.of(config, job.run.merged_files).write(partial)
        _remove_the_earlier_students_files(job)
    log.info("Exported the %s weights of %s to %s.", config.export.weights, checkpoint.folder, job.run / "student")
    if config.export.single_file:
        for component in student:
            _write_single_file(job, component)
    written = adapter.write(job, checkpoint, student) if config.has_adapter else None
    return {"step": checkpoint.step, "num_inference_steps": schedule.steps, "adapter": written}


def _remove_the_earlier_students_files(job: Job) -> None:
    if job.run.adapter.exists():
        log.info("Removing the earlier student's adapter, %s.", job.run.adapter)
        records.discard(job.run / "lora")
    for file in job.run.single_files:
        log.info("Removing the earlier student's %s.", file)
        file.unlink()


def _write_single_file(job: Job, component: str) -> None:
    """By its makers' names, and in the types that the student is judged in."""
    family, student, record = job.family, job.run / "student", job.record(component)
    stored = weights.SafetensorsWeights(student, component)
    likes = weights.empty(family, student, job.loading.dtype, component).state_dict()
    names = {family.own_name(name): name for name in likes}
    path = job.run / SINGLE_FILES[record.expert]
    with atomic_path(path) as partial:
        renamed = {own: likes[name] for own, name in names.items()}
        weights.write_file(partial, renamed, lambda own: stored[names[own]], record.as_header())
    log.info("Wrote %s.", path)


def _checkpoint(job: Job) -> checkpoints.Checkpoint:
    named = job.config.export.checkpoint
    if named in (None, BEST):
        found = checkpoints.latest(job.run / "stage2" / (named or ""))
    else:
        found = checkpoints.read(Path(named))
    if found is None:
        raise Refusal(
            f"{named or job.run / 'stage2'} holds no whole checkpoint. Run workflows.distill with resume=true."
        )
    return found
