"""The READMEs of the student and its adapter. A pipeline's own steps and guidance are the teacher's."""

from pathlib import Path
from typing import Any

from workflows.core.folder import ADAPTER
from workflows.datasets import images
from workflows.methods.flow import Schedule
from workflows.models import hub
from workflows.models.overlay import Overlay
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
        "prompt": job.plan.request.prompt,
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
    about = "\nIt goes over the pipeline that the call below loads. "
    if overlay := Overlay.of(job.config.model):
        about += (
            f"That is {job.plan.source or job.config.model.init_from} with {overlay}. In another tool, load those "
            "beneath this adapter. The number after a LoRA's name is its strength. "
        )
    elif not job.plan.source:
        about += f"That is the run's copy of {job.config.model.init_from or 'the model that it built'}. "
    if job.config.export.lora_rank:
        about += "It was extracted by SVD over every linear layer. "
    about += f"{found['gap']}\n"
    heading = f"An adapter for sampling in {job.config.method.student_steps} steps"
    return _card(job, checkpoint, heading, about, _code(job, "lora"), "Load the file at a strength of 1")


def _code(job: Job, folder: str) -> str:
    """Python that makes the judged video from `folder`, which is `student` or `lora`."""
    config = job.config
    handover = job.family.handover(job.plan.architecture, job.loading)
    is_adapter = folder == "lora"
    classes = f"{handover.pipeline}, FlowMatchEulerDiscreteScheduler" if is_adapter else handover.pipeline
    source = _base(job) if is_adapter else '"student"'
    dtypes = f'{{"default": torch.{config.model.dtype}, "vae": torch.{config.model.vae_dtype}}}'

    lines = ["import torch", f"from diffusers import {classes}"]
    if job.family.image_keys:
        lines.append("from diffusers.utils import load_image")
    lines += ["", f"pipe = {handover.pipeline}.from_pretrained({source}, dtype={dtypes})"]
    lines += handover.setup.splitlines()
    if is_adapter:
        arguments = scheduler_arguments(*Schedule.of(config.method))
        scheduler = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        lines.append(f'pipe.load_lora_weights("lora", weight_name="{ADAPTER}")')
        lines.append("pipe.fuse_lora()")
        lines.append(f"pipe.scheduler = FlowMatchEulerDiscreteScheduler({scheduler})")
    lines.append(f'pipe.to("{job.world.device.type}")')
    if config.model.vae_tiling:
        lines.append("pipe.vae.enable_tiling()")
    lines += [f"torch.manual_seed({config.generation.seed})", "frames = pipe("]
    if job.family.image_keys:
        lines.append(f'    image=load_image("{folder}/image.png"),')
    for key, value in student_call(job, config.method.student_steps).items():
        lines.append(f"    {key}={value!r},")
    lines.append(f").frames[0]  # {config.video.fps:g} frames a second")
    return "\n".join(lines)


def _base(job: Job) -> str:
    """The arguments that load the adapter's base. `model.init_from` may be a path that means nothing from the root."""
    if job.plan.source and not Overlay.of(job.config.model):
        name, revision = hub.split(job.plan.source)
        return f"{name!r}, revision={revision!r}"
    return '"base"'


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

Run this in the folder above this one. Pass the steps and the guidance as below: the pipeline's defaults are wrong for a
student. Its scheduler calls it at sigmas {sigmas}, and {between if schedule.renoise else "takes Euler steps"}.

```python
{code}
```

To save the video, call `diffusers.utils.export_to_video(frames, "video.mp4", fps={config.video.fps:g})`, which needs
imageio and imageio-ffmpeg.

## In ComfyUI

Not run there: these settings come from reading its source. {loading}, and set:

| sampler | scheduler | steps | cfg | shift, in `ModelSamplingSD3` |
|---|---|---|---|---|
| `{"lcm" if schedule.renoise else "euler"}` | `simple` | {schedule.steps} | 1 | {schedule.shift:g} |

Its default shift gives other sigmas. diffusers' scheduler needs another number for the same sigmas, so do not copy one
shift to the other. ComfyUI's noise is not torch's, so a seed gives another video there.
"""
