"""The READMEs of the student and its adapter. A pipeline's own steps and guidance are the teacher's."""

from pathlib import Path
from typing import Any

from workflows.datasets import images
from workflows.methods.flow import Schedule
from workflows.models import hub
from workflows.models.schedulers import scheduler_arguments
from workflows.stages.job import Job
from workflows.stages.references import image_of
from workflows.training.checkpoints import Checkpoint


def write(job: Job, folder: Path, card: str) -> None:
    (folder / "README.md").write_text(card, encoding="utf-8")
    if (image := image_of(job, job.plan.request)) is not None:
        images.write(folder / "image.png", image)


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


def of_student(job: Job, checkpoint: Checkpoint) -> str:
    heading = f"A {job.config.method.student_steps}-step student"
    fits = job.family.handover(job.plan.architecture, job.loading).fits_comfyui
    loading = "Load the transformer's weights" if fits else "It knows this model by other names, so load an adapter"
    return _card(job, checkpoint, heading, "", _code(job, "student"), loading)


def of_adapter(job: Job, checkpoint: Checkpoint, found: dict[str, Any]) -> str:
    config = job.config
    base = config.model.init_from or "base"
    scheduler = ", ".join(f"{key}={x!r}" for key, x in scheduler_arguments(*Schedule.of(config.method)).items())
    adapting = (
        'pipe.load_lora_weights("lora", weight_name="pytorch_lora_weights.safetensors")\n'
        f"pipe.fuse_lora()\npipe.scheduler = FlowMatchEulerDiscreteScheduler({scheduler})\n"
    )
    origin = "It was extracted by SVD over every linear layer. " * bool(config.export.lora_rank)
    about = f"\nIt goes over the pipeline that the call below loads. {origin}{found['gap']}\n"
    heading = f"An adapter for sampling in {config.method.student_steps} steps"
    return _card(job, checkpoint, heading, about, _code(job, base, adapting), "Load the file at a strength of 1")


def _code(job: Job, pipeline: str, adapting: str = "") -> str:
    config, (kind, setup, _) = job.config, job.family.handover(job.plan.architecture, job.loading)
    call = student_call(job, config.method.student_steps)
    arguments = "".join(f"    {key}={value!r},\n" for key, value in call.items())
    picture = f'    image=load_image("{"lora" if adapting else pipeline}/image.png"),\n' * bool(job.family.image_keys)
    loader = "from diffusers.utils import load_image\n" * bool(picture)
    dtypes = f'{{"default": torch.{config.model.dtype}, "vae": torch.{config.model.vae_dtype}}}'
    tiling = "pipe.vae.enable_tiling()\n" if config.model.vae_tiling else ""
    source = f'"{pipeline}"' if pipeline.isalpha() else repr(pipeline)
    if adapting and job.plan.source:
        source = "{!r}, revision={!r}".format(*hub.split(job.plan.source))
    return f"""import torch
from diffusers import {kind}{", FlowMatchEulerDiscreteScheduler" * bool(adapting)}
{loader}
pipe = {kind}.from_pretrained({source}, dtype={dtypes})
{setup}{adapting}pipe.to("{job.world.device.type}")
{tiling}torch.manual_seed({config.generation.seed})
frames = pipe(
{picture}{arguments}).frames[0]  # {config.video.fps:g} frames a second"""


def _card(job: Job, checkpoint: Checkpoint, heading: str, about: str, code: str, loading: str) -> str:
    config, schedule = job.config, Schedule.of(job.config.method)
    sigmas = ", ".join(f"{sigma:.4g}" for sigma in schedule.sigmas)
    between = "re-noises from torch's global generator, which `generator=` does not seed"
    return f"""---
library_name: diffusers
pipeline_tag: {"image" if job.family.image_keys else "text"}-to-video
tags: [distillgate, dmd2]
---

# {heading}

Distilled with DMD2: {checkpoint.updates.get("student", 0)} student updates in {checkpoint.step} steps, with
{job.plan.attention["student"]["name"]} attention. These are the `{config.export.weights}` weights.
The teacher's licence applies to them.
{about}
## In diffusers

Pass the steps and the guidance as below: the pipeline's defaults are wrong for a student. Its scheduler calls it at
sigmas {sigmas}, and {between if schedule.renoise else "takes Euler steps"}.

```python
{code}
```

## In ComfyUI

Not run there: these settings come from reading its source. {loading}, and set:

| sampler | scheduler | steps | cfg | shift, in `ModelSamplingSD3` |
|---|---|---|---|---|
| `{"lcm" if schedule.renoise else "euler"}` | `simple` | {schedule.steps} | 1 | {schedule.shift:g} |

Its default shift gives other sigmas. Its noise is not torch's, so a seed gives another video there.
"""
