"""Grades toy students with the checker off, and holds the answers to what the checker knows. Exits 1 on a miss.

python -m tests.benchmarks.grading FOLDER [--seeds 1]

It trains what FOLDER lacks, which takes about 40 minutes for each family and seed, and continues where it was stopped.
The rule was fixed on seed 0.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import distillgate
import numpy as np
import torch

from oracle.files import write_text
from tests.benchmarks import toy_students
from workflows.core import logs
from workflows.core.config.compose import compose
from workflows.core.sampling_record import of_pipeline
from workflows.evaluation import good
from workflows.evaluation.samples import Measurer
from workflows.evaluation.scores import entropy, score
from workflows.methods.correction import correction
from workflows.models import weights
from workflows.models.schedulers import few_step_scheduler
from workflows.runtime import attention
from workflows.sampling.loader import Loader
from workflows.sampling.model import ResolvedModel
from workflows.sampling.sampler import Solver, open_sampler
from workflows.toy import checker, dots

RECIPES = ("kandinsky5", "wan")
PROMPTS = [scene.caption for scene in dots.HELD_OUT]
GRADED_SEEDS, TRUE_SEEDS = 4, 20
WORDS = {True: "yes", False: "NO", None: "not shown"}
CPU = torch.device("cpu")


class Bench:
    """Samples the models of one teacher, on seeds that the grading does not use."""

    def __init__(self, home, recipe):
        logs.quieten_libraries()
        self.home, self.teacher = home, home / "run/teacher"
        self.config = compose([f"+recipe={recipe}", "scale=toy"]).config
        self.loader = Loader(self.config, CPU, home / "scratch")
        self.texts = self.loader.texts([*PROMPTS, ""], self.teacher)
        self.attend = attention.resolve("TORCH_SDPA", False, CPU, torch.float32, 32).attend

    def draw(self, pipeline, solver, seeds=TRUE_SEEDS):
        """By prompt, the latents and their videos."""
        model = ResolvedModel(pipeline.name, pipeline, solver.steps)
        found = {}
        with (
            open_sampler(self.loader, model, self.texts, self.attend) as sampler,
            self.loader.decoder(pipeline) as decode,
        ):
            for number, prompt in enumerate(PROMPTS, 1):
                latents = sampler.sample(prompt, None, range(1000 * number, 1000 * number + seeds), solver).latents
                found[prompt] = latents, decode(latents, pipeline.name)
        return found

    def measure(self, drawn):
        transformer = weights.empty(self.loader.family, self.teacher, torch.float32)
        weights.SafetensorsWeights(self.teacher).fill(transformer, CPU)
        teacher = self.loader.family.denoiser(transformer, self.attend, torch.float32)
        generator = torch.Generator().manual_seed(0)
        found = {}
        for prompt, (latents, videos) in drawn.items():
            noise = torch.randn(latents.shape, generator=generator)
            corrections = correction(teacher, latents, noise, [self.texts[prompt]] * len(latents))
            found[prompt] = [Measurer()(video, prompt) | each for video, each in zip(videos, corrections, strict=True)]
        return found

    def of_teacher(self):
        """Its truth, and the answer for each group of its seeds when that stands for a student of the next group."""
        evaluation, method = self.config.evaluation, self.config.method
        drawn = self.draw(self.teacher, Solver(evaluation.teacher_steps, evaluation.teacher_guidance[0]))
        scheduler = few_step_scheduler(method.student_steps, method.schedule_shift)
        baseline = self.measure(self.draw(self.teacher, Solver(method.student_steps, 1.0, scheduler), GRADED_SEEDS))
        every = self.measure(drawn)
        starts = range(0, TRUE_SEEDS, GRADED_SEEDS)
        groups = [{prompt: seeds[start : start + GRADED_SEEDS] for prompt, seeds in every.items()} for start in starts]
        answers = []
        for theirs, ours in zip(groups, [*groups[1:], groups[0]], strict=True):
            answers.append(good.conclusion(*(score(row, theirs) for row in (theirs, baseline, ours)), None)["good"])
        return truth(drawn) | {"against_itself": answers}

    def of_student(self, pipeline):
        return truth(self.draw(pipeline, Solver(of_pipeline(pipeline).steps, 1.0)))

    def remembered(self, name, work, *arguments):
        path = self.home / "truth" / f"{name}.json"
        if not path.exists():
            write_text(path, json.dumps(work(*arguments)))
        return json.loads(path.read_text())


def truth(drawn):
    readings = [[checker.check(video, prompt) for video in videos] for prompt, (_, videos) in drawn.items()]
    return {
        "right": float(np.mean([each.fault is None for seeds in readings for each in seeds])),
        "entropy": float(np.mean([entropy([each.sites for each in seeds]) for seeds in readings])),
    }


def grade(home, recipe, tally):
    students = sorted((home / "students").glob("[!.]*"))
    bench = Bench(home, recipe)
    teacher = bench.remembered("teacher", bench.of_teacher)
    tally.update(("teacher", answer) for answer in teacher["against_itself"])
    keys = {
        "scale": "toy",
        "root": str(home / "graded"),
        "evaluation.teacher": str(bench.teacher),
        "evaluation.checker": False,
        "evaluation.samples_per_clip": GRADED_SEEDS,
    }
    graded = distillgate.evaluate(students, keys, recipe=recipe).summary["students"]
    for student in students:
        known, found = bench.remembered(student.name, bench.of_student, student), graded[str(student)]
        behind, variety = teacher["right"] - known["right"], known["entropy"] / teacher["entropy"]
        if behind >= 0.25 or variety < 0.7:
            kind = "bad"
        else:
            kind = "good" if round(behind, 6) <= 0.05 else "between"
        tally[kind, found["good"]] += 1
        closed = "" if found["gap_closed"] is None else f"{found['gap_closed']:.0%}"
        cells = home.name, student.name, f"{behind:.2f}", f"{variety:.2f}", kind, closed, WORDS[found["good"]]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    arguments = parser.parse_args()
    tally = Counter()
    print("| teacher | student | behind | entropy | truth | gap closed | answer |\n|---|---|---|---|---|---|---|")
    for recipe in arguments.recipes:
        for seed in arguments.seeds:
            grade(toy_students.train(arguments.folder, recipe, seed), recipe, tally)
    print("\n| truth | yes | not shown | NO |\n|---|---|---|---|")
    for kind in ("good", "between", "bad", "teacher"):
        print(f"| {kind} | {tally[kind, True]} | {tally[kind, None]} | {tally[kind, False]} |")
    missed = tally["good", None] + tally["good", False]
    return int(tally["bad", True] > 0 or tally["teacher", False] > 0 or missed > 0.1 * (missed + tally["good", True]))


if __name__ == "__main__":
    sys.exit(main())
