"""Stage 2: `teacher/` and the data to `stage2/`."""

import logging
from functools import partial
from typing import Any

from workflows import records
from workflows.methods.dmd2 import DMD2
from workflows.methods.flow import schedule
from workflows.methods.heads import Discriminator
from workflows.methods.sampling import few_step
from workflows.runtime.offloading import is_offloaded
from workflows.stages.job import Job
from workflows.stages.training import Training
from workflows.training import checkpoints

log = logging.getLogger(__name__)


def is_intact(job: Job) -> bool:
    return checkpoints.read(job.run / "stage2" / f"checkpoint-{job.config.stage2.steps}") is not None


def run(job: Job) -> dict[str, Any]:
    stage, config = job.config.stage2, job.config.method
    training = Training(job, "stage2", stage, start="teacher")
    cast = training.cast
    student = cast.learner("student", job.attend("student"), training.attach_probe)
    critic = cast.learner("critic", job.attend("critic"))
    offload = partial(job.loading.place, "transformer") if is_offloaded(job.config.offload, "transformer") else None
    teacher = cast.frozen(job.attend("teacher"), offload)
    head = cast.head("discriminator", lambda: Discriminator(job.shapes.width)) if config.gan_weight else None

    updates = training.run(
        DMD2(config, student.denoiser, teacher.denoiser, critic.denoiser, training.negative, head),
        {
            "student": cast.trainee(student, None, stage.student, config.ema_decay),
            "critic": cast.trainee(critic, head, stage.critic),
        },
        partial(few_step, student.denoiser, sigmas=schedule(config.student_steps, config.schedule_shift)),
    )
    log.info("The student was updated %d times and the critic %d times.", updates["student"], updates["critic"])
    manifest = records.read_record(training.folder / f"checkpoint-{stage.steps}" / checkpoints.MANIFEST)
    counts = {f"{phase}_updates": updates.get(phase, 0) for phase in ("student", "critic", "regression")}
    return {"counts": counts, "checkpoint": manifest}
