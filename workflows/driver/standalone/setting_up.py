"""The keys and the job of a command that has no run to continue."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from workflows import models
from workflows.core import logs
from workflows.core.config import rules
from workflows.core.config.cases import SCALES
from workflows.core.config.compose import KEYS, Composed, with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.torchrun import local_ranks
from workflows.driver import execute, threads
from workflows.driver.preflight import checks, hardware, machine
from workflows.driver.resolve import Command
from workflows.models.protocol import with_weights
from workflows.runtime import attention, offloading, process
from workflows.runtime.world import join
from workflows.sampling.names import ModelRef
from workflows.stages.job import Job
from workflows.stages.plan import Plan
from workflows.training.tracking import Tracker

log = logging.getLogger(__name__)


def settle(command: Command, composed: Composed, first: ModelRef, fixed: Mapping[str, Any]) -> Config:
    """A key that is not given is what `first` was made with, if that is known, and otherwise the scale's."""
    habits, asked = first.habits(), composed.config.scale
    known = habits.get("scale") if habits.get("scale") in SCALES else None
    has_gpu = composed.config.device != "cpu" and bool(hardware.gpus())
    scale = asked if asked != "auto" else known or ("full" if has_gpu else "mini")
    config = command.at(scale).config if asked == "auto" else composed.config
    given = composed.given | composed.own.keys()
    taken = {key: value for key, value in habits.items() if key in KEYS and key not in given and key != "scale"}
    config = with_settings(config, {**(taken if asked in ("auto", known) else {}), **fixed})
    config = with_settings(
        config, {"data.raw_dir": None, "attention.backend": attention.check_name(config.attention.backend)}
    )
    rules.check(config, trained=())
    models.outline(config.model.family).check_geometry(config.video)
    if local_ranks(1) > 1:
        raise Refusal(f"workflows.{command.name} samples in one process. Start it without torchrun.")
    config = machine.on_device(config, 1)
    log.info("scale=%s, on %s: %s, in %s.", scale, config.device, config.video, config.model.dtype)
    return config


@contextmanager
def working(command: Command, plan: Plan) -> Iterator[Job]:
    config = plan.config
    checks.settle_attention(plan)
    plan.threads, why = threads.choose(command.load, 1, None)
    for note in (why, *plan.notes, *offloading.check(config, with_weights(plan.outline), distilling=False)):
        log.info("%s", note)
    logs.quieten_libraries()
    with (
        join(config.device) as world,
        process.tuned(world.device, config.model.dtype, plan.threads, config.deterministic),
        process.stop_at_once(),
        execute.explained(command.name, config),
    ):
        yield Job(plan, world, Tracker(plan.run.root, {}, "disabled", "", False))
