"""The READMEs of the student and its adapter, and the files that they name. The verdict fills in its parts later."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from oracle.files import write_text
from workflows.core import markdown
from workflows.core.folder import SINGLE_FILES
from workflows.datasets import images
from workflows.methods.flow import Schedule
from workflows.models import hub
from workflows.models.comfyui import ComfyModel
from workflows.models.overlay import Overlay
from workflows.models.protocol import denoising_components
from workflows.stages import comfyui, going_back, snippet
from workflows.stages.comfyui import Stack
from workflows.stages.job import Job
from workflows.stages.references import image_of
from workflows.training.checkpoints import Checkpoint

CARD = "README.md"
NOT_JUDGED = "> **Not judged.** No run has given this student a verdict."
# Where ComfyUI has each loader look.
PLACES = {
    "UNETLoader": "models/diffusion_models",
    "LoraLoaderModelOnly": "models/loras",
    "CLIPLoader": "models/text_encoders",
    "DualCLIPLoader": "models/text_encoders",
    "CLIPVisionLoader": "models/clip_vision",
    "VAELoader": "models/vae",
    "LoadImage": "input",
}


def write_for_student(job: Job, folder: Path, checkpoint: Checkpoint) -> None:
    usage = ""
    if model := _comfy_model(job):
        usage = "## In ComfyUI\n\nExport it again with `export.single_file=true`, for a file and a workflow."
        if job.config.export.single_file:
            files = {name: SINGLE_FILES[job.record(name).expert] for name in denoising_components(job.family)}
            about = f"The run's root holds {' and '.join(files.values())}."
            usage = _in_comfyui(job, folder, model, {name: Stack(file) for name, file in files.items()}, about)
    _write(job, folder, checkpoint, f"A {job.config.method.student_steps}-step student", "", {}, usage)


def write_for_adapter(job: Job, folder: Path, checkpoint: Checkpoint, files: Mapping[str, Path], gap: str) -> None:
    """`files` are by component."""
    config, overlay = job.config, Overlay.of(job.config.model)
    source = markdown.text(job.plan.source or config.model.init_from or "the model that the run built")
    about = f"It goes over {source}"
    if overlay:
        about += (
            f" with {markdown.text(overlay)}. **Those must lie beneath it.** The number after a name is its strength"
        )
    if overlay or not job.plan.source:
        about += ". The run keeps that model in `base/`, which the call below loads"
    if config.export.lora_rank:
        about += ". It was extracted by SVD over every linear layer"
    about += f". {gap}"

    usage = ""
    if model := _comfy_model(job):
        stacks = {}
        unknown = ""
        for index, (component, file) in enumerate(files.items()):
            if component in overlay.transformers:
                base = overlay.transformers[component].name
            elif model.base_files:
                base = model.base_files[index]
            else:
                base = SINGLE_FILES[job.record(component).expert].replace("student", "base")
                unknown = f"Where it names a base, choose the transformer of {source} as one file."
            styles = [
                (lora.path.name, lora.strength) for lora in overlay.loras if component in lora.components(job.family)
            ]
            stacks[component] = Stack(base, [*styles, (file.name, 1.0)])
        usage = _in_comfyui(job, folder, model, stacks, unknown)
    _write(
        job, folder, checkpoint, f"An adapter for sampling in {config.method.student_steps} steps", about, files, usage
    )


def fill_in(folder: Path, **parts: str) -> None:
    """Replace what lies between each part's marks. The rest may be the user's, and an old card has no marks."""
    card = (folder / CARD).read_text(encoding="utf-8", errors="surrogateescape")
    filled = card
    for name, content in parts.items():
        if found := re.search(rf"(?sm)^<!-- {name} -->$.*?^<!-- /{name} -->$", filled):
            filled = filled[: found.start()] + _part(name, content) + filled[found.end() :]
    if filled != card:
        write_text(folder / CARD, filled)


def _part(name: str, content: str) -> str:
    return f"<!-- {name} -->\n\n{content}\n\n<!-- /{name} -->"


def _comfy_model(job: Job) -> ComfyModel | None:
    return job.family.comfyui(job.plan.architecture, hub.split(job.plan.source)[0] if job.plan.source else None)


def _write(
    job: Job, folder: Path, checkpoint: Checkpoint, heading: str, about: str, adapter: Mapping[str, Path], usage: str
) -> None:
    config, schedule = job.config, Schedule.of(job.config.method)
    sigmas = ", ".join(f"{sigma:.4g}" for sigma in schedule.sigmas)
    between = "re-noises from torch's global generator, which `generator=` does not seed"
    sections = [
        f"---\n{_front_matter(job, bool(adapter))}---",
        f"# {heading}",
        _part("verdict", NOT_JUDGED),
        f"Distilled with DMD2: {checkpoint.updates.get('student', 0)} student updates in {checkpoint.step} steps, with "
        f"{job.plan.attention['student']['name']} attention. These are the `{config.export.weights}` weights. "
        "The teacher's licence applies to them.",
        _how_it_began(checkpoint),
        about,
        _part("evidence", ""),
        "## In diffusers",
        "Pass the steps and the guidance as below: the pipeline's defaults are wrong for a student. Its scheduler "
        f"calls it at sigmas {sigmas}, and {between if schedule.renoise else 'takes Euler steps'}.",
        markdown.code(snippet.code(job, adapter), "python"),
        f'To save the video, call `diffusers.utils.export_to_video(frames, "video.mp4", fps={config.video.fps:g})`, '
        "which needs imageio and imageio-ffmpeg.",
        usage,
        "## How it was trained",
        markdown.code(job.command, "sh"),
    ]
    (folder / CARD).write_text("\n\n".join(filter(None, sections)) + "\n", encoding="utf-8")
    if (image := image_of(job, job.plan.request)) is not None:
        images.write(folder / comfyui.IMAGE, image)


def _how_it_began(checkpoint: Checkpoint) -> str:
    began = going_back.record_beside(checkpoint)
    if not began or not began["step"]:
        return ""
    return f"Those steps went on from step {began['step']} of an earlier stage 2: {markdown.text(began['checkpoint'])}."


def _front_matter(job: Job, is_adapter: bool) -> str:
    """As the Hugging Face hub reads it. It takes only its own names for a base."""
    matter = {
        "library_name": "diffusers",
        "pipeline_tag": f"{'image' if job.family.image_keys else 'text'}-to-video",
        "tags": ["distillgate", "dmd2", "lora"] if is_adapter else ["distillgate", "dmd2"],
    }
    if job.plan.source:
        matter["base_model"] = hub.split(job.plan.source)[0]
        matter["base_model_relation"] = "adapter" if is_adapter else "finetune"
    return yaml.safe_dump(matter, sort_keys=False, default_flow_style=None)


def _in_comfyui(job: Job, folder: Path, model: ComfyModel, stacks: Mapping[str, Stack], about: str) -> str:
    """Writes the workflow, and returns its section of the card."""
    nodes = comfyui.workflow(job.plan, model, stacks)
    (folder / comfyui.FILE).write_text(json.dumps(nodes, indent=2) + "\n")
    files = {}
    for node in nodes.values():
        for key, value in node["inputs"].items():
            if node["class_type"] in PLACES and ("_name" in key or key == "image"):
                files[value] = PLACES[node["class_type"]]
    schedule = Schedule.of(job.config.method)
    settings = [comfyui.sampler_name(schedule), "simple", schedule.steps, 1, f"{schedule.shift:g}"]
    sections = [
        "## In ComfyUI",
        f"Put these files in place, and open [{comfyui.FILE}]({comfyui.FILE}). {about}".strip(),
        markdown.table(["file", "ComfyUI's folder"], list(files.items())),
        "In a workflow of your own, use these settings. ComfyUI's default shift gives other sigmas, and so does the "
        "number that diffusers' scheduler needs.",
        markdown.table(["sampler", "scheduler", "steps", "cfg", "shift, in ModelSamplingSD3"], [settings]),
        model.caveat(job.config.video),
    ]
    return "\n\n".join(sections)
