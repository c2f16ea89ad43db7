"""diffusers' transformer class, small, with a start that lets it learn in a thousand steps."""

from typing import Any

import torch
from diffusers import Kandinsky5Transformer3DModel

from workflows.core.config.schema import MiniSize
from workflows.models.kandinsky5.outline import LATENT_CHANNELS, OUTLINE
from workflows.models.kandinsky5.outline import MINI_AXES as AXES

HEAD_DIM = sum(AXES)
PATCH_VALUES = 4 * LATENT_CHANNELS
# For time, height and width, the pair of channels that RoPE turns the most.
FASTEST_PAIRS = [0, AXES[0] // 2, (AXES[0] + AXES[1]) // 2]
SMALL_VIDEO_ROPE_SCALE = 3.16
SUMMARY_CHANNELS = 4
SUMMARY_GAIN = 12.0


@torch.no_grad()
def build_transformer(size: MiniSize, from_image: bool = False) -> Kandinsky5Transformer3DModel:
    transformer = Kandinsky5Transformer3DModel(**OUTLINE.mini_architecture(size)["transformer"])
    _pass_patches_through(transformer)
    for block in transformer.visual_transformer_blocks:
        # The gates start shut, which suits a deep model and wastes a shallow one's first hundreds of steps.
        block.visual_modulation.out_layer.bias.view(3, 3, -1)[:, 2] = 1
        if size.attention == "along_time":
            _attend_along_time(block.self_attention)
        else:
            _attend_to_neighbours(block.self_attention, transformer.visual_rope_embeddings)
    if size.attention == "nearby":
        _attend_to_the_whole_clip(transformer.visual_transformer_blocks[0].self_attention)
    elif from_image:
        _attend_to_the_image(transformer)
    return transformer


def _pass_patches_through(transformer: Any) -> None:
    """The velocity is mostly the input's noise, so each input value gets its own channel, straight to the output."""
    entry, exit_ = transformer.visual_embeddings.in_layer, transformer.out_layer.out_layer
    for parameter in (*entry.parameters(), *exit_.parameters()):
        parameter.zero_()
    value = torch.arange(PATCH_VALUES)
    channel, pixel = value // 4, value % 4
    entry.weight[value, pixel * (2 * LATENT_CHANNELS + 1) + channel] = 1
    exit_.weight[value, value] = 0.7


def _attend_along_time(attention: Any) -> None:
    """Aim every head at the token's own place, in all frames. RoPE turns slowly in a small video, so aim sharply."""
    for layer, norm in ((attention.to_query, attention.query_norm), (attention.to_key, attention.key_norm)):
        norm.weight.fill_(6)
        layer.weight.normal_(0, 0.02)
        layer.bias.zero_().view(attention.num_heads, -1, 2)[:, FASTEST_PAIRS[1:], 0] = 100


def _attend_to_the_image(transformer: Any) -> None:
    """Give the mask a channel, and aim half of the first block's heads at the frame that it marks."""
    attention = transformer.visual_transformer_blocks[0].self_attention
    marked = transformer.config.model_dim - 1
    transformer.visual_embeddings.in_layer.weight[marked, 2 * LATENT_CHANNELS] = 2
    slowest = torch.arange(1, attention.num_heads // 2 + 1) * HEAD_DIM - 1
    attention.to_query.bias[slowest] = 100
    attention.to_key.weight[slowest, marked] = 35


def _attend_to_neighbours(attention: Any, rope: Any) -> None:
    """Aim each head at a nearby offset. RoPE gives no absolute position: a token finds its own from the borders."""
    attention.to_query.weight *= 0.3
    attention.to_key.weight *= 0.3
    attention.query_norm.weight.fill_(2)
    attention.key_norm.weight.fill_(2)
    radians_per_token = torch.stack([rope.args_0[1, 0], rope.args_1[1, 0], rope.args_2[1, 0]])
    radians_per_token[1:] /= SMALL_VIDEO_ROPE_SCALE
    reach = torch.tensor([0.5, 1.0, 1.0])
    amplitude = reach / reach.norm() * HEAD_DIM**0.5
    queries = attention.to_query.bias.zero_().view(attention.num_heads, -1, 2)
    keys = attention.to_key.bias.zero_().view(attention.num_heads, -1, 2)
    angles = torch.randn(attention.num_heads, 3) * reach * radians_per_token
    keys[:, FASTEST_PAIRS, 0] = amplitude
    queries[:, FASTEST_PAIRS] = torch.stack([angles.cos(), angles.sin()], dim=-1) * amplitude[:, None]


def _attend_to_the_whole_clip(attention: Any) -> None:
    """Make the first head hand every token the clip's mean colour, amplified.

    Under heavy noise only an average over all tokens tells two clips of one caption apart. Without it each region
    decides for itself, and samples are patchworks or all of one clip.
    """
    for layer in (attention.to_query, attention.to_key, attention.to_value):
        layer.weight[:HEAD_DIM] = 0
        layer.bias[:HEAD_DIM] = 0
    # Equal keys, in the pair that RoPE turns the least, give equal weights. They are normalised, so a large
    # bias only keeps training from disturbing them.
    attention.to_query.bias[HEAD_DIM - 1] = attention.to_key.bias[HEAD_DIM - 1] = 1000
    value = torch.arange(4 * SUMMARY_CHANNELS)
    attention.to_value.weight[value, value] = 2
    attention.out_layer.weight[:, :HEAD_DIM] = 0
    attention.out_layer.weight[-1 - value // 4, value] = SUMMARY_GAIN / 8
