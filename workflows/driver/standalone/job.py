"""The devices and the ranks of a command that has no run to continue."""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from workflows import models
from workflows.core import logs
from workflows.core.config.schema import Config
from workflows.core.torchrun import local_ranks
from workflows.driver import execute, threads
from workflows.driver.launch import on_ranks
from workflows.driver.preflight import backends, machine
from workflows.driver.resolve import ResolvedConfig
from workflows.methods import expert_rules
from workflows.models.protocol import with_weights
from workflows.runtime import offloading, process
from workflows.runtime.world import World
from workflows.stages.job import Job
from workflows.stages.plan import Plan
from workflows.training.tracking import Tracker

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    """What each rank is handed."""

    command: str
    plan: Plan
    work: Callable[[Job], Any]
    has_no_root: bool = False
    """Each rank then keeps its encoded prompts in a temporary folder."""

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def threads(self) -> int:
        return self.plan.threads


def on_device(resolved: ResolvedConfig) -> Config:
    config = backends.with_canonical_name(resolved.config)
    models.outline(config.model.family).check_geometry(config.video)
    expert_rules.check_keys(config, models.outline(config.model.family))
    config = machine.for_sampling(config, resolved.composed.typed)
    config = machine.on_device(config, config.distributed.nproc)
    resolved.announce(config.device)
    logs.quieten_libraries()
    return config


def settle(resolved: ResolvedConfig, plan: Plan) -> None:
    """Fill in how the ranks are to work."""
    config = plan.config
    if backends.choose(plan):
        backends.try_triton(plan)
    plan.notes += offloading.check(config, with_weights(plan.outline), distilling=False)
    plan.threads, why = threads.choose(resolved.command.load, local_ranks(config.distributed.nproc), None)
    for note in (why, *plan.notes):
        log.info("%s", note)


def carry_out(task: Task, world: World) -> Any:
    """Rank 0's result."""
    return on_ranks(_on_this_rank, task, world, task.config.distributed.nproc)


def _on_this_rank(task: Task, world: World) -> Any:
    plan, config = task.plan, task.config
    logs.quieten_libraries()
    with (
        tempfile.TemporaryDirectory(prefix="distillgate-") as scratch,
        process.tuned(world.device, config.model.dtype, plan.threads, config.deterministic),
        process.stop_at_once(),
        execute.explained(task.command, config),
    ):
        if task.has_no_root:
            plan = replace(plan, config=replace(config, root=scratch))
        return task.work(Job(plan, world, Tracker(plan.run.root, {}, "disabled", "", False)))
