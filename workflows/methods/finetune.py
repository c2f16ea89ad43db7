"""Stage 1: flow matching, with caption dropout so that the teacher can be guided."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from workflows.core.config.schema import Config, Stage1Config
from workflows.methods.flow import flow_loss, renoise, shifted
from workflows.methods.protocol import Batch, Loss, Method, Phase, PhaseSpec, Rivals, RoleSpec
from workflows.models.protocol import Condition, Denoiser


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
        return batch.sigmas("sigma", lambda levels: shifted(torch.tensor(levels), self.config.shift))

    def dropped(self, batch: Batch) -> list[bool]:
        return [chance < self.config.caption_dropout for chance in batch.draws.uniform("dropout")]

    def conditions(self, batch: Batch) -> list[Condition]:
        choices = zip(batch.conditions, batch.negatives, self.dropped(batch), strict=True)
        return [negative if dropped else condition for condition, negative, dropped in choices]


@dataclass(frozen=True)
class FinetuneSpec:
    config: Config

    def roles(self) -> list[RoleSpec]:
        return [RoleSpec("teacher", attention="stage1", optimizer=self.config.stage1.optimizer, is_result=True)]

    def phases(self) -> list[PhaseSpec]:
        return [PhaseSpec("teacher", range(1, self.config.stage1.steps + 1), forward_passes=1, backward_passes=1)]

    def build(self, denoisers: Mapping[str, Denoiser], heads: Mapping[str, nn.Module], rivals: Rivals | None) -> Method:
        return Finetune(self.config.stage1, denoisers["teacher"])

    def shortened(self) -> Config:
        return self.config
