"""Training must feed the transformer what diffusers' pipeline does, or a student learns one thing and meets another."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from diffusers import Kandinsky5T2VPipeline

from tests.workflows import rig
from workflows.core.config.schema import MiniSize
from workflows.core.geometry import Geometry
from workflows.datasets.store import Row
from workflows.models.kandinsky5.outline import TEXT
from workflows.runtime.attention.external import through_diffusers
from workflows.runtime.offloading import Loading
from workflows.runtime.world import World
from workflows.training.batches import Batches

CPU = torch.device("cpu")
SDPA = through_diffusers("native")
FAMILY = rig.FAMILY
CAPTIONS = ("A kite &amp; a  cloud, drifting slowly over a long, empty beach", "rain")
SMALL = Geometry(32, 48, 5, 8)
BUCKETS = (SMALL, Geometry(48, 32, 9, 8), Geometry(48, 32, 1, 8))


@pytest.fixture(scope="module")
def folder(tiny_base, tmp_path_factory):
    made = shutil.copytree(tiny_base, tmp_path_factory.mktemp("random") / "pipeline")
    rig.random_transformer(FAMILY.mini_architecture(MiniSize(64, 64, 2))).save_pretrained(made / "transformer")
    return made


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def both(request, folder):
    dtype = request.param
    pipeline = Kandinsky5T2VPipeline.from_pretrained(str(folder), dtype={"default": dtype, "vae": torch.float32})
    pipeline.set_progress_bar_config(disable=True)
    loading = Loading(CPU, dtype, torch.float32, False, lambda *_: None)
    with FAMILY.text_encoder(folder, loading) as encode:
        texts = [encode(caption) for caption in CAPTIONS]
    return SimpleNamespace(dtype=dtype, pipeline=pipeline, loading=loading, texts=texts)


def recorded(transformer, work):
    """The arguments and result of the transformer's last call during `work`."""
    calls = []

    def record(_, __, kwargs, output):
        inputs = {name: value.clone() if torch.is_tensor(value) else value for name, value in kwargs.items()}
        calls.append((inputs, output))

    with transformer.register_forward_hook(record, with_kwargs=True), torch.no_grad():
        work()
    inputs, output = calls[-1]
    inputs.pop("return_dict", None)
    inputs.pop("sparse_params", None)
    return inputs, getattr(output, "sample", output)


def relative_error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


@pytest.mark.parametrize(
    ("geometry", "rope"),
    [(Geometry(480, 480, 5, 8), (1, 2, 2)), *((each, (1, 3.16, 3.16)) for each in BUCKETS)],
    ids=str,
)
def test_the_transformer_gets_the_pipelines_inputs_and_gives_its_output(both, folder, geometry, rope):
    pipeline = both.pipeline
    size = {"height": geometry.height, "width": geometry.width, "num_frames": geometry.num_frames}
    theirs, expected = recorded(
        pipeline.transformer,
        lambda: pipeline(CAPTIONS[0], **size, num_inference_steps=2, guidance_scale=1, output_type="latent"),
    )
    assert theirs["scale_factor"] == rope
    noisy, sigma = theirs["hidden_states"][..., :16].float(), pipeline.scheduler.sigmas[1:2]

    # A frozen role is loaded in the run's dtype; a learner has float32 weights, and computes in that dtype.
    for weights in {both.dtype, torch.float32}:
        transformer = rig.load_transformer(folder, weights)
        denoiser = FAMILY.denoiser(transformer, SDPA, both.dtype)
        ours, velocity = recorded(transformer, lambda denoiser=denoiser: denoiser(noisy, sigma, both.texts[:1]))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        assert relative_error(velocity, expected) < (1e-4 if both.dtype == torch.float32 else 1e-2)


def test_unequal_captions_in_one_batch_equal_each_alone(both, folder):
    denoiser = FAMILY.denoiser(rig.load_transformer(folder, both.dtype), SDPA, both.dtype)
    noisy, sigma = torch.randn(2, 2, 4, 6, 16, generator=torch.Generator().manual_seed(0)), torch.tensor([0.3, 0.8])
    long, short = both.texts
    alone = torch.cat([denoiser(noisy[:1], sigma[:1], [long]), denoiser(noisy[1:], sigma[1:], [short])])
    error = relative_error(denoiser(noisy, sigma, [long, short]), alone)
    assert error < (1e-4 if both.dtype == torch.float32 else 1e-2)
    padded = {TEXT: torch.cat([short[TEXT], torch.zeros_like(long[TEXT][len(short[TEXT]) :])])}
    assert relative_error(denoiser(noisy, sigma, [long, padded]), alone) > max(3 * error, 1e-3)


def test_a_training_latent_is_what_the_diffusers_pipeline_decodes(both, folder):
    pixels = torch.rand(3, 5, 32, 48, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with FAMILY.video_encoder(folder, both.loading) as encode:
        row = Row("clip", "", encode(pixels), both.texts[0])
    stage = rig.configure("scale=nightly").stage1
    latents = Batches(rig.Rows([row]), FAMILY.normaliser(folder), {}, stage, 0, "stage1", World(CPU)).at(1)[0].latents

    pipeline = both.pipeline
    with torch.no_grad():
        round_trip = pipeline.vae.decode(pipeline.vae.encode(pixels[None]).latent_dist.mode()).sample
    ending = {"callback_on_step_end": lambda *_: {"latents": latents}, "num_inference_steps": 1, "guidance_scale": 1}
    decoded = pipeline("x", height=32, width=48, num_frames=5, output_type="pt", **ending).frames
    torch.testing.assert_close(decoded, pipeline.video_processor.postprocess_video(round_trip, "pt"), rtol=0, atol=2e-3)
    with FAMILY.video_decoder(folder, both.loading) as decode:
        torch.testing.assert_close(decode(latents), decoded.permute(0, 1, 3, 4, 2), rtol=0, atol=2e-3)


def test_our_sampler_is_the_diffusers_pipeline(both, folder):
    torch.manual_seed(0)
    size = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 2}
    expected = both.pipeline(*CAPTIONS, **size, guidance_scale=3, output_type="latent").frames
    with FAMILY.sampler(folder, both.loading, None) as sample:
        torch.manual_seed(0)
        assert torch.equal(sample(*both.texts, SMALL, 2, 3, lambda _: None), expected)
