"""What a stage is given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from oracle.files import atomic_path
from workflows import models
from workflows.core import records
from workflows.core.errors import Refusal
from workflows.datasets.preprocess import Encoders
from workflows.datasets.schema import LATENT
from workflows.datasets.shards import Columns, content_key
from workflows.datasets.store import Store
from workflows.evaluation import features
from workflows.evaluation.samples import Measurer, Video
from workflows.models.protocol import Condition
from workflows.runtime import attention
from workflows.runtime.attention.external import Attend
from workflows.runtime.offloading import Loading
from workflows.runtime.world import World
from workflows.stages.plan import Plan
from workflows.training.tracking import Tracker


@dataclass
class Job:
    plan: Plan
    world: World
    tracker: Tracker

    def __post_init__(self) -> None:
        self.config, self.run = self.plan.config, self.plan.run
        self.family = models.family(self.config.model.family)
        self.loading = Loading.of(self.config, self.world.device, self.run / "offload")

    @cached_property
    def store(self) -> Store:
        return self.plan.open_store()

    @cached_property
    def encoders(self) -> Encoders:
        family, model, pipeline = self.family, self.config.model, self.plan.pipeline

        def digest(*kinds: str) -> str:
            return records.digest(*(pipeline / name for name, kind in family.components.items() if kind in kinds))

        @contextmanager
        def video() -> Iterator[Callable[[Tensor], Condition]]:
            with (
                family.video_encoder(pipeline, self.loading) as clip,
                family.image_encoder(pipeline, self.loading) as image,
            ):
                yield lambda pixels: {LATENT: clip(pixels), **image(pixels[:, 0], self.config.video)}

        return Encoders(
            Columns((LATENT, *family.image_keys), family.text_keys),
            content_key(digest("vae", "image_encoder"), model.vae_dtype, model.vae_tiling),
            content_key(digest("text_encoder", "tokenizer"), model.dtype),
            video,
            lambda: family.text_encoder(pipeline, self.loading),
        )

    def check_data(self) -> None:
        if self.store.encoder_keys not in (None, (self.encoders.video_key, self.encoders.text_key)):
            raise Refusal(f"{self.store.folder} was encoded by another VAE or text encoder. Run workflows.preprocess.")

    def attend(self, role: str) -> Attend:
        """`role` is student, teacher, critic or sampling; the plan has already settled what runs."""
        target = self.world.device, self.loading.dtype, self.plan.shapes.head_dim
        return attention.resolve(self.plan.attention[role]["name"], role != "sampling", *target).attend

    def texts(self, prompts: Iterable[str]) -> dict[str, Condition]:
        """Prompts that are not captions, encoded once for the run: the real encoder takes 16 GB."""
        key = self.encoders.text_key
        files = {text: self.run / "prompts" / f"{content_key(key, 'condition', text)}.safetensors" for text in prompts}
        if missing := [text for text, path in files.items() if not path.exists()]:
            with self.encoders.text() as encode:
                for text in missing:
                    with atomic_path(files[text]) as partial:
                        partial.write_bytes(save(dict(encode(text)), {"version": "1"}))
        return {text: load_file(path) for text, path in files.items()}

    def measurer(self, device: torch.device, clips: Mapping[str, Mapping[str, Video]]) -> Measurer:
        return Measurer(clips, *features.load(self.config.evaluation, device), self.config.evaluation.checker)

    def rows_at_geometry(self) -> list[int]:
        frames, rows, columns, channels = self.plan.shapes.latent
        return self.store.buckets[channels, frames, rows, columns].rows

    def image_for(self, prompt: str) -> Condition:
        """For a family that starts from an image: that of the prompt's first clip, or else of the first of all."""
        if not self.family.image_keys:
            return {}
        row = min(self.rows_at_geometry(), key=lambda row: self.store.captions[row] != prompt)
        return {key: self.store[row].condition[key] for key in self.family.image_keys}

    @contextmanager
    def seeded_sampling(self, seed: int) -> Iterator[None]:
        """The stock scheduler re-noises from torch's global generator, whatever `generator=` the pipeline is given."""
        with torch.random.fork_rng(devices=[self.world.device] if self.world.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
