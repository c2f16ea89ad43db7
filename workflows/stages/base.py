"""`base/`: the pipeline that stage 1 starts from. After this stage, nothing knows where it came from."""

from typing import Any

import torch

from workflows import records
from workflows.datasets.sample import stock_footage
from workflows.models import source
from workflows.stages.job import Job
from workflows.stages.pipelines import copy_components


def run(job: Job) -> dict[str, Any]:
    model, base = job.config.model, job.run / "base"
    with records.atomic_folder(base) as partial:
        if model.init_from is None:
            footage = torch.from_numpy(stock_footage()).permute(0, 4, 1, 2, 3) / 127.5 - 1
            job.family.build_mini(partial, model.mini, footage)
        else:
            copy_components(source.fetch(model.init_from, job.family), partial, job.family.components)
    text_parts = [base / name for name in job.family.components if name.startswith(("text_encoder", "tokenizer"))]
    return {"vae": records.digest(base / "vae"), "text_encoders": records.digest(*text_parts)}
