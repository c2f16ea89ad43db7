"""Every prompt at every seed, from any model."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from oracle.files import say
from oracle.video import write_video
from workflows import models
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.logs import progress
from workflows.datasets import images
from workflows.datasets.prompts import Request
from workflows.datasets.shards import content_key
from workflows.debug import trace
from workflows.driver import named_models
from workflows.driver.preflight import machine, prompt_lengths
from workflows.driver.report import gallery as gallery_page
from workflows.driver.resolve import ResolvedConfig
from workflows.driver.results import Generated
from workflows.driver.standalone.job import Task, carry_out, on_device, settle
from workflows.models.protocol import Architecture
from workflows.runtime.world import join
from workflows.sampling import names
from workflows.sampling.gallery import Gallery, Recipes, stems
from workflows.sampling.model import ResolvedModel, check, resolve_model
from workflows.sampling.sampler import encode_prompts, open_sampler
from workflows.stages import prompts
from workflows.stages.job import Job
from workflows.stages.plan import Plan
from workflows.stages.references import image_of

log = logging.getLogger(__name__)

MOST_VIDEOS = 10**6
SAMPLED_BY = ("model.dtype", "model.vae_dtype", "model.vae_tiling", "attention.backend", "attention.sampling")


class Wanted(NamedTuple):
    request: Request
    seed: int


class Order(NamedTuple):
    gallery: Gallery
    title: str
    about: str
    videos: Recipes
    task: Task | None
    """For those that are missing, if any are."""


def run(resolved: ResolvedConfig) -> Generated:
    config = on_device(resolved)
    with join(config.device) as world, ExitStack() as held:
        gallery, title, about, videos, task = world.on_main(lambda: _prepare(resolved, config, held))
        if task:
            world.on_all(gallery.require_shared)
            carry_out(task, world)
        page = world.on_main(lambda: gallery_page.write(gallery, title, about, videos))
    if world.is_main:
        say(f"Page: {page}\nVideos: {len(videos)} in {gallery.folder}")
    return Generated(title, [gallery.folder / name for name in videos], page)


def _prepare(resolved: ResolvedConfig, config: Config, held: ExitStack) -> Order:
    """The folder stays locked until `held` closes."""
    requests = _requests(resolved, config)
    seeds = _seeds(resolved)
    if len(requests) * len(seeds) > MOST_VIDEOS:
        raise Refusal(f"That is {len(requests) * len(seeds):,} videos, and the limit for a folder is {MOST_VIDEOS:,}.")
    gallery = Gallery(Path(config.generation.output_dir or f"data/{config.name}_videos").expanduser())
    gallery.check_usable()
    model, architecture = _model(resolved, config, requests)
    plan = Plan(config, ["generate"], False, architecture=architecture)
    machine.make_room(plan, resolved.composed.chosen)

    held.enter_context(gallery.claim())
    wanted = _name_videos(gallery, requests, seeds)
    videos = _describe(plan.config, model, wanted)
    missing = {gallery.folder / name: wanted[name] for name in gallery.plan(videos)}
    about = f"{config.video}; {model.method}."
    log.info("%s: %s", model.title, about)
    if len(missing) < len(videos):
        log.info("%d of %d videos are there already.", len(videos) - len(missing), len(videos))
    task = None
    if missing:
        settle(resolved, plan)
        task = Task("generate", plan, partial(_sample, model, missing), has_no_root=True)
    return Order(gallery, model.title, about, videos, task)


def _requests(resolved: ResolvedConfig, config: Config) -> dict[str, Request]:
    """By their labels. All of a file's prompts, unless the user gave a count."""
    requests = [prompts.as_understood(config, request) for request in prompts.to_generate(config)]
    if not requests[0].prompt:
        raise Refusal("There is no prompt. Give generation.prompt_file, or generation.prompt.")
    if "generation.prompt_count" in resolved.composed.typed:
        requests = prompts.first_of(config, requests)
    way_out = "Give generation.image, or generation.prompt_file with a column, image."
    prompts.require_images(config, requests, (), way_out)
    return prompts.labelled(requests)


