"""Stage 1: flow matching, with caption dropout so that the teacher can be guided."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from workflows.config.schema import Stage1Config
from workflows.methods.flow import flow_loss, renoise, shifted
from workflows.methods.method import Batch, Loss, Phase
from workflows.models.protocol import Denoiser


@dataclass
class Finetune:
    config: Stage1Config
    model: Denoiser
    no_caption: Tensor
    position_head: nn.Module | None = None

    def phases(self, step: int) -> Iterator[Phase]:
        yield Phase("teacher", "teacher", partial(self.loss, step=step))

    def loss(self, batch: Batch, step: int) -> Loss:
        config, clean, draws = self.config, batch.latents, batch.draws
        texts = [
            self.no_caption if chance < config.caption_dropout else text
            for text, chance in zip(batch.texts, draws.uniform("dropout"), strict=True)
        ]
        # Every sampler starts at exactly 1, which a continuous draw would never hit.
        levels = [min(chance / (1 - config.pure_noise_share), 1.0) for chance in draws.uniform("sigma")]
        sigma = shifted(clean.new_tensor(levels), config.shift)
        noise = draws.normal("noise", clean)
        noisy = renoise(clean, noise, sigma)
        if self.position_head is None:
            loss = flow_loss(self.model(noisy, sigma, texts), clean, noise)
            return Loss(loss, {"loss": loss})

        velocity, features = self.model.with_features(noisy, sigma, texts)
        loss, position = flow_loss(velocity, clean, noise), self.position_head(features)
        weight = config.position_aid * (1 - step / config.steps)
        return Loss(loss + weight * position, {"loss": loss, "position_loss": position})
