"""The training clips that samples are compared with."""

import logging
from collections.abc import Sequence
from pathlib import Path

from workflows.datasets.clips import load_clip
from workflows.datasets.manifests import read_dataset
from workflows.evaluation.measures import Video, to_pixels
from workflows.stages.job import Job

log = logging.getLogger(__name__)

# A clip of the real size takes 143 MB, and one caption may cover a whole dataset.
CLIPS_PER_CAPTION = 8


def training_clips(job: Job, prompts: Sequence[str]) -> dict[str, dict[str, Video]]:
    """For each prompt, the clips with that caption, by id."""
    store, raw = job.store, job.config.data.raw_dir
    rows = {prompt: [row for row, caption in enumerate(store.captions) if caption == prompt] for prompt in prompts}
    for prompt, found in rows.items():
        if len(found) > CLIPS_PER_CAPTION:
            log.warning(
                "%d clips have the caption %r; the first %d are compared.", len(found), prompt, CLIPS_PER_CAPTION
            )
            del found[CLIPS_PER_CAPTION:]

    paths = {entry.id: entry.path for entry in read_dataset(Path(raw)).entries} if raw and Path(raw).exists() else {}
    wanted = [row for found in rows.values() for row in found]
    if all(store.ids[row] in paths for row in wanted):
        clips = {row: load_clip(paths[store.ids[row]], job.config.video) for row in wanted}
    else:
        log.warning("The raw clips are not here, so samples are compared with the decoded training latents.")
        scale = job.family.latent_scale(job.run / "base")
        with job.family.video_decoder(job.run / "base", job.loading) as decode:
            latents = {row: store[row].latent.permute(1, 2, 3, 0)[None] * scale for row in wanted}
            clips = {row: to_pixels(decode(latent)[0], store.ids[row]) for row, latent in latents.items()}
    return {prompt: {store.ids[row]: clips[row] for row in found} for prompt, found in rows.items()}
