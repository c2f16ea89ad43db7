"""How diffusers' pipeline is given its prompts."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from diffusers import AutoencoderKLHunyuanVideo, Kandinsky5T2VPipeline, Kandinsky5Transformer3DModel
from torch import Tensor
from transformers import AutoTokenizer, CLIPTextModel, Qwen2_5_VLForConditionalGeneration

from workflows.models.diffusers_pipeline import DiffusersPipeline, DiffusersSampler
from workflows.models.kandinsky5 import attention
from workflows.models.kandinsky5.denoiser import pack, unpack
from workflows.models.kandinsky5.mini.codec import skip_idle_branches
from workflows.models.kandinsky5.outline import COMPONENTS, DENSE
from workflows.models.protocol import Condition
from workflows.runtime.attention.external import Attend
from workflows.runtime.offloading import Loading

# The CRC-32 of the template of diffusers 0.43. The first release left it out of its keys, which must stay valid.
FIRST_TEMPLATE = 0xC765AD1C
MODELS = dict.fromkeys(COMPONENTS) | {
    "transformer": Kandinsky5Transformer3DModel,
    "vae": AutoencoderKLHunyuanVideo,
    "text_encoder": Qwen2_5_VLForConditionalGeneration,
    "text_encoder_2": CLIPTextModel,
}
PIPELINE = DiffusersPipeline(Kandinsky5T2VPipeline, MODELS, skip_idle_branches)


@contextmanager
def text_encoder(folder: Path, loading: Loading) -> Iterator[Callable[[str], Condition]]:
    with PIPELINE.open(folder, loading, "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2") as pipeline:

        @torch.no_grad()
        def encode(caption: str) -> Condition:
            tokens, pooled, _ = pipeline.encode_prompt(caption)
            return pack(tokens[0], pooled[0])

        yield encode


def text_template() -> str:
    """diffusers' own, since that is what samples the student. It has changed before."""
    pipeline = Kandinsky5T2VPipeline(**dict.fromkeys(COMPONENTS))
    template = f"{pipeline.prompt_template_encode_start_idx} {pipeline.prompt_template}"
    return "" if zlib.crc32(template.encode()) == FIRST_TEMPLATE else template


def count_tokens(folder: Path, texts: Sequence[str]) -> list[int]:
    """Qwen's. CLIP gives only a summary, of its first 77 tokens, and was trained so."""
    pipeline = Kandinsky5T2VPipeline(**dict.fromkeys(COMPONENTS))
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    encoded = (tokenizer(pipeline.prompt_template.format(text), verbose=False).input_ids for text in texts)
    return [len(tokens) - pipeline.prompt_template_encode_start_idx for tokens in encoded]


class KandinskySampler(DiffusersSampler):
    def __init__(self, pipeline: Any, attend: Attend | None) -> None:
        super().__init__(pipeline)
        pipeline.transformer.register_to_config(**DENSE)
        if attend is not None:
            attention.install(pipeline.transformer, attend)

    def arguments(self, condition: Condition, negative: Condition, count: int) -> dict[str, Any]:
        return self._embeddings("", condition, count) | self._embeddings("negative_", negative, count)

    def _embeddings(self, prefix: str, condition: Condition, count: int) -> dict[str, Tensor]:
        tokens, pooled = (part.to(self.device) for part in unpack(condition, self.transformer.config.in_text_dim2))
        return {
            f"{prefix}prompt_embeds_qwen": tokens.expand(count, -1, -1),
            f"{prefix}prompt_embeds_clip": pooled.expand(count, -1),
            f"{prefix}prompt_cu_seqlens": torch.arange(count + 1) * len(tokens),
        }
