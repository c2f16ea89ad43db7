"""The training clips that samples are compared with."""

import logging
from collections.abc import Sequence
from pathlib import Path

from workflows.datasets.clips import load_clip
from workflows.datasets.manifests import read_dataset
from workflows.evaluation.samples import Video, to_pixels
from workflows.evaluation.workload import CLIPS_PER_CAPTION
from workflows.stages.job import Job

log = logging.getLogger(__name__)


def training_clips(job: Job, prompts: Sequence[str]) -> dict[str, dict[str, Video]]:
    """For each prompt, the clips with that caption, by id."""
    if not (job.config.has_clips and job.plan.data_dir):
        return {prompt: {} for prompt in prompts}
    store, raw = job.store, job.plan.raw_dir
    rows = {prompt: [row for row in job.rows_at_geometry(store) if store.captions[row] == prompt] for prompt in prompts}
    for prompt, found in rows.items():
        if len(found) > CLIPS_PER_CAPTION:
            log.warning(
                "%d clips have the caption %r; the first %d are compared.", len(found), prompt, CLIPS_PER_CAPTION
            )
            del found[CLIPS_PER_CAPTION:]

    wanted = [row for found in rows.values() for row in found]
    is_there = wanted and raw and Path(raw).exists()
    entries = (
        read_dataset(Path(str(raw)), job.config.data.encoding, bool(job.config.buckets)).entries if is_there else []
    )
    paths = {entry.id: entry.path for entry in entries}
    # A later window's id ends in its start.
    places = {row: (name, "0") if (name := store.ids[row]) in paths else name.rpartition("@")[::2] for row in wanted}
    if all(name in paths and start.isdecimal() for name, start in places.values()):
        clips = {row: load_clip(paths[name], job.config.video, int(start)) for row, (name, start) in places.items()}
    else:
        log.warning("The raw clips are not here, so samples are compared with the decoded training latents.")
        normalise = job.family.normaliser(job.plan.pipeline)
        with job.family.video_decoder(job.plan.pipeline, job.loading) as decode:
            latents = {row: normalise(store[row].latent)[None] for row in wanted}
            clips = {row: to_pixels(decode(latent)[0], store.ids[row]) for row, latent in latents.items()}
    return {prompt: {store.ids[row]: clips[row] for row in found} for prompt, found in rows.items()}
