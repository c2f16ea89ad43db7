"""`base/`: the pipeline that stage 1 starts from. After this stage, nothing knows where it came from."""

from pathlib import Path
from typing import Any

import torch

from workflows import models
from workflows.core import records
from workflows.core.config.schema import ModelConfig
from workflows.datasets.sample import stock_footage
from workflows.models import source
from workflows.stages.job import Job
from workflows.stages.pipelines import copy_components


def run(job: Job) -> dict[str, Any]:
    model = job.config.model
    with records.atomic_folder(job.run / "base") as partial:
        if model.init_from is None:
            build_mini(model, partial)
        else:
            copy_components(source.fetch(model.init_from, job.family), partial, job.family.components)
    return {}


def build_mini(model: ModelConfig, folder: Path) -> None:
    footage = torch.from_numpy(stock_footage()).permute(0, 4, 1, 2, 3) / 127.5 - 1
    models.family(model.family).build_mini(folder, model.mini, footage)
