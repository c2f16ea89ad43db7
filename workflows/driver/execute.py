"""Carries out a plan: each stage with its manifest, then the verdict."""

import errno
import logging
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial

import torch

from oracle.errors import OracleError
from oracle.files import say
from workflows.core import logs, records
from workflows.core.chain import STAGES, TRAINING, downstream
from workflows.core.config.schema import Config
from workflows.core.errors import RunError, Stopped, notes_of, with_notes
from workflows.driver.launch import on_ranks
from workflows.driver.report import cards, tables
from workflows.driver.verdict import advice, judge, questions
from workflows.models.loading import release_memory
from workflows.runtime import process
from workflows.runtime.world import World
from workflows.stages import lineage
from workflows.stages.job import Job
from workflows.stages.plan import Plan
from workflows.training.memory import estimate
from workflows.training.tracking import Tracker

log = logging.getLogger(__name__)

TRACKED = ("verdict", "proves", "stage2", "evaluation", "distillation", "seconds")
FROZEN_MODEL_ADVICE = "Try these, in order: model.vae_tiling=true, offload.components=[all], model.vae_dtype=bfloat16."


def start(plan: Plan, world: World, ranks: int) -> int:
    try:
        return int(on_ranks(execute, plan, world, ranks))
    except RunError as error:
        advised = advice.after_error(plan, error) if world.is_main else None
        if plan.judged and world.is_main:
            try:
                judge.report_failure(plan, error, advised)
            except OSError as second:  # A full disk must not hide the first error.
                log.warning("The summary and report could not be written: %s", second)
        raise with_notes(error, advised.lines if advised else ()) from error.__cause__


def execute(plan: Plan, world: World) -> int:
    """Returns the exit status."""
    config = plan.config
    mode = config.wandb.mode if plan.judged or plan.training_folders else "disabled"
    tracker = Tracker(plan.run.root, asdict(config), mode, config.wandb.project, world.is_main)
    logs.quieten_libraries()
    tuned = process.tuned(world.device, config.model.dtype, plan.threads, config.deterministic)
    with tuned, process.stop_at_once(), tracker:
        if mode != "disabled":
            log.info(tracker.description)
        try:
            _run_stages(Job(plan, world, tracker))
            if world.is_main and "evaluate" in plan.stages:
                say(tables.evaluation_text(plan.run.result("evaluate") or {}, with_findings=not plan.judged))
                if not plan.judged:
                    with explained("evaluate", config):
                        cards.write(plan, {"good": questions.all_good(plan.run.result("evaluate"), is_gated=True)})
            if not (world.is_main and plan.judged):
                return 0
            with explained("oracle", config):
                summary = judge.judge(plan)
        except RunError as error:
            if plan.judged:
                tracker.summary({"verdict": judge.of_error(error), "message": str(error)})
            raise
        tracker.summary({key: summary[key] for key in TRACKED})
        return judge.EXIT_STATUS[summary["verdict"]]


def _run_stages(job: Job) -> None:
    """Ranks above 0 leave after the last stage that needs them, and so free their devices."""
    world = job.world
    last_shared = next((name for name in reversed(job.plan.stages) if STAGES[name].on_all_ranks), None)
    for name in job.plan.stages:
        with explained(name, job.config):
            if STAGES[name].on_all_ranks:
                _run_stage(job, name)
            else:
                job.world.on_main(partial(_run_alone, job, name))
            if name == last_shared:
                job.world = world.disband()
                if not world.is_main:
                    return


def _run_alone(job: Job, name: str) -> None:
    """The other ranks wait, and are told how it ended."""
    with explained(name, job.config), job.alone():
        _run_stage(job, name)


def _run_stage(job: Job, name: str) -> None:
    stage, world = STAGES[name], job.world
    manifest = world.on_main(lambda: _begin(job, name))
    if not manifest:
        return
    started = process.now(world.device)
    result = pkgutil.resolve_name(f"workflows.stages.{stage.work}")(job)
    release_memory()
    seconds = process.now(world.device) - started
    if world.is_main:
        _finish(job.plan, name, manifest | {"seconds": round(seconds, 3), "result": result})
        if os.environ.get("DISTILLGATE_STAGE_LOGGING", "0").lower() not in ("", "0", "false"):
            log.info("[%s] execution time: %.3f ms", name, seconds * 1000)
    world.barrier()


def _begin(job: Job, name: str) -> lineage.Manifest | None:
    """What the stage is about to read, or None if its result stands. One that was asked for by name always runs."""
    plan, stage, now = job.plan, STAGES[name], lineage.inputs(job.plan, name)
    is_copy = name == "base" or (name == "pretrain" and not job.config.stage1.steps)
    may_skip = is_copy or (job.config.resume and plan.judged and not stage.is_cache)
    if may_skip and lineage.is_up_to_date(plan, name, now):
        lineage.mark(job.run, [name], None)
        log.log(logging.DEBUG if stage.is_cache else logging.INFO, "== %s: already finished", name)
        return None
    log.info("== %s", name)
    if stage.trains and job.config.has_clips:
        job.check_data()
    if not stage.is_cache:
        _outdate(plan, downstream(name), name)
    job.run.manifest_path(name).unlink(missing_ok=True)
    return now


def _finish(plan: Plan, name: str, manifest: lineage.Manifest) -> None:
    stage = STAGES[name]
    wrote = {stage.writes: lineage.digest(plan, stage.writes)}
    if stage.is_cache and (behind := lineage.left_behind(plan, wrote)):
        _outdate(plan, behind, name)
    records.write_record(plan.run.manifest_path(name), manifest | {"wrote": wrote})


def _outdate(plan: Plan, stages: list[str], cause: str) -> None:
    had_verdict = judge.outdate(plan, cause)
    marked = lineage.mark(plan.run, stages, cause)
    named = [f"{STAGES[name].writes}/" for name in marked if name not in plan.stages]
    if had_verdict:
        named.append("the verdict")
    if named:
        log.info("Now out of date: %s. %s", ", ".join(named), judge.catch_up(plan, cause))


@contextmanager
def explained(stage: str, config: Config) -> Iterator[None]:
    """Every way for a stage to break becomes a `RunError`. Only one that we cannot name keeps its traceback."""
    try:
        yield
    except RunError:
        raise
    except KeyboardInterrupt as stop:
        stopped = Stopped(f"Stopped by {str(stop) or 'SIGINT'} in {stage}. {process.RESUME}")
        # The launcher's signal may come while this rank is already failing, for having lost another.
        raise with_notes(stopped, notes_of(stop) or notes_of(stop.__context__ or stop)) from None
    except Exception as error:
        raise with_notes(RunError(_in_words(error, stage, config)), notes_of(error)) from error


def _in_words(error: Exception, stage: str, config: Config) -> str:
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return f"Out of memory in {stage}. {estimate.advice(config) if stage in TRAINING else FROZEN_MODEL_ADVICE}"
    if getattr(error, "errno", None) == errno.ENOSPC or "No space left on device" in str(error):
        return f"The disk filled up in {stage}. Nothing finished was lost. Make room. {process.RESUME}"
    if not isinstance(error, OSError | OracleError):
        log.exception("Unexpected error in %s", stage)
    return f"{stage} broke: {type(error).__name__}: {error}"