def _seeds(resolved: ResolvedConfig) -> Sequence[int]:
    seeds, first = resolved.config.generation.seeds, resolved.config.generation.seed
    if seeds is None:
        return [first]
    if type(seeds) is int and seeds > 0:
        return range(first, first + seeds)
    is_list = isinstance(seeds, list) and seeds and all(type(seed) is int for seed in seeds)
    if not is_list or len(set(seeds)) < len(seeds):
        raise Refusal(
            f"generation.seeds={seeds} must be a count, such as 5, or a list of distinct seeds, such as [0,7]."
        )
    resolved.typed_keys.refuse(["seed", "generation.seed"], "generation.seeds lists the seeds")
    return list(seeds)


def _model(
    resolved: ResolvedConfig, config: Config, requests: Mapping[str, Request]
) -> tuple[ResolvedModel, Architecture]:
    """All that can be refused is, before any weights are downloaded."""
    named = names.with_base(names.to_generate_from(config), config, resolved.composed.chosen)
    named = names.with_overlay(named, config)
    named_models.refuse_unused_for_names(resolved, [named])
    architecture = check(named, config)
    prompt_lengths.require_whole(config, str(named.pipeline), [request.prompt for request in requests.values()])
    if trace.check_environment():
        with torch.device("meta"):
            trace.check_layers(models.family(config.model.family).new_transformer(architecture))
    model = resolve_model(named, config, resolved.composed.given)
    named_models.refuse_unused_for_sampling(resolved, model)
    names.warn_if_outdated(named)
    return model, architecture


def _name_videos(gallery: Gallery, requests: Mapping[str, Request], seeds: Sequence[int]) -> dict[str, Wanted]:
    # An earlier release gave a hash to a name that differed from another only in case, on any disk.
    hashed = stems(requests, keeps_case=False)
    wanted = {}
    renamed = {}
    for label, stem in stems(requests, gallery.keeps_case()).items():
        for number, seed in enumerate(seeds):
            name = f"{stem}-{number}.mp4"
            wanted[name] = Wanted(requests[label], seed)
            if hashed[label] != stem:
                renamed[f"{hashed[label]}-{number}.mp4"] = name
    gallery.rename(renamed)
    return wanted


def _describe(config: Config, model: ResolvedModel, wanted: Mapping[str, Wanted]) -> dict[str, dict[str, Any]]:
    """What each video is made from. Stored folders are recognised by it, so it must not change."""
    negative = config.generation.negative_prompt if model.guidance > 1 else None
    way = content_key(model.steps, model.guidance, negative, settings_of(config, *SAMPLED_BY))
    shared = {"model": model.digest(), "size": asdict(config.video), "sampler": way}
    digests = {image: images.digest(image) for image in {each.request.image for each in wanted.values()}}
    videos = {}
    for name, (request, seed) in wanted.items():
        video: dict[str, Any] = {"prompt": request.prompt}
        if request.image:
            video["image"] = digests[request.image]
        videos[name] = video | {"seed": seed} | shared
    return videos


def _sample(model: ResolvedModel, wanted: Mapping[Path, Wanted], job: Job) -> None:
    world, paths = job.world, list(wanted)
    mine = paths[world.rank :: world.size]
    texts = encode_prompts(job.loader, model, [wanted[path].request.prompt for path in mine])
    with (
        job.loader.decoder(model.pipeline) as decode,
        open_sampler(job.loader, model, texts, job.student_attention(), traced=world.is_main) as sampler,
        progress("Generating", len(paths), enabled=world.is_main) as bar,
    ):

        def make(path: Path) -> None:
            request, seed = wanted[path]
            drawn = sampler.sample(request.prompt, image_of(job, request), [seed])
            (video,) = decode(drawn.latents, str(path))
            write_video(path, video, job.config.video.fps)

        def describe(path: Path) -> str:
            return prompts.sample_in_words(wanted[path].request.prompt, [wanted[path].seed])

        for _ in world.share(paths, make, describe):
            bar.update()
