import json
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from diffusers import ConfigMixin, FlowMatchEulerDiscreteScheduler, ModelMixin
from diffusers.configuration_utils import register_to_config
from diffusers.loaders import PeftAdapterMixin
from diffusers.utils.torch_utils import randn_tensor
from torch import nn

from tests.workflows.sketch.outline import CHANNELS, LETTERS, SPACE, TIME, WORDS, SketchOutline
from workflows.models.protocol import IMAGE, Family


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, tokens, attend):
        q, k, v = self.qkv(F.layer_norm(tokens, tokens.shape[-1:])).unflatten(-1, (3, 2, -1)).unbind(-3)
        return tokens + self.out(attend(q, k, v).flatten(-2))


class Transformer(ModelMixin, ConfigMixin, PeftAdapterMixin):
    @register_to_config
    def __init__(self, width, depth):
        super().__init__()
        self.embed, self.read = nn.Linear(2 * CHANNELS + 1, width), nn.Linear(WORDS, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.out = nn.Linear(width, CHANNELS)

    def forward(self, noisy, sigma, conditions, attend):
        image = torch.stack([each["first_frame"] for each in conditions])[:, None].expand_as(noisy)
        level = sigma.view(-1, 1, 1, 1, 1).expand(*noisy.shape[:-1], 1)
        text = self.read(torch.stack([each["letters"].mean(0) for each in conditions]))
        tokens = self.embed(torch.cat([noisy, image, level], -1)).flatten(1, 3) + text[:, None]
        for block in self.blocks:
            tokens = block(tokens, attend)
        features = tokens.unflatten(1, noisy.shape[1:4])
        return self.out(features), features


class Vae(ModelMixin, ConfigMixin):
    """Averages pixels, and gives each channel a range of its own."""

    @register_to_config
    def __init__(self):
        super().__init__()
        self.mean, self.std = nn.Parameter(torch.tensor([50.0, 0, -9])), nn.Parameter(torch.tensor([20.0, 0.1, 3]))


class Reader(ModelMixin, ConfigMixin):
    @register_to_config
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, WORDS)


@dataclass
class Denoiser:
    transformer: Transformer
    attend: object
    dtype: torch.dtype

    def __call__(self, noisy, sigma, conditions):
        return self.with_features(noisy, sigma, conditions)[0]

    def with_features(self, noisy, sigma, conditions):
        with torch.autocast("cpu", self.dtype, enabled=self.dtype != torch.float32):
            velocity, features = self.transformer(noisy, sigma, conditions, self.attend)
        return velocity.float(), features


@dataclass
class Sampler(Denoiser):
    scheduler: object

    @torch.no_grad()
    def __call__(self, condition, negative, geometry, steps, guidance, on_step=lambda _: None, seeds=()):
        start = first_frame(condition[IMAGE].permute(2, 0, 1) / 127.5 - 1, geometry)
        condition, negative = ({"letters": each["letters"], **start} for each in (condition, negative))
        generators, count = [torch.Generator().manual_seed(seed) for seed in seeds] or None, len(seeds) or 1
        shape = FAMILY.shapes({"transformer": self.transformer.config}, geometry).latent
        latents = randn_tensor((count, *shape), generators)
        self.scheduler.set_timesteps(steps)
        for step, timestep in enumerate(self.scheduler.timesteps):
            on_step(step)
            sigma = timestep.repeat(count) / 1000
            c = self.with_features(latents, sigma, [condition] * count)[0]
            u = c if guidance == 1 else self.with_features(latents, sigma, [negative] * count)[0]
            latents = self.scheduler.step(u + guidance * (c - u), timestep, latents, generator=generators).prev_sample
        return latents


def first_frame(image, geometry):
    return {"first_frame": F.avg_pool2d(image, SPACE).permute(1, 2, 0)}


def plain_attention(*qkv):
    return F.scaled_dot_product_attention(*(each.transpose(1, 2) for each in qkv)).transpose(1, 2)


class Sketch(SketchOutline, Family):
    lora_targets = ("qkv",)

    def build_mini(self, folder, size, footage, words=()):
        torch.manual_seed(0)
        parts = self.new_transformer(self.mini_architecture(size)), Vae(), Reader(), FlowMatchEulerDiscreteScheduler()
        for name, part in zip(self.components, parts, strict=True):
            part.save_pretrained(folder / name)
        (folder / "model_index.json").write_text(json.dumps({"_class_name": "Sketch"}))

    def new_transformer(self, architecture):
        return Transformer.from_config(architecture["transformer"])

    def blocks(self, transformer):
        return list(transformer.blocks)

    def count_tokens(self, pipeline, texts):
        return [len(text.encode()) for text in texts]

    def load_adapter(self, transformer, tensors):
        transformer.load_lora_adapter(tensors)

    def denoiser(self, transformer, attend, dtype, split):
        return Denoiser(transformer, attend, dtype)

    def normaliser(self, pipeline):
        vae = Vae.from_pretrained(pipeline / "vae", dtype=torch.float32).requires_grad_(False)
        return lambda stored: (stored.permute(1, 2, 3, 0) - vae.mean) / vae.std

    def video_encoder(self, pipeline, loading):
        vae = Vae.from_pretrained(pipeline / "vae", dtype=torch.float32).requires_grad_(False)
        mean, std = vae.mean.view(-1, 1, 1, 1), vae.std.view(-1, 1, 1, 1)
        return nullcontext(lambda pixels: F.avg_pool2d(pixels[:, ::TIME], SPACE) * std + mean)

    def video_decoder(self, pipeline, loading):
        def decode(latents):
            frames, rows, columns = latents.shape[1:4]
            size = TIME * (frames - 1) + 1, SPACE * rows, SPACE * columns
            return F.interpolate(latents.movedim(-1, 1), size, mode="trilinear").movedim(1, -1) / 2 + 0.5

        return nullcontext(decode)

    def text_encoder(self, pipeline, loading):
        table = Reader.from_pretrained(pipeline / "reader", dtype=torch.float32).requires_grad_(False).table
        return nullcontext(lambda text: {"letters": table(torch.tensor([0, *text.encode()][:LETTERS]))})

    def image_encoder(self, pipeline, loading):
        return nullcontext(first_frame)

    def sampler(self, pipeline, loading, attend):
        scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(pipeline / "scheduler")
        transformer = Transformer.from_pretrained(pipeline / "transformer", dtype=loading.dtype).requires_grad_(False)
        return nullcontext(Sampler(transformer, attend or plain_attention, loading.dtype, scheduler))


FAMILY = Sketch()
