"""A model to sample: a pipeline, alone or with a checkpoint's or an adapter's weights in its transformer."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from torch import nn

from workflows.core import records
from workflows.core.errors import Refusal
from workflows.datasets.shards import content_key
from workflows.methods.flow import Schedule
from workflows.models import adapters
from workflows.models.adapters import Lora
from workflows.models.protocol import Sampler
from workflows.runtime.attention.external import Attend
from workflows.stages.job import Job
from workflows.stages.pipelines import CheckpointWeights
from workflows.training import checkpoints


@dataclass(frozen=True)
class ResolvedModel:
    name: str
    pipeline: Path
    steps: int
    guidance: float = 1.0
    schedule: Schedule | None = None
    """In place of the pipeline's scheduler."""
    adapter: Path | None = None
    checkpoint: Path | None = None
    prefix: str = ""
    lora: Lora = field(default_factory=Lora)
    """These two say which of the checkpoint's weights are meant, and what they are."""

    def digest(self) -> str:
        parts = [self.pipeline / "model_index.json", *sorted(self.pipeline.glob("*/*"))]
        parts += [self.adapter] if self.adapter else sorted(self.checkpoint.glob("*")) if self.checkpoint else []
        return content_key(records.digest_of(parts), self.schedule, self.prefix)


def renoises(pipeline: Path) -> bool:
    """A scheduler that does is a student's."""
    try:
        return bool(json.loads((pipeline / "scheduler/scheduler_config.json").read_bytes()).get("stochastic_sampling"))
    except (OSError, ValueError, AttributeError) as error:
        raise Refusal(f"{pipeline} has no readable scheduler: {error}") from None


@contextmanager
def sampler(job: Job, subject: ResolvedModel, attend: Attend | None) -> Iterator[Sampler]:
    from workflows.models.schedulers import few_step_scheduler

    def place(component: str, module: nn.Module) -> None:
        if job.family.components[component] == "transformer":
            _put_weights(job, subject, module)
        job.loading.place(component, module)

    with job.family.sampler(subject.pipeline, replace(job.loading, place=place), attend) as opened:
        if subject.schedule:
            opened.scheduler = few_step_scheduler(*subject.schedule)
        yield opened


def _put_weights(job: Job, subject: ResolvedModel, transformer: nn.Module) -> None:
    if subject.adapter:
        adapters.attach(job.family, transformer, subject.adapter)
        adapters.merge(transformer)
        transformer.requires_grad_(False)
    elif subject.checkpoint:
        if not (found := checkpoints.read(subject.checkpoint)):
            raise Refusal(f"{subject.checkpoint} is damaged or half-written.")
        trained = CheckpointWeights(job, subject.pipeline, found, subject.prefix, subject.lora)
        for name, weight in sorted(transformer.state_dict().items()):
            weight.copy_(trained(name))
