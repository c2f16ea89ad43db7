"""The benchmark's summary. It has all of FastVideo's keys, so that one script reads both."""

import os
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

import torch

from workflows.tools.benchmark.measure import COMPONENTS, Benchmark


def summarise(benchmark: Benchmark, ranks: list[dict[str, Any]]) -> dict[str, Any]:
    """Times are those of the slowest rank, and memory is that of the fullest."""
    config = benchmark.config
    slowest = max(ranks, key=lambda rank: rank["seconds"]["generation"])
    seconds = slowest["seconds"]
    cards = range(torch.cuda.device_count() if config.device == "cuda" else 0)

    def events(index: int) -> list[dict[str, Any]]:
        return [{"pid": rank["pid"], "rank": rank["rank"], "event": rank["events"][index]} for rank in ranks]

    return {
        "benchmark_id": benchmark.file.benchmark_id,
        "model_short_name": benchmark.file.model_short_name,
        "model_path": benchmark.model_path,
        "config_path": str(benchmark.file.path) if benchmark.file.path else None,
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "prompt": benchmark.request.prompt,
        "generation_kwargs": asdict(config.video)
        | {
            "num_inference_steps": benchmark.model.steps,
            "guidance_scale": benchmark.model.guidance,
            "seed": config.generation.seed,
            "neg_prompt": config.generation.negative_prompt,
        },
        "ignored_keys": benchmark.file.ignored,
        "device": config.device,
        "dtype": config.model.dtype,
        "device_names": [torch.cuda.get_device_name(card) for card in cards],
        "device_capabilities": [list(torch.cuda.get_device_capability(card)) for card in cards],
        "available_gpus": len(cards),
        "required_gpus": config.distributed.nproc,
        "torch_version": str(torch.__version__),
        "torch_cuda_version": torch.version.cuda,
        "cuda_arch_list": torch.cuda.get_arch_list(),
        "fastvideo_attention_backend": os.environ.get("DISTILLGATE_ATTENTION_BACKEND"),
        "attention": benchmark.plan.attention["sampling"],
        "num_warmup_runs": benchmark.warmup_runs,
        "num_profiled_runs": 1,
        "model_calls": slowest["model_calls"],
        "profiled_generation_time_s": round(seconds["generation"], 3),
        "throughput_fps": round(config.video.num_frames / seconds["generation"], 3),
        "peak_memory_mb": max(rank["peak_memory_mb"] for rank in ranks),
        "component_times_s": {f"{name}_time_s": round(seconds[name], 3) for name in COMPONENTS},
        "worker_start_events": events(0),
        "worker_stop_events": events(1),
        "traces": [rank["trace"] for rank in ranks if rank["trace"]],
    }


def as_text(summary: dict[str, Any]) -> str:
    times = summary["component_times_s"]
    kind = "in tensors" if summary["device"] == "cuda" else "for the process"
    return "\n".join(
        [
            f"text encoders  {times['text_encoder_time_s']:9.3f} s",
            f"transformer    {times['dit_time_s']:9.3f} s   {summary['model_calls']} calls",
            f"decoding       {times['vae_decode_time_s']:9.3f} s",
            f"generation     {summary['profiled_generation_time_s']:9.3f} s   {summary['throughput_fps']:g} frames/s",
            f"peak memory    {summary['peak_memory_mb']:9.1f} MiB {kind}",
            *(f"Trace: {trace}" for trace in summary["traces"]),
        ]
    )
