"""A stage-2 checkpoint to `student/`, a pipeline that stock diffusers samples correctly."""

import logging
from pathlib import Path
from typing import Any

from workflows.core import records
from workflows.core.errors import JudgedBad, Refusal
from workflows.core.sampling_record import SamplingRecord
from workflows.evaluation.early_stopping import BEST
from workflows.methods.flow import Schedule
from workflows.models.adapters import Lora
from workflows.models.schedulers import few_step_scheduler, require_student_scheduler
from workflows.sampling.checkpoint_weights import CheckpointWeights
from workflows.stages import adapter, model_card
from workflows.stages.job import Job
from workflows.stages.pipelines import same_weights, write_pipeline
from workflows.training import checkpoints

log = logging.getLogger(__name__)


def run(job: Job) -> dict[str, Any]:
    config, teacher = job.config, job.run / "teacher"
    checkpoint = _checkpoint(job)
    prefix = "student.ema" if config.export.weights == "ema" else "student.model"
    student = CheckpointWeights(job.family, teacher, checkpoint, prefix, Lora.of(config.model))
    with records.atomic_folder(job.run / "student") as partial:
        schedule = Schedule.of(config.method)
        write_pipeline(job, teacher, partial, student, few_step_scheduler(*schedule))
        if same_weights(partial, teacher):
            raise JudgedBad(
                f"The student's weights in {checkpoint.folder} equal the teacher's: stage 2 changed nothing.\n"
                "Look at student/grad_norm and student/lr in metrics.jsonl."
            )
        require_student_scheduler(partial, schedule.sigmas, schedule.renoise)
        model_card.write(job, partial, model_card.of_student(job, checkpoint))
        SamplingRecord.of(config, job.run.merged_files).write(partial)
        if job.run.adapter.exists():  # It is of the student that this one replaces.
            log.info("Removing the earlier student's adapter, %s.", job.run.adapter)
            records.discard(job.run.adapter.parent)
    log.info("Exported the %s weights of %s to %s.", config.export.weights, checkpoint.folder, job.run / "student")
    written = adapter.write(job, checkpoint, student) if config.has_adapter else None
    return {"step": checkpoint.step, "num_inference_steps": schedule.steps, "adapter": written}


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
