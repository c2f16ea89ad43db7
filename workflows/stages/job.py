"""What a stage is given."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from oracle.files import atomic_path
from workflows import models
from workflows.config.schema import Config
from workflows.datasets.shards import content_key
from workflows.datasets.store import Store
from workflows.errors import RunError
from workflows.models.protocol import Attend, Family, Loading, Shapes
from workflows.plan import Plan
from workflows.run import RunFolder
from workflows.runtime import attention, offloading
from workflows.runtime.world import World
from workflows.training.tracking import Tracker


@dataclass
class Job:
    plan: Plan
    world: World
    tracker: Tracker

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def run(self) -> RunFolder:
        return self.plan.run

    @property
    def family(self) -> Family:
        return models.family(self.config.model.family)

    @property
    def shapes(self) -> Shapes:
        return self.family.shapes(self.plan.transformer_config, self.config.video)

    @property
    def prompt(self) -> str:
        return self.config.generation.prompt or self.plan.first_caption

    @cached_property
    def store(self) -> Store:
        return Store(Path(str(self.config.data.preprocessed_dir)))

    @property
    def loading(self) -> Loading:
        model = self.config.model
        place = offloading.placer(self.config.offload, self.world.device, self.run / "offload")
        dtype, vae_dtype = getattr(torch, model.dtype), getattr(torch, model.vae_dtype)
        return Loading(self.world.device, dtype, vae_dtype, model.vae_tiling, place)

    def result_of(self, stage: str) -> dict[str, Any]:
        result = self.run.result(stage)
        if result is None:
            raise RunError(f"{self.run.root} has no finished {stage} stage. Run `python -m workflows.{stage}` first.")
        return result

    def attend(self, role: str) -> Attend:
        """`role` is student, teacher, critic or sampling; the plan has already settled what runs."""
        name, dtype = self.plan.attention[role]["name"], getattr(torch, self.config.model.dtype)
        return attention.resolve(
            name, training=role != "sampling", device=self.world.device, dtype=dtype, head_dim=self.shapes.head_dim
        ).attend

    # The next four make a job the `Encoders` of preprocessing.
    @property
    def video_key(self) -> str:
        model = self.config.model
        return content_key(self.result_of("base")["vae"], model.vae_dtype, model.vae_tiling)

    @property
    def text_key(self) -> str:
        return content_key(self.result_of("base")["text_encoders"], self.config.model.dtype)

    def video(self) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
        return self.family.video_encoder(self.run / "base", self.loading)

    def text(self) -> AbstractContextManager[Callable[[str], Tensor]]:
        return self.family.text_encoder(self.run / "base", self.loading)

    def embed(self, prompts: Iterable[str]) -> dict[str, Tensor]:
        """Prompts that are not captions, encoded once for the run: the real encoder takes 16 GB."""
        files = {text: self.run / "prompts" / f"{content_key(self.text_key, text)}.safetensors" for text in prompts}
        if missing := [text for text, path in files.items() if not path.exists()]:
            with self.text() as encode:
                for text in missing:
                    with atomic_path(files[text]) as partial:
                        save_file({"text": encode(text)}, partial, {"version": "1"})
        return {text: load_file(path)["text"] for text, path in files.items()}

    @contextmanager
    def seeded_sampling(self, seed: int) -> Iterator[None]:
        """The stock scheduler re-noises from torch's global generator, whatever `generator=` the pipeline is given."""
        with torch.random.fork_rng(devices=[self.world.device] if self.world.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
