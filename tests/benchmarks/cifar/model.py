"""google/ddpm-cifar10-32, which predicts noise, as a flow model of clips of one frame."""

from itertools import pairwise

import torch
from diffusers import DDPMScheduler, DPMSolverMultistepScheduler, UNet2DModel

from workflows.methods.flow import per_sample

NAME = "google/ddpm-cifar10-32"
FRAME = (1, 32, 32, 3)
# The clean picture is the input less the noise, over 1 - sigma. Above this, that is mostly rounding error.
HIGHEST_SIGMA = 0.9
TEACHER_CALLS = 20
# Other processors emulate it, which is many times slower than float32.
HAS_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()
# The weights of iPNDM, from the newest prediction back.
ADAMS_BASHFORTH = ([1], [3 / 2, -1 / 2], [23 / 12, -16 / 12, 5 / 12], [55 / 24, -59 / 24, 37 / 24, -9 / 24])


class Flow:
    """A `Denoiser`. It calls the UNet at the timestep that has the same ratio of noise to signal."""

    def __init__(self, source, device, in_bfloat16=False):
        self.source = source
        # Not for sampling in four calls: iPNDM magnifies the rounding, which would triple the baseline's KID.
        self.in_bfloat16 = in_bfloat16 and (device.type == "cuda" or HAS_BFLOAT16)
        self.unet = UNet2DModel.from_pretrained(source, use_safetensors=True).requires_grad_(False)
        self.unet.to(device)
        signal = DDPMScheduler.from_pretrained(source).alphas_cumprod
        self.ratios = ((1 - signal) / signal).sqrt().to(device)

    def __call__(self, noisy, sigma, conditions=None):
        read_as = sigma.clamp(max=HIGHEST_SIGMA)
        ratio = read_as / (1 - read_as)
        unit = noisy / per_sample(torch.hypot(sigma, 1 - sigma), noisy)
        noise = self.noise(unit, self.timestep(ratio))
        clean = unit * per_sample((1 + ratio**2).sqrt(), noisy) - per_sample(ratio, noisy) * noise
        return (noisy - clean) / per_sample(sigma, noisy)

    def timestep(self, ratio):
        return (self.ratios.log() - ratio.log()[:, None]).abs().argmin(1)

    def noise(self, unit, timestep):
        """The UNet's own prediction, from an input of unit variance."""
        with torch.autocast(unit.device.type, torch.bfloat16, enabled=self.in_bfloat16):
            predicted = self.unet(unit[:, 0].permute(0, 3, 1, 2), timestep).sample
        return predicted.float().permute(0, 2, 3, 1)[:, None]


def dpm_solver(model, batch, calls):
    """diffusers' DPM-Solver++, from the model's last timestep. None of our sampling code takes part."""
    scheduler = DPMSolverMultistepScheduler.from_pretrained(model.source)
    scheduler.set_timesteps(calls, batch.device)
    point = batch.draws.normal("path", batch.zeros())
    for timestep in scheduler.timesteps:
        point = scheduler.step(model.noise(point, timestep), timestep, point).prev_sample
    return point


def ipndm(model, batch, ratios):
    """A multistep solver. `ratios` are those of noise to signal at its calls."""
    point = batch.draws.normal("path", batch.zeros()) * (1 + ratios[0] ** 2) ** 0.5
    history = []
    for ratio, lower in pairwise([*ratios, 0.0]):
        timestep = model.timestep(point.new_full((len(point),), ratio))
        history.insert(0, model.noise(point / (1 + ratio**2) ** 0.5, timestep))
        weights = ADAMS_BASHFORTH[len(history) - 1]
        point = point + (lower - ratio) * sum(weight * noise for weight, noise in zip(weights, history, strict=True))
    return point
