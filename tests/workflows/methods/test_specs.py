"""What a method says about itself must be what it does. test_cost.py holds its model calls to those of a run."""

import subprocess
import sys

import pytest

from tests.workflows import rig
from tests.workflows.methods.test_dmd2 import Gaussian, batch
from workflows.core.errors import Refusal
from workflows.methods import rules, specs

CASES = [
    ("stage1", ("scale=full", "stage1.steps=3")),
    ("stage1", ("scale=mini", "stage1.steps=3")),
    ("stage2", ("scale=full", "stage2.steps=11", "method.generator_update_interval=1")),
    ("stage2", ("scale=full", "stage2.steps=11", "method.generator_update_interval=3", "method.regression_steps=4")),
    ("stage2", ("scale=full", "stage2.steps=10", "method.generator_update_interval=5")),
]


@pytest.mark.parametrize(("stage", "keys"), CASES)
def test_the_phases_run_at_the_steps_that_the_spec_states_and_update_the_roles_that_learn(stage, keys):
    config = rig.configure(*keys)
    spec = specs.of_stage(config, stage)
    method = spec.build(dict.fromkeys(role.name for role in spec.roles()), heads={}, rivals=None)
    updated = set()
    for step in range(1, getattr(config, stage).steps + 1):
        phases = list(method.phases(step))
        assert [phase.name for phase in phases] == [phase.name for phase in spec.phases() if step in phase.steps]
        updated.update(phase.role for phase in phases)
    assert updated == {role.name for role in spec.roles() if role.learns}
    assert sum(role.is_result for role in spec.roles()) == 1


@pytest.mark.parametrize(("warm_up", "interval"), [(0, 5), (4, 3)])
def test_the_rules_ask_for_exactly_the_steps_that_reach_a_student_update(warm_up, interval):
    keys = ("scale=full", f"method.regression_steps={warm_up}", f"method.generator_update_interval={interval}")
    enough = rig.configure(*keys, f"stage2.steps={warm_up + interval}")
    rules.check(enough, ["stage2"])
    steps = {phase.name: list(phase.steps) for phase in specs.of_stage(enough, "stage2").phases()}
    assert steps["student"] == [warm_up + interval]

    too_few = rig.configure(*keys, f"stage2.steps={warm_up + interval - 1}")
    with pytest.raises(Refusal, match=f"at least {warm_up + interval},"):
        rules.check(too_few, ["stage2"])
    rules.check(too_few, ["stage1"])


def test_only_an_euler_student_warms_up_step_by_step():
    keys = ("scale=full", "method.regression_steps=10")
    assert rig.configure(*keys).method.regression_target == "next"
    assert rig.configure(*keys, "method.sampler=renoise").method.regression_target == "end"
    with pytest.raises(Refusal, match=r"Set method\.sampler=euler"):
        rules.check(rig.configure(*keys, "method.sampler=renoise", "method.regression_target=next"), ["stage2"])


@pytest.mark.parametrize("target", ["end", "next"])
def test_the_spec_counts_the_warm_ups_calls(target):
    keys = ("scale=full", "method.regression_steps=10", "method.teacher_guidance=1", "method.regression_substeps=3")
    spec = specs.of_stage(rig.configure(*keys, f"method.regression_target={target}"), "stage2")
    model = Gaussian(2.0, 0.5)
    method = spec.build(dict.fromkeys(("student", "teacher", "critic"), model), heads={}, rivals=None)
    for step in range(200):
        method.regression_loss(batch(step, samples=1, values=2))
    assert model.calls / 200 == pytest.approx(spec.phases()[0].forward_passes, rel=0.1)


def test_the_rules_import_no_torch():
    code = "import sys, workflows.methods.rules; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
