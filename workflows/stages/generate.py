"""`student/` to `generated/video.mp4`. Every part is loaded from the export, so the export is what gets judged."""

from typing import Any

from torch import Tensor

from oracle.video import write_video
from workflows.debug.trace import tracing
from workflows.evaluation.measures import to_pixels
from workflows.models.protocol import Condition
from workflows.stages.job import Job
from workflows.stages.model_card import student_call


def run(job: Job) -> dict[str, Any]:
    student, seed, steps = job.run / "student", job.config.generation.seed, job.run.student_steps
    with job.family.text_encoder(student, job.loading) as encode:
        condition = {**job.image_for(job.plan.prompt), **encode(job.plan.prompt)}
    latents = _sample(job, condition, steps)
    with job.family.video_decoder(student, job.loading) as decode:
        video = to_pixels(decode(latents)[0], "The student's video")
    write_video(job.run.video, video, job.config.video.fps)
    job.tracker.video("generate", 0, "video", job.run.video)
    return student_call(job, steps) | {"seed": seed}


def _sample(job: Job, condition: Condition, steps: int) -> Tensor:
    # With plain attention the judged video is, bit for bit, what a user of the stock pipeline gets.
    attend = None if job.plan.attention["sampling"]["name"] == "TORCH_SDPA" else job.attend("sampling")
    with (
        job.family.sampler(job.run / "student", job.loading, attend) as sampler,
        tracing(sampler.transformer) as tracer,
        job.seeded_sampling(job.config.generation.seed),
    ):
        return sampler(condition, condition, job.config.video, steps, 1.0, tracer.begin_step)
