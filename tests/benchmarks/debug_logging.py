"""What each debug feature adds to a forward and backward pass: python -m tests.benchmarks.debug_logging

The model has the mini scale's width and blocks, on 484 tokens, and runs on one CPU thread.
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import torch

from tests.benchmarks.attention import best_seconds
from tests.workflows.debug import tiny
from workflows.debug import precision
from workflows.runtime.world import World

MINI = {"model_dim": 128, "ff_dim": 384, "time_dim": 64, "axes_dims": (8, 12, 12), "num_visual_blocks": 4}
GRID = (4, 11, 11)

# debug.config, debug.recipe, and the step to run.
CASES = {
    "debugging off": (None, None, 1),
    "debugging off, again": (None, None, 1),
    "tensor_stats": ("tensor_stats", None, 1),
    "fp8_what_if, a logged step": ("fp8_what_if", None, 1),
    "fp8_what_if, any other step": ("fp8_what_if", None, 50),
    "fake_quant": ("fake_quant", None, 1),
    **{f"debug.recipe={recipe}": (None, recipe, 1) for recipe in precision.RECIPES},
}


def one_step(model, probe, step):
    if probe:
        probe.begin_step(step)
    tiny.call(model, grid=GRID).square().mean().backward()
    model.zero_grad()
    return probe.end_step() if probe else {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        jobs = {}
        for name, (config, recipe, step) in CASES.items():
            model, plan = tiny.transformer(**MINI), precision.load(config, recipe)
            probe = plan and plan.attach(model, Path(folder) / "log.jsonl", World(torch.device("cpu")))
            jobs[name] = partial(one_step, model, probe, step)
        seconds = best_seconds(jobs, rounds)
        for name, job in jobs.items():
            ratio = seconds[name] / seconds["debugging off"]
            print(f"{name:36}{1e3 * seconds[name]:7.0f} ms  {ratio:5.2f}x  {len(job()):4} figures")


if __name__ == "__main__":
    main()
