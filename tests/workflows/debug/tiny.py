"""A small instance of the real transformer, and a few steps of training on it."""

import torch
from diffusers import Kandinsky5Transformer3DModel

TINY = {"model_dim": 32, "ff_dim": 48, "time_dim": 16, "axes_dims": (4, 6, 6), "num_visual_blocks": 2}


def transformer(**sizes):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = Kandinsky5Transformer3DModel(in_text_dim=12, in_text_dim2=8, num_text_blocks=1, **TINY | sizes)
        # Modulation starts at zero, which would hide every block.
        for name, parameter in model.named_parameters():
            if "modulation" in name:
                torch.nn.init.normal_(parameter, std=0.2)
    return model


def call(model, seed=0, grid=(2, 3, 3)):
    generator = torch.Generator().manual_seed(seed)
    frames, rows, columns = grid
    return model(
        hidden_states=torch.randn(1, frames, 2 * rows, 2 * columns, 4, generator=generator),
        encoder_hidden_states=torch.randn(1, 5, 12, generator=generator),
        pooled_projections=torch.randn(1, 8, generator=generator),
        timestep=torch.tensor([500.0]),
        visual_rope_pos=[torch.arange(side) for side in grid],
        text_rope_pos=torch.arange(5),
    ).sample


def train(model, probe=None, steps=(1, 2), seeds=(0, 1), autocast=False, lr=0.05):
    """Each step is a rollout without gradient, then a microbatch for each seed. Returns each step's figures."""
    optimiser = torch.optim.SGD(model.parameters(), lr=lr)
    figures = []
    for step in steps:
        if probe:
            probe.begin_step(step)
        for seed in seeds:
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast), torch.no_grad():
                target = call(model, 100 * step + seed + 50)
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = (call(model, 100 * step + seed).float() - target.float()).square().mean()
            loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        figures.append(probe.end_step() if probe else {})
    return figures


def same_weights(a, b):
    return all(torch.equal(x, y) for x, y in zip(a.parameters(), b.parameters(), strict=True))
