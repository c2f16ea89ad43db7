"""From a command line to a summary: settle the benchmark, find the pipeline, start the ranks."""

import argparse
import json
import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path

from oracle.files import say
from workflows import models
from workflows.core import logs, records
from workflows.core.chain import MADE_BY, PIPELINES
from workflows.core.config import rules
from workflows.core.config.compose import with_settings
from workflows.core.errors import Refusal
from workflows.core.folder import RunFolder
from workflows.core.torchrun import local_ranks, under_torchrun
from workflows.datasets import sample
from workflows.driver import threads
from workflows.driver.launch import launch
from workflows.driver.preflight import hardware, machine
from workflows.driver.resolve import Command, settle
from workflows.models import hub, source
from workflows.models.protocol import with_weights
from workflows.runtime import attention, offloading
from workflows.runtime.world import join
from workflows.stages import prompts
from workflows.stages.base import build_mini
from workflows.tools.benchmark import fastvideo
from workflows.tools.benchmark.measure import Benchmark, measure
from workflows.tools.benchmark.summary import as_text, summarise

log = logging.getLogger(__name__)


def run(command: Command, arguments: argparse.Namespace) -> int:
    benchmark = _from_file(command, arguments) if arguments.config else _from_recipe(command, arguments.model)
    _check(benchmark, arguments)
    with join(benchmark.config.device) as world, ExitStack() as held:
        benchmark = world.on_main(lambda: _prepare(command, benchmark, arguments.output_dir, held))
        ranks = (
            measure(benchmark, world)
            if world.size == benchmark.config.distributed.nproc
            else launch(measure, benchmark)
        )
        if world.is_main:
            summary, path = (
                summarise(benchmark, ranks),
                arguments.summary_path or Path(benchmark.output, "summary.json"),
            )
            records.write_record(path, summary)
            say(f"{as_text(summary)}\nSummary: {path}")
    return 0


def _from_recipe(command: Command, wanted: str | None) -> Benchmark:
    """The root's student, or what --model names. Before any run, the pipeline that one would start from."""
    resolved = settle(command)
    config = machine.on_device(resolved.config, resolved.config.distributed.nproc)
    resolved.announce(config.device)
    run = RunFolder(Path(config.root))
    finished = [name for name in PIPELINES if run.manifest(MADE_BY[name]) and (run / name).is_dir()]
    if wanted not in (None, "base", *finished):
        raise Refusal(f"root={run.root} has no finished {wanted}/. Run `python -m workflows.e2e` first.")
    name = wanted or ["base", *finished][-1]
    path = str(run / name) if name in finished else config.model.init_from
    benchmark = Benchmark(config, f"{config.name}-{config.scale}-{name}", path, name)
    benchmark.prompt = resolved.memory.first_caption if resolved.memory else ""
    if name == "student":
        benchmark.steps, benchmark.guidance = run.student_steps, 1.0
    return benchmark


def _from_file(command: Command, arguments: argparse.Namespace) -> Benchmark:
    """The file lies over the recipe's own numbers, and no scale is chosen."""
    if arguments.model:
        raise Refusal("--model picks a pipeline of a run, and --config names its own. Keep one.")
    composed, typed = command.at(), {each.lstrip("+").partition("=")[0] for each in command.overrides}
    benchmark, launched = Benchmark(composed.config), composed.config.distributed.nproc
    fastvideo.read(arguments.config, benchmark, typed)
    benchmark.model_path, ranks = benchmark.config.model.init_from, benchmark.config.distributed.nproc
    if under_torchrun() and ranks > launched:
        raise Refusal(f"{arguments.config} requires {ranks} GPUs, and torchrun started {launched} ranks.")
    config = with_settings(benchmark.config, {"distributed.nproc": launched if under_torchrun() else ranks})
    rules.check(config, trained=())
    if config.device == "auto" and not hardware.gpus() and (ranks > 1 or not hub.is_folder(str(benchmark.model_path))):
        raise Refusal(
            f"{arguments.config} requires {ranks} GPU(s) for {benchmark.model_path}, and there is no GPU here "
            f"({hardware.why_no_gpu()}).\nTo run it on the CPU, however slowly, add device=cpu."
        )
    benchmark.config = machine.on_device(config, config.distributed.nproc)
    return benchmark


def _check(benchmark: Benchmark, arguments: argparse.Namespace) -> None:
    config, outline = benchmark.config, models.outline(benchmark.config.model.family)
    outline.check_geometry(config.video)
    attention.check_name(config.attention.sampling or config.attention.backend)
    given, benchmark.image = request = prompts.to_generate(config)[0]
    prompts.require_images(config, [request] * bool(request.image), (), "")
    benchmark.prompt = given or benchmark.prompt or sample.SHOTS[0].caption
    benchmark.warmup_runs = benchmark.warmup_runs if arguments.warmup is None else arguments.warmup
    if benchmark.warmup_runs < 0:
        raise Refusal(f"--warmup {arguments.warmup} must not be negative.")
    if arguments.summary_path and arguments.summary_path.is_dir():
        raise Refusal(f"--summary-path {arguments.summary_path} is a folder. Name a file.")
    for note in offloading.check(config, with_weights(outline), distilling=False):
        log.info(note)
    if benchmark.ignored:
        log.info("These keys of %s have no effect here: %s.", benchmark.config_path, ", ".join(benchmark.ignored))


def _prepare(command: Command, benchmark: Benchmark, output: Path | None, held: ExitStack) -> Benchmark:
    config, outline, run = (
        benchmark.config,
        models.outline(benchmark.config.model.family),
        RunFolder(Path(benchmark.config.root)),
    )
    if benchmark.model_path:
        source.inspect(benchmark.model_path, outline)
    if not output:
        held.enter_context(run.claim(run.scale or ("mini" if config.scale == "auto" else config.scale), clear=False))
    (output := output or run / "benchmark").mkdir(parents=True, exist_ok=True)
    benchmark.threads, why = threads.choose(command.load, local_ranks(config.distributed.nproc), None)
    log.info(why)
    logs.quieten_libraries()
    if benchmark.model_path:
        pipeline = source.fetch(benchmark.model_path, outline)
    else:
        log.info("root=%s holds no pipeline, so an untrained one is built. Its speed is a trained one's.", run.root)
        pipeline = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="mini-", dir=output)))
        build_mini(config, pipeline)
    benchmark.pipeline, benchmark.output = str(pipeline), str(output)
    try:  # A scheduler that re-noises is a student's.
        is_student = json.loads((pipeline / "scheduler/scheduler_config.json").read_bytes()).get("stochastic_sampling")
    except ValueError as error:
        raise Refusal(f"{pipeline} has no readable scheduler: {error}") from None
    benchmark.steps = benchmark.steps or (
        config.method.student_steps if is_student else config.evaluation.teacher_steps
    )
    if benchmark.guidance is None:
        benchmark.guidance = 1.0 if is_student else config.evaluation.teacher_guidance[0]
    log.info(
        "Profiling %s: %s, %d steps at guidance %g, after %d warm-up run(s), on %d rank(s).",
        *(benchmark.model_path or "it", config.video, benchmark.steps, benchmark.guidance),
        *(benchmark.warmup_runs, config.distributed.nproc),
    )
    return benchmark
