"""The Python on a card. It makes the judged video with diffusers alone, from any working directory."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from workflows.core.experts import EXPERTS, TRANSFORMER_2
from workflows.methods.flow import Schedule
from workflows.models import hub
from workflows.models.overlay import Overlay
from workflows.models.scheduler_arguments import scheduler_arguments
from workflows.stages.comfyui import IMAGE
from workflows.stages.job import Job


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


def code(job: Job, adapter: Mapping[str, Path]) -> str:
    """For `lora/`, with the files of `adapter` by component. With none, for `student/`."""
    config = job.config
    handover = job.family.handover(job.plan.architecture, job.loading)
    classes = f"{handover.pipeline}, FlowMatchEulerDiscreteScheduler" if adapter else handover.pipeline
    dtypes = f'{{"default": torch.{config.model.dtype}, "vae": torch.{config.model.vae_dtype}}}'

    lines = ["import torch", f"from diffusers import {classes}"]
    if job.family.image_keys:
        lines.append("from diffusers.utils import load_image")
    folder = (job.run / ("lora" if adapter else "student")).absolute()
    lines += ["", f"folder = {str(folder)!r}  # If you moved or downloaded this folder, put its path here."]
    lines.append(f"pipe = {handover.pipeline}.from_pretrained({_base(job) if adapter else 'folder'}, dtype={dtypes})")
    lines += handover.setup.splitlines()
    if adapter:
        arguments = scheduler_arguments(*Schedule.of(config.method))
        scheduler = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        lines += _loading(adapter)
        lines.append(f"pipe.scheduler = FlowMatchEulerDiscreteScheduler({scheduler})")
    lines.append(f'pipe.to("{job.world.device.type}")')
    if config.model.vae_tiling:
        lines.append("pipe.vae.enable_tiling()")

    lines += [f"torch.manual_seed({config.generation.seed})", "frames = pipe("]
    if job.family.image_keys:
        lines.append(f'    image=load_image(f"{{folder}}/{IMAGE}"),')
    for key, value in student_call(job, config.method.student_steps).items():
        lines.append(f"    {key}={value!r},")
    lines.append(f").frames[0]  # {config.video.fps:g} frames a second")
    return "\n".join(lines)


def _loading(adapter: Mapping[str, Path]) -> list[str]:
    if len(adapter) == 1:
        (file,) = adapter.values()
        return [f'pipe.load_lora_weights(folder, weight_name="{file.name}")', "pipe.fuse_lora()"]
    lines = []
    for component, file in adapter.items():
        where = ", load_into_transformer_2=True" if component == TRANSFORMER_2 else ""
        name = EXPERTS[component]
        lines.append(f'pipe.load_lora_weights(folder, weight_name="{file.name}", adapter_name="{name}"{where})')
    return [*lines, f"pipe.fuse_lora(components={list(adapter)})  # Without these, it fuses only the first."]


def _base(job: Job) -> str:
    """The arguments that load the adapter's base."""
    if job.plan.source and not Overlay.of(job.config.model):
        name, revision = hub.split(job.plan.source)
        return f"{name!r}, revision={revision!r}"
    return repr(str((job.run / "base").absolute()))
