"""diffusers' transformer class, small, with a start that lets it learn in a thousand steps."""

from typing import Any

import torch
from diffusers import WanTransformer3DModel

from workflows.models.protocol import MiniSize
from workflows.models.wan.outline import LATENT_CHANNELS, MINI_HEAD

PATCH_VALUES = 4 * LATENT_CHANNELS
# For time, height and width, the pair of channels that RoPE turns the most: a radian a token.
FASTEST_PAIRS = [0, 6, 11]


@torch.no_grad()
def build_transformer(config: dict[str, Any], size: MiniSize) -> WanTransformer3DModel:
    transformer = WanTransformer3DModel(**config)
    _pass_patches_through(transformer)
    embedder = transformer.condition_embedder
    for parameter in embedder.time_proj.parameters():
        parameter.zero_()
    for layer in (embedder.text_embedder.linear_1, embedder.text_embedder.linear_2):
        torch.nn.init.kaiming_normal_(layer.weight)
        layer.bias.zero_()
    for block in transformer.blocks:
        # The gates start nearly shut, which suits a deep model and wastes a shallow one's first hundreds of steps.
        block.scale_shift_table.zero_()[0, [2, 5]] = 1
        if size.attention == "along_time":
            _attend_along_time(block.attn1)
        else:
            _attend_to_neighbours(block.attn1)
        _attend_past_the_padding(block.attn2)
    return transformer


def _pass_patches_through(transformer: Any) -> None:
    """The velocity is mostly the input's noise, so each input value gets its own channel, straight to the output."""
    entry, exit_ = transformer.patch_embedding, transformer.proj_out
    for parameter in (*entry.parameters(), *exit_.parameters(), transformer.scale_shift_table):
        parameter.zero_()
    value = torch.arange(PATCH_VALUES)
    entry.weight.flatten(1)[value, value] = 1
    if entry.in_channels > LATENT_CHANNELS:  # The image's latent is in the last channels.
        entry.weight.flatten(1)[(PATCH_VALUES + value) % entry.out_channels, value - PATCH_VALUES] = 1
    exit_.weight[value % 4 * LATENT_CHANNELS + value // 4, value] = 0.7


def _attend_along_time(attention: Any) -> None:
    """Aim every head at the token's own place, in all frames."""
    for layer, norm in ((attention.to_q, attention.norm_q), (attention.to_k, attention.norm_k)):
        norm.weight.fill_(2)
        layer.weight.normal_(0, 0.02)
        layer.bias.zero_().view(attention.heads, -1, 2)[:, FASTEST_PAIRS[1:], 0] = 100


def _attend_to_neighbours(attention: Any) -> None:
    """Aim each head at a nearby offset. RoPE gives no absolute position: a token finds its own from the borders."""
    reach = torch.tensor([0.5, 1.0, 1.0])
    amplitude = reach / reach.norm() * MINI_HEAD**0.5
    angles = torch.randn(attention.heads, 3) * reach
    for layer, norm, turn in (
        (attention.to_q, attention.norm_q, angles),
        (attention.to_k, attention.norm_k, 0 * angles),
    ):
        layer.weight *= 0.3
        norm.weight.fill_(1.5)
        pairs = layer.bias.zero_().view(attention.heads, -1, 2)
        # The second pair of each axis turns slowly, and tells near from a whole turn away.
        for offset, rate, gain in ((0, 1.0, 0.6), (1, 0.16, 0.8)):
            pair = torch.stack([(turn * rate).cos(), (turn * rate).sin()], dim=-1) * amplitude[:, None]
            pairs[:, [first + offset for first in FASTEST_PAIRS]] = pair * gain


def _attend_past_the_padding(attention: Any) -> None:
    """Some 500 rows of padding would drown a caption. Their key is the bias alone, so turn the queries from it."""
    attention.to_k.weight.normal_(0, 3 / attention.to_k.in_features**0.5)
    attention.to_k.bias.fill_(-1)
    attention.to_q.bias.fill_(1)
    attention.norm_q.weight.fill_(1.5)
    attention.norm_k.weight.fill_(1.5)
