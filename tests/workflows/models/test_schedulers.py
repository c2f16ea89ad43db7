import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workflows.methods.flow import schedule
from workflows.models.schedulers import few_step_scheduler


def test_the_two_known_schedules():
    assert schedule(4, 1.0) == [1.0, 0.75, 0.5, 0.25]
    assert schedule(4, 5.0) == pytest.approx([1.0, 0.9375, 0.8333, 0.625], abs=1e-4)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(1, 64), st.floats(1, 15))
def test_the_exported_scheduler_calls_the_student_where_it_trained(steps, shift):
    scheduler = few_step_scheduler(steps, shift)
    scheduler.set_timesteps(steps)
    assert scheduler.sigmas.tolist() == pytest.approx([*schedule(steps, shift), 0.0], abs=1e-5)
