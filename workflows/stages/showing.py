"""Decodes the evaluation's samples that people will look at: the first few of each row, and a student's worst."""

import math
from typing import Any

from oracle.sets.broken import FAULTS, INTACT
from oracle.video import write_video
from workflows.evaluation import pictures
from workflows.evaluation.samples import Sample, Video
from workflows.evaluation.scores import correction_ratios
from workflows.sampling.loader import Decoder
from workflows.stages.evaluator import Evaluator, Tested

WORST = 4


def first_tiles(evaluator: Evaluator, name: str, row: Tested) -> list[pictures.Tile]:
    """The first seed of the first few prompts. The very first is also written at its full size."""
    tiles: list[pictures.Tile] = []
    with evaluator.job.loader.decoder(row.pipeline) as decode:
        for label in evaluator.shown_prompts:
            video = _decoded(evaluator, decode, row, label, 0)
            if not tiles:
                write_video(evaluator.folder / f"{name}.mp4", video, evaluator.job.config.video.fps)
            first = row.drawn[label][0]
            tiles.append(pictures.tile(video, bool(first["accuracy"]) if "accuracy" in first else None))
    return tiles


def write_worst(evaluator: Evaluator, name: str, row: Tested, teacher: Tested) -> list[dict[str, Any]]:
    """Returns the prompt, the seed and the fault of each, from the worst."""
    ratios = correction_ratios(row.drawn, teacher.drawn)
    ranked = []
    for label, seeds in row.drawn.items():
        for index, sample in enumerate(seeds):
            rank, why = _how_bad(sample, float(ratios[label][index]) if ratios else 1.0)
            ranked.append((rank, label, index, why))
    ranked.sort(key=lambda each: each[0], reverse=True)

    found = []
    with evaluator.job.loader.decoder(row.pipeline) as decode:
        for number, (_, label, index, why) in enumerate(ranked[:WORST], 1):
            path = evaluator.folder / f"{name}.worst-{number}.mp4"
            video = _decoded(evaluator, decode, row, label, index)
            write_video(
                path, pictures.tile(video, None, 2 * pictures.SIDE).video, evaluator.job.config.video.fps, crf=20
            )
            found.append({"prompt": label, "seed": evaluator.seeds[label][index], "why": why, "video": path.name})
    return found


def _how_bad(sample: Sample, ratio: float) -> tuple[tuple[int, float], str]:
    """A rank that is higher for a worse sample, and the reason for it."""
    distance = abs(math.log(ratio)) if 0 < ratio < math.inf else math.inf
    if sample["fault"] != INTACT:
        return (2, distance), f"broken: {FAULTS[sample['fault']]}"
    if not sample.get("accuracy", 1):
        return (1, distance), "wrong, by the checker"
    return (0, distance), f"correction {ratio:.1f}x" if "correction" in sample else "intact"


def _decoded(evaluator: Evaluator, decode: Decoder, row: Tested, label: str, index: int) -> Video:
    seed = evaluator.seeds[label][index]
    batch = next(batch for batch in evaluator.batches() if batch.label == label and seed in batch.seeds)
    latent = evaluator.latents(row.candidate, batch)[batch.seeds.index(seed)]
    return decode(latent[None], "A sample")[0]
