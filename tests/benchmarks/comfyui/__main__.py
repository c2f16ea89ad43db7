"""Our workflows in the real ComfyUI: COMFYUI=FOLDER python -m tests.benchmarks.comfyui ["FORM" ...]

FOLDER is your own checkout, whose requirements can be imported. Each workflow is validated, and then run node by node
up to its decoding, with our small encoders and VAE in place of ComfyUI's. Its latents are compared with ours.
"""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from tests.benchmarks.comfyui import pipelines
from tests.benchmarks.comfyui.checkout import ComfyUI
from tests.workflows import rig, tiny
from workflows import models
from workflows.core import records
from workflows.core.config.compose import with_settings
from workflows.core.folder import RunFolder
from workflows.datasets import images, sample
from workflows.methods.flow import Schedule
from workflows.models.protocol import denoising_components
from workflows.models.weights import SafetensorsWeights
from workflows.sampling.loader import Loader
from workflows.sampling.model import ResolvedModel
from workflows.sampling.sampler import encode_prompts, open_sampler

LIMIT = 1e-4
PROMPT = "A kite rises."
KEYS = ("video.width=64", "stage1.steps=0", "stage2.steps=6", "method.generator_update_interval=1")
KEYS += ("method.schedule_shift=5", "stage2.student.lr=3e-3", "export.single_file=true", "model.lora_rank=4")
KEYS += ("model.lora_layers=all",)
# What is handed over: its folder, and the keys that export it.
HANDED = {
    "adapter": ("lora", ()),
    "single file": ("student", ()),
    "extracted adapter": ("lora", ("export.lora_rank=2",)),
}


def train(form, sampler, folder):
    recipe, _ = pipelines.FORMS[form]
    shot = sample.SHOTS[0]
    images.write(
        folder / "start.png", sample.film(shot.photograph, shot.start, shot.end, rig.configure("scale=mini").video)[0]
    )
    (folder / "prompts.csv").write_text(f"image,prompt\nstart.png,{PROMPT}\n")
    keys = (f"+recipe={recipe}", *KEYS, f"method.sampler={sampler}", f"data.prompts={folder / 'prompts.csv'}")
    outcome = tiny.run("distill", pipelines.write(form, folder), folder / "run", *keys)
    if outcome.status:
        sys.exit(outcome.err)
    return RunFolder(folder / "run")


def base_files(run, family):
    """The base by its makers' names, as people have it. Those were checked against the published files' hashes."""
    components = denoising_components(family)
    names = ["base"] if len(components) == 1 else ["base.high_noise", "base.low_noise"]
    files = {}
    for component, name in zip(components, names, strict=True):
        files[f"{name}.safetensors"] = file = run.root.parent / f"{name}.safetensors"
        save_file({family.own_name(key): x for key, x in SafetensorsWeights(run / "base", component).items()}, file)
    return files


def compare(comfy, run, folder):
    """The largest difference of ComfyUI's latents from ours, and that of the base's, over ours at their largest."""
    config = with_settings(rig.configure("scale=mini"), records.read_record(run / "settings.json")["settings"])
    family, loader = models.family(config.model.family), Loader(config, torch.device("cpu"), run.root)
    workflow = json.loads((run / folder / "comfyui.json").read_text())
    files = {path.name: path for path in (*run.single_files, *(run / folder).iterdir())}
    comfy.install(workflow, files | base_files(run, family))
    if fault := comfy.fault(workflow):
        sys.exit(f"{run / folder / 'comfyui.json'} does not validate: {fault}")

    schedule = Schedule.of(config.method)
    base = ResolvedModel("base", run / "base", schedule.steps, schedule=schedule)
    handed = replace(base, adapter=run.adapter) if folder == "lora" else ResolvedModel("", run / folder, schedule.steps)
    image = images.load(str(run / folder / "image.png"), config.video) if family.image_keys else None
    drawn = []
    for model in (handed, base):
        with open_sampler(loader, model, encode_prompts(loader, model, [PROMPT]), None) as sampler:
            drawn.append(sampler.sample(PROMPT, image, [config.generation.seed]).latents)
    ours, bare = drawn

    with ExitStack() as stack:
        encode_text, encode_video, encode_image = (
            stack.enter_context(opened(run / "base", loader.loading))
            for opened in (family.text_encoder, family.video_encoder, family.image_encoder)
        )
        normalise = family.normaliser(run / "base")
        stand_ins = SimpleNamespace(
            encode_text=encode_text,
            encode_video=lambda pixels: normalise(encode_video(pixels)).movedim(-1, 0)[None],
            image=None if image is None else encode_image(images.as_input(image), config.video),
        )
        theirs = comfy.sample(workflow, stand_ins)
    return [float((each - ours).abs().max() / ours.abs().max()) for each in (theirs, bare)]


def main(*forms):
    if not os.environ.get("COMFYUI"):
        print("Skipped: COMFYUI names no checkout of ComfyUI.")
        return 0
    is_right = True
    with tempfile.TemporaryDirectory() as scratch:
        comfy = ComfyUI(Path(os.environ["COMFYUI"]), Path(scratch, "comfyui"))
        print(
            f"ComfyUI {comfy.version}\n| model | sampler | file | difference | without distillation |\n"
            + "|---" * 5
            + "|"
        )
        for form in forms or pipelines.FORMS:
            # Re-noising does not depend on the form, but for the change from one expert to the other.
            for sampler in ("euler", "renoise") if form in ("2.1 T2V", "A14B T2V") else ("euler",):
                run = train(form, sampler, Path(tempfile.mkdtemp(dir=scratch)))
                for name, (folder, keys) in HANDED.items():
                    if folder == "lora" and (failed := tiny.call("export", [f"root={run.root}", *keys])).status:
                        sys.exit(failed.err)
                    difference, without = compare(comfy, run, folder)
                    is_right &= difference <= LIMIT < without / 10
                    print(f"| {form} | {sampler} | {name} | {difference:.1e} | {without:.1e} |", flush=True)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
