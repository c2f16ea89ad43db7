"""What a stage is given."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from workflows.core.config import command_line
from workflows.core.errors import Refusal
from workflows.core.experts import EXPERTS
from workflows.core.sampling_record import SamplingRecord
from workflows.datasets.encoded import PromptRows
from workflows.datasets.preprocess import Encoders
from workflows.datasets.sample import sample_of
from workflows.datasets.store import Store
from workflows.evaluation import features
from workflows.evaluation.samples import Measurer
from workflows.runtime import attention
from workflows.runtime.attention.external import Attend
from workflows.runtime.world import World
from workflows.sampling.loader import Loader
from workflows.sampling.model import ResolvedModel, resolve_model
from workflows.sampling.names import ModelRef
from workflows.stages.plan import Plan
from workflows.training.tracking import Tracker

log = logging.getLogger(__name__)


@dataclass
class Job:
    plan: Plan
    world: World
    tracker: Tracker

    def __post_init__(self) -> None:
        self.config = self.plan.config
        self.run = self.plan.run
        self.loader = Loader(self.config, self.world.device, self.run.root)
        self.family = self.loader.family
        self.loading = self.loader.loading
        self._warned: set[str] = set()

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For work that one rank does without the others."""
        world, self.world = self.world, self.world.alone()
        try:
            yield
        finally:
            self.world = world

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)

    @cached_property
    def store(self) -> Store:
        return self.plan.open_store()

    @cached_property
    def encoders(self) -> Encoders:
        return self.loader.encoders(self.plan.pipeline)

    @cached_property
    def command(self) -> str:
        return command_line.of(self.config)

    def student(self) -> ResolvedModel:
        """The root's export, with the steps that it was trained for unless this command was given others."""
        return resolve_model(ModelRef("root", self.run / "student"), self.config, self.plan.given)

    def record(self, component: str) -> SamplingRecord:
        """For the header of that component's own file."""
        expert = None if self.plan.boundary is None else EXPERTS[component]
        return replace(SamplingRecord.of(self.config, self.run.merged_files), expert=expert)

    def check_data(self) -> None:
        if self.store.encoder_keys not in (None, (self.encoders.video_key, self.encoders.text_key)):
            raise Refusal(f"{self.store.folder} was encoded by another VAE or text encoder. Run workflows.preprocess.")

    def attend(self, role: str) -> Attend:
        """`role` is stage1, student, teacher, critic or sampling. The plan says which backend each runs."""
        name = self.plan.attention[role]["name"]
        is_training = role != "sampling"
        head_dim = self.plan.shapes.head_dim
        return attention.resolve(name, is_training, self.world.device, self.loading.dtype, head_dim).attend

    def student_attention(self) -> Attend | None:
        """With plain attention a video is, bit for bit, what a user of the diffusers pipeline gets."""
        return None if self.plan.attention["sampling"]["name"] == "TORCH_SDPA" else self.attend("sampling")

    def measurer(self, device: torch.device) -> Measurer:
        feature_model, prompt_model = features.load(self.config.evaluation, device)
        checker = sample_of(self.config).check_video if self.config.evaluation.checker else None
        return Measurer(feature_model, prompt_model, checker)

    def rows_at_geometry(self, store: Store | PromptRows) -> list[int]:
        frames, rows, columns, channels = self.plan.shapes.latent
        bucket = store.buckets.get((channels, frames, rows, columns))
        return bucket.rows if bucket else []
