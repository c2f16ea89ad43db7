"""`teacher/` and `student/` to the table that says whether distillation worked, and `evaluation/*.mp4`."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from oracle.video import write_video
from workflows.core.logs import progress
from workflows.evaluation.features import FeatureModel
from workflows.evaluation.measures import to_pixels
from workflows.evaluation.rows import Scores, conclusion
from workflows.models.protocol import Sampler
from workflows.models.schedulers import few_step_scheduler
from workflows.stages.job import Job
from workflows.stages.references import training_clips

DECODE_TOGETHER_PIXELS = 2**21
# The warped schedule of Kandinsky's own sampler.
WARPED_SHIFT = 5.0


class Request(NamedTuple):
    prompt: str
    seed: int


@dataclass
class Candidate:
    """One way to sample one model, and what it has sampled so far."""

    name: str
    scheduler: Any
    steps: int
    guidance: float
    latents: dict[Request, Tensor] = field(default_factory=dict)
    seconds: list[float] = field(default_factory=list)
    model_calls: int = 0
    scores: Scores | None = None


def run(job: Job) -> dict[str, Any]:
    evaluation = Evaluation(job)
    steps = job.run.student_steps
    with job.family.video_decoder(job.run / "student", job.loading) as evaluation.decode:
        with job.family.sampler(job.run / "teacher", job.loading, job.attend("teacher")) as sampler:
            teacher = evaluation.teacher(sampler)
            baselines = evaluation.few_step_teachers(sampler, steps, teacher.guidance)
        with job.family.sampler(job.run / "student", job.loading, job.attend("sampling")) as sampler:
            student = evaluation.sample(sampler, Candidate("the export's scheduler", sampler.scheduler, steps, 1.0))
        baseline, tried = evaluation.best(baselines, teacher)
        chosen = {"teacher": teacher, "teacher_few_step": baseline, "student": student}
        scores = {name: evaluation.score(candidate) for name, candidate in chosen.items()}

    rows = {}
    for name, candidate in chosen.items():
        write_video(job.run / "evaluation" / f"{name}.mp4", scores[name].kept[0], job.config.video.fps)
        rows[name] = {
            "sampler": candidate.name,
            "guidance": candidate.guidance,
            "model_calls": candidate.model_calls,
            "seconds": fmean(candidate.seconds),
            **scores[name].row(scores["teacher"]),
        }
    rows["teacher"]["tried"], rows["teacher_few_step"]["tried"] = evaluation.guidances_tried, tried
    return {"rows": rows, "distillation": conclusion(rows)}


class Evaluation:
    decode: Callable[[Tensor], Tensor]

    def __init__(self, job: Job) -> None:
        self.job, self.config = job, job.config.evaluation
        prompts = job.plan.evaluation_prompts or [job.plan.prompt, *job.store.captions]
        prompts = list(dict.fromkeys(prompts))[: self.config.max_prompts]
        self.texts = job.texts([*prompts, job.config.generation.negative_prompt])
        self.clips, self.images = training_clips(job, prompts), {prompt: job.image_for(prompt) for prompt in prompts}
        self.requests = [
            Request(prompt, job.config.generation.seed + index)
            for prompt in prompts
            for index in range(self.config.samples_per_clip * max(len(self.clips[prompt]), 1))
        ]
        self.feature_model = FeatureModel(self.config.feature_model) if self.config.feature_model else None
        if self.feature_model:
            self.feature_model.model.to(job.world.device)
        self.guidances_tried: dict[str, float] = {}

    def teacher(self, sampler: Sampler) -> Candidate:
        """At the guidance with the best fidelity on each prompt's first seed; with no clips, at the first listed."""
        candidates = [
            Candidate(f"Euler, guidance {guidance:g}", sampler.scheduler, self.config.teacher_steps, guidance)
            for guidance in dict.fromkeys(self.config.teacher_guidance)
        ]
        best = candidates[0]
        if len(candidates) > 1 and any(self.clips.values()):
            trial = [request for request in self.requests if request.seed == self.job.config.generation.seed]
            best, self.guidances_tried = self.best([self.sample(sampler, each, trial) for each in candidates], best)
        return self.sample(sampler, best)

    def few_step_teachers(self, sampler: Sampler, calls: int, guidance: float) -> list[Candidate]:
        """Guidance takes two calls a step, so within the student's calls a guided teacher gets half the steps."""
        config = self.job.config
        budgets = [(calls, 1.0), *([(calls // 2, guidance)] if guidance > 1 and calls > 1 else [])]
        # With the student's own schedule among them, a lead cannot come from the choice of sigmas.
        shifts = sorted({WARPED_SHIFT, config.stage1.shift, config.method.schedule_shift} - {1.0})
        kinds = {"Euler": (config.stage1.shift, False), "re-noising": (1.0, True)}
        kinds |= {f"re-noising, shift {shift:g}": (shift, True) for shift in shifts}
        return [
            self.sample(
                sampler, Candidate(f"{name}, guidance {weight:g}", few_step_scheduler(steps, *kind), steps, weight)
            )
            for name, kind in kinds.items()
            for steps, weight in budgets
        ]

    def best(self, candidates: list[Candidate], teacher: Candidate) -> tuple[Candidate, dict[str, float]]:
        """By fidelity; without training clips, by nearness to the teacher's latents from the same seeds."""

        def merit(candidate: Candidate) -> float:
            if any(self.clips.values()):
                return fmean(self.score(candidate).fidelities)
            return -fmean(float((x - teacher.latents[key]).square().mean()) for key, x in candidate.latents.items())

        merits = {candidate.name: merit(candidate) for candidate in candidates}
        return max(candidates, key=lambda candidate: merits[candidate.name]), merits

    def sample(self, sampler: Sampler, candidate: Candidate, requests: list[Request] | None = None) -> Candidate:
        missing = [request for request in requests or self.requests if request not in candidate.latents]
        negative, calls = self.texts[self.job.config.generation.negative_prompt], []
        sampler.scheduler = candidate.scheduler
        with (
            sampler.transformer.register_forward_hook(lambda *_: calls.append(1)),
            progress(f"Sampling {candidate.steps} steps, {candidate.name}", len(missing)) as bar,
        ):
            for request in missing:
                calls.clear()
                image, started = self.images[request.prompt], time.perf_counter()
                conditions = {**image, **self.texts[request.prompt]}, {**image, **negative}
                with self.job.seeded_sampling(request.seed):
                    latents = sampler(*conditions, self.job.config.video, candidate.steps, candidate.guidance)
                candidate.latents[request] = latents.float().cpu()  # Waits for the device, so the time is whole.
                candidate.seconds.append(time.perf_counter() - started)
                candidate.model_calls = len(calls)
                bar.update()
        return candidate

    def score(self, candidate: Candidate) -> Scores:
        if candidate.scores and len(candidate.scores.motions) == len(candidate.latents):
            return candidate.scores
        scores = candidate.scores = Scores(self.clips, self.feature_model)
        requests, video = [request for request in self.requests if request in candidate.latents], self.job.config.video
        together = max(DECODE_TOGETHER_PIXELS // (video.num_frames * video.height * video.width), 1)
        for start in range(0, len(requests), together):
            group = requests[start : start + together]
            for request, frames in zip(
                group, self.decode(torch.cat([candidate.latents[r] for r in group])), strict=True
            ):
                scores.add(request.prompt, to_pixels(frames, f"A sample ({candidate.name})"))
        return scores
