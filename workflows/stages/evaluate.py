"""`teacher/` and `student/` to the table that says whether the student is good, and `evaluation/*.mp4`."""

import hashlib
import logging
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oracle.video import write_video
from workflows.core import records
from workflows.core.config.compose import settings_of
from workflows.core.errors import Refusal
from workflows.core.logs import progress
from workflows.datasets.shards import content_key
from workflows.evaluation import good, pictures, samples
from workflows.evaluation.rows import row
from workflows.evaluation.samples import Sample, Samples, to_pixels
from workflows.evaluation.scores import Scores, merit, score
from workflows.evaluation.workload import FINALISTS, few_step_samplers, trial_seeds
from workflows.models.protocol import Sampler
from workflows.models.schedulers import few_step_scheduler
from workflows.sampling import model as subjects
from workflows.sampling.model import ResolvedModel
from workflows.stages import prompts
from workflows.stages.job import Job
from workflows.stages.references import images_of, starting_at, training_clips

log = logging.getLogger(__name__)

# One clip of the real size is already past both.
TOKENS_TOGETHER, PIXELS_TOGETHER = 4096, 2**21
_MEASURED_BY = (
    *("device", "video", "model", "attention", "generation.negative_prompt"),
    *("evaluation.feature_model", "evaluation.prompt_model", "evaluation.checker"),
)


@dataclass(frozen=True)
class Candidate:
    """One way to sample one model."""

    name: str
    model: str
    """Its digest."""
    steps: int
    guidance: float
    scheduler: Any = None
    """None for the pipeline's own."""


@dataclass
class Tested:
    """A row of the table: what one candidate drew."""

    candidate: Candidate
    drawn: Samples
    tiles: list[pictures.Tile]
    tried: dict[str, float] | None = None


def run(job: Job) -> dict[str, Any]:
    folder, steps = job.run / "evaluation", job.run.student_steps
    evaluation = Evaluation(job, folder)
    with evaluation.using(
        ResolvedModel("teacher", job.run / "teacher", job.config.evaluation.teacher_steps), "teacher"
    ):
        teacher = evaluation.test("teacher", *evaluation.choose_teacher())
        baseline = evaluation.test("teacher_few_step", *evaluation.choose_baseline(teacher.candidate, steps))
    student = evaluation.test_student("student", ResolvedModel("student", job.run / "student", steps))
    tested = {"teacher": teacher, "teacher_few_step": baseline, "student": student}
    rows = {name: evaluation.row(each, teacher) for name, each in tested.items()}
    strips = {name: each.tiles for name, each in tested.items()}
    pictures.write(folder, strips, rows, list(evaluation.seeds)[: pictures.SHOWN], job.config.video.fps)
    evaluation.drop_unused()
    return {"rows": rows, "distillation": evaluation.conclusion(teacher, baseline, student)}


