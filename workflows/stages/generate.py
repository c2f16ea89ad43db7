"""`student/` to `generated/video.mp4`. Every part is loaded from the export, so the export is what gets judged."""

import logging
from typing import Any

from oracle.video import write_video
from workflows.datasets import images
from workflows.datasets.sample import sample_of
from workflows.sampling.sampler import encode_prompts, open_sampler
from workflows.stages.job import Job
from workflows.stages.references import image_of
from workflows.stages.snippet import student_call

log = logging.getLogger(__name__)


def run(job: Job) -> dict[str, Any]:
    config, plan = job.config, job.plan
    student = job.student()
    seed = config.generation.seed
    starts = {case: image_of(job, case.request) for case in plan.cases}
    texts = encode_prompts(job.loader, student, [case.request.prompt for case in plan.cases])
    # The transformer is let go before the VAE is loaded.
    with open_sampler(job.loader, student, texts, job.student_attention(), traced=True) as sampler:
        latents = {case: sampler.sample(case.request.prompt, starts[case], [seed]).latents for case in plan.cases}

    check_video = sample_of(config).check_video if config.evaluation.checker else None
    with job.loader.decoder(student.pipeline) as decode:
        for case, image in starts.items():
            if image is not None:
                images.write(plan.image_of(case), image)
            (video,) = decode(latents[case], "The student's video")
            write_video(plan.video_of(case), video, config.video.fps)
            log.info("Wrote %s, the student's video of %r.", plan.video_of(case), case.request.prompt[:80])
            if check_video:
                fault = check_video(video, case.request.prompt, image).fault
                log.info("The checker finds %s.", f"that {fault}" if fault else "it right")
    job.tracker.video("generate", 0, "video", job.run.video)
    return student_call(job, student.steps) | {"seed": seed}
