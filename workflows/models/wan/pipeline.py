"""How diffusers' pipeline is given its prompts, and how it scales latents."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLWan, WanPipeline, WanTransformer3DModel
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from torch import Tensor
from transformers import AutoTokenizer, UMT5EncoderModel

from workflows.core.experts import EXPERTS
from workflows.models import experts
from workflows.models.diffusers_pipeline import DiffusersPipeline, DiffusersSampler
from workflows.models.protocol import Attend, Condition, Loading
from workflows.models.wan import attention
from workflows.models.wan.denoiser import padded
from workflows.models.wan.mini.codec import skip_idle_branches
from workflows.models.wan.outline import COMPONENTS, TEXT, TEXT_ROWS

MODELS = dict.fromkeys(COMPONENTS) | {
    "transformer": WanTransformer3DModel,
    "transformer_2": WanTransformer3DModel,
    "vae": AutoencoderKLWan,
    "text_encoder": UMT5EncoderModel,
}
PIPELINE = DiffusersPipeline(WanPipeline, MODELS, skip_idle_branches)


def _statistics(vae: Mapping[str, Any], like: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean, and the inverse of its deviation, by which diffusers both scales and unscales."""
    mean, std = (like.new_tensor(vae[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
    return mean, 1 / std


def scaled(stored: Tensor, vae: Mapping[str, Any]) -> Tensor:
    mean, inverse = _statistics(vae, stored)
    return ((stored - mean) * inverse).permute(1, 2, 3, 0)


def unscaled(latents: Tensor, vae: Mapping[str, Any]) -> Tensor:
    mean, inverse = _statistics(vae, latents)
    return latents / inverse + mean


@contextmanager
def text_encoder(folder: Path, loading: Loading) -> Iterator[Callable[[str], Condition]]:
    with PIPELINE.open(folder, loading, "text_encoder", "tokenizer") as pipeline:

        @torch.no_grad()
        def encode(caption: str) -> Condition:
            rows, _ = pipeline.encode_prompt(caption, do_classifier_free_guidance=False, max_sequence_length=TEXT_ROWS)
            return {TEXT: rows[0, : _count(pipeline.tokenizer, caption)].float().cpu().clone()}

        yield encode


def count_tokens(folder: Path, texts: Sequence[str]) -> list[int]:
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    return [_count(tokenizer, text) for text in texts]


def _count(tokenizer: Any, text: str) -> int:
    return len(tokenizer(prompt_clean(text), verbose=False).input_ids)


class WanSampler(DiffusersSampler):
    channel_axis = 1

    def __init__(self, pipeline: Any, attend: Attend | None) -> None:
        super().__init__(pipeline)
        transformers = experts.each(self.transformer).values()
        self.contexts = [attention.install(transformer, attend) for transformer in transformers] if attend else []

    @property
    def transformer(self) -> Any:
        loaded = {name: getattr(self.pipeline, name) for name in EXPERTS}
        return experts.joined({name: transformer for name, transformer in loaded.items() if transformer is not None})

    def arguments(self, condition: Condition, negative: Condition, count: int) -> dict[str, Any]:
        for context in self.contexts:
            context.longest_caption = max(len(condition[TEXT]), len(negative[TEXT]))
        return {
            "prompt_embeds": padded(condition).to(self.device).repeat(count, 1, 1),
            "negative_prompt_embeds": padded(negative).to(self.device).repeat(count, 1, 1),
        }
