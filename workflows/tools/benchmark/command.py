"""From resolved keys to a summary: find the model, start the ranks, and write what they measured."""

import argparse
import logging
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from oracle.files import say
from workflows import models
from workflows.core import logs, records, sampling_record
from workflows.core.chain import MADE_BY, PIPELINES, SCHEDULE
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.folder import RunFolder
from workflows.core.logs import counted
from workflows.core.torchrun import local_ranks, refuse_lone_tasks
from workflows.datasets import sample
from workflows.datasets.prompts import Request
from workflows.driver import named_models, threads
from workflows.driver.launch import launch
from workflows.driver.preflight import backends, hardware, machine
from workflows.driver.resolve import ResolvedConfig
from workflows.models import hub
from workflows.models.protocol import with_weights
from workflows.runtime import offloading
from workflows.runtime.world import join
from workflows.sampling import names
from workflows.sampling.model import STEPS, ResolvedModel, check, fetch, renoises, resolve_model
from workflows.sampling.names import ModelRef
from workflows.stages import prompts
from workflows.stages.base import build_mini
from workflows.stages.plan import Plan
from workflows.tools.benchmark.fastvideo import BenchmarkFile
from workflows.tools.benchmark.measure import Benchmark, measure
from workflows.tools.benchmark.summary import as_text, summarise

log = logging.getLogger(__name__)

WARMUP_RUNS = 1


def run(resolved: ResolvedConfig, file: BenchmarkFile, arguments: argparse.Namespace) -> int:
    refuse_lone_tasks()
    config = _on_device(resolved, file)
    with join(config.device) as world, ExitStack() as held:
        benchmark = world.on_main(lambda: _prepare(resolved, config, file, arguments, held))
        if world.size == config.distributed.nproc:
            ranks = measure(benchmark, world)
        else:
            ranks = launch(measure, benchmark)
        if world.is_main:
            summary = summarise(benchmark, ranks)
            path = arguments.summary_path or benchmark.output / "summary.json"
            records.write_record(path, summary)
            say(f"{as_text(summary)}\nSummary: {path}")
    return 0


def _on_device(resolved: ResolvedConfig, file: BenchmarkFile) -> Config:
    config = backends.with_canonical_name(resolved.config)
    models.outline(config.model.family).check_geometry(config.video)
    ranks = config.distributed.nproc
    if file.path and config.device == "auto" and not hardware.gpus():
        model = str(config.generation.pipeline or config.model.init_from)
        if ranks > 1 or not hub.is_folder(model):
            raise Refusal(
                f"{file.path} requires {counted(ranks, 'GPU')} for {model}, and there is no GPU here "
                f"({hardware.why_no_gpu()}).\nTo run it on the CPU, however slowly, add device=cpu."
            )
    config = machine.on_device(config, ranks)
    if not file.path:
        resolved.announce(config.device)
    return config


def _prepare(
    resolved: ResolvedConfig, config: Config, file: BenchmarkFile, arguments: argparse.Namespace, held: ExitStack
) -> Benchmark:
    warmup_runs = _warmup_runs(file, arguments.warmup)
    if arguments.summary_path and arguments.summary_path.is_dir():
        raise Refusal(f"--summary-path {arguments.summary_path} is a folder. Name a file.")
    request = _request(resolved, config)
    notes = offloading.check(config, with_weights(models.outline(config.model.family)), distilling=False)
    if file.ignored:
        notes.append(f"These keys of {file.path} have no effect here: {', '.join(file.ignored)}.")
    logs.quieten_libraries()

    short_name, named = _named_model(resolved, file, arguments.model)
    model_path = str(named.path) if named else None
    if named is None:
        log.info("root=%s holds no pipeline, so an untrained one is built. Its speed is a trained one's.", config.root)
        named = ModelRef("root", Path(held.enter_context(tempfile.TemporaryDirectory(prefix="distillgate-"))))
        build_mini(config, named.path)
    named = names.with_overlay(named, config)
    architecture = check(named, config)
    output = arguments.output_dir or _claim_root(config, held)
    output.mkdir(parents=True, exist_ok=True)
    model = _model(resolved, config, file, named)

    plan = Plan(replace(config, root=str(output)), ["generate"], False, architecture=architecture)
    if backends.choose(plan):
        backends.try_triton(plan)
    plan.threads, why = threads.choose(resolved.command.load, local_ranks(config.distributed.nproc), None)
    for note in (why, *notes):
        log.info("%s", note)
    after = f"after {counted(warmup_runs, 'warm-up run')}, on {counted(config.distributed.nproc, 'rank')}"
    log.info("Profiling %s: %s, %s, %s.", model.title if model_path else "it", config.video, model.method, after)
    if not file.path:
        file = replace(file, benchmark_id=f"{config.name}-{config.scale}-{short_name}", model_short_name=short_name)
    return Benchmark(plan, model, model_path, request, warmup_runs, file, output)


