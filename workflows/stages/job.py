"""What a stage is given."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from workflows import models
from workflows.core import records
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets.encoded import EncodedTexts, PromptRows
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
        return self.encoders_of(self.plan.pipeline)

    def encoders_of(self, pipeline: Path) -> Encoders:
        family, model = self.family, self.config.model

        def digest(*kinds: str) -> str:
            return records.digest(*(pipeline / name for name, kind in family.components.items() if kind in kinds))

        @contextmanager
        def video() -> Iterator[Callable[[Tensor], Condition]]:
            with (
                family.video_encoder(pipeline, self.loading) as clip,
                family.image_encoder(pipeline, self.loading) as image,
            ):

                def encode(pixels: Tensor) -> Condition:
                    _, frames, height, width = pixels.shape
                    geometry = Geometry(height, width, frames, self.config.video.fps)
                    return {LATENT: clip(pixels), **image(pixels[:, 0], geometry)}

                yield encode

        # Unlike the VAE, an image encoder runs in the model's dtype.
        own_dtype = [
            model.dtype for name, x in family.components.items() if x == "image_encoder" and (pipeline / name).is_dir()
        ]
        return Encoders(
            Columns((LATENT, *family.image_keys), family.text_keys),
            content_key(digest("vae", "image_encoder"), model.vae_dtype, model.vae_tiling, *own_dtype),
            content_key(digest("text_encoder", "tokenizer"), model.dtype, *filter(None, [family.text_template()])),
            video,
            lambda: family.text_encoder(pipeline, self.loading),
        )

    def check_data(self) -> None:
        if self.store.encoder_keys not in (None, (self.encoders.video_key, self.encoders.text_key)):
            raise Refusal(f"{self.store.folder} was encoded by another VAE or text encoder. Run workflows.preprocess.")

    def attend(self, role: str) -> Attend:
        """`role` is stage1, student, teacher, critic or sampling; the plan has already settled what runs."""
        target = self.world.device, self.loading.dtype, self.plan.shapes.head_dim
        return attention.resolve(self.plan.attention[role]["name"], role != "sampling", *target).attend

    def texts(self, texts: Iterable[str], pipeline: Path | None = None) -> Mapping[str, Condition]:
        """Prompts that are not trained on, encoded once for the run: the real encoder takes 16 GB."""
        encoders = self.encoders_of(pipeline) if pipeline else self.encoders
        encoded = EncodedTexts(self.run / "prompts", encoders.text_key, self.family.text_keys)
        if missing := encoded.missing(texts):
            encoded.add(missing, encoders.text())
        return encoded

    def measurer(self, device: torch.device, clips: Mapping[str, Mapping[str, Video]]) -> Measurer:
        return Measurer(clips, *features.load(self.config.evaluation, device), self.config.evaluation.checker)

    def rows_at_geometry(self, store: Store | PromptRows) -> list[int]:
        frames, rows, columns, channels = self.plan.shapes.latent
        bucket = store.buckets.get((channels, frames, rows, columns))
        return bucket.rows if bucket else []

    def student_attention(self) -> Attend | None:
        """With plain attention a video is, bit for bit, what a user of the stock pipeline gets."""
        return None if self.plan.attention["sampling"]["name"] == "TORCH_SDPA" else self.attend("sampling")

    @contextmanager
    def seeded_sampling(self, seed: int) -> Iterator[None]:
        """The stock scheduler re-noises from torch's global generator, whatever `generator=` the pipeline is given."""
        with torch.random.fork_rng(devices=[self.world.device] if self.world.device.type == "cuda" else []):
            torch.manual_seed(seed)
            yield
