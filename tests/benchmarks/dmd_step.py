"""A five-step DMD cycle of our loop against a plain loop in FastVideo's order of calls, and the student's speed-up.

python -m tests.benchmarks.dmd_step [--cycles N] [KEY=VALUE ...]

Both train the mini architecture at teacher guidance 4.5, and take turns step by step. A CPU runs one thread and
counts CPU time, so that other work on the machine matters little.
"""

import argparse
import tempfile
import time
from collections import Counter
from itertools import count

import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler, Kandinsky5T2VPipeline

from tests.workflows import rig
from workflows.core.config.compose import with_settings
from workflows.methods.draws import Draws
from workflows.methods.flow import schedule, shifted
from workflows.models import source
from workflows.models.kandinsky5.denoiser import unpack
from workflows.models.kandinsky5.outline import COMPONENTS, TEXT
from workflows.models.kandinsky5.pipeline import KandinskySampler
from workflows.models.schedulers import few_step_scheduler
from workflows.runtime.process import tune

CYCLE = 5
SETTINGS = (
    *("scale=mini", "device=cpu", "method.teacher_guidance=4.5", f"method.generator_update_interval={CYCLE}"),
    *("method.gan_weight=0", "method.regression_steps=0", "stage2.student.name=adamw", "stage2.critic.name=adamw"),
    *("stage2.global_batch=1", "checkpoint.every=0", "method.score_from_next_step=false"),
)


class PlainLoop:
    """The stock attention processor, a whole rollout for each role, two teacher calls and torch's default AdamW."""

    def __init__(self, roles, architecture):
        self.config, self.device, self.dtype = roles.config, roles.world.device, roles.cast.loading.dtype
        self.student, self.critic, self.teacher = (
            rig.random_transformer(architecture, dtype).to(self.device)
            for dtype in (torch.float32, torch.float32, self.dtype)
        )
        self.optimizers = {}
        for model, chosen in ((self.student, self.config.stage2.student), (self.critic, self.config.stage2.critic)):
            weights = model.requires_grad_().parameters()
            self.optimizers[model] = torch.optim.AdamW(
                weights, chosen.lr, tuple(chosen.betas), 1e-8, chosen.weight_decay
            )
            if self.config.model.activation_checkpointing:
                model.enable_gradient_checkpointing()
        self.average = [weight.detach().clone() for weight in self.student.parameters()]
        self.text, self.negative = roles.rows[0].condition[TEXT].to(self.device), roles.negative[TEXT]
        self.shape, self.grid = (1, *roles.shapes.latent), roles.shapes.token_grid
        self.rope_scale = Kandinsky5T2VPipeline._get_scale_factor(
            None, self.config.video.height, self.config.video.width
        )

    def step(self, step):
        if step % CYCLE == 0:
            sample = self.rollout()
            sigma = self.score_sigma()
            with torch.no_grad():
                noisy = torch.lerp(sample, self.noise(), sigma)
                by_critic = noisy - sigma * self.velocity(self.critic, noisy, sigma, self.text)
                c, u = (self.velocity(self.teacher, noisy, sigma, text) for text in (self.text, self.negative))
                by_teacher = noisy - sigma * (u + self.config.method.teacher_guidance * (c - u))
                target = sample - (by_critic - by_teacher) / (sample - by_teacher).abs().mean()
            self.update(self.student, 0.5 * F.mse_loss(sample, target))
            for average, weight in zip(self.average, self.student.parameters(), strict=True):
                average.lerp_(weight.detach(), 1 - self.config.method.ema_decay)
        with torch.no_grad():
            fake = self.rollout()
        sigma, noise = self.score_sigma(), self.noise()
        velocity = self.velocity(self.critic, torch.lerp(fake, noise, sigma), sigma, self.text)
        self.update(self.critic, F.mse_loss(velocity, noise - fake))

    def rollout(self):
        """Every input of the sampler is made, and one of them is then used."""
        sigmas = schedule(self.config.method.student_steps, self.config.method.schedule_shift)
        inputs = [self.noise()]
        with torch.no_grad():
            for index, lower in enumerate(sigmas[1:]):
                clean = inputs[-1] - sigmas[index] * self.velocity(self.student, inputs[-1], sigmas[index], self.text)
                inputs.append(torch.lerp(clean, self.noise(), lower))
        index = int(torch.randint(len(sigmas), ()))
        return inputs[index] - sigmas[index] * self.velocity(self.student, inputs[index], sigmas[index], self.text)

    def velocity(self, model, noisy, sigma, text):
        tokens, pooled = unpack({TEXT: text.to(self.dtype)}, model.config.in_text_dim2)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return model(
                hidden_states=F.pad(noisy, (0, noisy.shape[-1] + 1)).to(self.dtype),
                encoder_hidden_states=tokens[None],
                pooled_projections=pooled[None],
                timestep=noisy.new_tensor([1000 * sigma]),
                visual_rope_pos=[torch.arange(side, device=self.device) for side in self.grid],
                text_rope_pos=torch.arange(len(tokens), device=self.device),
                scale_factor=self.rope_scale,
            ).sample.float()

    def update(self, model, loss):
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        self.optimizers[model].step()
        self.optimizers[model].zero_grad()
        loss.item()

    def noise(self):
        return torch.randn(self.shape, device=self.device)

    def score_sigma(self):
        method = self.config.method
        return min(max(shifted(float(torch.rand(())), method.score_shift), method.sigma_min), method.sigma_max)


