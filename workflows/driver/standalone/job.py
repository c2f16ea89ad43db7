"""The device and the job of a command that has no run to continue."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from workflows import models
from workflows.core import logs
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.torchrun import local_ranks
from workflows.driver import execute, threads
from workflows.driver.preflight import backends, machine
from workflows.driver.resolve import ResolvedConfig
from workflows.methods import expert_rules
from workflows.models.protocol import with_weights
from workflows.runtime import offloading, process
from workflows.runtime.world import join
from workflows.stages.job import Job
from workflows.stages.plan import Plan
from workflows.training.tracking import Tracker

log = logging.getLogger(__name__)


def on_device(resolved: ResolvedConfig) -> Config:
    config = backends.with_canonical_name(resolved.config)
    models.outline(config.model.family).check_geometry(config.video)
    expert_rules.check_keys(config, models.outline(config.model.family))
    if local_ranks(1) > 1:
        raise Refusal(f"workflows.{resolved.command.name} samples in one process. Start it without torchrun.")
    config = machine.on_device(config, 1)
    resolved.announce(config.device)
    logs.quieten_libraries()
    return config


@contextmanager
def open_job(resolved: ResolvedConfig, plan: Plan) -> Iterator[Job]:
    config = plan.config
    if backends.choose(plan):
        backends.try_triton(plan)
    plan.notes += offloading.check(config, with_weights(plan.outline), distilling=False)
    plan.threads, why = threads.choose(resolved.command.load, 1, None)
    for note in (why, *plan.notes):
        log.info("%s", note)
    with (
        join(config.device) as world,
        process.tuned(world.device, config.model.dtype, plan.threads, config.deterministic),
        process.stop_at_once(),
        execute.explained(resolved.command.name, config),
    ):
        yield Job(plan, world, Tracker(plan.run.root, {}, "disabled", "", False))