def _warmup_runs(file: BenchmarkFile, typed: int | None) -> int:
    if typed is None:
        return WARMUP_RUNS if file.warmup_runs is None else file.warmup_runs
    if typed < 0:
        raise Refusal(f"--warmup {typed} must not be negative.")
    return typed


def _request(resolved: ResolvedConfig, config: Config) -> Request:
    """With no prompt given, the run's first caption, or the embedded sample's."""
    request = prompts.to_generate(config)[0]
    if request.image:
        prompts.require_images(config, [request], (), "")
    caption = resolved.saved.first_caption if resolved.saved else ""
    return request._replace(prompt=request.prompt or caption or sample.SHOTS[0].caption)


def _named_model(resolved: ResolvedConfig, file: BenchmarkFile, wanted: str | None) -> tuple[str, ModelRef | None]:
    """A short name, and the model. There is none before a run that builds its own."""
    config = resolved.config
    if config.generation.pipeline:
        if wanted:
            raise Refusal("--model picks a pipeline of a run, and generation.pipeline names its own. Keep one.")
        named = names.with_base(names.to_generate_from(config), config, resolved.composed.chosen)
        named_models.refuse_unused_for_names(resolved, [named])
        return named.path.name, named

    resolved.typed_keys.refuse(["export.weights"], "it chooses among a checkpoint's weights, and none is named")
    start = config.model.init_from
    before_any_run = ("base", ModelRef("model.init_from", Path(start).expanduser()) if start else None)
    is_another_start = "model.init_from" in resolved.composed.typed and start != resolved.run_settings.get(
        "model.init_from"
    )
    if file.path or (is_another_start and wanted in (None, "base")):
        return before_any_run

    run = RunFolder(Path(config.root))
    finished = [name for name in PIPELINES if run.manifest(MADE_BY[name]) and (run / name).is_dir()]
    if wanted not in (None, "base", *finished):
        raise Refusal(f"root={run.root} has no finished {wanted}/. Finish its run first.")
    name = wanted or ["base", *finished][-1]
    if name not in finished:
        return before_any_run
    resolved.typed_keys.refuse(["model.init_from"], f"--model names the root's {name}/")
    return name, ModelRef("root", run / name)


def _claim_root(config: Config, held: ExitStack) -> Path:
    run = RunFolder(Path(config.root))
    scale = run.scale or ("mini" if config.scale == "auto" else config.scale)
    held.enter_context(run.claim(scale, clear=False))
    return run / "benchmark"


def _model(resolved: ResolvedConfig, config: Config, file: BenchmarkFile, named: ModelRef) -> ResolvedModel:
    given = set(resolved.composed.given)
    if named.key == "root":  # The run's own steps, typed again, do not make a student of its teacher.
        given -= {
            key for key, value in settings_of(config, *SCHEDULE).items() if resolved.run_settings.get(key) == value
        }
    pipeline = fetch(named, config)
    if not named.base and renoises(pipeline) and not sampling_record.of_pipeline(pipeline):
        given.add(STEPS)  # Another tool's student does not say its steps. For a timing, the recipe's will do.
    model = resolve_model(named, config, given)

    typed = resolved.composed.typed
    if file.steps and not typed & {STEPS, "evaluation.teacher_steps"}:
        schedule = model.schedule._replace(steps=file.steps) if model.schedule else None
        model = replace(model, steps=file.steps, schedule=schedule)
    if file.guidance is not None and "evaluation.teacher_guidance" not in typed:
        model = replace(model, guidance=file.guidance)
    named_models.refuse_unused_for_sampling(resolved, model)
    names.warn_if_outdated(named)
    return model
