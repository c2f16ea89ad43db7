"""The real roles, methods and loop around a transformer with random weights and a random clip."""

from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

from workflows import models
from workflows.config.compose import compose
from workflows.methods.dmd2 import DMD2
from workflows.methods.finetune import Finetune
from workflows.methods.heads import Discriminator
from workflows.runtime import attention, sharding
from workflows.runtime.world import World
from workflows.training.batches import Batches
from workflows.training.loop import Loop
from workflows.training.roles import Cast
from workflows.training.tracking import Tracker

FAMILY = models.family("kandinsky5")


def configure(*overrides):
    """A later key replaces an earlier one."""
    by_key = {each.partition("=")[0]: each for each in ("+recipe=kandinsky5", *overrides)}
    return compose(list(by_key.values()))


def random_transformer(architecture, dtype=torch.float32, seed=0):
    """As the stock loader leaves one. No weight is zero: shut gates would hide the blocks."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        transformer = FAMILY.new_transformer(architecture)
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, meta in transformer.named_parameters():
        exact = set(name.split(".")) & set(transformer._keep_in_fp32_modules)
        bound = meta.shape[-1] ** -0.5
        weight = torch.empty(meta.shape).uniform_(-bound, bound, generator=generator)
        weights[name] = (weight + 1 if name.endswith("norm.weight") else weight).to(torch.float32 if exact else dtype)
    transformer.load_state_dict(weights, assign=True)
    return transformer.eval().requires_grad_(False)


class Rig:
    def __init__(self, config, architecture, caption_tokens=24, world=None):
        self.config, self.shapes = config, FAMILY.shapes(architecture, config.video)
        self.world = world or World(torch.device("cuda", 0) if config.device == "cuda" else torch.device("cpu"))
        mesh = sharding.mesh_of(self.world, config.distributed.shard_size)
        self.cast = Cast(
            FAMILY,
            lambda dtype: random_transformer(architecture, dtype),
            config.model,
            config.video,
            config.seed,
            self.world.device,
            mesh,
        )
        generator = torch.Generator().manual_seed(1)
        latent = torch.randn(self.shapes.latent, generator=generator).permute(3, 0, 1, 2)
        text = torch.randn(caption_tokens + 1, self.shapes.text_width, generator=generator)
        self.rows = [SimpleNamespace(id="clip", latent=latent, text=text)]
        self.negative = torch.randn(caption_tokens // 2 + 1, self.shapes.text_width, generator=generator)
        self.negative = self.negative.to(self.world.device)

    def attend(self, name):
        target = {"device": self.world.device, "dtype": self.cast.dtype, "head_dim": self.shapes.head_dim}
        return attention.resolve(name, training=True, **target).attend

    def stage1(self, folder):
        stage = self.config.stage1
        self.teacher = self.cast.learner("teacher", self.attend(self.config.attention.teacher))
        method = Finetune(stage, self.teacher.denoiser, self.negative)
        trainees = {"teacher": self.cast.trainee(self.teacher, None, stage.optimizer)}
        return self._loop(Path(folder, "stage1"), stage, method, trainees)

    def stage2(self, folder, offload=None):
        stage, config, chosen, cast = self.config.stage2, self.config.method, self.config.attention, self.cast
        self.student = cast.learner("student", self.attend(chosen.backend))
        self.critic = cast.learner("critic", self.attend(chosen.critic))
        self.teacher = cast.frozen(self.attend(chosen.teacher), offload)
        head: nn.Module | None = None
        if config.gan_weight:
            head = cast.head("discriminator", lambda: Discriminator(self.shapes.width))
        method = DMD2(config, self.student.denoiser, self.teacher.denoiser, self.critic.denoiser, self.negative, head)
        trainees = {
            "student": cast.trainee(self.student, None, stage.student, config.ema_decay),
            "critic": cast.trainee(self.critic, head, stage.critic),
        }
        return self._loop(Path(folder, "stage2"), stage, method, trainees)

    def _loop(self, folder, stage, method, trainees):
        folder.mkdir(parents=True, exist_ok=True)
        return Loop(
            folder=folder,
            steps=stage.steps,
            method=method,
            trainees=trainees,
            batches=Batches(self.rows, 1.0, stage, self.config.seed, folder.name, self.world),
            checkpoint=self.config.checkpoint,
            tracker=Tracker(folder.parent, config={}, mode="disabled", project="", enabled=self.world.is_main),
            world=self.world,
            validate=lambda step: {},
        )


def train(loop):
    with loop.tracker:
        return loop.run()


def peak_bytes(work):
    """The most that PyTorch's CPU allocator held for `work`, by the profiler's record of each allocation."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak
