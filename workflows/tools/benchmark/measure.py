"""Warm-up, then one generation inside a profiler's range, on one rank."""

import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oracle.files import atomic_path
from oracle.video import write_video
from workflows.core import logs
from workflows.core.config.schema import Config
from workflows.datasets import images, sample
from workflows.datasets.prompts import Request
from workflows.driver.execute import explained
from workflows.models import experts
from workflows.models.protocol import Condition
from workflows.models.schedulers import with_shift
from workflows.runtime import process
from workflows.runtime.world import World
from workflows.sampling.model import ResolvedModel
from workflows.sampling.sampler import open_sampler
from workflows.stages.job import Job
from workflows.stages.plan import Plan
from workflows.tools.benchmark.fastvideo import BenchmarkFile
from workflows.training.tracking import Tracker

COMPONENTS = ("text_encoder", "dit", "vae_decode")


@dataclass(frozen=True)
class Benchmark:
    """What is to be measured. Ranks get it whole, and decide nothing again."""

    plan: Plan
    model: ResolvedModel
    model_path: str | None
    """As the user named it. None is an untrained pipeline, built for the occasion."""
    request: Request
    warmup_runs: int
    file: BenchmarkFile
    output: Path

    @property
    def config(self) -> Config:
        return self.plan.config

    @property
    def threads(self) -> int:
        return self.plan.threads

    def image(self) -> np.ndarray:
        """With none given, a photograph of the embedded sample."""
        size = replace(self.config.video, num_frames=1)
        if self.request.image:
            return images.load(self.request.image, size)
        shot = sample.SHOTS[0]
        return sample.film(shot.photograph, shot.start, shot.end, size)[0]


class Generation:
    """Text to pixels. All three parts stay loaded, so that no loading is timed."""

    def __init__(self, benchmark: Benchmark, world: World, stack: ExitStack) -> None:
        config, model = benchmark.config, benchmark.model
        self.benchmark = benchmark
        self.device = world.device
        stack.enter_context(process.tuned(self.device, config.model.dtype, benchmark.threads, config.deterministic))
        job = Job(benchmark.plan, world, Tracker(benchmark.output, {}, "disabled", "", False))
        self.texts: dict[str, Condition] = {}
        self.encode = stack.enter_context(job.family.text_encoder(model.pipeline, job.loading))
        self.sampler = stack.enter_context(
            open_sampler(job.loader, model, self.texts, job.student_attention(), traced=True)
        )
        self.decode = stack.enter_context(job.loader.decoder(model.pipeline))
        if benchmark.file.flow_shift is not None:
            self.sampler.own_scheduler = with_shift(self.sampler.own_scheduler, benchmark.file.flow_shift)
        if config.model.compile:
            for transformer in experts.each(self.sampler.pipeline.transformer).values():
                for block in job.family.blocks(transformer):
                    block.compile()
        self.image = benchmark.image() if job.family.image_keys else None
        self.seconds: dict[str, float] = {}
        self.model_calls = 0

    def __call__(self) -> np.ndarray:
        generation = self.benchmark.config.generation
        prompt = self.benchmark.request.prompt
        with self._timed("generation"):
            with self._timed("text_encoder"):
                self.texts[prompt] = self.encode(prompt)
                if self.benchmark.model.guidance > 1:
                    self.texts[generation.negative_prompt] = self.encode(generation.negative_prompt)
            with self._timed("dit"):
                drawn = self.sampler.sample(prompt, self.image, [generation.seed])
            with self._timed("vae_decode"):
                (video,) = self.decode(drawn.latents, "The video")
        self.model_calls = drawn.model_calls
        return video

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        with torch.cuda.nvtx.range(name) if self.device.type == "cuda" else torch.profiler.record_function(name):
            started = process.now(self.device)
            yield
            self.seconds[name] = process.now(self.device) - started


@contextmanager
def profiler_range(device: torch.device, trace: Path, note: Callable[[str], None]) -> Iterator[None]:
    """CUDA's range, which nsys captures; without CUDA, torch's own profiler. It closes whatever happens inside."""
    if device.type == "cuda":
        torch.cuda.profiler.start()
        note("cudaProfilerStart")
        try:
            yield
        finally:
            torch.cuda.profiler.stop()
            note("cudaProfilerStop")
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would report the lack of a GPU as an error.
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], acc_events=True)
    profiler.start()
    note("torch.profiler.start")
    try:
        yield
    finally:
        profiler.stop()
        note("torch.profiler.stop")
        with atomic_path(trace) as partial:
            profiler.export_chrome_trace(str(partial))


def measure(benchmark: Benchmark, world: World) -> list[dict[str, Any]]:
    """Every rank's figures. Each rank makes the whole clip."""
    device = world.device
    events: list[str] = []
    trace = benchmark.output / f"trace-rank{world.rank}.json"
    logs.quieten_libraries()

    def on_all(step: str, work: Callable[[], object]) -> None:
        """Also a barrier: nsys ends its capture when the first rank leaves the range."""

        def named() -> None:
            with explained(step, benchmark.config):
                work()

        world.on_all(named)

    made: list[Generation] = []
    videos: list[np.ndarray] = []
    with ExitStack() as stack:
        on_all("loading", lambda: made.append(Generation(benchmark, world, stack)))
        generate = made[0]
        for _ in range(benchmark.warmup_runs):
            on_all("the warm-up", generate)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        with profiler_range(device, trace, events.append):
            on_all("the profiled generation", lambda: videos.append(generate()))
    video = benchmark.output / "video.mp4"
    world.on_main(lambda: write_video(video, videos[0], benchmark.config.video.fps))
    return world.gather(
        {
            "rank": world.rank,
            "pid": os.getpid(),
            "events": events,
            "seconds": generate.seconds,
            "model_calls": generate.model_calls,
            "peak_memory_mb": round(_peak_memory(device) / 2**20, 1),
            "trace": None if device.type == "cuda" else str(trace),
        }
    )


def _peak_memory(device: torch.device) -> int:
    """On a GPU, its tensors. On a CPU, the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
