"""A five-step DMD cycle in three loops: a plain one in FastVideo's order of calls, ours, and ours with compiled blocks.

python -m tests.benchmarks.dmd_step [--cycles N] [KEY=VALUE ...]

All train the mini architecture at teacher guidance 4.5, on captions of 30 lengths. They take turns step by step, so a
change in the machine's speed affects them alike. A CPU runs one thread and counts CPU time. Compiling takes minutes and
needs a C++ compiler: model.compile=false leaves that loop out. +recipe=wan times Wan. Last, it profiles our eager loop,
and for Kandinsky times the student's sampling against the teacher's.
"""

import argparse
import tempfile
import time
from collections import Counter
from functools import partial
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
from workflows.models.wan.denoiser import padded
from workflows.runtime.process import tuned

CYCLE = 5
CAPTION_TOKENS = range(8, 38)
TARGET_SPEED_UP = 2.2
ROLES = ("student", "critic", "teacher")
SETTINGS = (
    "scale=mini",
    "device=cpu",
    "model.compile=true",
    "method.teacher_guidance=4.5",
    f"method.generator_update_interval={CYCLE}",
    "method.gan_weight=0",
    "method.regression_steps=0",
    "method.score_from_next_step=false",
    "stage2.student.name=adamw",
    "stage2.critic.name=adamw",
    "stage2.global_batch=1",
)


class OurLoop:
    """The updates of `Loop`, without its logging and checkpoints, which the plain loop lacks too."""

    def __init__(self, config, architecture, folder):
        self.rig = rig.Rig(config, architecture, CAPTION_TOKENS)
        self.loop = self.rig.stage2(folder)
        self.transformers = [getattr(self.rig, role).transformer for role in ROLES]

    def step(self, step):
        self.loop.step(step, self.loop.method.phases(step))


class PlainLoop:
    """diffusers' attention processor, a whole rollout for each role, two teacher calls and torch's default AdamW."""

    def __init__(self, ours, architecture):
        """It takes its config and its captions from `ours`, a `Rig`."""
        self.config = ours.config
        self.device = ours.world.device
        self.dtype = getattr(torch, self.config.model.dtype)
        new = partial(rig.random_transformer, architecture, family=ours.cast.family)
        self.student, self.critic = new(torch.float32).to(self.device), new(torch.float32).to(self.device)
        self.teacher = new(self.dtype).to(self.device)
        self.transformers = [self.student, self.critic, self.teacher]
        self.optimizers = {}
        for model, chosen in ((self.student, self.config.stage2.student), (self.critic, self.config.stage2.critic)):
            weights = model.requires_grad_().parameters()
            self.optimizers[model] = torch.optim.AdamW(
                weights, chosen.lr, tuple(chosen.betas), 1e-8, chosen.weight_decay
            )
            if self.config.model.activation_checkpointing:
                model.enable_gradient_checkpointing()
        self.average = [weight.detach().clone() for weight in self.student.parameters()]
        self.texts = [row.condition[TEXT].to(self.device) for row in ours.rows]
        self.text = self.texts[0]
        self.negative = ours.negative[TEXT]
        self.shape = (1, *ours.shapes.latent)
        self.grid = ours.shapes.token_grid
        video = self.config.video
        self.rope_scale = Kandinsky5T2VPipeline._get_scale_factor(None, video.height, video.width)

    def step(self, step):
        self.text = self.texts[step % len(self.texts)]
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
        sigma = self.score_sigma()
        noise = self.noise()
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


class PlainWanLoop(PlainLoop):
    def velocity(self, model, noisy, sigma, text):
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            hidden, rows = noisy.movedim(-1, 1).to(self.dtype), padded({TEXT: text})[None].to(self.dtype)
            timestep = noisy.new_tensor([1000 * sigma])
            velocity = model(hidden_states=hidden, timestep=timestep, encoder_hidden_states=rows).sample
            return velocity.movedim(1, -1).float()


