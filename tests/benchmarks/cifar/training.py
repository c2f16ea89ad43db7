"""Our DMD2 and our loop, around the published UNet."""

import time
from dataclasses import dataclass

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn

from tests.benchmarks.cifar.model import FRAME, HIGHEST_SIGMA, Flow
from tests.workflows import rig
from workflows.core import records
from workflows.core.geometry import Geometry
from workflows.methods.dmd2 import DMD2Spec
from workflows.methods.draws import Draws
from workflows.methods.protocol import Batch
from workflows.runtime.world import World
from workflows.training.loop import Loop, Validator
from workflows.training.roles import seeded
from workflows.training.tracking import Tracker
from workflows.training.train_state import TrainState

# What differs from scale=full. The model has no captions, so there is no guidance.
KEYS = (
    "scale=full",
    "stage2.steps=842",
    "stage2.global_batch=4",
    "stage2.student.lr=1e-5",
    "stage2.critic.lr=2e-5",
    "method.sampler=euler",
    "method.regression_steps=840",
    "method.regression_lr=1e-4",
    "method.regression_huber=0.02",
    "method.teacher_guidance=1",
    "method.schedule_shift=1",
    "method.score_shift=1",
    "method.score_from_next_step=false",
    f"method.sigma_max={HIGHEST_SIGMA}",
    "method.ema_decay=0.97",
    "checkpoint.every=60",
    "checkpoint.keep=1",
)


def configure(*keys):
    return rig.configure(*KEYS, *keys)


def batch_of(draws, device):
    count = len(draws.samples)
    ids = [str(sample) for sample in draws.samples]
    return Batch(ids, Geometry(32, 32, 1, 1), (count, *FRAME), device, [{}] * count, [{}] * count, draws)


@dataclass
class Noise:
    """Stands where the loop has a dataset. DMD2 itself reads no clips."""

    seed: int
    size: int
    device: torch.device

    def at(self, step):
        return [batch_of(Draws(self.seed, "stage2", step, tuple(range(self.size))), self.device)]


def train(config, source, folder, device):
    """The student, with its average for weights, and the CPU seconds of all its steps. It resumes from `folder`."""
    spec = DMD2Spec(config)
    models = {role.name: Flow(source, device, in_bfloat16=True) for role in spec.roles()}
    states = {}
    for role in spec.roles():
        if role.learns:
            with seeded(config.seed, role.name):
                unet = _trainable(models[role.name].unet, config.model.lora_rank)
            states[role.name] = TrainState(unet, None, role.optimizer, (), role.ema_decay, role.warm_up)

    (folder / "stage2").mkdir(parents=True, exist_ok=True)
    spent = (records.read_record(folder / "time.json") or {"seconds": 0})["seconds"]
    started = time.process_time() - spent

    class Clock(Validator):
        def after(self, step, figures, heed):
            records.write_record(folder / "time.json", {"seconds": time.process_time() - started})

    loop = Loop(
        folder=folder / "stage2",
        steps=config.stage2.steps,
        method=spec.build(models, {}, None),
        train_states=states,
        batches=Noise(config.seed, config.stage2.global_batch, device),
        checkpoint=config.checkpoint,
        tracker=Tracker(folder, config={}, mode="disabled", project="", enabled=True),
        world=World(device),
        validator=Clock(),
    )
    rig.train(loop)
    models["student"].in_bfloat16 = False
    models["student"].unet.load_state_dict(states["student"].ema, strict=False)
    return models["student"], records.read_record(folder / "time.json")["seconds"]


def _trainable(unet, rank):
    if not rank:
        return unet.requires_grad_()
    layers = [name for name, module in unet.named_modules() if isinstance(module, nn.Linear | nn.Conv2d)]
    return inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=layers), unet)
