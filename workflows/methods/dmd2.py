"""Stage 2: DMD2 (Yin et al., 2024, "Improved Distribution Matching Distillation for Fast Image Synthesis").

The student descends KL(student || teacher), whose gradient is a difference of two scores at a noised student sample:
the frozen teacher's (the real score), and the student's own (the fake score). The critic learns the second, by flow
matching on the student's samples.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workflows.core.config.schema import Config, MethodConfig
from workflows.methods.draws import Draws
from workflows.methods.flow import (
    Schedule,
    flow_loss,
    guided,
    per_sample,
    renoise,
    sample_mean,
    schedule,
    shifted,
    to_clean,
)
from workflows.methods.protocol import Batch, Head, Loss, Method, Phase, PhaseSpec, Rivals, RoleSpec, WarmUp
from workflows.methods.sampling import euler_path, few_step
from workflows.models.protocol import Denoiser


def dmd_gradient(sample: Tensor, clean_by_critic: Tensor, clean_by_teacher: Tensor) -> Tensor:
    """g = (x0_critic - x0_teacher) / mean|x - x0_teacher|, with the mean taken for each sample."""
    scale = sample_mean((sample - clean_by_teacher).abs()).clamp(min=1e-8)
    return (clean_by_critic - clean_by_teacher) / per_sample(scale, sample)


def distance(sample: Tensor, target: Tensor, huber: float) -> Tensor:
    """mean (x - y)^2; or with c > 0, the mean over places of sqrt(mean over channels (x - y)^2 + c^2) - c.

    Where a student cannot tell which of two ends a path will reach, the first is least at their blend, and the second
    at the likelier one.
    """
    squares = (sample - target).square()
    if huber:
        return sample_mean((squares.mean(-1) + huber**2).sqrt() - huber)
    return sample_mean(squares)


def exit_index(config: MethodConfig, draws: Draws) -> int:
    """Which of the student's calls a training step trains."""
    return draws.shared_index("exit", config.student_steps)


