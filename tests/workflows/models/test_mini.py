import pytest
import torch
from diffusers import DiffusionPipeline

from workflows.core.geometry import Geometry
from workflows.datasets.sample import SHOTS, film
from workflows.evaluation.measures import likeness, to_pixels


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
    assert likeness(to_pixels(decoded[0].permute(1, 2, 3, 0) / 2 + 0.5, "clip"), clip) > 0.85


@pytest.mark.parametrize("level", [-0.9, 0.0, 0.9])
@torch.no_grad()
def test_the_codec_keeps_a_flat_level(pipeline, level):
    # A GroupNorm that saw the picture's mean would shift every level.
    assert (pipeline.vae(torch.full((1, 3, 5, 32, 32), level)).sample - level).abs().mean() < 0.02
