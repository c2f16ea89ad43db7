"""`student/` to `generated/video.mp4`. Every part is loaded from the export, so the export is what gets judged."""

from pathlib import Path
from typing import Any

from torch import Tensor

from oracle.video import write_video
from workflows.debug.trace import tracing
from workflows.evaluation.measures import to_pixels
from workflows.stages.job import Job
from workflows.stages.model_card import student_call


def run(job: Job) -> dict[str, Any]:
    student, seed = job.run / "student", job.config.generation.seed
    call = student_call(job, job.result_of("export")["num_inference_steps"])
    with job.family.text_encoder(student, job.loading) as encode:
        text = encode(job.prompt)
    latents = _sample(job, student, text, call["num_inference_steps"])
    with job.family.video_decoder(student, job.loading) as decode:
        video = to_pixels(decode(latents)[0], "The student's video")
    write_video(job.run.video, video, job.config.video.fps)
    job.tracker.video("generate", 0, "video", job.run.video)
    return call | {"seed": seed}


def _sample(job: Job, student: Path, text: Tensor, steps: int) -> Tensor:
    attend = None if job.plan.attention["sampling"]["name"] == "TORCH_SDPA" else job.attend("sampling")
    with (
        job.family.sampler(student, job.loading, job.config.video, attend) as sampler,
        tracing(sampler.transformer) as tracer,
        job.seeded_sampling(job.config.generation.seed),
    ):
        return sampler(text, text, steps, 1.0, lambda step: setattr(tracer, "step", step))