def fair_seed(steps, lengths):
    """The first seed at which our rollouts, whose length is random, are as long as they are on average."""
    for seed in count():
        exits = [Draws(seed, "stage2", step, ()).shared_index("exit", lengths) for step in steps]
        if abs(2 * sum(exits) - len(exits) * (lengths - 1)) <= 1:
            return seed


def clock(device):
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


def race(config, architecture, cycles):
    """The first cycle is a warm-up. Our loop hands over after each step, through its validation callback."""
    timed = range(CYCLE + 1, CYCLE * (cycles + 1) + 1)
    config = with_settings(config, {"stage2.steps": timed[-1], "seed": fair_seed(timed, config.method.student_steps)})
    roles, seconds, passes = rig.Rig(config, architecture), Counter(), Counter()
    plain, last = PlainLoop(roles, architecture), 0.0

    def counter(name):
        return lambda _, __, given: passes.update({name: len(given["hidden_states"])})

    def hand_over(step):
        nonlocal last
        paused = clock(config.device)
        plain.step(step)
        resumed = clock(config.device)
        if step in timed:
            seconds.update(ours=paused - last, plain=resumed - paused)
        else:
            passes.clear()
        last = resumed
        return {}

    with tempfile.TemporaryDirectory() as folder:
        loop = roles.stage2(folder)
        loop.validate = hand_over
        for name in ("student", "critic", "teacher"):
            getattr(roles, name).transformer.register_forward_pre_hook(counter("ours"), with_kwargs=True)
            getattr(plain, name).register_forward_pre_hook(counter("plain"), with_kwargs=True)
        rig.train(loop)
    for name in ("plain", "ours"):
        print(f"{name:8} {seconds[name] / cycles:7.3f} s a cycle, {passes[name] / cycles:.1f} forward passes")
    print(f"A DMD cycle is {seconds['plain'] / seconds['ours']:.2f}x as fast as the plain loop (target: 2.2x).")
    return plain


def sampling(plain):
    config = plain.config
    pipeline = Kandinsky5T2VPipeline(**dict.fromkeys(COMPONENTS) | {"transformer": plain.teacher})
    pipeline.set_progress_bar_config(disable=True)
    sampler = KandinskySampler(pipeline)

    def seconds(scheduler, steps, guidance, repeats):
        sampler.scheduler, started = scheduler, clock(config.device)
        for _ in range(repeats):
            sampler({TEXT: plain.text}, {TEXT: plain.negative}, config.video, steps, guidance)
        return (clock(config.device) - started) / repeats

    steps = config.method.student_steps
    teacher = seconds(FlowMatchEulerDiscreteScheduler(shift=5.0), 50, 5.0, repeats=1)
    student = seconds(few_step_scheduler(steps, config.method.schedule_shift), steps, 1.0, repeats=10)
    print(f"teacher  {teacher:7.3f} s a clip, 50 guided steps\nstudent  {student:7.3f} s a clip, {steps} steps")
    print(f"The student denoises {teacher / student:.1f}x as fast as the teacher.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--cycles", type=int, default=12)
    arguments = parser.parse_intermixed_args()
    config = rig.configure(*SETTINGS, *arguments.overrides)
    torch.manual_seed(0)
    tune(torch.device(config.device), config.model.dtype, threads=1)
    how = f"{config.model.dtype} on {config.device}{', ours compiled' * config.model.compile}"
    print(f"{config.video}, {how}, {arguments.cycles} cycles of {CYCLE} steps")
    sampling(race(config, source.architecture(config), arguments.cycles))


if __name__ == "__main__":
    main()
