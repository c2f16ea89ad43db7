"""Warm-up, then one generation inside a profiler's range, on one rank."""

import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oracle.files import atomic_path
from oracle.video import write_video
from workflows import models
from workflows.core import logs
from workflows.core.config.schema import Config
from workflows.datasets import images, sample
from workflows.debug.trace import tracing
from workflows.driver.execute import explained
from workflows.evaluation.samples import to_pixels
from workflows.models import source
from workflows.runtime import attention, process
from workflows.runtime.offloading import Loading
from workflows.runtime.world import World
from workflows.stages.references import starting_at

COMPONENTS = ("text_encoder", "dit", "vae_decode")


@dataclass
class Benchmark:
    """What is to be measured. Ranks get it whole, and decide nothing again."""

    config: Config
    benchmark_id: str = ""
    model_path: str | None = None
    """A pipeline's folder or hub name. None: an untrained mini pipeline, built for the occasion."""
    model_short_name: str = ""
    config_path: str | None = None
    prompt: str = ""
    image: str = ""
    """Without one, a model that needs an image gets a photograph of the embedded sample."""
    steps: int | None = None
    guidance: float | None = None
    flow_shift: float | None = None
    warmup_runs: int = 1
    ignored: list[str] = field(default_factory=list)
    pipeline: str = ""
    output: str = ""
    threads: int = 1


def _image(benchmark: Benchmark) -> np.ndarray:
    video, shot = replace(benchmark.config.video, num_frames=1), sample.SHOTS[0]
    return (
        images.load(benchmark.image, video)
        if benchmark.image
        else sample.film(shot.photograph, shot.start, shot.end, video)[0]
    )


class Generation:
    """Text to pixels. All three parts stay loaded, so that no loading is timed."""

    def __init__(self, benchmark: Benchmark, world: World, stack: ExitStack) -> None:
        config, pipeline, self.benchmark, self.device = (
            benchmark.config,
            Path(benchmark.pipeline),
            benchmark,
            world.device,
        )
        family, loading = models.family(config.model.family), Loading.of(config, self.device, Path(benchmark.output))
        stack.enter_context(process.tuned(self.device, config.model.dtype, benchmark.threads))
        head_dim = family.shapes(source.describe(pipeline, family, benchmark.pipeline), config.video).head_dim
        name = config.attention.sampling or config.attention.backend
        self.backend = attention.resolve(name, False, self.device, loading.dtype, head_dim)
        attend = None if self.backend.name == "TORCH_SDPA" else self.backend.attend
        self.encode = stack.enter_context(family.text_encoder(pipeline, loading))
        self.sampler = stack.enter_context(family.sampler(pipeline, loading, attend))
        self.decode = stack.enter_context(family.video_decoder(pipeline, loading))
        self.tracer = stack.enter_context(tracing(self.sampler.transformer))
        if benchmark.flow_shift is not None:
            scheduler = self.sampler.scheduler
            shift = "flow_shift" if "flow_shift" in scheduler.config else "shift"
            self.sampler.scheduler = scheduler.from_config(scheduler.config, **{shift: benchmark.flow_shift})
        for block in family.blocks(self.sampler.transformer) if config.model.compile else []:
            block.compile()
        self.sampler.transformer.register_forward_pre_hook(self._count)
        self.image = _image(benchmark) if family.image_keys else None
        self.seconds: dict[str, float] = {}
        self.model_calls = 0

    def __call__(self) -> Tensor:
        benchmark, generation = self.benchmark, self.benchmark.config.generation
        steps, guidance = benchmark.steps or 1, benchmark.guidance or 1.0
        self.model_calls = 0
        torch.manual_seed(generation.seed)
        with self._timed("generation"):
            with self._timed("text_encoder"):
                text = starting_at(self.image, self.encode(benchmark.prompt))
                negative = starting_at(self.image, self.encode(generation.negative_prompt)) if guidance > 1 else text
            with self._timed("dit"):
                latents = self.sampler(text, negative, benchmark.config.video, steps, guidance, self.tracer.begin_step)
            with self._timed("vae_decode"):
                return self.decode(latents)[0]

    def _count(self, *_: object) -> None:
        self.model_calls += 1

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
    trace = Path(benchmark.output, f"trace-rank{world.rank}.json")
    logs.quieten_libraries()

    def on_all(step: str, work: Callable[[], object]) -> None:
        """Also a barrier: nsys ends its capture when the first rank leaves the range."""

        def named() -> None:
            with explained(step, benchmark.config):
                work()

        world.on_all(named)

    made: list[Generation] = []
    videos: list[Tensor] = []
    with ExitStack() as stack:
        on_all("loading", lambda: made.append(Generation(benchmark, world, stack)))
        generate = made[0]
        for _ in range(benchmark.warmup_runs):
            on_all("the warm-up", generate)
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        with profiler_range(device, trace, events.append):
            on_all("the profiled generation", lambda: videos.append(generate()))
    video = Path(benchmark.output, "video.mp4")
    world.on_main(lambda: write_video(video, to_pixels(videos[0], "The video"), benchmark.config.video.fps))
    return world.gather(
        {
            "rank": world.rank,
            "pid": os.getpid(),
            "events": events,
            "seconds": generate.seconds,
            "model_calls": generate.model_calls,
            "peak_memory_mb": round(_peak_memory(device) / 2**20, 1),
            "attention": generate.backend.to_dict(),
            "trace": None if device.type == "cuda" else str(trace),
        }
    )


def _peak_memory(device: torch.device) -> int:
    """On a GPU, its tensors. On a CPU, the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
