"""`base/`: the pipeline that stage 1 starts from. After this stage, nothing knows where it came from."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from workflows import models
from workflows.core import records
from workflows.core.config.schema import Config
from workflows.datasets import own
from workflows.datasets.sample import OWN, sample_of
from workflows.models import completeness, hub, source
from workflows.models.overlay import Overlay
from workflows.stages.job import Job
from workflows.stages.pipelines import copy_components, write_merged

log = logging.getLogger(__name__)


def run(job: Job) -> dict[str, Any]:
    model = job.config.model
    overlay = Overlay.of(model)
    with records.atomic_folder(job.run / "base") as partial:
        if model.init_from is None:
            build_mini(job.config, partial)
        else:
            name = job.plan.source or model.init_from
            folder = source.fetch(name, job.family, replaced=overlay.transformers)
            if not hub.is_folder(name):  # Preflight has looked into a folder, and could not into this.
                completeness.require(folder, job.family, f"model.init_from={name}", overlay.transformers)
            if overlay:
                log.info("Writing %s with %s.", name, overlay)
                write_merged(job, folder, partial, overlay)
            else:
                copy_components(folder, partial, job.family.components)
    return {"source": job.plan.source, "merged": overlay.marks()}


def build_mini(config: Config, folder: Path) -> None:
    words: Sequence[str]
    if config.data.sample == OWN:
        dataset = own.dataset_of(config)
        clips, words = own.footage(dataset, config.video), own.words(entry.caption for entry in dataset.entries)
    else:
        sample = sample_of(config)
        clips, words = sample.footage(config.video), sample.words
    footage = torch.from_numpy(clips).permute(0, 4, 1, 2, 3) / 127.5 - 1
    models.family(config.model.family).build_mini(folder, config.model.mini, footage, words)
