import numpy as np
import pytest

from workflows.evaluation.alarm import Alarm
from workflows.evaluation.early_stopping import History, ValidationResult, reason_to_stop


def calls(losses, **steady):
    alarm = Alarm()
    heard = {step: alarm.hear(step, {"critic/loss": loss} | steady) for step, loss in enumerate(losses, 1)}
    return {step: cause for step, cause in heard.items() if cause}


def noisy(count, seed=0):
    return list(0.2 * np.random.default_rng(seed).lognormal(sigma=0.4, size=count))


@pytest.mark.parametrize("seed", range(10))
def test_noise_and_a_lone_spike_call_nothing(seed):
    losses = noisy(1000, seed)
    losses[300:302] = [500, 80]
    assert not calls(losses)


def test_a_loss_that_grows_from_the_second_step_calls_at_once_and_then_ever_less_often():
    found = calls([0.2, *[5.0] * 90])
    assert list(found) == [6, 16, 26, 36, 46, 56, 66, 86]
    assert found[6] == "critic/loss has grown 25-fold, from 0.2"


def test_a_loss_that_creeps_up_late_calls():
    assert 600 < min(calls([*noisy(600), *(0.2 * 1.02**step for step in range(200))])) < 740


@pytest.mark.parametrize(("spread", "rings"), [(0.1, True), (0.6, False), (1.2, False), (3.0, True)])
def test_latents_that_spread_unlike_the_teachers_call(spread, rings):
    assert bool(calls(noisy(20), **{"student/latent_std": 2 * spread, "student/teacher_latent_std": 2})) == rings


@pytest.mark.parametrize(("lost", "stops"), [([1], False), ([1, 0], False), ([1, 0, 1], False), ([0, 1, 1], True)])
def test_a_bad_validation_stops_a_run_only_if_the_second_look_is_bad_too(lost, stops):
    alarms = [ValidationResult(10 * n, {}, 0.0, [], ["hazy"] * bad, alarm="a spike") for n, bad in enumerate(lost, 1)]
    assert bool(reason_to_stop(alarms, patience=1)) == stops
    assert History([], alarms).second_look() == ((10 * len(lost) + 10, "a spike") if lost[-1] else None)
