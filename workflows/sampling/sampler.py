"""The one place where a finished model is sampled. It runs the family's own diffusers pipeline."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workflows.core import sampling_record
from workflows.core.errors import Refusal
from workflows.debug.trace import Tracer, tracing
from workflows.models import adapters, protocol, weights
from workflows.models.overlay import merged
from workflows.models.protocol import IMAGE, Condition
from workflows.models.schedulers import few_step_scheduler
from workflows.runtime import process
from workflows.runtime.attention.external import Attend
from workflows.sampling.checkpoint_weights import CheckpointWeights
from workflows.sampling.loader import Loader
from workflows.sampling.model import ResolvedModel
from workflows.training import checkpoints


class Solver(NamedTuple):
    """One way to sample a model."""

    steps: int
    guidance: float
    scheduler: Any = None
    """None is the model's own."""


class Drawn(NamedTuple):
    latents: Tensor
    """[seeds, T, H, W, C], on the host."""
    seconds: float
    model_calls: int


@dataclass
class Sampler:
    loader: Loader
    model: ResolvedModel
    pipeline: protocol.Sampler
    own_scheduler: Any
    texts: Mapping[str, Condition]
    tracer: Tracer

    def sample(
        self, prompt: str, image: np.ndarray | None, seeds: Sequence[int], solver: Solver | None = None
    ) -> Drawn:
        """One sample for each seed. `image` is uint8 [H, W, 3], for a model that starts from one."""
        config, device = self.loader.config, self.loader.device
        steps, guidance, scheduler = solver or Solver(self.model.steps, self.model.guidance)
        self.pipeline.scheduler = scheduler or self.own_scheduler
        condition = with_image(self.texts[prompt], image)
        negative = with_image(self.texts[config.generation.negative_prompt], image) if guidance > 1 else condition

        calls = []
        with (
            self.pipeline.transformer.register_forward_hook(lambda *_: calls.append(1)),
            torch.random.fork_rng(devices=[device] if device.type == "cuda" else []),
        ):
            # One sample is drawn as the model card's call draws it, from torch's global generator.
            _seed(device, seeds[0])
            batch = seeds if len(seeds) > 1 else ()
            started = process.now(device)
            latents = self.pipeline(condition, negative, config.video, steps, guidance, self.tracer.begin_step, batch)
            seconds = process.now(device) - started
        return Drawn(latents.float().cpu(), seconds, len(calls))


@contextmanager
def open_sampler(
    loader: Loader,
    model: ResolvedModel,
    texts: Mapping[str, Condition],
    attend: Attend | None,
    traced: bool = False,
) -> Iterator[Sampler]:
    """Load the transformer. With `attend` None, a video is bit for bit what diffusers alone gives.

    `texts` holds the encoded prompts. With `traced`, the activation trace runs if its variables ask for it.
    """

    def place(component: str, module: nn.Module) -> None:
        if loader.family.components[component] == "transformer":
            _put_weights(loader, model, module)
        loader.loading.place(component, module)

    loading = replace(loader.loading, place=place)
    if model.overlay.transformer:
        loading = replace(loading, transformer=lambda: _unfilled(loader, model))
    with loader.family.sampler(model.pipeline, loading, attend) as pipeline, ExitStack() as stack:
        tracer = stack.enter_context(tracing(pipeline.transformer)) if traced else Tracer()
        scheduler = few_step_scheduler(*model.schedule) if model.schedule else pipeline.scheduler
        yield Sampler(loader, model, pipeline, scheduler, texts, tracer)


def encode_prompts(loader: Loader, model: ResolvedModel, prompts: Iterable[str]) -> Mapping[str, Condition]:
    """With the model's own text encoder: another tool's student may have another than its teacher."""
    texts = list(prompts)
    if model.is_teacher or model.guidance > 1:
        texts.append(loader.config.generation.negative_prompt)
    return loader.texts(texts, model.pipeline)


def with_image(text: Condition, image: np.ndarray | None) -> Condition:
    return text if image is None else {**text, IMAGE: torch.from_numpy(image)}


def _seed(device: torch.device, seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves the other GPUs alone."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


def _put_weights(loader: Loader, model: ResolvedModel, transformer: nn.Module) -> None:
    """One of our adapters goes through diffusers' loader, as its card says. That would misread many another tool's."""
    is_ours = bool(model.adapter and sampling_record.of_adapter(model.adapter))
    overlay = model.overlay
    if model.adapter and not is_ours:
        overlay = overlay.with_adapter(model.adapter)

    if model.checkpoint:
        checkpoint = checkpoints.read(model.checkpoint)
        if checkpoint is None:
            raise Refusal(f"{model.checkpoint} is damaged or half-written.")
        trained = CheckpointWeights(loader.family, model.pipeline, checkpoint, model.prefix, model.lora)
        loras = overlay.adapters(loader.family, transformer)
        for name, weight in sorted(transformer.state_dict().items()):
            weight.copy_(merged(name, trained(name), loras))
    elif overlay:
        transformer_weights = overlay.over(loader.family, model.pipeline)
        for name, weight in transformer.state_dict().items():
            weight.copy_(transformer_weights[name])
    if model.adapter and is_ours:
        adapters.attach(loader.family, transformer, model.adapter)
        adapters.merge(transformer)
        transformer.requires_grad_(False)


def _unfilled(loader: Loader, model: ResolvedModel) -> nn.Module:
    transformer = weights.skeleton(loader.family, model.pipeline, loader.loading.dtype)
    weights.allocate(transformer, torch.device("cpu"))
    return transformer
