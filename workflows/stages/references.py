"""The training clips that samples are compared with, and the images that they start from."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch

from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets import images
from workflows.datasets.clips import cover, load_clip
from workflows.datasets.manifests import read_dataset
from workflows.datasets.prompts import Request
from workflows.evaluation.samples import Video, to_pixels
from workflows.evaluation.workload import CLIPS_PER_CAPTION
from workflows.models.protocol import IMAGE, Condition
from workflows.stages.job import Job
from workflows.toy import dots

log = logging.getLogger(__name__)


def training_clips(job: Job, prompts: Sequence[str]) -> dict[str, dict[str, Video]]:
    """For each prompt, the clips with that caption, by id."""
    if not (job.config.has_clips and job.plan.data_dir):
        return {prompt: {} for prompt in prompts}
    store = job.store
    rows = {prompt: [row for row in job.rows_at_geometry(store) if store.captions[row] == prompt] for prompt in prompts}
    for prompt, found in rows.items():
        if job.family.image_keys:  # A sample starts at the first clip, and so has no other right answer.
            del found[1:]
        elif len(found) > CLIPS_PER_CAPTION:
            log.warning(
                "%d clips have the caption %r; the first %d are compared.", len(found), prompt, CLIPS_PER_CAPTION
            )
            del found[CLIPS_PER_CAPTION:]
    clips = _frames(job, [row for found in rows.values() for row in found], job.config.video)
    return {prompt: {store.ids[row]: clips[row] for row in found} for prompt, found in rows.items()}


def images_of(job: Job, requests: Iterable[Request]) -> dict[Request, np.ndarray]:
    """uint8 [H, W, 3] for each. There is none if the model takes none, or if the prompt's clips were all skipped."""
    found, video = {}, job.config.video
    rows: dict[Request, int] = {}
    for request in dict.fromkeys(requests) if job.family.image_keys else ():
        if request.image:
            found[request] = images.load(request.image, video)
        elif job.config.data.sample == "dots":
            found[request] = dots.read(request.prompt).picture()
        else:
            every = chain(job.rows_at_geometry(job.store), range(len(job.store)))
            rows |= dict(
                islice(((request, row) for row in every if job.store.captions[row].strip() == request.prompt), 1)
            )
    firsts = _frames(job, list(rows.values()), replace(video, num_frames=1))
    return found | {request: firsts[row][0] for request, row in rows.items()}


def image_of(job: Job, request: Request) -> np.ndarray | None:
    if (image := images_of(job, [request]).get(request)) is None and job.family.image_keys:
        raise Refusal(
            f"Every clip of {request.prompt[:80]!r} was skipped, so its image is missing. Give generation.image."
        )
    return image


def starting_at(image: np.ndarray | None, text: Condition) -> Condition:
    """What a sampler takes."""
    return text if image is None else {**text, IMAGE: torch.from_numpy(image)}


def _frames(job: Job, rows: list[int], geometry: Geometry) -> dict[int, Video]:
    if not rows:
        return {}
    store, raw, data = job.store, job.plan.raw_dir, job.config.data
    entries = read_dataset(Path(raw), data.encoding, bool(data.buckets)).entries if raw and Path(raw).exists() else []
    paths = {entry.id: entry.path for entry in entries}
    # A later window's id ends in its start.
    places = {row: (name, "0") if (name := store.ids[row]) in paths else name.rpartition("@")[::2] for row in rows}
    if all(name in paths and start.isdecimal() for name, start in places.values()):
        return {row: load_clip(paths[name], geometry, int(start)) for row, (name, start) in places.items()}
    log.warning("The raw clips are not here, so the decoded training latents stand for them.")
    normalise, clips = job.family.normaliser(job.plan.pipeline), {}
    with job.family.video_decoder(job.plan.pipeline, job.loading) as decode:
        for row in rows:
            latents = normalise(store[row].latent)[None, : geometry.num_frames]
            frames = to_pixels(decode(latents)[0], store.ids[row])
            clips[row] = np.stack([cover(frame, 1, geometry) for frame in frames])
    return clips
