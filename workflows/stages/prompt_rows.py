"""`data.prompts` as rows to train on. Every rank calls this, and encodes its share of what is new."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from workflows.core.errors import Refusal, RunError
from workflows.core.geometry import Geometry
from workflows.datasets import images
from workflows.datasets.encoded import EncodedTexts, PairRows, PromptRows, Tensors
from workflows.datasets.preprocess import DECODING_VERSION
from workflows.datasets.shards import content_key
from workflows.datasets.store import Bucket
from workflows.stages import prompts
from workflows.stages.job import Job

log = logging.getLogger(__name__)

Encoder = Callable[[], AbstractContextManager[Callable[[str], Tensors]]]


def encode(job: Job, prune: bool = False) -> PromptRows:
    config = job.config
    folder = Path(job.plan.data_dir)
    requests = prompts.for_training(config)
    if prompts.fingerprint(requests) != job.plan.prompts:
        raise Refusal(f"data.prompts={config.data.prompts} has changed since this run began.")
    listed = [request.prompt for request in requests]
    texts = EncodedTexts(folder / "prompts", job.encoders.text_key, job.family.text_keys)
    _fill(job, "Prompts", texts, listed, job.encoders.text, prune)

    buckets = {}
    for geometry in config.buckets or [config.video]:
        frames, rows, columns, channels = job.family.shapes(job.plan.architecture, geometry).latent
        buckets[geometry] = Bucket(geometry, (channels, frames, rows, columns))
    if not job.family.image_keys:
        return PromptRows(listed, texts, buckets.values())

    pairs = []
    sources: dict[str, tuple[str, Geometry]] = {}
    for prompt, file in requests:
        for size in images.nearest(file, list(buckets)):
            key = content_key(DECODING_VERSION, images.digest(file), size.height, size.width, size.num_frames)
            sources[key] = file, size
            pairs.append((prompt, key, buckets[size]))

    @contextmanager
    def encoder() -> Iterator[Callable[[str], Tensors]]:
        with job.family.image_encoder(job.plan.pipeline, job.loading) as encode_image:

            def encode_source(key: str) -> Tensors:
                file, size = sources[key]
                return encode_image(images.as_input(images.load(file, size)), size)

            yield encode_source

    starts = EncodedTexts(folder / "first_frames", job.encoders.video_key, job.family.image_keys)
    _fill(job, "Images", starts, sources, encoder, prune)
    return PairRows(pairs, texts, starts)


def _fill(job: Job, what: str, encoded: EncodedTexts, keys: Iterable[str], encoder: Encoder, prune: bool) -> None:
    world = job.world
    missing = world.on_main(lambda: encoded.missing(keys))
    mine = missing[world.rank :: world.size]
    world.on_all(lambda: encoded.add(mine, encoder()) if mine else None)
    if any(world.on_all(lambda: bool(encoded.missing(keys)))):
        raise RunError(f"What other ranks wrote to {encoded.folder} is not there. Use a folder that all share.")
    log.info("%s: %d encoded, %d cached.", what, len(missing), len(encoded) - len(missing))
    if prune:
        world.on_main(encoded.prune)
