"""Assembles the mini pipeline."""

from collections.abc import Sequence
from pathlib import Path

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, Kandinsky5I2VPipeline, Kandinsky5T2VPipeline
from torch import Tensor

from workflows.core.config.schema import MiniSize
from workflows.models.kandinsky5.mini.codec import fit_codec
from workflows.models.kandinsky5.mini.text_encoders import build_clip, build_qwen
from workflows.models.kandinsky5.mini.transformer import build_transformer
from workflows.models.kandinsky5.outline import COMPONENTS


def build_mini(folder: Path, size: MiniSize, footage: Tensor, words: Sequence[str], from_image: bool) -> None:
    """It takes the place of published weights, so it does not depend on the run's seed."""
    pipeline_class = Kandinsky5I2VPipeline if from_image else Kandinsky5T2VPipeline
    bare = Kandinsky5T2VPipeline(**dict.fromkeys(COMPONENTS))
    prefix = bare.prompt_template.partition("{}")[0]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        qwen, processor = build_qwen(prefix, bare.prompt_template_encode_start_idx, words)
        clip, clip_tokenizer = build_clip(words)
        pipeline = pipeline_class(
            transformer=build_transformer(size, from_image),
            vae=fit_codec(footage),
            text_encoder=qwen,
            tokenizer=processor,
            text_encoder_2=clip,
            tokenizer_2=clip_tokenizer,
            scheduler=FlowMatchEulerDiscreteScheduler(shift=10.0),
        )
    pipeline.save_pretrained(str(folder))
