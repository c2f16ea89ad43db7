"""From a command line to a summary: settle the request, find the pipeline, start the ranks."""

import argparse
import json
import logging
import os
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from workflows import cli, logs, models, records
from workflows.config import rules
from workflows.config.compose import compose
from workflows.datasets import sample
from workflows.errors import Refusal, RunError
from workflows.models import hub, source
from workflows.preflight import hardware, machine
from workflows.preflight.data import read_prompts
from workflows.profiling import fastvideo
from workflows.profiling.measure import measure
from workflows.profiling.request import Request
from workflows.profiling.summary import as_text, summarise
from workflows.run import RunFolder
from workflows.runtime import attention, offloading
from workflows.runtime.torchrun import under_torchrun
from workflows.runtime.world import join

log = logging.getLogger(__name__)

Figures = list[dict[str, Any]]


def run(arguments: argparse.Namespace) -> int:
    request = _from_file(arguments) if arguments.config else _from_recipe(arguments)
    config = request.config
    _check(request, arguments)
    with join(config.device) as world, ExitStack() as held:
        request, pipeline = world.on_main(lambda: _prepare(request, arguments, held))
        ranks = (
            measure(request, pipeline, world) if world.size == config.distributed.nproc else _launch(request, pipeline)
        )
        if world.is_main:
            summary, path = summarise(request, ranks), arguments.summary_path or request.output / "summary.json"
            records.write_record(path, summary)
            print(f"{as_text(summary)}\nSummary: {path}")
    return 0


def _from_recipe(arguments: argparse.Namespace) -> Request:
    """The root's student, or what --model names. Before any run, the pipeline that one would start from."""
    config = cli.settle(arguments.overrides, arguments.config_dir, judged=False)
    run, wanted = RunFolder(Path(config.root)), arguments.model
    made_by = {"student": "export", "teacher": "pretrain", "base": "base"}
    finished = [name for name, stage in made_by.items() if run.manifest(stage) and (run / name).is_dir()]
    if wanted not in (None, "base", *finished):
        raise Refusal(f"root={run.root} has no finished {wanted}/. Run `python -m workflows.e2e` first.")
    name = wanted or next(iter(finished), "base")
    request = Request(config, f"{config.name}-{config.scale}-{name}", model_short_name=name)
    request.model_path = str(run / name) if name in finished else config.model.init_from
    if name == "student":
        request.steps, request.guidance = (run.result("export") or {})["num_inference_steps"], 1.0
    if not config.generation.prompt_file:
        config.generation.prompt = config.generation.prompt or (run.result("preprocess") or {}).get("first_caption")
    return request


def _from_file(arguments: argparse.Namespace) -> Request:
    """The file lies over the recipe's own numbers, and no scale is chosen."""
    typed = {each.lstrip("+").partition("=")[0] for each in arguments.overrides}
    if arguments.model:
        raise Refusal("--model picks a pipeline of a run, and --config names its own. Keep one.")
    config = compose([*["+recipe=kandinsky5"] * ("recipe" not in typed), *arguments.overrides], arguments.config_dir)
    request, launched = Request(config, ""), config.distributed.nproc
    fastvideo.read(arguments.config, request, typed)
    request.model_path, ranks = config.model.init_from, config.distributed.nproc
    if under_torchrun() and ranks > launched:
        raise Refusal(f"{arguments.config} requires {ranks} GPUs, and torchrun started {launched} ranks.")
    config.distributed.nproc = launched if under_torchrun() else ranks
    # Nothing trains, but the rules want batches that divide over the ranks.
    for stage in (config.stage1, config.stage2):
        stage.global_batch = stage.micro_batch * config.distributed.nproc
    rules.check(config)
    if config.device == "auto" and not hardware.gpus() and (ranks > 1 or not hub.is_folder(str(request.model_path))):
        raise Refusal(
            f"{arguments.config} requires {ranks} GPU(s) for {request.model_path}, and there is no GPU here "
            f"({hardware.why_no_gpu()}).\nTo run it on the CPU, however slowly, add device=cpu."
        )
    machine.settle_device(config)
    return request


