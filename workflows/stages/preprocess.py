"""Raw clips to Parquet, with the base pipeline's encoders."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from oracle.video import read_video
from workflows.core import records
from workflows.datasets.manifests import read_dataset
from workflows.datasets.preprocess import preprocess
from workflows.datasets.sample import sample_of
from workflows.datasets.windows import Cutting
from workflows.stages import prompt_rows
from workflows.stages.job import Job


def run(job: Job) -> dict[str, Any]:
    plan, config = job.plan, job.config
    account = None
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
    return {
        "raw_dir": _portable(plan.raw_dir, job.run.root) if plan.raw_dir else None,
        "preprocessed_dir": _portable(plan.data_dir, job.run.root),
        "dataset": plan.dataset,
        "rows": rows,
        "first_caption": plan.first_caption,
        "account": account,
    }


def _portable(folder: str, root: Path) -> str:
    """Relative to the root where it lies in it, so that a run can be moved."""
    path = Path(folder).absolute()
    if path.is_relative_to(root.absolute()):
        path = path.relative_to(root.absolute())
    return str(path)


def _write_sample(job: Job, folder: Path) -> None:
    video = job.config.video
    clip = next(folder.rglob("*.mp4"), None)
    if not clip or read_video(clip).shape[:3] != (video.num_frames, video.height, video.width):
        with records.atomic_folder(folder) as partial:
            sample_of(job.config).write(partial, video)
