"""A diffusers pipeline, opened one part at a time, so that only the part at work holds memory."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workflows.core.geometry import Geometry
from workflows.models.loading import load_strictly, release_memory
from workflows.models.protocol import Condition, Guidance
from workflows.runtime.offloading import Loading


@dataclass(frozen=True)
class DiffusersPipeline:
    pipeline: Any
    components: Mapping[str, Any]
    """By name, the class of each that has weights, or else None."""
    prepare_vae: Callable[[Any], None]

    @contextmanager
    def open(self, folder: Path, loading: Loading, *names: str) -> Iterator[Any]:
        """The pipeline with only the components that are named. Their memory is freed on exit."""
        parts: dict[str, Any] = {name: None for name in self.components if name not in names}
        for name in names:
            if self.components[name] is None:  # It has no weights, so the pipeline loads it itself.
                continue
            dtype = loading.vae_dtype if name == "vae" else loading.dtype
            parts[name] = loading.given(name) or load_strictly(self.components[name], folder / name, dtype)
            if name == "vae":
                self.prepare_vae(parts[name])
            loading.place(name, parts[name])
        pipeline = self.pipeline.from_pretrained(str(folder), **parts)
        # The pipeline guesses its device from its parts, and guesses wrong when they are absent or offloaded.
        pipeline.__class__ = type(self.pipeline.__name__, (self.pipeline,), {"_execution_device": loading.device})
        pipeline.set_progress_bar_config(disable=True)
        if "vae" in names and loading.vae_tiling:
            pipeline.vae.enable_tiling()
        parts.clear()
        try:
            yield pipeline
        finally:
            # Callers' closures outlive this block; they must not keep the weights alive.
            pipeline.register_modules(**dict.fromkeys(self.components))
            release_memory()

    @contextmanager
    def video_encoder(self, folder: Path, loading: Loading) -> Iterator[Callable[[Tensor], Tensor]]:
        with self.open(folder, loading, "vae") as pipeline:

            @torch.no_grad()
            def encode(pixels: Tensor) -> Tensor:
                posterior = pipeline.vae.encode(pixels[None].to(loading.device, loading.vae_dtype)).latent_dist
                return posterior.mean[0].float().cpu()

            yield encode

    @contextmanager
    def video_decoder(
        self, folder: Path, loading: Loading, unscale: Callable[[Tensor, Any], Tensor]
    ) -> Iterator[Callable[[Tensor], Tensor]]:
        """`unscale` takes the transformer's latents, as [B, C, T, H, W], and the VAE's config."""
        with self.open(folder, loading, "vae") as pipeline:

            @torch.no_grad()
            def decode(latents: Tensor) -> Tensor:
                latents = latents.to(loading.device, loading.vae_dtype).permute(0, 4, 1, 2, 3)
                video = pipeline.vae.decode(unscale(latents, pipeline.vae.config)).sample
                return pipeline.video_processor.postprocess_video(video, "pt").permute(0, 1, 3, 4, 2).float().cpu()

            yield decode


class DiffusersSampler:
    channel_axis = -1
    """Of the latents that the pipeline returns."""

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.scheduler = pipeline.scheduler
        self.device = pipeline._execution_device

    @property
    def transformer(self) -> Any:
        return self.pipeline.transformer

    def arguments(self, condition: Condition, negative: Condition, count: int) -> dict[str, Any]:
        """What the pipeline is given for `count` samples of one condition."""
        raise NotImplementedError

    def __call__(
        self,
        condition: Condition,
        negative: Condition,
        geometry: Geometry,
        steps: int,
        guidance: Guidance,
        on_step: Callable[[int], None] = lambda _: None,
        seeds: Sequence[int] = (),
    ) -> Tensor:
        def announce_next(_: Any, finished: int, __: Any, ___: Any) -> dict[str, Tensor]:
            on_step(finished + 1)
            return {}

        generators = [torch.Generator(self.device).manual_seed(seed) for seed in seeds] or None
        scheduler = copy.copy(self.scheduler)
        self.pipeline.scheduler = scheduler
        # diffusers' pipeline does not hand its generators to a scheduler that re-noises.
        if scheduler.config.get("stochastic_sampling"):
            scheduler.step = partial(scheduler.step, generator=generators)
        scales: dict[str, Any] = {"guidance_scale": guidance}
        if isinstance(guidance, tuple):
            scales = {"guidance_scale": guidance[0], "guidance_scale_2": guidance[1]}
        on_step(0)
        return self.pipeline(
            **self.arguments(condition, negative, len(seeds) or 1),
            **scales,
            generator=generators,
            height=geometry.height,
            width=geometry.width,
            num_frames=geometry.num_frames,
            num_inference_steps=steps,
            output_type="latent",
            callback_on_step_end=announce_next,
        ).frames.movedim(self.channel_axis, -1)
