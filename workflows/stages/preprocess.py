"""Raw clips to Parquet, with the base pipeline's encoders."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from workflows import records
from workflows.datasets.manifests import read_dataset
from workflows.datasets.preprocess import preprocess
from workflows.datasets.sample import write_sample
from workflows.stages.job import Job


def run(job: Job) -> dict[str, Any]:
    data, plan = job.config.data, job.plan
    result: dict[str, Any] = {"dataset": plan.dataset, "account": None}
    if not plan.foreign_parquet:
        raw = Path(str(data.raw_dir))
        if plan.embedded_sample:
            job.world.on_main(lambda: _write_sample(job, raw))
        account = preprocess(read_dataset(raw), Path(str(data.preprocessed_dir)), job.config.video, job, job.world)
        result["account"] = account.to_dict()
    # Relative to the root where they lie in it, so that a run can be moved.
    places = {key: _portable(value, job.run.root) for key, value in asdict(data).items()}
    return result | places | {"rows": job.store.fingerprint(), "first_caption": plan.first_caption}


def _write_sample(job: Job, folder: Path) -> None:
    if not folder.exists():
        with records.atomic_folder(folder) as partial:
            write_sample(partial, job.config.video)


def _portable(folder: str | None, root: Path) -> str | None:
    if folder is None:
        return None
    path = Path(folder).absolute()
    return str(path.relative_to(root.absolute()) if path.is_relative_to(root.absolute()) else path)
