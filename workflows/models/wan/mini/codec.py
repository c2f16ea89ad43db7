"""diffusers' VAE class, small, and fitted in closed form.

With every residual branch zeroed, the network is a chain of linear convolutions. Each downsampling projects a block of
its input on its principal components; each upsampling is the least-squares way back. The first frame skips every step
along time, so those keep a pair's mean in place and put its difference in spare channels: it then looks like a still.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from torch import Tensor

from workflows.models.fitting import least_squares, pass_through, principal_components, sample_windows
from workflows.models.wan.outline import LATENT_CHANNELS

# For each downsampling, the components that are kept of a block of pixels, and of the change between two frames.
KEPT = ((8, 0), (9, 3), (12, 4))
# A constant channel this large fixes the size of each pixel's vector, which makes an RMS norm a plain scaling.
PIN = 30_000.0
# Added before a SiLU and taken off after it, to stay where SiLU(x) = x.
LIFT = 30.0


@torch.no_grad()
def fit_codec(videos: Tensor) -> AutoencoderKLWan:
    """`videos` is [B, 3, T, H, W] in -1..1. The VAE works only in float32."""
    vae = AutoencoderKLWan(base_dim=12, z_dim=LATENT_CHANNELS, dim_mult=[1, 2, 2, 2], num_res_blocks=1)
    for parameter in vae.parameters():
        parameter.zero_()
    for name, module in vae.named_modules():
        if name.endswith(("conv_shortcut", "conv_in", "conv_out", "quant_conv")) and hasattr(module, "weight"):
            pass_through(module)
    downs = [block for block in vae.encoder.down_blocks if hasattr(block, "resample")]
    ups = [block.upsamplers[0] for block in vae.decoder.up_blocks[:-1]]

    levels = [videos]
    for down, up, (kept, moving) in zip(downs, reversed(ups), KEPT, strict=True):
        features = _shrink(down.resample[1], levels[-1], kept)
        if moving:
            features = _pair_frames(down.time_conv, up.time_conv, features, moving)
        levels.append(features)
    latents = levels.pop()
    features = latents
    for up, (kept, moving) in zip(ups, reversed(KEPT), strict=True):
        if moving:
            features = _part_frames(up.time_conv, features, kept)
        features = _enlarge(up.resample, features, levels.pop())

    _bypass_norm(vae.encoder, vae.encoder.mid_block.resnets[-1], LATENT_CHANNELS)
    _bypass_norm(vae.decoder, vae.decoder.up_blocks[-1].resnets[-1], 3)
    vae.quant_conv.weight[LATENT_CHANNELS:] = 0
    vae.quant_conv.bias[LATENT_CHANNELS:] = -30  # The posterior's log variance: a point.
    # Half whitening: detail is easier to learn than at its natural size, without outweighing the picture.
    spread, mean = torch.std_mean(latents, dim=(0, 2, 3, 4))
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=(spread * spread.mean()).sqrt().tolist())
    return vae.eval()


def skip_idle_branches(vae: AutoencoderKLWan) -> None:
    """A residual branch whose last weights are all zero adds only its bias. In this codec they are most of the time."""

    def forward(shortcut: Any, bias: Tensor, features: Tensor, **cache: Any) -> Tensor:
        return (shortcut(features) + bias.to(features).view(-1, 1, 1, 1)).contiguous()

    for block in vae.modules():
        if hasattr(block, "conv_shortcut") and not block.conv2.weight.any():
            block.forward = partial(forward, block.conv_shortcut, block.conv2.bias.clone())


def _shrink(conv: Any, features: Tensor, kept: int) -> Tensor:
    """Of the 3x3 window, the first two rows and columns tile the input."""
    blocks = sample_windows(features.unfold(3, 2, 2).unfold(4, 2, 2))
    weight = principal_components(blocks.flatten(1), kept).float().view(kept, -1, 2, 2)
    conv.weight[:kept, : features.shape[1], :2, :2] = weight
    conv.bias[:kept] = -(weight * blocks.mean(0)).sum((1, 2, 3))
    return F.conv3d(features, weight[:, :, None], conv.bias[:kept], stride=(1, 2, 2))


def _pair_frames(down: Any, up: Any, features: Tensor, moving: int) -> Tensor:
    """`down` keeps the mean of two frames and some of half their difference. `up` gives the earlier frame first."""
    kept = features.shape[1]
    same = torch.eye(kept)
    changes = principal_components(sample_windows(features[:, :, 2::2] - features[:, :, 1::2]), moving).float()
    for frame, sign in enumerate((-1, 1)):
        both = torch.cat([same, sign * changes])
        down.weight[: kept + moving, :kept, 1 + frame, 0, 0] = both / 2
        up.weight.unflatten(0, (2, -1))[frame, :kept, : kept + moving, -1, 0, 0] = both.T
    later = F.conv3d(features, down.weight[: kept + moving, :kept], stride=(2, 1, 1))
    return torch.cat([F.pad(features[:, :, :1], (0, 0, 0, 0, 0, 0, 0, moving)), later], 2)


def _part_frames(up: Any, features: Tensor, kept: int) -> Tensor:
    weight = up.weight.unflatten(0, (2, -1))[:, :kept, : features.shape[1], -1, 0, 0]
    later = torch.einsum("poc,bcthw->botphw", weight, features[:, :, 1:]).flatten(2, 3)
    return torch.cat([features[:, :kept, :1], later], 2)


def _enlarge(resample: Any, features: Tensor, target: Tensor) -> Tensor:
    conv = resample[1]
    used, wanted = features.shape[1], target.shape[1]
    doubled = F.pad(features.repeat_interleave(2, 3).repeat_interleave(2, 4), (1, 1, 1, 1))
    weight, bias = least_squares(sample_windows(doubled.unfold(3, 3, 1).unfold(4, 3, 1)), sample_windows(target))
    conv.weight[:wanted, :used] = weight.reshape(wanted, used, 3, 3)
    conv.bias[:wanted] = bias
    return F.conv3d(doubled, conv.weight[:wanted, :used, None], conv.bias[:wanted])


def _bypass_norm(half: Any, last_resnet: Any, used: int) -> None:
    """Make the closing norm and SiLU of an encoder or decoder the identity on the first `used` channels."""
    last_resnet.conv2.bias[:used] = LIFT
    last_resnet.conv2.bias[-1] = PIN
    half.norm_out.gamma[:used] = (PIN**2 + used * LIFT**2) ** 0.5 / half.norm_out.scale
    half.conv_out.bias[:used] = -LIFT
