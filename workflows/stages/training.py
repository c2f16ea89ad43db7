"""What the two training stages share: the roles, the data, validation and the loop."""

import logging
from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from oracle.video import write_video
from workflows import records
from workflows.config.schema import StageConfig
from workflows.debug import precision
from workflows.errors import Refusal
from workflows.evaluation import measures
from workflows.methods.draws import Draws
from workflows.methods.method import Batch, Method
from workflows.runtime import sharding
from workflows.stages import settings
from workflows.stages.job import Job
from workflows.stages.references import training_clips
from workflows.training.batches import Batches
from workflows.training.loop import Loop
from workflows.training.roles import Cast
from workflows.training.trainee import Trainee

log = logging.getLogger(__name__)


def check_data(job: Job) -> None:
    store = job.store
    if store.encoder_keys and store.encoder_keys != (job.video_key, job.text_key):
        raise Refusal(f"{store.folder} was encoded by another VAE or text encoder. Run workflows.preprocess again.")


class Training:
    def __init__(self, job: Job, name: str, stage: StageConfig, start: str) -> None:
        """`name` is the stage's folder, and `start` the pipeline that its roles start from."""
        self.job, self.stage, self.folder, self.start = job, stage, job.run / name, job.run / start
        self.probe: precision.Probe | None = None
        self.latent_scale = job.family.latent_scale(self.start)
        config, world = job.config, job.world
        if len(job.store) < stage.global_batch and world.is_main:
            log.warning("%d clip(s) for a batch of %d: clips repeat within it.", len(job.store), stage.global_batch)
        world.on_main(
            lambda: settings.begin(config, self.folder, job.plan.dataset, records.digest(self.start / "transformer"))
        )
        texts = world.on_main(lambda: job.embed(["", config.generation.negative_prompt, job.prompt]))
        self.no_caption, self.negative, self.prompt = (
            texts[text].to(world.device) for text in ("", config.generation.negative_prompt, job.prompt)
        )
        load, mesh = (
            partial(job.family.load_transformer, self.start),
            sharding.mesh_of(world, config.distributed.shard_size),
        )
        self.cast = Cast(job.family, load, config.model, config.video, config.seed, world.device, mesh)

    def attach_probe(self, transformer: nn.Module) -> None:
        if plan := precision.load(self.job.config.debug.config, self.job.config.debug.recipe):
            self.probe = plan.attach(transformer, self.job.run / "debug" / f"{self.folder.name}.jsonl", self.job.world)

    def run(self, method: Method, trainees: dict[str, Trainee], sample: Callable[[Batch], Tensor]) -> dict[str, int]:
        job, config = self.job, self.job.config
        return Loop(
            folder=self.folder,
            steps=self.stage.steps,
            method=method,
            trainees=trainees,
            batches=Batches(job.store, self.latent_scale, self.stage, config.seed, self.folder.name, job.world),
            checkpoint=config.checkpoint,
            tracker=job.tracker,
            world=job.world,
            validate=partial(self._validate, sample),
            probe=self.probe,
        ).run()

    def _validate(self, sample: Callable[[Batch], Tensor], step: int) -> dict[str, float]:
        job, every = self.job, self.job.config.validation.every
        if not every or (step % every and step != self.stage.steps):
            return {}
        blank = torch.zeros(1, *job.shapes.latent, device=job.world.device)
        draws = Draws(job.config.generation.seed, "validation", 0, (0,))
        with torch.no_grad():  # On every rank: a sharded model is called by all of them or by none.
            latents = sample(Batch(["validation"], blank, [self.prompt], draws))
        return job.world.on_main(lambda: self._score(latents, step))

    def _score(self, latents: Tensor, step: int) -> dict[str, float]:
        job = self.job
        with job.family.video_decoder(self.start, job.loading) as decode:
            video = measures.to_pixels(decode(latents)[0], f"The validation sample at step {step}")
        path = self.folder / "validation" / f"step-{step}.mp4"
        write_video(path, video, job.config.video.fps)
        job.tracker.video(self.folder.name, step, "validation/video", path)
        scores = {"motion": measures.motion(video), "saturation": measures.saturation(video)}
        if self._clips:
            scores["fidelity"] = measures.nearest(video, self._clips)[1]
        return {f"validation/{name}": value for name, value in scores.items()}

    @cached_property
    def _clips(self) -> dict[str, measures.Video]:
        return training_clips(self.job, [self.job.prompt])[self.job.prompt]
