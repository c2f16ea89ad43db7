"""The stock pipeline, one part at a time, so that only the part at work holds memory."""

import copy
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLHunyuanVideo, Kandinsky5T2VPipeline, Kandinsky5Transformer3DModel
from torch import Tensor
from transformers import AutoTokenizer, CLIPTextModel, Qwen2_5_VLForConditionalGeneration

from workflows.core.geometry import Geometry
from workflows.models.kandinsky5 import attention
from workflows.models.kandinsky5.denoiser import pack, unpack
from workflows.models.kandinsky5.mini.codec import skip_idle_branches
from workflows.models.kandinsky5.outline import COMPONENTS
from workflows.models.loading import load_strictly, release_memory
from workflows.models.protocol import Condition
from workflows.runtime.attention.external import Attend
from workflows.runtime.offloading import Loading

# The CRC-32 of the template of diffusers 0.43. The first release left it out of its keys, which must stay valid.
FIRST_TEMPLATE = 0xC765AD1C
MODELS = {
    "transformer": Kandinsky5Transformer3DModel,
    "vae": AutoencoderKLHunyuanVideo,
    "text_encoder": Qwen2_5_VLForConditionalGeneration,
    "text_encoder_2": CLIPTextModel,
}


class _PartialPipeline(Kandinsky5T2VPipeline):
    """The stock class guesses its device from its parts, and guesses wrong when they are absent or offloaded."""

    _execution_device = torch.device("cpu")


@contextmanager
def _open(folder: Path, loading: Loading, *names: str) -> Iterator[Any]:
    parts: dict[str, Any] = dict.fromkeys(COMPONENTS)
    for name in names:
        del parts[name]
        if name in MODELS:
            parts[name] = load_strictly(
                MODELS[name], folder / name, loading.vae_dtype if name == "vae" else loading.dtype
            )
            if name == "vae":
                skip_idle_branches(parts[name])
            loading.place(name, parts[name])
    pipeline = _PartialPipeline(**Kandinsky5T2VPipeline.from_pretrained(str(folder), **parts).components)
    pipeline._execution_device = loading.device
    pipeline.set_progress_bar_config(disable=True)
    if "vae" in names and loading.vae_tiling:
        pipeline.vae.enable_tiling()
    parts.clear()
    try:
        yield pipeline
    finally:
        # Callers' closures outlive this block; they must not keep the weights alive.
        pipeline.register_modules(**dict.fromkeys(COMPONENTS))
        release_memory()


@contextmanager
def text_encoder(folder: Path, loading: Loading) -> Iterator[Callable[[str], Condition]]:
    with _open(folder, loading, "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2") as pipeline:

        @torch.no_grad()
        def encode(caption: str) -> Condition:
            tokens, pooled, _ = pipeline.encode_prompt(caption)
            return pack(tokens[0], pooled[0])

        yield encode


def text_template() -> str:
    """The stock pipeline's, since that is what samples the student. diffusers has changed it before."""
    stock = Kandinsky5T2VPipeline(**dict.fromkeys(COMPONENTS))
    template = f"{stock.prompt_template_encode_start_idx} {stock.prompt_template}"
    return "" if zlib.crc32(template.encode()) == FIRST_TEMPLATE else template


def count_tokens(folder: Path, texts: Sequence[str]) -> list[int]:
    """Qwen's. CLIP gives only a summary, of its first 77 tokens, and was trained so."""
    stock, tokenizer = (
        Kandinsky5T2VPipeline(**dict.fromkeys(COMPONENTS)),
        AutoTokenizer.from_pretrained(folder / "tokenizer"),
    )
    encoded = (tokenizer(stock.prompt_template.format(text), verbose=False).input_ids for text in texts)
    return [len(tokens) - stock.prompt_template_encode_start_idx for tokens in encoded]


@contextmanager
def video_encoder(folder: Path, loading: Loading) -> Iterator[Callable[[Tensor], Tensor]]:
    with _open(folder, loading, "vae") as pipeline:

        @torch.no_grad()
        def encode(pixels: Tensor) -> Tensor:
            posterior = pipeline.vae.encode(pixels[None].to(loading.device, loading.vae_dtype)).latent_dist
            return posterior.mean[0].float().cpu()

        yield encode


@contextmanager
def video_decoder(folder: Path, loading: Loading) -> Iterator[Callable[[Tensor], Tensor]]:
    with _open(folder, loading, "vae") as pipeline:

        @torch.no_grad()
        def decode(latents: Tensor) -> Tensor:
            latents = latents.to(loading.device, loading.vae_dtype).permute(0, 4, 1, 2, 3)
            video = pipeline.vae.decode(latents / pipeline.vae.config.scaling_factor).sample
            return pipeline.video_processor.postprocess_video(video, "pt").permute(0, 1, 3, 4, 2).float().cpu()

        yield decode


class KandinskySampler:
    def __init__(self, pipeline: Any) -> None:
        self.pipeline, self.scheduler = pipeline, pipeline.scheduler

    @property
    def transformer(self) -> Any:
        return self.pipeline.transformer

    def __call__(
        self,
        condition: Condition,
        negative: Condition,
        geometry: Geometry,
        steps: int,
        guidance: float,
        on_step: Callable[[int], None] = lambda _: None,
        seeds: Sequence[int] = (),
    ) -> Tensor:
        def announce_next(_: Any, finished: int, __: Any, ___: Any) -> dict[str, Tensor]:
            on_step(finished + 1)
            return {}

        generators = [torch.Generator(self.pipeline._execution_device).manual_seed(seed) for seed in seeds] or None
        # The stock pipeline does not hand its generators to a scheduler that re-noises.
        self.pipeline.scheduler = scheduler = copy.copy(self.scheduler)
        scheduler.step = partial(scheduler.step, generator=generators)
        on_step(0)
        return self.pipeline(
            **self._embeddings("", condition, len(seeds) or 1),
            **self._embeddings("negative_", negative, len(seeds) or 1),
            generator=generators,
            height=geometry.height,
            width=geometry.width,
            num_frames=geometry.num_frames,
            num_inference_steps=steps,
            guidance_scale=guidance,
            output_type="latent",
            callback_on_step_end=announce_next,
        ).frames

    def _embeddings(self, prefix: str, condition: Condition, count: int) -> dict[str, Tensor]:
        parts = unpack(condition, self.transformer.config.in_text_dim2)
        tokens, pooled = (part.to(self.pipeline._execution_device) for part in parts)
        return {
            f"{prefix}prompt_embeds_qwen": tokens.expand(count, -1, -1),
            f"{prefix}prompt_embeds_clip": pooled.expand(count, -1),
            f"{prefix}prompt_cu_seqlens": torch.arange(count + 1) * len(tokens),
        }


@contextmanager
def sampler(folder: Path, loading: Loading, attend: Attend | None) -> Iterator[KandinskySampler]:
    with _open(folder, loading, "transformer", "scheduler") as pipeline:
        if attend is not None:
            attention.install(pipeline.transformer, attend)
        yield KandinskySampler(pipeline)