PLAIN = {"kandinsky5": PlainLoop, "wan": PlainWanLoop}
KINDS = {"mm": "matrix products", "attention": "attention", "adam": "the optimiser"}


def profile(loop, steps):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        for step in steps:
            loop.step(step)
    spent = Counter()
    for event in profiler.key_averages():
        other = "elementwise work and copies" if event.key.startswith("aten::") else "Python and autograd"
        spent[
            next(
                (
                    kind
                    for word, kind in KINDS.items()
                    if word in event.key.lower().rpartition("::")[2] and "aten::" in event.key
                ),
                other,
            )
        ] += event.self_cpu_time_total
    print("Our eager loop:", ", ".join(f"{kind} {time / spent.total():.0%}" for kind, time in spent.most_common()))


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


def count_passes(loops):
    """A counter, by loop, of the samples that go through any of its transformers from now on."""
    passes = Counter()

    def count_call(name, module, args, kwargs):
        passes[name] += len(kwargs["hidden_states"])

    for name, loop in loops.items():
        for transformer in loop.transformers:
            transformer.register_forward_pre_hook(partial(count_call, name), with_kwargs=True)
    return passes


def race(config, architecture, cycles, folder):
    """The first cycle is a warm-up, in which the blocks are compiled. Returns the plain loop."""
    timed = range(CYCLE + 1, CYCLE * (cycles + 1) + 1)
    config = with_settings(config, {"stage2.steps": timed[-1], "seed": fair_seed(timed, config.method.student_steps)})
    eager = OurLoop(with_settings(config, {"model.compile": False}), architecture, folder)
    loops = {"plain": PLAIN[config.model.family](eager.rig, architecture), "eager": eager}
    if config.model.compile:
        loops["compiled"] = OurLoop(config, architecture, folder)

    for step in range(1, timed[0]):
        for loop in loops.values():
            loop.step(step)
    passes = count_passes(loops)
    seconds = Counter()
    with torch.compiler.set_stance("fail_on_recompile"):  # No compiling may count as a step's time.
        for step in timed:
            for name, loop in loops.items():
                started = clock(config.device)
                loop.step(step)
                seconds[name] += clock(config.device) - started

    print("| loop | seconds a cycle | forward passes a cycle | speed-up |\n|---|---|---|---|")
    for name in loops:
        speed_up = seconds["plain"] / seconds[name]
        print(f"| {name} | {seconds[name] / cycles:.3f} | {passes[name] / cycles:.1f} | {speed_up:.2f}x |")
    print(f"The target is {TARGET_SPEED_UP}x.")
    if config.device == "cpu":
        profile(eager, timed[: 2 * CYCLE])
    return loops["plain"]


def sampling(plain):
    config = plain.config
    pipeline = Kandinsky5T2VPipeline(**dict.fromkeys(COMPONENTS) | {"transformer": plain.teacher})
    pipeline.set_progress_bar_config(disable=True)
    sampler = KandinskySampler(pipeline, attend=None)

    def seconds(scheduler, steps, guidance, repeats):
        sampler.scheduler = scheduler
        started = clock(config.device)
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
    if arguments.cycles < 1:
        parser.error("--cycles must be at least 1.")
    config = rig.configure(*SETTINGS, *arguments.overrides)
    if config.model.family not in PLAIN:
        parser.error(f"There is a plain loop for {' and '.join(PLAIN)}.")
    torch.manual_seed(0)
    print(f"{config.video}, {config.model.dtype} on {config.device}, {arguments.cycles} cycles of {CYCLE} steps")
    with tuned(torch.device(config.device), config.model.dtype, threads=1), tempfile.TemporaryDirectory() as folder:
        plain = race(config, source.architecture(config), arguments.cycles, folder)
        if config.model.family == "kandinsky5":
            sampling(plain)


if __name__ == "__main__":
    main()
