import copy

import pytest
import torch
from diffusers import DiffusionPipeline

from oracle.metrics import ms_ssim
from workflows.core.geometry import Geometry
from workflows.datasets.sample import SHOTS, film
from workflows.evaluation.samples import to_pixels
from workflows.models.kandinsky5.mini.codec import skip_idle_branches


@pytest.fixture(scope="module")
def pipeline(tiny_base):
    return DiffusionPipeline.from_pretrained(str(tiny_base))


def test_the_template_is_exactly_as_long_as_the_pipeline_assumes(pipeline):
    tokens = pipeline.tokenizer.tokenizer(pipeline.prompt_template.format("Кот, 猫 🐈")).input_ids
    assert pipeline.tokenizer.decode(tokens[pipeline.prompt_template_encode_start_idx :]) == "Кот, 猫 🐈<|im_end|>"


@torch.no_grad()
def test_captions_get_different_embeddings(pipeline):
    pooled = torch.cat([pipeline.encode_prompt(shot.caption)[1] for shot in SHOTS[:3]])
    assert torch.cosine_similarity(pooled, pooled.roll(1, 0)).max() < 0.95


@torch.no_grad()
def test_the_codec_keeps_a_photograph_that_it_was_not_fitted_to(pipeline):
    clip = film("hubble_deep_field", (0.5, 0.5, 0.12), (0.505, 0.5, 0.12), Geometry(176, 176, 5, 12))
    pixels = torch.from_numpy(clip).permute(3, 0, 1, 2)[None] / 127.5 - 1
    decoded = pipeline.vae(pixels).sample
    assert ms_ssim(to_pixels(decoded[0].permute(1, 2, 3, 0) / 2 + 0.5, "clip"), clip).mean() > 0.85


@pytest.mark.parametrize("level", [-0.9, 0.0, 0.9])
@torch.no_grad()
def test_the_codec_keeps_a_flat_level(pipeline, level):
    # A GroupNorm that saw the picture's mean would shift every level.
    assert (pipeline.vae(torch.full((1, 3, 5, 32, 32), level)).sample - level).abs().mean() < 0.02


@torch.no_grad()
def test_skipping_the_idle_branches_changes_no_value(pipeline):
    quick, calls = copy.deepcopy(pipeline.vae), []
    skip_idle_branches(quick)
    quick.decoder.mid_block.resnets[0].conv1.register_forward_hook(lambda *_: calls.append(1))
    pixels = torch.rand(1, 3, 5, 32, 48, generator=torch.Generator().manual_seed(0)) * 2 - 1
    assert torch.equal(quick(pixels).sample, pipeline.vae(pixels).sample)
    assert not calls
