"""Published changes to DMD2 that the studies try. One joins the product only if it wins on two grounds.

A study's list of keys names one as `candidate=anchor`, `candidate=stepwise` or `candidate=forcing:STEP`.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from unittest import mock

import torch

from workflows.methods import dmd2
from workflows.methods.dmd2 import DMD2, dmd_gradient
from workflows.methods.flow import flow_loss, guided, per_sample, renoise, sample_mean, schedule, to_clean
from workflows.methods.protocol import Loss

ANCHOR_WEIGHT = 0.05
FORCED_SHARE = 0.25


def step_loss(method, batch, index, purpose):
    """The student's velocity at its sigma of that index, against the teacher's mean velocity down to the next."""
    config, substeps = method.config, method.config.regression_substeps
    sigmas = [*schedule(config.student_steps * substeps, config.schedule_shift), 0.0]
    first, last = index * substeps, (index + 1) * substeps
    path = [batch.draws.normal(purpose, batch.zeros())]
    with torch.no_grad():
        for level, lower in pairwise(sigmas[: last + 1]):
            sigma = path[-1].new_full((len(path[-1]),), level)
            velocity = guided(method.teacher, path[-1], sigma, batch, config.teacher_guidance)
            path.append(path[-1] - (level - lower) * velocity)
    target = (path[first] - path[last]) / (sigmas[first] - sigmas[last])
    velocity = method.student(path[first], target.new_full((len(target),), sigmas[first]), batch.conditions)
    return flow_loss(batch.generated_frames(velocity), batch.generated_frames(target))


class Anchor(DMD2):
    """DP-DMD's diversity anchor: the first step follows the teacher, and DMD trains only the later ones."""

    def student_loss(self, batch):
        matching, anchor = super().student_loss(batch), step_loss(self, batch, 0, "rollout 0")
        return Loss(matching.total + ANCHOR_WEIGHT * anchor, matching.parts | {"anchor": anchor})

    def _calls(self, batch):
        return batch.draws.shared_index("exit", self.config.student_steps - 1) + 2


class Stepwise(DMD2):
    """The regression warm-up for Euler steps: each should land on the teacher's path, and not at its end."""

    def regression_loss(self, batch):
        loss = step_loss(self, batch, batch.draws.shared_index("regression", self.config.student_steps), "path")
        return Loss(loss, {"loss": loss})


@dataclass
class Forcing(DMD2):
    """Data forcing. After a step, the student denoises real clips, and the teacher is sometimes shown the clip."""

    after: int = 0

    def student_loss(self, batch):
        if batch.draws.step <= self.after:
            return super().student_loss(batch)
        sample = self._rollout(batch)
        fixed = self.fresh_samples[batch.draws] = sample.detach()
        sigma, noise = self._score_sigma(batch, "student sigma"), batch.draws.normal("student noise", fixed)
        is_forced = per_sample(fixed.new_tensor(batch.draws.uniform("forcing")) < FORCED_SHARE, fixed)
        noisy, shown = renoise(fixed, noise, sigma), renoise(torch.where(is_forced, batch.clips, fixed), noise, sigma)
        with torch.no_grad():
            by_teacher = to_clean(shown, guided(self.teacher, shown, sigma, batch, self.config.teacher_guidance), sigma)
            by_critic = to_clean(noisy, self.critic(noisy, sigma, batch.conditions), sigma)
        sample, fixed, by_critic, by_teacher = map(batch.generated_frames, (sample, fixed, by_critic, by_teacher))
        loss = 0.5 * sample_mean((sample - (fixed - dmd_gradient(fixed, by_critic, by_teacher))).square())
        return Loss(loss, {"loss": loss})

    def _rollout(self, batch):
        if batch.draws.step <= self.after:
            return super()._rollout(batch)
        sigma = batch.clips.new_full((len(batch.clips),), self.sigmas[self._calls(batch) - 1])
        noisy = renoise(batch.clips, batch.draws.normal("forced", batch.clips), sigma)
        return to_clean(noisy, self.student(noisy, sigma, batch.conditions), sigma)


def split(variant):
    """From a list of keys as it was typed, the product's keys and the candidate's name, which may be empty."""
    words = variant.split()
    named = [word for word in words if word.startswith("candidate=")]
    return [word for word in words if word not in named], "".join(named).removeprefix("candidate=")


def applied(candidate):
    """Inside, stage 2 trains by it."""
    name, _, step = candidate.partition(":")
    if not name:
        return nullcontext()
    methods = {"anchor": Anchor, "stepwise": Stepwise, "forcing": partial(Forcing, after=int(step or 0))}
    return mock.patch.object(dmd2, "DMD2", methods[name])
