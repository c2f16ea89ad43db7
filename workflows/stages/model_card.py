"""The student's README. A pipeline does not store its steps or guidance, and the defaults are the teacher's."""

from typing import Any

from workflows.methods.flow import schedule
from workflows.stages.job import Job
from workflows.training.checkpoints import Checkpoint


def student_call(job: Job, steps: int) -> dict[str, Any]:
    video = job.config.video
    return {
        "prompt": job.plan.prompt,
        "height": video.height,
        "width": video.width,
        "num_frames": video.num_frames,
        "num_inference_steps": steps,
        "guidance_scale": 1.0,
    }


def model_card(job: Job, checkpoint: Checkpoint) -> str:
    config, method = job.config, job.config.method
    arguments = "".join(f"    {key}={value!r},\n" for key, value in student_call(job, method.student_steps).items())
    sigmas = ", ".join(f"{sigma:.4g}" for sigma in schedule(method.student_steps, method.schedule_shift))
    dtypes = f'{{"default": torch.{config.model.dtype}, "vae": torch.{config.model.vae_dtype}}}'
    tiling = "pipe.vae.enable_tiling()\n" if config.model.vae_tiling else ""
    return f"""---
library_name: diffusers
pipeline_tag: text-to-video
tags: [distillgate, dmd2]
---

# A {method.student_steps}-step student

Distilled with DMD2: {checkpoint.updates.get("student", 0)} student updates in {checkpoint.step} steps, with
{job.plan.attention["student"]["name"]} attention. These are the `{config.export.weights}` weights.
The teacher's licence applies to them.

Pass the steps and the guidance as below: the pipeline's defaults are wrong for a student. Its scheduler calls it at
sigmas {sigmas}, and re-noises from torch's global generator, which `generator=` does not seed.

```python
import torch
from diffusers import DiffusionPipeline

pipe = DiffusionPipeline.from_pretrained("student", dtype={dtypes})
pipe.to("{job.world.device.type}")
{tiling}torch.manual_seed({config.generation.seed})
frames = pipe(
{arguments}).frames[0]  # {config.video.fps:g} frames a second
```
"""
