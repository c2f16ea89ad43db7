"""Stage 1: `base/` and the data to `stage1/` and `teacher/`."""

from typing import Any

from torch import Tensor

from workflows import records
from workflows.methods.finetune import Finetune
from workflows.methods.flow import schedule
from workflows.methods.heads import PositionHead
from workflows.methods.method import Batch
from workflows.methods.sampling import euler_path
from workflows.models.loading import release_memory
from workflows.stages.job import Job
from workflows.stages.pipelines import trained_transformer, write_pipeline
from workflows.stages.training import Training
from workflows.training.checkpoints import Checkpoint
from workflows.training.rivals import RivalClips


def run(job: Job) -> dict[str, Any]:
    updates = _train(job)
    release_memory()
    return {"updates": updates["teacher"], "weights": job.world.on_main(lambda: _export_teacher(job, updates))}


def _train(job: Job) -> dict[str, int]:
    stage, evaluation = job.config.stage1, job.config.evaluation
    training = Training(job, "stage1", stage, start="base")
    cast = training.cast
    teacher = cast.learner("teacher", job.attend("teacher"), training.attach_probe)
    head = None
    if stage.position_aid:
        head = cast.head("position", lambda: PositionHead(job.shapes.width, job.shapes.token_grid))

    def sample(batch: Batch) -> Tensor:
        sigmas = schedule(evaluation.teacher_steps, stage.shift)
        return euler_path(teacher.denoiser, batch, sigmas, training.negative, evaluation.teacher_guidance[0])[1]

    rivals = RivalClips(job.store, training.latent_scale, stage.rival_clips) if stage.rival_clips else None
    method = Finetune(stage, teacher.denoiser, training.no_caption, head, rivals)
    return training.run(method, {"teacher": cast.trainee(teacher, head, stage.optimizer)}, sample)


def _export_teacher(job: Job, updates: dict[str, int]) -> str:
    steps, base = job.config.stage1.steps, job.run / "base"
    checkpoint = Checkpoint(job.run / "stage1" / f"checkpoint-{steps}", steps, updates)
    with records.atomic_folder(job.run / "teacher") as partial:
        write_pipeline(job, base, partial, trained_transformer(job, base, checkpoint, "teacher.model"))
    return records.digest(job.run / "teacher" / "transformer")
