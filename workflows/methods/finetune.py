"""Stage 1: flow matching, with caption dropout so that the teacher can be guided."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from workflows.config.schema import Stage1Config
from workflows.methods.flow import renoise, sample_mean, shifted, towards_average, widened
from workflows.methods.method import Batch, Loss, Phase
from workflows.models.protocol import Denoiser


@dataclass
class Finetune:
    config: Stage1Config
    model: Denoiser
    no_caption: Tensor
    position_head: nn.Module | None = None
    rivals: Callable[[Batch, Sequence[bool]], list[list[Tensor]]] | None = None

    def phases(self, step: int) -> Iterator[Phase]:
        yield Phase("teacher", "teacher", partial(self.loss, step=step))

    def loss(self, batch: Batch, step: int) -> Loss:
        config, clean, draws = self.config, batch.latents, batch.draws
        dropped = [chance < config.caption_dropout for chance in draws.uniform("dropout")]
        texts = [self.no_caption if drop else text for text, drop in zip(batch.texts, dropped, strict=True)]
        # Every sampler starts at exactly 1, which a continuous draw would never hit.
        levels = [min(chance / (1 - config.pure_noise_share), 1.0) for chance in draws.uniform("sigma")]
        sigma = shifted(clean.new_tensor([widened(level, config.spread) for level in levels]), config.shift)
        noise = draws.normal("noise", clean)
        noisy = renoise(clean, noise, sigma)
        target = noise - clean
        if self.rivals:
            target += torch.stack([*map(towards_average, clean, noise, sigma, self.rivals(batch, dropped))])
        if self.position_head is None:
            loss = sample_mean((self.model(noisy, sigma, texts) - target).square())
            return Loss(loss, {"loss": loss})

        velocity, features = self.model.with_features(noisy, sigma, texts)
        loss, position = sample_mean((velocity - target).square()), self.position_head(features)
        weight = config.position_aid * (1 - step / config.steps)
        return Loss(loss + weight * position, {"loss": loss, "position_loss": position})
