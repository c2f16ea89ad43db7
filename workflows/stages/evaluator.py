"""Samples models on the evaluation's prompts, and measures each sample. No batch is ever sampled twice."""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oracle.sets.broken import NOT_FINITE
from workflows.core import records
from workflows.core.chain import OVERLAY
from workflows.core.config.compose import settings_of
from workflows.core.errors import Refusal, RunError
from workflows.core.logs import counted, progress
from workflows.datasets.shards import content_key
from workflows.evaluation import good, pictures, samples
from workflows.evaluation.rows import row
from workflows.evaluation.samples import Sample, Samples
from workflows.evaluation.scores import merit, score
from workflows.evaluation.workload import TRIAL_PROMPTS, trial_seeds
from workflows.methods.flow import Schedule
from workflows.models.protocol import Condition
from workflows.models.schedulers import few_step_scheduler, multistep_scheduler
from workflows.sampling.loader import Decoder
from workflows.sampling.model import ResolvedModel
from workflows.sampling.sampler import Sampler, Solver, encode_prompts, open_sampler
from workflows.stages import prompts
from workflows.stages.job import Job
from workflows.stages.references import images_of, training_clips

log = logging.getLogger(__name__)

# Seeds are sampled in batches of this many tokens. One clip of the real size is already past it.
TOKENS_TOGETHER = 4096
# A stored sample is used again only if these are as they were.
MEASURED_BY = (
    "device",
    "video",
    "model",
    "attention",
    "generation.negative_prompt",
    "evaluation.feature_model",
    "evaluation.prompt_model",
    "evaluation.checker",
)


@dataclass(frozen=True)
class Candidate:
    """One way to sample one model."""

    name: str
    model: str
    """Its digest."""
    steps: int
    guidance: float
    schedule: Schedule | None = None
    """In place of the model's own."""
    is_multistep: bool = False

    def scheduler(self) -> Any:
        if self.schedule is None:
            return None
        return multistep_scheduler(self.schedule.shift) if self.is_multistep else few_step_scheduler(*self.schedule)


@dataclass
class Tested:
    """A row of the table: what one candidate drew."""

    candidate: Candidate
    drawn: Samples
    pipeline: Path
    """Whose VAE decodes its latents."""
    tried: dict[str, float] | None = None
    """The merit of each candidate that it was chosen from."""
    is_trial: bool = False


class Batch(NamedTuple):
    label: str
    """Its prompt, as `prompts.labelled` names it."""
    seeds: range

    def __str__(self) -> str:
        return prompts.sample_in_words(self.label, self.seeds)


