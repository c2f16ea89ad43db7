"""`student/` to `generated/video.mp4`. Every part is loaded from the export, so the export is what gets judged."""

import logging
from typing import Any

from torch import Tensor

from oracle.video import write_video
from workflows.datasets import images
from workflows.debug.trace import tracing
from workflows.evaluation.samples import to_pixels
from workflows.models.protocol import Condition
from workflows.stages.job import Job
from workflows.stages.model_card import student_call
from workflows.stages.references import image_of, starting_at
from workflows.toy import checker

log = logging.getLogger(__name__)


def run(job: Job) -> dict[str, Any]:
    student, seed, steps = job.run / "student", job.config.generation.seed, job.run.student_steps
    plans = job.plan.per_prompt()
    starts = [image_of(job, plan.request) for plan in plans]
    with job.family.text_encoder(student, job.loading) as encode:
        conditions = [starting_at(image, encode(plan.prompt)) for plan, image in zip(plans, starts, strict=True)]
    samples = _sample(job, conditions, steps)
    with job.family.video_decoder(student, job.loading) as decode:
        for plan, image, latents in zip(plans, starts, samples, strict=True):
            if image is not None:
                images.write(plan.image, image)
            video = to_pixels(decode(latents)[0], "The student's video")
            write_video(plan.video, video, job.config.video.fps)
            log.info("Wrote %s.", plan.video)
            if job.config.evaluation.checker:
                fault = checker.check(video, plan.prompt, image).fault
                log.info("The checker finds %s.", f"that {fault}" if fault else "it right")
    job.tracker.video("generate", 0, "video", job.run.video)
    return student_call(job, steps) | {"seed": seed}


def _sample(job: Job, conditions: list[Condition], steps: int) -> list[Tensor]:
    samples = []
    with (
        job.family.sampler(job.run / "student", job.loading, job.student_attention()) as sampler,
        tracing(sampler.transformer) as tracer,
    ):
        for condition in conditions:
            with job.seeded_sampling(job.config.generation.seed):
                samples.append(sampler(condition, condition, job.config.video, steps, 1.0, tracer.begin_step))
    return samples
