"""What a family must hold to. Each check raises a `Breach` that says what it found."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves_with_path

from workflows.evaluation.samples import to_pixels
from workflows.methods.flow import Schedule, to_clean
from workflows.models import adapters, experts
from workflows.models.protocol import denoising_components
from workflows.models.schedulers import few_step_scheduler
from workflows.tools.conformance.tiny_pipeline import CAPTIONS, SDPA, TinyPipeline, loading
from workflows.training.roles import add_lora

# Of the norm. Rounding leaves under a third of these.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}
# Its second timestep, 937.5, is one that bfloat16 cannot hold.
SCHEDULE = Schedule(4, 5.0)
Call = tuple[dict[str, Tensor], Tensor]


class Breach(Exception):
    pass


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Breach(otherwise)


def _same(ours: Tensor, theirs: Tensor, what: str, tolerance: float = TOLERANCE[torch.float32]) -> None:
    _require(ours.shape == theirs.shape, f"{what} has the shape {list(ours.shape)}, not {list(theirs.shape)}")
    error = float((ours.double() - theirs.double()).norm() / theirs.double().norm().clamp(min=1e-12))
    _require(error <= tolerance, f"{what} differs by {error:.2g} of its norm")


@contextmanager
def _recording(transformer: nn.Module) -> Iterator[list[Call]]:
    """Each call's tensors, by their place among its arguments, and its first output."""
    calls: list[Call] = []

    def tensors(tree: Any) -> dict[str, Tensor]:
        return {keystr(path): x.clone() for path, x in tree_leaves_with_path(tree) if isinstance(x, Tensor)}

    def record(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        first_output = output if isinstance(output, Tensor) else output[0]
        calls.append((tensors({**dict(enumerate(args)), **kwargs}), first_output.clone()))

    with ExitStack() as hooks, torch.no_grad():
        for expert in experts.each(transformer).values():
            hooks.enter_context(expert.register_forward_hook(record, with_kwargs=True))
        yield calls


def shapes_are_true(pipeline: TinyPipeline) -> None:
    shapes, family = pipeline.shapes, pipeline.family
    condition = pipeline.conditions()[0]
    _require(pipeline.latent.shape == shapes.latent, f"a latent is {list(pipeline.latent.shape)}, not {shapes.latent}")
    keys = {*family.text_keys, *family.image_keys}
    _require(condition.keys() == keys == shapes.condition.keys(), f"a condition has {[*condition]}, not {sorted(keys)}")
    for key, most in shapes.condition.items():
        rows, *rest = condition[key].shape
        _require(rows <= most[0] and tuple(rest) == most[1:], f"{key} is {[rows, *rest]}, and `shapes` says {most}")
    with torch.no_grad():
        _, features = pipeline.denoiser(pipeline.transformer()).with_features(
            pipeline.noise(1), torch.ones(1), [condition]
        )
    wanted = (1, *shapes.token_grid, shapes.width)
    _require(features.shape == wanted, f"the features are {list(features.shape)}, not {wanted}")
    long, short = family.count_tokens(pipeline.folder, CAPTIONS)
    _require(long > short > 0, f"a sentence has {long} tokens, and a word {short}")
    _require(min(family.flops(pipeline.architecture, shapes)) > 0, "`flops` counts no work")


def latents_decode_to_their_clip(pipeline: TinyPipeline) -> None:
    """A small VAE loses detail, but a wrong scale or order of axes loses the colours."""
    with pipeline.family.video_decoder(pipeline.folder, loading()) as decode:
        video = to_pixels(decode(pipeline.latent[None])[0], "The decoded clip")
    _require(video.shape == pipeline.clip.shape, f"they decode to {video.shape}, not {pipeline.clip.shape}")
    error = float(np.abs(_quarter_colours(video) - _quarter_colours(pipeline.clip)).mean())
    _require(error < 10, f"the mean colour of each quarter is off by {error:.0f} levels")


def _quarter_colours(video: np.ndarray) -> np.ndarray:
    frames, height, width, channels = video.shape
    return video.reshape(frames, 2, height // 2, 2, width // 2, channels).mean(axis=(2, 4))


def training_feeds_what_sampling_does(pipeline: TinyPipeline, dtype: torch.dtype) -> None:
    with pipeline.family.sampler(pipeline.folder, loading(dtype), None) as sampler:
        sampler.scheduler = few_step_scheduler(*SCHEDULE)
        request = pipeline.requests()[0]
        with _recording(sampler.transformer) as calls:
            sampler(request, request, pipeline.video, SCHEDULE.steps, 1.0, seeds=[0])
    _require(len(calls) == SCHEDULE.steps, f"{SCHEDULE.steps} steps without guidance take {len(calls)} calls")
    # With two experts, the second step and the last go to different ones.
    boundary = pipeline.family.boundary(pipeline.architecture)
    for step in [1] if boundary is None else [1, SCHEDULE.steps - 1]:
        _require_same_call(pipeline, dtype, SCHEDULE.sigmas[step], calls[step])


def _require_same_call(pipeline: TinyPipeline, dtype: torch.dtype, sigma: float, sampled: Call) -> None:
    theirs, expected = sampled
    conditions = pipeline.conditions(dtype)[:1]
    noisy, axis = _noisy_among(theirs, pipeline.shapes.latent)
    noisy[:, : pipeline.shapes.given_frames] = 0  # The denoiser must put the image there itself.
    # A frozen role is loaded in the run's dtype; one that learns has float32 weights, and computes in that dtype.
    for stored in {dtype, torch.float32}:
        transformers = {name: pipeline.transformer(stored, name) for name in denoising_components(pipeline.family)}
        denoisers = [pipeline.denoiser(transformer, dtype) for transformer in transformers.values()]
        denoiser = experts.routed(denoisers, pipeline.family.boundary(pipeline.architecture))
        with _recording(experts.joined(transformers)) as calls:
            velocity = denoiser(noisy, torch.tensor([sigma]), conditions)
        ((ours, _),) = calls
        _require(ours.keys() == theirs.keys(), f"training passes {sorted(ours)}, and sampling {sorted(theirs)}")
        for name, given in theirs.items():
            # One timestep for a sample is the same as that one for each of its tokens.
            mine = ours[name][:, None].expand_as(given) if (ours[name].ndim, given.ndim) == (1, 2) else ours[name]
            # A pipeline may round its image, or sample it.
            is_exact = given.ndim < 5 or not pipeline.family.image_keys
            _same(mine, given, f"the input {name}", 1e-6 if is_exact else TOLERANCE[dtype])
        made = slice(pipeline.shapes.given_frames, None)
        _same(velocity[:, made], expected.movedim(axis, -1)[:, made], "the velocity", TOLERANCE[dtype])


def _noisy_among(inputs: dict[str, Tensor], latent: tuple[int, ...]) -> tuple[Tensor, int]:
    """And the axis of its channels. They come first on that axis."""
    for tensor in (each for each in inputs.values() if each.ndim == 5):
        for axis in (4, 1, 2):
            found = tensor.movedim(axis, -1)[..., : latent[-1]]
            if found.shape[1:] == latent:
                return found.float().clone(), axis
    raise Breach(f"no input of the transformer holds latents of {list(latent)}")


@torch.no_grad()
def samples_are_independent(pipeline: TinyPipeline) -> None:
    denoiser = pipeline.denoiser(pipeline.transformer())
    conditions = pipeline.conditions()
    noisy = pipeline.noise(2)
    sigma = torch.tensor([0.3, 0.8])
    alone = torch.cat([denoiser(noisy[n, None], sigma[n, None], [conditions[n]]) for n in range(2)])
    together = denoiser(noisy, sigma, conditions)
    _same(together, alone, "a batch of unequal captions, against each alone,")
    _require(not torch.allclose(denoiser(noisy, sigma, conditions[::-1]), together), "the caption changes nothing")
    if given := pipeline.shapes.given_frames:
        first = pipeline.latent[:given].expand_as(noisy[:, :given])
        _same(to_clean(noisy, together, sigma)[:, :given], first, "the given frame, against the clip's first,", 1e-3)

    drawn = []
    for attend, batches in ((None, [[3], [4]]), (SDPA, [[3, 4]])):
        with pipeline.family.sampler(pipeline.folder, loading(), attend) as sampler:
            sampler.scheduler = few_step_scheduler(2, 1.0)
            wanted, unwanted = pipeline.requests()
            drawn.append(torch.cat([sampler(wanted, unwanted, pipeline.video, 2, 2.0, seeds=x) for x in batches]))
    _require(drawn[0].shape[1:] == pipeline.shapes.latent, f"a sample is {list(drawn[0].shape[1:])}")
    _same(drawn[1], drawn[0], "a batch of seeds with our attention, against each alone with the pipeline's,", 1e-3)


def adapters_train_and_load(pipeline: TinyPipeline) -> None:
    family, transformer = pipeline.family, pipeline.transformer()
    add_lora(transformer, family, adapters.Lora(2))
    velocity = pipeline.denoiser(transformer)(pipeline.noise(1), torch.tensor([0.5]), pipeline.conditions()[:1])
    velocity.square().sum().backward()
    gradients = {name: weight.grad for name, weight in transformer.named_parameters() if "lora_B" in name}
    idle = [name for name, gradient in gradients.items() if gradient is None or not gradient.any()]
    _require(not idle, f"no gradient reaches {', '.join(idle[:3])}")

    transformer = pipeline.transformer()
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    before = {name: transformer.get_submodule(name).weight.clone() for name in adapters.linear_layers(transformer)}
    layers = {name: adapters.Factors(random(len(x), 2), random(2, x.shape[1])) for name, x in before.items()}
    file = pipeline.place.with_name("lora.safetensors")
    save_file(adapters.as_tensors(family, layers, torch.float32), file)
    adapters.attach(family, transformer, file)
    adapters.merge(transformer)
    for name, (up, down) in layers.items():
        _same(transformer.get_submodule(name).weight.detach(), before[name] + up @ down, f"the adapted {name}")


CHECKS: dict[str, Callable[[TinyPipeline], None]] = {
    "the outline's shapes are the real ones": shapes_are_true,
    "latents decode to their clip": latents_decode_to_their_clip,
    **{
        f"training feeds the transformer what sampling does, in {name}": partial(
            training_feeds_what_sampling_does, dtype=getattr(torch, name)
        )
        for name in ("float32", "bfloat16")
    },
    "a sample does not depend on its batch": samples_are_independent,
    "adapters train, and load into every linear layer": adapters_train_and_load,
}
