"""`base/`: the pipeline that stage 1 starts from. After this stage, nothing knows where it came from."""

from pathlib import Path
from typing import Any

import torch

from workflows import models
from workflows.core import records
from workflows.core.config.schema import Config
from workflows.datasets.sample import SAMPLES
from workflows.models import source
from workflows.stages.job import Job
from workflows.stages.pipelines import copy_components


def run(job: Job) -> dict[str, Any]:
    model = job.config.model
    with records.atomic_folder(job.run / "base") as partial:
        if model.init_from is None:
            build_mini(job.config, partial)
        else:
            copy_components(
                source.fetch(job.plan.source or model.init_from, job.family), partial, job.family.components
            )
    return {"source": job.plan.source}


def build_mini(config: Config, folder: Path) -> None:
    sample = SAMPLES[config.data.sample]
    footage = torch.from_numpy(sample.footage()).permute(0, 4, 1, 2, 3) / 127.5 - 1
    models.family(config.model.family).build_mini(folder, config.model.mini, footage, sample.words)
