"""Carries out a plan, on one rank."""

import errno
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

import torch

from oracle.errors import OracleError
from workflows import memory, report, verdict
from workflows.config.schema import Config
from workflows.errors import RunError
from workflows.plan import TRAINING, Plan
from workflows.runtime import signals
from workflows.runtime.tuning import tune
from workflows.runtime.world import World
from workflows.stages.chain import STAGES, run_stage
from workflows.stages.job import Job
from workflows.training.tracking import Tracker

log = logging.getLogger(__name__)

FROZEN_MODEL_ADVICE = "Try these, in order: model.vae_tiling=true, offload.components=[all], model.vae_dtype=bfloat16."


def execute(plan: Plan, world: World) -> int:
    """Returns the exit status. Ranks above 0 leave after the last stage that needs them, and free their devices."""
    config = plan.config
    tune(world.device, config.model.dtype)
    mode = config.wandb.mode if plan.judged or plan.training_folders else "disabled"
    tracker = Tracker(
        plan.run.root, config=asdict(config), mode=mode, project=config.wandb.project, enabled=world.is_main
    )
    with signals.stop_at_once(), tracker:
        if mode != "disabled":
            log.info(tracker.description)
        job = Job(plan, world, tracker)
        try:
            for name in plan.stages:
                with explained(name, config):
                    run_stage(job, name)
                    if STAGES[name].on_all_ranks:
                        world.barrier()
            if not world.is_main:
                return 0
            if "evaluate" in plan.stages:
                print(report.evaluation_text(job.result_of("evaluate")), flush=True)
            if not plan.judged:
                return 0
            with explained("oracle", config):
                summary = verdict.judge(plan)
        except RunError as error:
            if plan.judged and world.is_main:
                record_failure(plan, error)
                tracker.summary({"verdict": "fail" if error.exit_status == 1 else "error", "message": str(error)})
            raise
        tracker.summary({key: summary[key] for key in ("verdict", "stage2", "evaluation", "distillation", "seconds")})
        return verdict.EXIT_STATUS[summary["verdict"]]


def record_failure(plan: Plan, error: RunError) -> None:
    try:
        verdict.report_failure(plan, error)
    except OSError as second:  # A full disk must not hide the first error.
        log.warning("The summary and report could not be written: %s", second)


@contextmanager
def explained(stage: str, config: Config) -> Iterator[None]:
    """Every way for a stage to break becomes a `RunError`. Only one that we cannot name keeps its traceback."""
    try:
        yield
    except RunError:
        raise
    except KeyboardInterrupt as stop:
        raise RunError(f"Stopped by {str(stop) or 'SIGINT'} in {stage}. {signals.RESUME}") from None
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            advice = memory.advice(config) if stage in TRAINING else FROZEN_MODEL_ADVICE
            raise RunError(f"Out of memory in {stage}. {advice}") from error
        if getattr(error, "errno", None) == errno.ENOSPC or "No space left on device" in str(error):
            raise RunError(
                f"The disk filled up in {stage}. Nothing finished was lost. Make room. {signals.RESUME}"
            ) from error
        if not isinstance(error, OSError | OracleError):
            log.exception("Unexpected error in %s", stage)
        raise RunError(f"{stage} broke: {type(error).__name__}: {error}") from error
