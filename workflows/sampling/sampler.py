"""The one place where a finished model is sampled. It runs the family's own diffusers pipeline."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from workflows.core import sampling_record
from workflows.core.config.schema import guidance_of
from workflows.core.experts import adapter_files
from workflows.debug.trace import Tracer, tracing
from workflows.models import adapters, experts, protocol, weights
from workflows.models.overlay import merged
from workflows.models.protocol import IMAGE, TRANSFORMER, Condition, Guidance, denoising_components
from workflows.models.schedulers import few_step_scheduler, with_shift
from workflows.runtime import offloading, process
from workflows.runtime.attention.external import Attend
from workflows.sampling.checkpoint_weights import CheckpointWeights
from workflows.sampling.loader import Loader
from workflows.sampling.model import ResolvedModel

log = logging.getLogger(__name__)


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
        # The first guidance alone turns it on.
        scales: Guidance = guidance_of(guidance, self.model.guidance_2) if guidance > 1 else guidance
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []), ExitStack() as hooks:
            for transformer in experts.each(self.pipeline.transformer).values():
                hooks.enter_context(transformer.register_forward_hook(lambda *_: calls.append(1)))
            # One sample is drawn as the model card's call draws it, from torch's global generator.
            _seed(device, seeds[0])
            batch = seeds if len(seeds) > 1 else ()
            started = process.now(device)
            latents = self.pipeline(condition, negative, config.video, steps, scales, self.tracer.begin_step, batch)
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

    components = denoising_components(loader.family)
    turns = experts.Turns(loader.device) if _must_take_turns(loader, model) else None

    def unfilled(component: str) -> nn.Module | None:
        """Where every weight is about to be replaced, the pipeline's own are not read."""
        if component not in components or not (model.overlay or model.checkpoint):
            return None
        transformer = weights.skeleton(loader.family, model.pipeline, loader.loading.dtype, component)
        weights.allocate(transformer, torch.device("cpu"))
        return transformer

    def place(component: str, module: nn.Module) -> None:
        if component in components:
            _put_weights(loader, model, module, component)
        if component in components and turns:
            turns.add(module)
        else:
            loader.loading.place(TRANSFORMER if component in components else component, module)

    loading = replace(loader.loading, place=place, given=unfilled)
    with loader.family.sampler(model.pipeline, loading, attend) as pipeline, ExitStack() as stack:
        transformers = experts.each(pipeline.transformer).values()
        tracer = stack.enter_context(tracing(*transformers)) if traced else Tracer()
        scheduler = pipeline.scheduler
        if model.schedule:
            scheduler = few_step_scheduler(*model.schedule)
        elif model.shift:
            scheduler = with_shift(scheduler, model.shift)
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


def _must_take_turns(loader: Loader, model: ResolvedModel) -> bool:
    has_two = len(denoising_components(loader.family)) > 1
    if not has_two or offloading.is_offloaded(loader.config.offload, TRANSFORMER):
        return False
    free = process.free_on_device(loader.device)
    expert = weights.skeleton(loader.family, model.pipeline, loader.loading.dtype)
    if free is None or experts.two_fit(expert, free):
        return False
    log.info("The two experts do not both fit the GPU, so each waits on the host while the other works.")
    return True


def _put_weights(loader: Loader, model: ResolvedModel, transformer: nn.Module, component: str) -> None:
    """One of our adapters goes through diffusers' loader, as its card says. That would misread many another tool's."""
    family = loader.family
    file = adapter_files(model.adapter)[component] if model.adapter else None
    is_ours = bool(file and sampling_record.of_adapter(file))
    overlay = model.overlay
    if model.adapter and not is_ours:
        overlay = overlay.with_adapter(model.adapter)

    if model.checkpoint:
        trained = CheckpointWeights(family, model.pipeline, model.checkpoint, model.prefix, model.lora, component)
        loras = overlay.adapters(family, transformer, component)
        for name, weight in sorted(transformer.state_dict().items()):
            weight.copy_(merged(name, trained(name), loras))
    elif overlay:
        transformer_weights = overlay.over(family, model.pipeline, component)
        for name, weight in transformer.state_dict().items():
            weight.copy_(transformer_weights[name])
    if file and is_ours:
        adapters.attach(family, transformer, file)
        adapters.merge(transformer)
        transformer.requires_grad_(False)