class Evaluator:
    # Those of the model in use.
    sampler: Sampler
    decode: Decoder
    digest: str

    def __init__(self, job: Job, folder: Path) -> None:
        self.job = job
        self.config = job.config.evaluation
        self.folder = folder
        self.used: set[Path] = set()

        requests = job.plan.evaluation_requests
        self.images = images_of(job, requests)
        if job.family.image_keys:
            requests = [request for request in requests if request in self.images]
            if skipped := len(job.plan.evaluation_requests) - len(requests):
                log.warning(
                    "Leaving out %s whose clips were skipped, and so give no image.", counted(skipped, "prompt")
                )
        if not requests:
            raise Refusal("No prompt of the evaluation has an image. Give evaluation.prompt_file a column, image.")
        self.requests = prompts.labelled(requests)

        # A prompt with an image of the user's has no training clip for its answer.
        clips = training_clips(job, [request.prompt for request in requests if not request.image])
        self.clips = {label: {} if each.image else clips[each.prompt] for label, each in self.requests.items()}
        self.measure = job.measurer(job.world.device)

        # No two prompts share a seed: their samples would err alike, and the intervals would be too narrow.
        self.seeds: dict[str, range] = {}
        first = job.config.generation.seed
        for label in self.requests:
            count = self.config.samples_per_clip * max(len(self.clips[label]), 1)
            self.seeds[label] = range(first, first + count)
            first += count

    @property
    def shown_prompts(self) -> list[str]:
        return list(self.requests)[: pictures.SHOWN]

    @contextmanager
    def using(self, model: ResolvedModel, role: str) -> Iterator[None]:
        """Load a model, with the attention of `role`. Each `test` method needs one."""
        job = self.job
        self.digest = job.world.on_main(model.digest)
        texts = self.texts(model)
        with (
            job.loader.decoder(model.pipeline) as self.decode,
            open_sampler(job.loader, model, texts, job.attend(role)) as self.sampler,
        ):
            yield
        del self.sampler, self.decode  # Or two models would be held while the next one loads.

    def texts(self, model: ResolvedModel) -> Mapping[str, Condition]:
        """Rank 0 encodes and stores them, and the others then find them."""
        encode = partial(encode_prompts, self.job.loader, model, [each.prompt for each in self.requests.values()])
        self.job.world.on_main(lambda: len(encode()))
        return encode()

    def test(self, candidate: Candidate, tried: dict[str, float] | None = None, trial: bool = False) -> Tested:
        return Tested(candidate, self.sample(candidate, trial), self.sampler.model.pipeline, tried, trial)

    def test_teacher(self) -> Tested:
        """At the first guidance listed, unless there is a right answer by which another does better."""
        solver = re.sub("FlowMatch|Discrete|Multistep|Scheduler", "", type(self.sampler.own_scheduler).__name__)
        candidates = [
            Candidate(f"{solver}, guidance {guidance:g}", self.digest, self.config.teacher_steps, guidance)
            for guidance in dict.fromkeys(self.config.teacher_guidance)
        ]
        first = self.sample(candidates[0], trial=True)
        scores = score(first, first)
        if len(candidates) == 1 or not (self.config.checker or scores.memorises):
            return self.test(candidates[0], {})
        merits = {each.name: merit(score(self.sample(each, trial=True), first), scores) for each in candidates}
        return self.test(max(candidates, key=lambda each: merits[each.name]), merits)

    def test_student(self, earlier: Iterable[Tested] = ()) -> Tested:
        """A student whose first batch is that of an `earlier` one, bit for bit, is that one under another name."""
        model = self.sampler.model
        candidate = Candidate("the export's scheduler", self.digest, model.steps, model.guidance)
        # One for each rank, as the others would only wait.
        first, *more = self.batches()[: self.job.world.size]
        for other in earlier:
            ours = self._shared_out(candidate, [first, *more])[first][0]
            if samples.are_equal(ours, other.drawn[first.label][0]):
                return self.test(other.candidate)
        return self.test(candidate)

    def row(self, ours: Tested, teacher: Tested) -> dict[str, Any]:
        every = [sample for seeds in ours.drawn.values() for sample in seeds]
        found = {
            "sampler": ours.candidate.name,
            "guidance": ours.candidate.guidance,
            "model_calls": int(every[0]["model_calls"]),
            "seconds": float(np.mean([sample["seconds"] for sample in every])),
            **row(ours.drawn, teacher.drawn, self.clips),
        }
        if ours.tried is not None:
            found["tried"] = ours.tried
        return found

    def conclusion(
        self, teacher: Tested, baseline: Tested, student: Tested, subject: str = "student"
    ) -> dict[str, Any]:
        return good.conclusion(
            teacher=score(teacher.drawn, teacher.drawn),
            baseline=score(baseline.drawn, teacher.drawn),
            student=score(student.drawn, teacher.drawn),
            unproved=good.why_unproved(self.job.plan.unseen_prompts, self.config.samples_per_clip),
            subject=subject,
        )

    def sample(self, candidate: Candidate, trial: bool = False) -> Samples:
        """With `trial`, only the first few seeds of the first few prompts."""
        batches = self.batches(trial)
        by_batch = self._shared_out(candidate, batches)
        found: dict[str, list[Sample]] = {batch.label: [] for batch in batches}
        for batch in batches:
            found[batch.label] += by_batch[batch]
        return found

    def _shared_out(self, candidate: Candidate, batches: Sequence[Batch]) -> dict[Batch, list[Sample]]:
        world = self.job.world
        paths = {batch: self.path(candidate, batch) for batch in batches}
        self.used.update(paths.values())
        missing = world.on_main(lambda: [batch for batch in batches if not paths[batch].exists()])
        missing.sort(key=lambda batch: -len(batch.seeds))  # The ranks wait for each other, so like goes with like.
        what = f"{self.sampler.model.name} in {counted(candidate.steps, 'step')} ({candidate.name})"
        share = partial(
            world.share, work=partial(self._recall_or_draw, candidate), describe=lambda x: f"{x}, by {what}"
        )

        found = dict(share([batch for batch in batches if batch not in missing]))
        total = sum(len(batch.seeds) for batch in batches)
        with progress(f"Sampling {what}", total, sum(len(batch.seeds) for batch in found), world.is_main) as bar:
            for batch, drawn in share(missing):
                found[batch] = drawn
                bar.update(len(batch.seeds))
        return found

    def drop_unused(self) -> None:
        for path in set(self.folder.glob("samples/*.safetensors")) - self.used:
            records.remove(path)

    def batches(self, trial: bool = False) -> list[Batch]:
        size = max(TOKENS_TOGETHER // self.job.plan.shapes.tokens, 1)
        batches = []
        for label in list(self.seeds)[: TRIAL_PROMPTS if trial else None]:
            seeds = self.seeds[label]
            tried = trial_seeds(len(seeds))
            parts = [seeds[:tried]] if trial else [seeds[:tried], seeds[tried:]]
            for part in parts:
                batches += [Batch(label, part[start : start + size]) for start in range(0, len(part), size)]
        return batches

    def latents(self, candidate: Candidate, batch: Batch) -> Tensor:
        """Of a batch that was tested. They stay on disk, as one of the real size takes 12 MB."""
        path = self.path(candidate, batch)
        found = samples.recall(path)
        if not found:
            raise RunError(f"{path} was changed while the evaluation ran. Run it again.")
        return torch.from_numpy(np.stack([sample["latent"] for sample in found]))

    def path(self, candidate: Candidate, batch: Batch) -> Path:
        """Named by all that its samples depend on."""
        # The files of an overlay count through the model's digest, and only training stores a base in 8 bits.
        settings = settings_of(self.job.config, *MEASURED_BY)
        for key in (*OVERLAY, "model.base_dtype"):
            del settings[key]
        # Earlier releases named them by how the student is trained too, which a teacher's samples know nothing of.
        earlier = self._path(candidate, batch, settings)
        if earlier.exists():
            return earlier
        return self._path(candidate, batch, settings | {"model.lora_rank": 0, "model.lora_layers": "blocks"})

    def _path(self, candidate: Candidate, batch: Batch, settings: Mapping[str, Any]) -> Path:
        way = [samples.VERSION, candidate.model, candidate.name, candidate.steps, settings, self.job.plan.dataset]
        if candidate.schedule and not candidate.schedule.renoise:  # The others have their shift in their name.
            way.append(candidate.schedule.shift)
        parts = [content_key(*way), batch.label, list(batch.seeds)]
        if self.images:
            parts.append(hashlib.sha256(self.images[self.requests[batch.label]].tobytes()).hexdigest())
        return self.folder / "samples" / f"{content_key(*parts)}.safetensors"

    def _recall_or_draw(self, candidate: Candidate, batch: Batch) -> list[Sample]:
        path = self.path(candidate, batch)
        found = samples.recall(path)
        # Earlier releases took fewer measures, and kept only the latent of each prompt's first seed.
        if not found or any("latent" not in sample for sample in found):
            found = self._draw(candidate, batch)
            samples.store(path, found)
        elif "fault" not in found[0]:
            again = self._measured(self.latents(candidate, batch), candidate, batch)
            found = [old | new for old, new in zip(found, again, strict=True)]
        return [{name: value for name, value in sample.items() if name != "latent"} for sample in found]

    def _draw(self, candidate: Candidate, batch: Batch) -> list[Sample]:
        request = self.requests[batch.label]
        solver = Solver(candidate.steps, candidate.guidance, candidate.scheduler())
        drawn = self.sampler.sample(request.prompt, self.images.get(request), batch.seeds, solver)

        # A NaN is a fault of that one sample. In the teacher's own row it leaves nothing to judge by, and stops all.
        is_finite = drawn.latents.flatten(1).isfinite().all(1)
        if candidate.schedule or not self.sampler.model.is_teacher:
            drawn.latents[~is_finite] = 0
        found = self._measured(drawn.latents, candidate, batch)
        for sample, latent, finite in zip(found, drawn.latents, is_finite, strict=True):
            sample["latent"] = latent.contiguous().numpy()
            sample["seconds"] = np.array(drawn.seconds / len(batch.seeds))
            sample["model_calls"] = np.array(drawn.model_calls)
            if not finite:
                sample["fault"] = np.array(NOT_FINITE)
        return found

    def _measured(self, latents: Tensor, candidate: Candidate, batch: Batch) -> list[Sample]:
        request = self.requests[batch.label]
        clips = list(self.clips[batch.label].values())
        videos = self.decode(latents, f"A sample of {self.sampler.model.name} ({candidate.name})")
        return [self.measure(video, request.prompt, self.images.get(request), clips) for video in videos]