class Evaluation:
    """Samples in batches, and stores what it measured of each, so that no batch is sampled twice."""

    decode: Callable[[Tensor], Tensor]

    def __init__(self, job: Job, folder: Path) -> None:
        self.job, self.config, self.folder = job, job.config.evaluation, folder / "samples"
        requests, first = job.plan.evaluation_requests, job.config.generation.seed
        self.images = images_of(job, requests)
        if skipped := [request for request in requests if job.family.image_keys and request not in self.images]:
            log.warning("%d prompt(s) are left out, as their clips were skipped and so give no image.", len(skipped))
        self.requests = prompts.labelled(request for request in requests if request not in skipped)
        if not self.requests:
            raise Refusal("No prompt of the evaluation has an image. Give evaluation.prompt_file a column, image.")
        self.measure = job.measurer(job.world.device, training_clips(job, [x.prompt for x in requests if not x.image]))
        # No two prompts share a seed: their samples would err alike, and the intervals would be too narrow.
        self.seeds: dict[str, range] = {}
        for prompt in self.requests:
            count = self.config.samples_per_clip * max(len(self.measure.clips.get(prompt, ())), 1)
            self.seeds[prompt], first = range(first, first + count), first + count
        self.used: set[Path] = set()

    @contextmanager
    def using(self, subject: ResolvedModel, role: str) -> Iterator[None]:
        """With its own text encoders and VAE: another tool's student may have others than its teacher."""
        job, self.model = self.job, subject.digest()
        self.texts = job.texts(
            [*(x.prompt for x in self.requests.values()), job.config.generation.negative_prompt], subject.pipeline
        )
        with (
            job.family.video_decoder(subject.pipeline, job.loading) as self.decode,
            subjects.sampler(job, subject, job.attend(role)) as sampler,
        ):
            self.sampler: Sampler = sampler
            self.own_scheduler = sampler.scheduler
            yield

    def test(self, name: str, candidate: Candidate, tried: dict[str, float] | None = None) -> Tested:
        drawn = self.sample(candidate)
        return Tested(candidate, drawn, self.show(drawn, self.folder.parent / f"{name}.mp4"), tried)

    def test_student(self, name: str, student: ResolvedModel) -> Tested:
        with self.using(student, "sampling"):
            return self.test(name, Candidate("the export's scheduler", self.model, student.steps, student.guidance))

    def row(self, ours: Tested, teacher: Tested) -> dict[str, Any]:
        every = [sample for seeds in ours.drawn.values() for sample in seeds]
        scored = ((each.drawn, score(each.drawn, teacher.drawn)) for each in (ours, teacher))
        return {
            "sampler": ours.candidate.name,
            "guidance": ours.candidate.guidance,
            "model_calls": int(every[0]["model_calls"]),
            "seconds": float(np.mean([sample["seconds"] for sample in every])),
            **row(next(scored), next(scored), self.measure.clips),
            **({} if ours.tried is None else {"tried": ours.tried}),
        }

    def conclusion(self, teacher: Tested, baseline: Tested, student: Tested) -> dict[str, Any]:
        unproved = good.why_unproved(self.job.plan.unseen_prompts, self.config.samples_per_clip)
        theirs, few_step, ours = (score(each.drawn, teacher.drawn) for each in (teacher, baseline, student))
        return good.conclusion(theirs, few_step, ours, unproved)

    def choose_teacher(self) -> tuple[Candidate, dict[str, float]]:
        """At the first guidance listed, unless there is a right answer by which another does better."""
        solver = re.sub("FlowMatch|Discrete|Multistep|Scheduler", "", type(self.own_scheduler).__name__)
        candidates = [
            Candidate(f"{solver}, guidance {guidance:g}", self.model, self.config.teacher_steps, guidance)
            for guidance in dict.fromkeys(self.config.teacher_guidance)
        ]
        first = self.sample(candidates[0], trial=True)
        scores = score(first, first)
        if len(candidates) == 1 or not (self.config.checker or scores.memorises):
            return candidates[0], {}
        merits = {each.name: self._merit(each, first, scores, trial=True) for each in candidates}
        return max(candidates, key=lambda each: merits[each.name]), merits

    def choose_baseline(self, teacher: Candidate, calls: int) -> tuple[Candidate, dict[str, float]]:
        """The best way to sample the teacher in the student's calls. All ways try the first seeds, and the best all."""
        theirs = self.sample(teacher)
        scores = score(theirs, theirs)
        candidates = [
            Candidate(name, self.model, steps, guidance, few_step_scheduler(steps, shift, renoise))
            for name, steps, guidance, shift, renoise in few_step_samplers(self.job.config, calls, teacher.guidance)
        ]
        merits = {each.name: self._merit(each, theirs, scores, trial=True) for each in candidates}
        finalists = sorted(candidates, key=lambda each: -merits[each.name])[:FINALISTS]
        merits |= {each.name: self._merit(each, theirs, scores) for each in finalists}
        return max(finalists, key=lambda each: merits[each.name]), merits

    def _merit(self, candidate: Candidate, teacher: Samples, scores: Scores, trial: bool = False) -> float:
        return merit(score(self.sample(candidate, trial), teacher), scores)

    def sample(self, candidate: Candidate, trial: bool = False) -> Samples:
        job, together = self.job, max(TOKENS_TOGETHER // math.prod(self.job.plan.shapes.token_grid), 1)
        batches = []
        for prompt, seeds in self.seeds.items():
            tried = trial_seeds(len(seeds))
            for part in [seeds[:tried]] if trial else [seeds[:tried], seeds[tried:]]:
                batches += [(prompt, part[start : start + together]) for start in range(0, len(part), together)]
        way = candidate.model, candidate.name, candidate.steps
        key = content_key(samples.VERSION, *way, settings_of(job.config, *_MEASURED_BY), job.plan.dataset)
        starts = {
            name: [hashlib.sha256(self.images[x].tobytes()).hexdigest()]
            for name, x in self.requests.items()
            if self.images
        }
        names = (content_key(key, prompt, list(seeds), *starts.get(prompt, ())) for prompt, seeds in batches)
        paths = [self.folder / f"{name}.safetensors" for name in names]
        self.used.update(paths)
        stored = [samples.recall(path) for path in paths]
        found: dict[str, list[Sample]] = {prompt: [] for prompt in self.seeds}
        label, done = f"Sampling {candidate.steps} steps, {candidate.name}", sum(map(bool, stored))
        with progress(label, len(batches), done) as bar:
            for (prompt, seeds), path, batch in zip(batches, paths, stored, strict=True):
                if not batch:
                    samples.store(path, batch := self._draw(candidate, prompt, seeds))
                    bar.update()
                found[prompt] += batch
        return found

    def _draw(self, candidate: Candidate, prompt: str, seeds: range) -> list[Sample]:
        job, sampler, video, calls = self.job, self.sampler, self.job.config.video, []
        sampler.scheduler, request = candidate.scheduler or self.own_scheduler, self.requests[prompt]
        image = self.images.get(request)
        conditions = (
            starting_at(image, self.texts[x]) for x in (request.prompt, job.config.generation.negative_prompt)
        )
        with sampler.transformer.register_forward_hook(lambda *_: calls.append(1)):
            started = time.perf_counter()
            latents = sampler(
                next(conditions), next(conditions), video, candidate.steps, candidate.guidance, seeds=seeds
            )
            latents = latents.float().cpu()  # Waits for the device, so the time is whole.
        cost = {"seconds": np.array((time.perf_counter() - started) / len(seeds)), "model_calls": np.array(len(calls))}
        groups = latents.split(max(PIXELS_TOGETHER // (video.num_frames * video.height * video.width), 1))
        videos = (to_pixels(frames, f"A sample ({candidate.name})") for x in groups for frames in self.decode(x))
        batch = [self.measure(each, request.prompt, image) | cost for each in videos]
        if seeds[0] == self.seeds[prompt][0]:
            batch[0]["latent"] = latents[0].contiguous().numpy()
        return batch

    def show(self, drawn: Samples, path: Path) -> list[pictures.Tile]:
        """The first seed of the first few prompts. The very first is also written to `path`, at its full size."""
        tiles: list[pictures.Tile] = []
        for first, *_ in list(drawn.values())[: pictures.SHOWN]:
            video = to_pixels(self.decode(torch.from_numpy(first["latent"])[None])[0], "A sample")
            if not tiles:
                write_video(path, video, self.job.config.video.fps)
            tiles.append(pictures.tile(video, bool(first["accuracy"]) if "accuracy" in first else None))
        return tiles

    def drop_unused(self) -> None:
        for path in set(self.folder.glob("*.safetensors")) - self.used:
            records.remove(path)