@dataclass
class DMD2:
    config: MethodConfig
    student: Denoiser
    teacher: Denoiser
    critic: Denoiser
    discriminator: nn.Module | None = None
    # What the student made for its own update in this step, which the critic then trains on at no further cost.
    fresh_samples: dict[Draws, Tensor] = field(default_factory=dict)

    @property
    def sigmas(self) -> list[float]:
        return Schedule.of(self.config).sigmas

    def phases(self, step: int) -> Iterator[Phase]:
        matching_step = step - self.config.regression_steps
        if matching_step <= 0:
            yield Phase("regression", "student", self.regression_loss)
            return
        if matching_step % self.config.generator_update_interval == 0:
            yield Phase("student", "student", self.student_loss)
        yield Phase("critic", "critic", self.critic_loss)

    def student_loss(self, batch: Batch) -> Loss:
        sample = self._rollout(batch)
        fixed = sample.detach()
        self.fresh_samples[batch.draws] = fixed
        sigma = self._score_sigma(batch, "student sigma")
        noisy = renoise(fixed, batch.draws.normal("student noise", fixed), sigma)

        with torch.no_grad():
            by_teacher = guided(self.teacher, noisy, sigma, batch, self.config.guidance)
        by_critic, gan_loss, gan_gradient = self._ask_critic(noisy, sigma, batch)
        ours, critics, teachers = map(
            batch.generated_frames, (fixed, to_clean(noisy, by_critic, sigma), to_clean(noisy, by_teacher, sigma))
        )
        gradient = dmd_gradient(ours, critics, teachers)

        loss = 0.5 * sample_mean((batch.generated_frames(sample) - (ours - gradient)).square())
        logged = {"loss": loss, "latent_std": ours.flatten(1).std(1), "teacher_latent_std": teachers.flatten(1).std(1)}
        if gan_loss is None or gan_gradient is None:
            return Loss(loss, logged)
        fooling = (1 - sigma) * (sample * gan_gradient).flatten(1).sum(1)
        return Loss(loss + self.config.gan_weight * fooling, logged | {"gan_loss": gan_loss})

    def critic_loss(self, batch: Batch) -> Loss:
        fake = self.fresh_samples.pop(batch.draws, None)
        if fake is None:
            with torch.no_grad():
                fake = self._rollout(batch)
        sigma = self._score_sigma(batch, "critic sigma")
        noise = batch.draws.normal("critic noise", fake)
        noisy = renoise(fake, noise, sigma)
        if self.discriminator is None:
            loss = flow_loss(
                batch.generated_frames(self.critic(noisy, sigma, batch.conditions)),
                batch.generated_frames(noise - fake),
            )
            return Loss(loss, {"loss": loss})

        both = torch.cat([noisy, renoise(batch.clips, noise, sigma)])
        velocity, features = self.critic.with_features(both, sigma.repeat(2), batch.conditions * 2)
        loss = flow_loss(batch.generated_frames(velocity[: len(fake)]), batch.generated_frames(noise - fake))
        fake_logit, real_logit = self.discriminator(batch.generated_frames(features)).chunk(2)
        gan_loss = F.softplus(fake_logit) + F.softplus(-real_logit)
        return Loss(loss + self.config.gan_weight * gan_loss, {"loss": loss, "gan_loss": gan_loss})

    def regression_loss(self, batch: Batch) -> Loss:
        """The warm-up: from the teacher's path at one of the student's sigmas s, aim at its point at a lower sigma r.

        x0 = x_r - r (x_s - x_r) / (s - r). With r the student's next sigma, its Euler step lands on the path. With
        r = 0, x0 is the path's clean end.
        """
        config, substeps = self.config, self.config.regression_substeps
        sigmas = [*schedule(config.student_steps * substeps, config.schedule_shift), 0.0]
        first = batch.draws.shared_index("regression", config.student_steps) * substeps
        last = first + substeps if config.regression_target == "next" else len(sigmas) - 1
        s, r = sigmas[first], sigmas[last]
        noisy, later = euler_path(self.teacher, batch, sigmas[:last], config.guidance, keep=first, end=r)
        target = later - r * (noisy - later) / (s - r)

        sigma = noisy.new_full((len(noisy),), s)
        clean = to_clean(noisy, self.student(noisy, sigma, batch.conditions), sigma)
        loss = distance(batch.generated_frames(clean), batch.generated_frames(target), config.regression_huber)
        return Loss(loss, {"loss": loss})

    def _rollout(self, batch: Batch) -> Tensor:
        """Backward simulation: the student's own sampler, stopped at a random step, makes the inputs it trains on."""
        return few_step(self.student, batch, self.sigmas[: self._calls(batch)], Schedule.of(self.config).renoise)

    def _calls(self, batch: Batch) -> int:
        return exit_index(self.config, batch.draws) + 1

    def _score_sigma(self, batch: Batch, purpose: str) -> Tensor:
        config = self.config
        lowest = 0.0
        if config.score_from_next_step:
            # The sampler re-noises this sample to the next sigma: what shows only below it never reaches the video.
            following = [*self.sigmas, 0.0][self._calls(batch)]
            lowest = shifted(following, 1 / config.score_shift)

        def from_uniform(chances: list[float]) -> Tensor:
            levels = lowest + (1 - lowest) * torch.tensor(chances)
            return shifted(levels, config.score_shift).clamp(config.sigma_min, config.sigma_max)

        return batch.sigmas(purpose, from_uniform)

    def _ask_critic(self, noisy: Tensor, sigma: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Its velocity; with a GAN term, also the student's GAN loss and its gradient at `noisy`.

        Taking the gradient here frees the critic's graph before the student's backward, and gives its weights none.
        """
        if self.discriminator is None:
            with torch.no_grad():
                return self.critic(noisy, sigma, batch.conditions), None, None
        noisy = noisy.detach().requires_grad_()
        velocity, features = self.critic.with_features(noisy, sigma, batch.conditions)
        gan_loss = F.softplus(-self.discriminator(batch.generated_frames(features)))
        # The zero term routes the backward pass through the output, where FSDP gathers the weights that it needs.
        (gradient,) = torch.autograd.grad(gan_loss.sum() + 0 * velocity.sum(), noisy)
        return velocity.detach(), gan_loss.detach(), gradient


class Discriminator(nn.Module):
    """Tells real clips from the student's, by the critic's features."""

    def __init__(self, width: int, hidden: int = 128) -> None:
        super().__init__()
        self.token = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, hidden), nn.SiLU())
        self.clip = nn.Sequential(nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, 1))

    def forward(self, features: Tensor) -> Tensor:
        """[B, ..., width] to one logit a sample; positive means real."""
        return self.clip(self.token(features.float()).flatten(1, -2).mean(1)).sum(-1)


@dataclass(frozen=True)
class DMD2Spec:
    config: Config

    def roles(self) -> list[RoleSpec]:
        method, stage = self.config.method, self.config.stage2
        discriminator = None
        if method.gan_weight:
            discriminator = Head("discriminator", lambda shapes: Discriminator(shapes[0].width))
        return [
            RoleSpec(
                "student",
                attention="student",
                optimizer=stage.student,
                ema_decay=method.ema_decay,
                warm_up=self._warm_up(),
                is_result=True,
            ),
            RoleSpec("critic", attention="critic", optimizer=stage.critic, head=discriminator),
            RoleSpec("teacher", attention="teacher"),
        ]

    def phases(self) -> list[PhaseSpec]:
        method = self.config.method
        warm_up, interval = method.regression_steps, method.generator_update_interval
        end = self.config.stage2.steps + 1
        teacher = 1 if self._most_guidance() == 1 else 2  # Guidance adds an unconditional pass.
        gan = 1 if method.gan_weight else 0
        # A step has one rollout, which the student and the critic share. It is counted with the critic.
        rollout = (method.student_steps + 1) / 2
        traced_steps = rollout if method.regression_target == "next" else method.student_steps
        teacher_path = traced_steps * method.regression_substeps * teacher
        return [
            PhaseSpec("regression", range(1, warm_up + 1), forward_passes=teacher_path + 1, backward_passes=1),
            # With the GAN term, the student's gradient also passes through the critic.
            PhaseSpec(
                "student", range(warm_up + interval, end, interval), forward_passes=teacher + 1, backward_passes=1 + gan
            ),
            # With the GAN term, the critic also sees a real clip.
            PhaseSpec("critic", range(warm_up + 1, end), forward_passes=rollout + 1 + gan, backward_passes=1 + gan),
        ]

    def build(self, denoisers: Mapping[str, Denoiser], heads: Mapping[str, nn.Module], rivals: Rivals | None) -> Method:
        student, teacher, critic = denoisers["student"], denoisers["teacher"], denoisers["critic"]
        return DMD2(self.config.method, student, teacher, critic, discriminator=heads.get("critic"))

    def shortened(self) -> Config:
        method = self.config.method
        brief = replace(method, regression_substeps=1, student_steps=min(method.student_steps, 2))
        return replace(self.config, method=replace(brief, teacher_guidance=self._most_guidance()))

    def _most_guidance(self) -> float:
        return max(self.config.method.teacher_guidance, self.config.method.teacher_guidance_2 or 1)

    def _warm_up(self) -> WarmUp | None:
        """Regression has a fixed target, so it can take long steps with momentum, which would upset DMD itself."""
        method = self.config.method
        if not (method.regression_lr and method.regression_steps):
            return None
        optimizer = replace(
            self.config.stage2.student, lr=method.regression_lr, betas=[0.9, 0.99], schedule="linear", warmup_steps=10
        )
        return WarmUp(optimizer, method.regression_steps)
