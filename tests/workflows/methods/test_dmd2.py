"""DMD2 on Gaussians, where every score is known in closed form."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from workflows.core.config.compose import compose
from workflows.methods.dmd2 import DMD2, distance, dmd_gradient
from workflows.methods.draws import Draws
from workflows.methods.flow import guided, per_sample, renoise, schedule, to_clean
from workflows.methods.protocol import Batch
from workflows.methods.sampling import euler_path, few_step

CONFIG = replace(
    compose(["+recipe=kandinsky5", "scale=nightly"]).config.method,
    teacher_guidance=1.0,
    score_shift=1.0,
    student_steps=1,
)
TEXT, NO_CAPTION = {"text": torch.tensor([2.0])}, {"text": torch.tensor([1.0])}


def batch(step, samples=8, values=256):
    draws, latents = Draws(0, "test", step, (*range(samples),)), torch.zeros(samples, values)
    conditions = [TEXT] * samples, [NO_CAPTION] * samples
    return Batch(["x"] * samples, None, latents.shape, latents.device, *conditions, draws, latents)


class Gaussian(nn.Module):
    """The exact velocity for data from N(mean, std^2)."""

    def __init__(self, mean, std):
        super().__init__()
        self.mean, self.std, self.calls = nn.Parameter(torch.tensor(mean)), nn.Parameter(torch.tensor(std)), 0

    def forward(self, noisy, sigma, texts):
        self.calls += 1
        s = per_sample(sigma, noisy)
        variance = (1 - s) ** 2 * self.std**2 + s**2
        return (s - (1 - s) * self.std**2) / variance * (noisy - (1 - s) * self.mean) - self.mean


class Affine(Gaussian):
    """A one-step student: noise z becomes mean + std z."""

    def forward(self, noisy, sigma, texts):
        return (noisy - (self.mean + self.std * noisy)) / per_sample(sigma, noisy)


def test_the_gradient_has_its_closed_form_value():
    # For unit variances at sigma 1/2, E[x0 | x] = x + mean / 2. Teacher N(2, 1), critic N(-1, 1):
    # the predictions are x + 1 and x - 1/2, and with x0 = (1, 3), eps = (1, -1), x = (1, 1).
    sample, sigma = torch.tensor([[1.0, 3.0]]), torch.tensor([0.5])
    noisy = renoise(sample, torch.tensor([[1.0, -1.0]]), sigma)
    by_teacher, by_critic = (to_clean(noisy, Gaussian(mean, 1.0)(noisy, sigma, []), sigma) for mean in (2.0, -1.0))
    assert by_teacher.tolist() == [[2.0, 2.0]]
    assert dmd_gradient(sample, by_critic, by_teacher).tolist() == [[-1.5, -1.5]]


def test_each_sample_is_normalised_by_itself():
    sample, teacher = torch.tensor([[1.0, -1.0], [10.0, -10.0]]), torch.zeros(2, 2)
    torch.testing.assert_close(dmd_gradient(sample, torch.ones(2, 2), teacher), torch.tensor([[1.0, 1.0], [0.1, 0.1]]))


def test_the_students_loss_has_that_gradient():
    # With x0 = z - 1 at sigma 1/2: g = -1.5 / E|x0 - x - 1|, and x0 - x - 1 is N(-1.5, 1/2), whose E|.| is 1.5086.
    student, critic, teacher = Affine(-1.0, 1.0), Gaussian(-1.0, 1.0), Gaussian(2.0, 1.0)
    method = DMD2(replace(CONFIG, sigma_min=0.5, sigma_max=0.5), student, teacher, critic)
    method.student_loss(batch(1, values=50_000)).total.mean().backward()
    assert student.mean.grad.item() == pytest.approx(-1.5 / 1.5086, abs=0.005)
    assert critic.mean.grad is None
    assert teacher.mean.grad is None


def test_the_student_converges_to_the_teacher():
    student, critic = Affine(-1.0, 1.5), Gaussian(0.0, 1.0)
    method = DMD2(replace(CONFIG, generator_update_interval=3), student, Gaussian(2.0, 0.5), critic)
    optimisers = {
        "student": torch.optim.SGD(student.parameters(), 0.05),
        "critic": torch.optim.SGD(critic.parameters(), 0.1),
    }
    for step in range(1, 601):
        for phase in method.phases(step):
            phase.loss(batch(step)).total.mean().backward()
            optimisers[phase.role].step()
            optimisers[phase.role].zero_grad()
    assert (student.mean.item(), student.std.item()) == pytest.approx((2.0, 0.5), abs=0.03)


def test_the_interval_counts_from_the_end_of_the_warm_up():
    method = DMD2(replace(CONFIG, generator_update_interval=2, regression_steps=1), None, None, None)
    assert [[phase.name for phase in method.phases(step)] for step in (1, 2, 3, 4)] == [
        ["regression"],
        ["critic"],
        ["student", "critic"],
        ["critic"],
    ]


def test_the_rollout_stops_at_a_random_step_and_the_critic_reuses_its_sample():
    student, lengths = Gaussian(0.0, 1.0), set()
    method = DMD2(replace(CONFIG, student_steps=4), student, Gaussian(1.0, 1.0), Gaussian(0.0, 1.0))
    for step in range(1, 30):
        student.calls = 0
        method.student_loss(batch(step))
        after_student = student.calls
        lengths.add(after_student)
        method.critic_loss(batch(step))
        assert student.calls == after_student
    assert lengths == {1, 2, 3, 4}


@pytest.mark.parametrize(("limited", "lowest"), [(True, [0.9375, 0.8333, 0.625, 0.02]), (False, [0.02] * 4)])
@pytest.mark.parametrize("loss", ["student_loss", "critic_loss"])
def test_a_step_is_scored_from_the_next_steps_sigma_up(loss, limited, lowest):
    student, seen = Gaussian(0.0, 1.0), {}

    def critic(noisy, sigma, texts):
        seen[student.calls] = sigma
        return noisy

    config = replace(CONFIG, student_steps=4, schedule_shift=5.0, score_shift=2.0, score_from_next_step=limited)
    for step in range(1, 12):
        student.calls = 0
        getattr(DMD2(config, student, Gaussian(1.0, 1.0), critic), loss)(batch(step, 500, 1))
    assert [seen[calls].min().item() for calls in (1, 2, 3, 4)] == pytest.approx(lowest, abs=0.01)
    assert [sigma.max().item() for sigma in seen.values()] == pytest.approx([config.sigma_max] * 4)


def test_distilling_needs_no_clips():
    method = DMD2(replace(CONFIG, teacher_guidance=2.0), Affine(0.0, 1.0), Gaussian(2.0, 1.0), Gaussian(0.0, 1.0))
    for loss in (method.student_loss, method.critic_loss, method.regression_loss):
        assert torch.equal(loss(replace(batch(1), latents=None)).total, loss(batch(1)).total)


def test_only_the_last_call_of_a_rollout_carries_a_gradient():
    recording = []

    def student(noisy, sigma, texts):
        recording.append(torch.is_grad_enabled())
        return noisy

    few_step(student, batch(1), schedule(3, 1.0))
    assert recording == [False, False, True]


def test_the_warm_up_regresses_on_the_teachers_path():
    # The flow takes z to 2 + z / 2, so a student that is this map has nothing to learn.
    config = replace(CONFIG, regression_substeps=200)
    right, wrong = (
        DMD2(config, Affine(mean, 0.5), Gaussian(2.0, 0.5), None).regression_loss(batch(1)).total.mean().item()
        for mean in (2.0, 3.0)
    )
    assert (right, wrong) == pytest.approx((0.0, 1.0), abs=0.01)


@pytest.mark.parametrize("target", ["next", "end"])
def test_the_warm_up_aims_at_its_target(target):
    def on_the_path(noise, sigma):
        return 2 * (1 - sigma) + (0.25 * (1 - sigma) ** 2 + sigma**2) ** 0.5 * noise

    def aiming(step):
        def student(noisy, sigma, texts):
            sigma = per_sample(sigma, noisy)
            noise = (noisy - on_the_path(0, sigma)) / (on_the_path(1, sigma) - on_the_path(0, sigma))
            lower = (sigma - step).clamp(min=0)
            return (noisy - on_the_path(noise, lower)) / (sigma - lower)

        config = replace(CONFIG, regression_target=target, student_steps=4, schedule_shift=1.0, regression_substeps=100)
        method = DMD2(config, student, Gaussian(2.0, 0.5), None)
        return max(method.regression_loss(batch(number)).total.mean().item() for number in range(1, 13))

    losses = {"next": aiming(0.25), "end": aiming(1.0)}
    assert losses.pop(target) < 1e-3
    assert losses.popitem()[1] > 0.1


def test_euler_reaches_the_data_distribution():
    _, end = euler_path(Gaussian(2.0, 0.5), batch(1, values=4096), schedule(200, 1.0), 1.0)
    assert (end.mean().item(), end.std().item()) == pytest.approx((2.0, 0.5), abs=0.02)


@pytest.mark.parametrize(("guidance", "expected"), [(1.0, 2.0), (4.5, 5.5)])
def test_guidance_is_u_plus_w_times_c_minus_u(guidance, expected):
    def model(noisy, sigma, texts):
        return torch.stack([text["text"] for text in texts])

    assert guided(model, torch.zeros(1, 1), torch.ones(1), batch(1, 1), guidance).item() == expected


def test_the_gan_term_pulls_the_student_towards_what_the_discriminator_calls_real():
    class Critic(Gaussian):
        def with_features(self, noisy, sigma, texts):
            return self(noisy, sigma, texts), noisy

    # Critic and teacher agree, so only the GAN term is left: d softplus(-(1 - sigma) m) / dm = -1/4 at m = 0.
    student, critic = Affine(0.0, 1.0), Critic(0.0, 1.0)
    config = replace(CONFIG, gan_weight=0.1, sigma_min=0.5, sigma_max=0.5)
    method = DMD2(config, student, Gaussian(0.0, 1.0), critic, discriminator=lambda features: features.mean(1))
    method.student_loss(batch(1, values=20_000)).total.mean().backward()
    assert student.mean.grad.item() == pytest.approx(0.1 * -0.25, rel=0.02)
    assert critic.mean.grad is None


@pytest.mark.parametrize(("huber", "best"), [(0.0, 0.25), (0.01, 0.0)])
def test_the_huber_distance_is_least_at_the_likelier_end_and_the_square_at_the_blend(huber, best):
    ends, guesses = torch.tensor([0.0, 0.0, 0.0, 1.0]).view(4, 1, 1), torch.linspace(0, 1, 21)
    assert min(guesses, key=lambda guess: distance(guess.expand_as(ends), ends, huber).sum()) == pytest.approx(best)


def test_an_euler_student_follows_the_flow_from_its_first_noise():
    model, first = Gaussian(2.0, 0.5), batch(1)
    point = first.draws.normal("rollout 0", first.zeros())
    for sigma in (1.0, 0.75, 0.5, 0.25):
        point = point - 0.25 * model(point, torch.full((8,), sigma), [])
    torch.testing.assert_close(few_step(model, first, schedule(4, 1.0), fresh_noise=False), point)
    assert not torch.allclose(few_step(model, first, schedule(4, 1.0)), point, atol=0.01)


@pytest.mark.parametrize("sampler", ["renoise", "euler"])
def test_the_student_trains_on_the_steps_of_its_own_sampler(sampler):
    model = Gaussian(2.0, 0.5)
    method = DMD2(replace(CONFIG, student_steps=4, sampler=sampler), model, model, model)
    whole = next(each for each in map(batch, range(99)) if each.draws.shared_index("exit", 4) == 3)
    method.student_loss(whole)
    expected = few_step(model, whole, method.sigmas, fresh_noise=sampler == "renoise")
    torch.testing.assert_close(method.fresh_samples[whole.draws], expected)
