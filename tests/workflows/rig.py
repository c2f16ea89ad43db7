"""The real roles, methods and loop around a transformer with random weights and a random clip."""

import gc
import json
from pathlib import Path

import torch
from torch import nn

from workflows import models
from workflows.core.config.compose import compose
from workflows.datasets.store import Bucket, Row
from workflows.models import experts
from workflows.models.kandinsky5.outline import TEXT
from workflows.models.loading import load_strictly
from workflows.models.protocol import denoising_components
from workflows.runtime import attention, sharding
from workflows.runtime.offloading import Loading
from workflows.runtime.sequence import Split
from workflows.runtime.world import World
from workflows.training.batches import Batches, on_device
from workflows.training.cost import FlopCounter
from workflows.training.loop import Loop
from workflows.training.roles import Roles
from workflows.training.tracking import Tracker

FAMILY = models.family("kandinsky5")


def load_transformer(pipeline, dtype):
    """By the stock loader."""
    import diffusers

    name = json.loads((pipeline / "transformer/config.json").read_text())["_class_name"]
    return load_strictly(getattr(diffusers, name), pipeline / "transformer", dtype)


def configure(*overrides):
    """A later key replaces an earlier one."""
    by_key = {each.partition("=")[0]: each for each in ("+recipe=kandinsky5", *overrides)}
    return compose(list(by_key.values())).config


def random_transformer(architecture, dtype=torch.float32, seed=0, device="cpu", family=FAMILY):
    """As the stock loader leaves one. No weight is zero: shut gates would hide the blocks."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        transformer = family.new_transformer(architecture)
    generator, weights = torch.Generator(device).manual_seed(seed), {}
    for name, meta in transformer.named_parameters():
        exact = set(name.split(".")) & set(transformer._keep_in_fp32_modules)
        bound = meta.shape[-1] ** -0.5
        weight = torch.empty(meta.shape, device=device).uniform_(-bound, bound, generator=generator)
        weights[name] = (weight + 1 if name.endswith("norm.weight") else weight).to(torch.float32 if exact else dtype)
    transformer.load_state_dict(weights, assign=True)
    return transformer.eval().requires_grad_(False)


class Rows(list):
    """A store in memory, of one geometry."""

    def __init__(self, rows, geometry=None):
        super().__init__(rows)
        self.captions = [row.caption for row in rows]
        self.bucket_of = [Bucket(geometry, tuple(rows[0].latent.shape), list(range(len(rows))))] * len(rows)


def channels_last(latent):
    return latent.permute(1, 2, 3, 0)


class Rig:
    def __init__(self, config, architecture, caption_tokens=24, world=None, scratch=Path(), weights_on="cpu"):
        family = models.family(config.model.family)
        self.config, self.shapes = config, family.shapes(architecture, config.video)
        self.world = world or World(torch.device("cuda", 0) if config.device == "cuda" else torch.device("cpu"))
        loading = Loading.of(config, self.world.device, scratch)

        def load(dtype):
            names = enumerate(denoising_components(family))
            return experts.joined(
                {name: random_transformer(architecture, dtype, n, weights_on, family) for n, name in names}
            )

        mesh = sharding.mesh_of(self.world, config.distributed.shard_size)
        split, flop_counter = (
            Split.of(self.world, config.distributed.sequence_parallel),
            FlopCounter(config, architecture, self.world),
        )
        self.cast = Roles(
            config, family, [self.shapes], load, nn.Module.to, self.attend, loading, mesh, split, flop_counter
        )
        self.cast.boundary = family.boundary(architecture)
        # With several lengths, each has a row.
        most = self.shapes.condition[TEXT][0] - 1
        lengths = [min(each, most) for each in ([caption_tokens] if type(caption_tokens) is int else caption_tokens)]
        generator, width = torch.Generator().manual_seed(1), self.shapes.condition[TEXT][1]
        latent = torch.randn(self.shapes.latent, generator=generator).permute(3, 0, 1, 2)
        *texts, negative = (torch.randn(n + 1, width, generator=generator) for n in (*lengths, max(lengths) // 2))
        self.rows = Rows([Row("clip", "", latent, {TEXT: text}) for text in texts], config.video)
        self.negative = on_device({TEXT: negative}, self.world.device)

    def __getattr__(self, role):
        return self.cast.roles[role]

    def attend(self, role):
        name = getattr(self.config.attention, "backend" if role == "student" else role) or self.config.attention.teacher
        return attention.resolve(name, True, self.world.device, self.cast.loading.dtype, self.shapes.head_dim).attend

    def stage1(self, folder):
        return self._loop(Path(folder, "stage1"))

    def stage2(self, folder):
        return self._loop(Path(folder, "stage2"))

    def _loop(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        stage, (method, train_states) = getattr(self.config, folder.name), self.cast.build(folder.name)
        return Loop(
            folder=folder,
            steps=stage.steps,
            method=method,
            train_states=train_states,
            batches=Batches(
                self.rows,
                channels_last,
                self.negative,
                stage,
                self.config.seed,
                folder.name,
                self.world,
                self.cast.split.degree,
                boundary=self.cast.boundary,
            ),
            checkpoint=self.config.checkpoint,
            tracker=Tracker(folder.parent, config={}, mode="disabled", project="", enabled=self.world.is_main),
            world=self.world,
            flop_counter=self.cast.flop_counter,
        )


def train(loop):
    with loop.tracker:
        return loop.run()


def peak_bytes(work):
    """The most that PyTorch's CPU allocator held for `work`, by the profiler's record of each allocation."""
    gc.collect()  # What an earlier call left behind would count as freed by this one.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak
