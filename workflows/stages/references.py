"""The training clips that samples are compared with, and the images that they start from."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np

from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets import images
from workflows.datasets.clips import cover, load_clip
from workflows.datasets.manifests import read_dataset
from workflows.datasets.prompts import Request
from workflows.datasets.sample import sample_of
from workflows.evaluation.samples import Video
from workflows.evaluation.workload import CLIPS_PER_CAPTION
from workflows.stages.job import Job

log = logging.getLogger(__name__)


def training_clips(job: Job, prompts: Sequence[str]) -> dict[str, dict[str, Video]]:
    """For each prompt, the clips with that caption, by id."""
    if not (job.config.has_clips and job.plan.data_dir):
        return {prompt: {} for prompt in prompts}
    store = job.store
    rows: dict[str, list[int]] = {prompt: [] for prompt in prompts}
    for row in job.rows_at_geometry(store):
        if store.captions[row] in rows:
            rows[store.captions[row]].append(row)
    for prompt, found in rows.items():
        if job.family.image_keys:  # A sample starts at the first clip, and so has no other right answer.
            del found[1:]
        elif len(found) > CLIPS_PER_CAPTION:
            log.info("%d clips have the caption %r; the first %d are compared.", len(found), prompt, CLIPS_PER_CAPTION)
            del found[CLIPS_PER_CAPTION:]
    clips = _frames(job, [row for found in rows.values() for row in found], job.config.video)
    return {prompt: {store.ids[row]: clips[row] for row in found} for prompt, found in rows.items()}


def images_of(job: Job, requests: Iterable[Request]) -> dict[Request, np.ndarray]:
    """uint8 [H, W, 3] for each. There is none if the model takes none, or if the prompt's clips were all skipped."""
    if not job.family.image_keys:
        return {}
    video = job.config.video
    draw = sample_of(job.config).first_frame
    found = {}
    rows = {}
    for request in dict.fromkeys(requests):
        if request.image:
            found[request] = images.load(request.image, video)
        elif draw:
            found[request] = draw(request.prompt)
        elif (row := _first_row(job, request.prompt)) is not None:
            rows[request] = row
    first_frames = _frames(job, list(rows.values()), replace(video, num_frames=1))
    return found | {request: first_frames[row][0] for request, row in rows.items()}


def image_of(job: Job, request: Request) -> np.ndarray | None:
    image = images_of(job, [request]).get(request)
    if image is None and job.family.image_keys:
        raise Refusal(
            f"Every clip of {request.prompt[:80]!r} was skipped, so its image is missing. Give generation.image."
        )
    return image


def _first_row(job: Job, caption: str) -> int | None:
    """One of the video's own size, if there is one."""
    for row in chain(job.rows_at_geometry(job.store), range(len(job.store))):
        if job.store.captions[row].strip() == caption:
            return row
    return None


def _frames(job: Job, rows: list[int], geometry: Geometry) -> dict[int, Video]:
    if not rows:
        return {}
    paths = _raw_clips(job)
    places = {row: _place(job.store.ids[row], paths) for row in rows}
    if all(places.values()):
        return {row: load_clip(place[0], geometry, place[1]) for row, place in places.items() if place}

    job.warn_once("The raw clips are not here, so the decoded training latents stand for them.")
    normalise = job.family.normaliser(job.plan.pipeline)
    clips = {}
    with job.loader.decoder(job.plan.pipeline) as decode:
        for row in rows:
            latents = normalise(job.store[row].latent)[None, : geometry.num_frames]
            (frames,) = decode(latents, job.store.ids[row])
            clips[row] = np.stack([cover(frame, 1, geometry) for frame in frames])
    return clips


def _raw_clips(job: Job) -> dict[str, Path]:
    """By id."""
    raw, data = job.plan.raw_dir, job.config.data
    if not raw or not Path(raw).exists():
        return {}
    return {entry.id: entry.path for entry in read_dataset(Path(raw), data.encoding, bool(data.buckets)).entries}


def _place(row_id: str, paths: Mapping[str, Path]) -> tuple[Path, int] | None:
    """A row's file, and where in it the row starts. The id of a later window is the clip's, `@`, and its start."""
    if row_id in paths:
        return paths[row_id], 0
    name, _, start = row_id.rpartition("@")
    if name in paths and start.isdecimal():
        return paths[name], int(start)
    return None
