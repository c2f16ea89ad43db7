"""diffusers' VAE class, small, and fitted in closed form.

With every residual branch zeroed, the network is a chain of linear convolutions. Each downsampling convolution
projects a block of its input on its principal components; each upsampling one is the least-squares way back.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLHunyuanVideo
from torch import Tensor

from workflows.models.fitting import least_squares, pass_through, principal_components, sample_windows
from workflows.models.kandinsky5.outline import LATENT_CHANNELS

CHANNELS = (8, 8, 16, 24)
# Two constant channels of +PIN and -PIN fix a GroupNorm's statistics, which makes it a plain scaling. Needs float32.
PIN = 1000.0
# Added before a SiLU and taken off after it, to stay where SiLU(x) = x.
LIFT = 20.0


@torch.no_grad()
def fit_codec(videos: Tensor) -> AutoencoderKLHunyuanVideo:
    """`videos` is [B, 3, T, H, W] in -1..1."""
    vae = AutoencoderKLHunyuanVideo(
        latent_channels=LATENT_CHANNELS,
        block_out_channels=CHANNELS,
        layers_per_block=1,
        norm_num_groups=1,
        mid_block_add_attention=False,
    )
    for parameter in vae.parameters():
        parameter.zero_()
    for name, module in vae.named_modules():
        if name.endswith(("conv_shortcut.conv", "conv_in.conv", "conv_out.conv", "quant_conv")):
            pass_through(module)
    _fit_decoder(vae, _fit_encoder(vae, videos), videos)
    return vae.eval()


def skip_idle_branches(vae: AutoencoderKLHunyuanVideo) -> None:
    """A residual branch whose last weights are all zero adds only its bias. In this codec they are most of the time."""

    def forward(shortcut: Any, bias: Tensor, features: Tensor) -> Tensor:
        return (shortcut(features) if shortcut else features) + bias.to(features).view(-1, 1, 1, 1)

    for block in vae.modules():
        if hasattr(block, "conv_shortcut") and not block.conv2.conv.weight.any():
            block.forward = partial(forward, block.conv_shortcut, block.conv2.conv.bias.clone())


def _fit_encoder(vae: AutoencoderKLHunyuanVideo, videos: Tensor) -> Tensor:
    """Returns the coarsest features of `videos`."""
    features = videos
    for block in vae.encoder.down_blocks[:-1]:
        down = block.downsamplers[0].conv
        used = features.shape[1]
        depth = down.conv.stride[0]
        features = _widen(features, down.conv.in_channels)
        # Of the 3x3x3 window, the last `depth` frames and the last two rows and columns tile the input.
        blocks = _patches(down, features)[:, :used, -depth:, 1:, 1:].flatten(1).double()
        components = principal_components(blocks, down.conv.out_channels)
        down.conv.weight[:, :used, -depth:, 1:, 1:] = components.view(-1, used, depth, 2, 2)
        down.conv.bias.copy_(-components @ blocks.mean(0))
        features = down(features)

    # Half whitening: detail is easier to learn than at its natural size, without outweighing the picture.
    spread = features.std(dim=(0, 2, 3, 4))
    gain = 1 / (spread.sqrt() * spread.mean().sqrt() * vae.config.scaling_factor)
    _balance(vae.encoder.down_blocks[-1].resnets[0].conv_shortcut.conv, LATENT_CHANNELS)
    _bypass_norm(vae.encoder, vae.encoder.mid_block.resnets[-1], LATENT_CHANNELS)
    vae.quant_conv.weight[:LATENT_CHANNELS] *= gain.view(-1, 1, 1, 1, 1)
    vae.quant_conv.weight[LATENT_CHANNELS:] = 0
    vae.quant_conv.bias[LATENT_CHANNELS:] = -30  # The posterior's log variance: a point.
    vae.post_quant_conv.weight /= gain.view(-1, 1, 1, 1, 1)
    return features


def _fit_decoder(vae: AutoencoderKLHunyuanVideo, features: Tensor, videos: Tensor) -> None:
    targets = _block_features(videos, 4, CHANNELS[2]), _block_features(videos, 2, CHANNELS[1]), videos
    for block, target in zip(vae.decoder.up_blocks[:-1], targets, strict=True):
        up = block.upsamplers[0]
        used, wanted = features.shape[1], target.shape[1]
        features = _widen(features, up.conv.conv.in_channels)
        seen: list[Tensor] = []
        with up.conv.register_forward_pre_hook(lambda _, inputs, seen=seen: seen.append(inputs[0])):
            up(features)
        weight, bias = least_squares(_patches(up.conv, seen[0])[:, :used], _patches(up.conv, target)[:, :, -1, 1, 1])
        up.conv.conv.weight[:wanted, :used] = weight.reshape(wanted, used, 3, 3, 3)
        up.conv.conv.bias[:wanted] = bias
        features = up(features)[:, :wanted]
    _balance(up.conv.conv, 3)
    _bypass_norm(vae.decoder, vae.decoder.up_blocks[-1].resnets[-1], 3)


def _block_features(videos: Tensor, side: int, count: int) -> Tensor:
    """The leading components of each cube of `side` pixels and frames. The first frame is a cube of its own."""
    cubes = F.pad(videos, (0, 0, 0, 0, side - 1, 0), mode="replicate")
    cubes = cubes.unfold(2, side, side).unfold(3, side, side).unfold(4, side, side).movedim(1, 4).flatten(4)
    return (cubes @ principal_components(cubes.flatten(0, 3), count).float().T).movedim(4, 1)


def _balance(conv: Any, used: int) -> None:
    """Make a spare channel cancel the first `used`, so that the mean which a GroupNorm subtracts is zero."""
    for parameter in (conv.weight, conv.bias):
        parameter[used] = -parameter[:used].sum(0)


def _bypass_norm(half: Any, last_resnet: Any, used: int) -> None:
    """Make the closing GroupNorm and SiLU of an encoder or decoder the identity on the first `used` channels."""
    norm, conv_out = half.conv_norm_out, half.conv_out.conv
    last_resnet.conv2.conv.bias[-2:] = torch.tensor([PIN, -PIN])
    norm.weight[:used] = PIN * (2 / norm.num_channels) ** 0.5
    # The encoder's channels reach several times further from zero than pixels do.
    lift = LIFT * (used / 3) ** 0.5
    norm.bias[:used] = lift
    conv_out.bias[:used] = -lift


def _widen(features: Tensor, channels: int) -> Tensor:
    return F.pad(features, (0, 0, 0, 0, 0, 0, 0, channels - features.shape[1]))


def _patches(causal_conv: Any, features: Tensor) -> Tensor:
    """A fixed sample of the windows that `causal_conv` sees: [N, C, 3, 3, 3]."""
    windows = F.pad(features, (1, 1, 1, 1, 2, 0), mode="replicate")
    for dim, stride in enumerate(causal_conv.conv.stride, start=2):
        windows = windows.unfold(dim, 3, stride)
    return sample_windows(windows)
