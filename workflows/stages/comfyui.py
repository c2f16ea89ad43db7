"""`comfyui.json`: a whole workflow that samples the student as it was trained."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from workflows.methods.flow import Schedule
from workflows.models.comfyui import ComfyModel, Graph, Link, Scene
from workflows.stages.plan import Plan

FILE = "comfyui.json"
IMAGE = "image.png"


class Stack(NamedTuple):
    """One transformer's files, by their names."""

    model: str
    loras: Sequence[tuple[str, float]] = ()
    """Each with its strength."""


def sampler_name(schedule: Schedule) -> str:
    return "lcm" if schedule.renoise else "euler"


def workflow(plan: Plan, model: ComfyModel, stacks: Mapping[str, Stack]) -> dict[str, Any]:
    """`stacks` has one for each expert, from high noise to low."""
    config, graph = plan.config, Graph()
    shift = config.method.schedule_shift
    transformers = []
    for stack in stacks.values():
        loaded = graph.add("UNETLoader", unet_name=stack.model, weight_dtype="default")
        for name, strength in stack.loras:
            loaded = graph.add("LoraLoaderModelOnly", model=loaded, lora_name=name, strength_model=strength)
        transformers.append(graph.add("ModelSamplingSD3", model=loaded, shift=shift))

    encoder = model.text_encoder(graph)
    # ComfyUI reads (words) as a weight.
    prompt = graph.add("CLIPTextEncode", clip=encoder, text=re.sub(r"[()]", r"\\\g<0>", plan.request.prompt))
    negative = graph.add("CLIPTextEncode", clip=encoder, text="")
    vae = graph.add("VAELoader", vae_name=model.vae_file)
    image = graph.add("LoadImage", image=IMAGE) if plan.outline.image_keys else None
    scene = model.scene(graph, prompt, negative, vae, image, config.video)

    latent = model.after_sampling(graph, scene, _sample(plan, graph, transformers, scene), image is not None)
    frames = graph.add("VAEDecode", samples=latent, vae=vae)
    video = graph.add("CreateVideo", images=frames, fps=float(config.video.fps))
    graph.add("SaveVideo", video=video, filename_prefix="video/student", format="auto", codec="auto")
    return graph.nodes


def _sample(plan: Plan, graph: Graph, transformers: Sequence[Link], scene: Scene) -> Link:
    schedule, seed = Schedule.of(plan.config.method), plan.config.generation.seed
    shared = {"steps": schedule.steps, "cfg": 1.0, "sampler_name": sampler_name(schedule), "scheduler": "simple"}
    shared |= {"positive": scene.positive, "negative": scene.negative}
    if plan.boundary is None:
        return graph.add("KSampler", model=transformers[0], seed=seed, latent_image=scene.latent, denoise=1.0, **shared)

    high, low = transformers
    change = sum(sigma >= plan.boundary for sigma in schedule.sigmas)
    halfway = graph.add(
        "KSamplerAdvanced",
        model=high,
        latent_image=scene.latent,
        add_noise="enable",
        noise_seed=seed,
        start_at_step=0,
        end_at_step=change,
        return_with_leftover_noise="enable",
        **shared,
    )
    return graph.add(
        "KSamplerAdvanced",
        model=low,
        latent_image=halfway,
        add_noise="disable",
        noise_seed=seed + 1,  # With one seed, `lcm` would draw the same noise in both samplers.
        start_at_step=change,
        end_at_step=schedule.steps,
        return_with_leftover_noise="disable",
        **shared,
    )