def _check(request: Request, arguments: argparse.Namespace) -> None:
    config, generation = request.config, request.config.generation
    logs.quieten_libraries()
    models.family(config.model.family).check_geometry(config.video)
    attention.check_name(config.attention.sampling or config.attention.backend)
    if generation.prompt_file:
        generation.prompt = read_prompts("generation.prompt_file", generation.prompt_file)[0]
    generation.prompt = generation.prompt or sample.SHOTS[0].caption
    if arguments.warmup is not None:
        if arguments.warmup < 0:
            raise Refusal(f"--warmup {arguments.warmup} must not be negative.")
        request.warmup_runs = arguments.warmup
    if arguments.summary_path and arguments.summary_path.is_dir():
        raise Refusal(f"--summary-path {arguments.summary_path} is a folder. Name a file.")
    for note in offloading.check(config, distilling=False):
        log.info(note)
    if request.ignored:
        log.info("These keys of %s have no effect here: %s.", request.config_path, ", ".join(request.ignored))


def _prepare(request: Request, arguments: argparse.Namespace, held: ExitStack) -> tuple[Request, Path]:
    config, family = request.config, models.family(request.config.model.family)
    if request.model_path:
        source.describe(request.model_path, family)
    run = RunFolder(Path(config.root))
    request.output = arguments.output_dir or run / "benchmark"
    if not arguments.output_dir:
        held.enter_context(run.claim(run.scale or ("mini" if config.scale == "auto" else config.scale), clear=False))
    request.output.mkdir(parents=True, exist_ok=True)

    if request.model_path:
        pipeline = source.fetch(request.model_path, family)
    else:
        log.info("root=%s holds no pipeline, so an untrained one is built. Its speed is a trained one's.", run.root)
        pipeline = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="mini-", dir=request.output)))
        footage = torch.from_numpy(sample.stock_footage()).permute(0, 4, 1, 2, 3) / 127.5 - 1
        family.build_mini(pipeline, config.model.mini, footage)
    _settle_sampling(request, pipeline)
    log.info(
        "Profiling %s: %s, %d steps at guidance %g, after %d warm-up run(s), on %d rank(s).",
        *(request.model_path or "it", config.video, request.steps, request.guidance),
        *(request.warmup_runs, config.distributed.nproc),
    )
    return request, pipeline


def _settle_sampling(request: Request, pipeline: Path) -> None:
    """A scheduler that re-noises is a student's."""
    config = request.config
    try:
        is_student = json.loads((pipeline / "scheduler/scheduler_config.json").read_bytes()).get("stochastic_sampling")
    except ValueError as error:
        raise Refusal(f"{pipeline} has no readable scheduler: {error}") from None
    if request.steps is None:
        request.steps = config.method.student_steps if is_student else config.evaluation.teacher_steps
    if request.guidance is None:
        request.guidance = 1.0 if is_student else config.evaluation.teacher_guidance[0]


def _launch(request: Request, pipeline: Path) -> Figures:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    nproc = request.config.distributed.nproc
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // nproc, 1)))
    rendezvous: dict[str, Any] = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    launcher = LaunchConfig(1, 1, nproc, run_id=uuid.uuid4().hex, max_restarts=0, **rendezvous)
    try:
        outcome: Figures | RunError = elastic_launch(launcher, _rank)(request, pipeline)[0]
    except SignalException as stop:
        raise RunError(f"Stopped by {stop.sigval.name}.") from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        cause = failure.message["message"] if isinstance(failure.message, dict) else failure.message
        raise RunError(f"Rank {rank} ended with status {failure.exitcode}: {cause}") from None
    if isinstance(outcome, RunError):
        raise outcome
    return outcome


def _rank(request: Request, pipeline: Path) -> Figures | RunError:
    logs.set_up()
    logs.quieten_libraries()
    with join(request.config.device) as world:
        try:
            return measure(request, pipeline, world)
        except RunError as error:  # Every rank has it, so none is left waiting.
            return error
