"""Raw clips to Parquet, with the base pipeline's encoders."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from oracle.video import read_video
from workflows.core import records
from workflows.datasets.manifests import read_dataset
from workflows.datasets.preprocess import preprocess
from workflows.datasets.sample import SAMPLES
from workflows.datasets.windows import Cutting
from workflows.stages import prompt_rows
from workflows.stages.job import Job


def run(job: Job) -> dict[str, Any]:
    plan, config, root, account = job.plan, job.config, job.run.root.absolute(), None
    if config.has_clips and not plan.foreign_parquet:
        raw = Path(str(plan.raw_dir))
        if plan.embedded_sample:
            job.world.on_main(lambda: _write_sample(job, raw))
        dataset = read_dataset(raw, config.data.encoding, bool(config.buckets))
        account = asdict(
            preprocess(dataset, Path(plan.data_dir), Cutting.of(config), job.encoders, job.world, config.data.prune)
        )
    rows = job.store.fingerprint() if config.has_clips else plan.prompts
    if config.data.prompts:
        prompt_rows.encode(job, config.data.prune)

    def portable(folder: str) -> str:
        """Relative to the root where it lies in it, so that a run can be moved."""
        path = Path(folder).absolute()
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    places = {"raw_dir": plan.raw_dir and portable(plan.raw_dir), "preprocessed_dir": portable(plan.data_dir)}
    found = {"dataset": plan.dataset, "rows": rows, "first_caption": plan.first_caption}
    return places | found | {"account": account}


def _write_sample(job: Job, folder: Path) -> None:
    video, clip = job.config.video, next(folder.rglob("*.mp4"), None)
    if not clip or read_video(clip).shape[:3] != (video.num_frames, video.height, video.width):
        with records.atomic_folder(folder) as partial:
            SAMPLES[job.config.data.sample].write(partial, video)
