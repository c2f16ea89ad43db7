"""Opens a pipeline's encoders and VAE as the config asks: on its device, in its precision, offloaded or not."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from workflows import models
from workflows.core import records
from workflows.core.config.schema import Config
from workflows.core.geometry import Geometry
from workflows.datasets.encoded import EncodedTexts
from workflows.datasets.preprocess import Encoders
from workflows.datasets.schema import LATENT
from workflows.datasets.shards import Columns, content_key
from workflows.evaluation.samples import to_pixels
from workflows.models.protocol import Condition
from workflows.runtime.offloading import Loading

# Latents are decoded in batches of this many pixels. One clip of the real size is already past it.
PIXELS_TOGETHER = 2**21
Decoder = Callable[[Tensor, str], list[np.ndarray]]


class Loader:
    def __init__(self, config: Config, device: torch.device, scratch: Path) -> None:
        """`scratch` gets the encoded prompts, and whatever is offloaded to disk."""
        self.config = config
        self.device = device
        self.scratch = scratch
        self.family = models.family(config.model.family)
        self.loading = Loading.of(config, device, scratch / "offload")

    def texts(self, texts: Iterable[str], pipeline: Path) -> Mapping[str, Condition]:
        """Encoded prompts. They are kept in `scratch`, as the real text encoder takes 16 GB to load."""
        encoded = EncodedTexts(self.scratch / "prompts", self._text_key(pipeline), self.family.text_keys)
        missing = encoded.missing(texts)
        if missing:
            encoded.add(missing, self.family.text_encoder(pipeline, self.loading))
        return encoded

    @contextmanager
    def decoder(self, pipeline: Path) -> Iterator[Decoder]:
        """From a batch of latents, and a name for them in errors, to uint8 videos of [T, H, W, 3]."""
        with self.family.video_decoder(pipeline, self.loading) as decode:

            def to_videos(latents: Tensor, name: str) -> list[np.ndarray]:
                video = self.config.video
                together = max(PIXELS_TOGETHER // (video.num_frames * video.height * video.width), 1)
                videos = []
                for batch in latents.split(together):
                    videos += [to_pixels(frames, name) for frames in decode(batch)]
                return videos

            yield to_videos

    def encoders(self, pipeline: Path) -> Encoders:
        """For preprocessing."""
        return Encoders(
            Columns((LATENT, *self.family.image_keys), self.family.text_keys),
            self._video_key(pipeline),
            self._text_key(pipeline),
            lambda: self._clip_encoder(pipeline),
            lambda: self.family.text_encoder(pipeline, self.loading),
        )

    @contextmanager
    def _clip_encoder(self, pipeline: Path) -> Iterator[Callable[[Tensor], Condition]]:
        with (
            self.family.video_encoder(pipeline, self.loading) as encode_video,
            self.family.image_encoder(pipeline, self.loading) as encode_image,
        ):

            def encode(pixels: Tensor) -> Condition:
                _, frames, height, width = pixels.shape
                geometry = Geometry(height, width, frames, self.config.video.fps)
                return {LATENT: encode_video(pixels), **encode_image(pixels[:, 0], geometry)}

            yield encode

    def _video_key(self, pipeline: Path) -> str:
        """All that an encoded clip depends on, besides the clip. Caches of earlier releases are found by it."""
        model = self.config.model
        parts = [records.digest(*self._folders(pipeline, "vae", "image_encoder")), model.vae_dtype, model.vae_tiling]
        for folder in self._folders(pipeline, "image_encoder"):
            if folder.is_dir():  # Unlike the VAE, it runs in the model's dtype.
                parts.append(model.dtype)
        return content_key(*parts)

    def _text_key(self, pipeline: Path) -> str:
        parts = [records.digest(*self._folders(pipeline, "text_encoder", "tokenizer")), self.config.model.dtype]
        if template := self.family.text_template():
            parts.append(template)
        return content_key(*parts)

    def _folders(self, pipeline: Path, *kinds: str) -> list[Path]:
        return [pipeline / name for name, kind in self.family.components.items() if kind in kinds]
