"""Every prompt at every seed, from any model."""

import logging
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from oracle.files import say
from oracle.video import write_video
from workflows.core.config.compose import Composed, settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.logs import progress
from workflows.datasets import images
from workflows.datasets.prompts import Request
from workflows.datasets.shards import content_key
from workflows.driver.preflight.prompts import require_whole
from workflows.driver.resolve import Command
from workflows.driver.standalone import setting_up
from workflows.evaluation.samples import to_pixels
from workflows.sampling import model as subjects
from workflows.sampling import names as naming
from workflows.sampling.gallery import Gallery, stems
from workflows.sampling.model import ResolvedModel
from workflows.stages import prompts
from workflows.stages.job import Job
from workflows.stages.plan import Plan
from workflows.stages.references import image_of, starting_at

log = logging.getLogger(__name__)

MOST_VIDEOS = 10**6
SAMPLED_BY = ("model.dtype", "model.vae_dtype", "model.vae_tiling", "attention.backend", "attention.sampling")


def run(command: Command, composed: Composed) -> int:
    named, *others = naming.listed("generation.pipeline", composed.config.generation.pipeline or composed.config.root)
    if others:
        raise Refusal(
            f"generation.pipeline names {len(others) + 1} checkpoints. Choose one, such as {others[-1].path}."
        )
    # No checker reads these videos, so the toy model too may be asked for any size.
    config = setting_up.settle(command, composed, named, {"data.sample": "photos", "evaluation.checker": False})
    texts, seeds = _requests(config), _seeds(config)
    if len(texts) * len(seeds) > MOST_VIDEOS:
        raise Refusal(f"That is {len(texts) * len(seeds):,} videos, and the limit for a folder is {MOST_VIDEOS:,}.")
    gallery = Gallery(Path(config.generation.output_dir or f"data/{config.name}_videos").expanduser())
    gallery.check_usable()
    pipeline = naming.pipeline_of(named, config.model.init_from)
    architecture = naming.survey(pipeline, config)
    require_whole(config, str(pipeline.path), [request.prompt for request in texts.values()])
    if named.is_adapter:
        naming.check_adapter(named, config, architecture)
    subject = naming.subject(named, naming.fetched(pipeline, config), config, composed.given, may_teach=True)

    about = f"{config.video}; {subject.steps} steps at guidance {subject.guidance:g}."
    negative = config.generation.negative_prompt if subject.guidance > 1 else None
    way = content_key(subject.steps, subject.guidance, negative, settings_of(config, *SAMPLED_BY))
    shared = {"model": subject.digest(), "size": asdict(config.video), "sampler": way}
    videos: dict[str, dict[str, Any]] = {}
    requests: dict[str, Request] = {}
    for label, stem in stems(texts).items():
        request = texts[label]
        made_from = {"prompt": request.prompt} | ({"image": images.digest(request.image)} if request.image else {})
        for number, seed in enumerate(seeds):
            videos[name := f"{stem}-{number}.mp4"], requests[name] = made_from | {"seed": seed} | shared, request
    missing = gallery.plan(videos)
    log.info("%s: %s %d of %d videos are there already.", subject.name, about, len(videos) - len(missing), len(videos))
    if missing:
        with tempfile.TemporaryDirectory(prefix="distillgate-") as scratch:
            plan = Plan(replace(config, root=scratch), ["generate"], False, architecture=architecture)
            with setting_up.working(command, plan) as job:
                _sample(
                    job, subject, {gallery.folder / name: (requests[name], videos[name]["seed"]) for name in missing}
                )
    page = gallery.write_page(subject.name, about, videos)
    say(f"Page: {page}\nVideos: {len(videos)} in {gallery.folder}")
    return 0


def _requests(config: Config) -> dict[str, Request]:
    requests = [prompts.as_understood(config, request) for request in prompts.to_generate(config)]
    if not requests[0].prompt:
        raise Refusal("There is no prompt. Give generation.prompt_file, or generation.prompt.")
    prompts.require_images(
        config, requests, (), "Give generation.image, or generation.prompt_file with a column, image."
    )
    return prompts.labelled(requests)


def _seeds(config: Config) -> list[int] | range:
    seeds, first = config.generation.seeds, config.generation.seed
    if seeds is None or (type(seeds) is int and seeds > 0):
        return range(first, first + (seeds or 1))
    if isinstance(seeds, list) and seeds and all(type(x) is int for x in seeds) and len(set(seeds)) == len(seeds):
        return seeds
    raise Refusal(f"generation.seeds={seeds} must be a count, such as 5, or a list of distinct seeds, such as [0,7].")


def _sample(job: Job, subject: ResolvedModel, videos: dict[Path, tuple[Request, int]]) -> None:
    config, negative = job.config, job.config.generation.negative_prompt
    texts = job.texts([negative, *(request.prompt for request, _ in videos.values())], subject.pipeline)
    with (
        job.family.video_decoder(subject.pipeline, job.loading) as decode,
        subjects.sampler(job, subject, job.student_attention()) as sampler,
        progress("Generating", len(videos)) as bar,
    ):
        for path, (request, seed) in videos.items():
            image = image_of(job, request)
            wanted, unwanted = (starting_at(image, texts[text]) for text in (request.prompt, negative))
            with job.seeded_sampling(seed):
                latents = sampler(wanted, unwanted, config.video, subject.steps, subject.guidance)
            write_video(path, to_pixels(decode(latents)[0], str(path)), config.video.fps)
            bar.update()
