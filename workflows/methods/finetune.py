"""Stage 1: flow matching, with caption dropout so that the teacher can be guided."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from workflows.core.config.schema import Stage1Config
from workflows.methods.flow import flow_loss, renoise, shifted
from workflows.methods.protocol import Batch, Loss, Phase
from workflows.models.protocol import Condition, Denoiser
from workflows.runtime.process import send


@dataclass
class Finetune:
    config: Stage1Config
    model: Denoiser

    def phases(self, step: int) -> Iterator[Phase]:
        yield Phase("teacher", "teacher", partial(self.loss, step=step))

    def loss(self, batch: Batch, step: int) -> Loss:
        clean, sigma = batch.clips, self.sigma(batch)
        noise = batch.draws.normal("noise", clean)
        velocity = self.model(renoise(clean, noise, sigma), sigma, self.conditions(batch))
        loss = flow_loss(batch.generated_frames(velocity), batch.generated_frames(noise - clean))
        return Loss(loss, {"loss": loss})

    def sigma(self, batch: Batch) -> Tensor:
        return shifted(send(torch.tensor(batch.draws.uniform("sigma")), batch.device), self.config.shift)

    def dropped(self, batch: Batch) -> list[bool]:
        return [chance < self.config.caption_dropout for chance in batch.draws.uniform("dropout")]

    def conditions(self, batch: Batch) -> list[Condition]:
        choices = zip(batch.conditions, batch.negatives, self.dropped(batch), strict=True)
        return [negative if dropped else condition for condition, negative, dropped in choices]
