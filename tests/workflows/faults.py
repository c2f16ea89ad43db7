"""Ways to break the real pipeline, each a bug that a distillation run has had or could have."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from unittest import mock

from diffusers import AutoencoderKLHunyuanVideo
from safetensors.torch import load_file, save_file

from workflows.datasets.sample import SHOTS
from workflows.datasets.store import Store
from workflows.methods import dmd2
from workflows.models import weights
from workflows.sampling import checkpoint_weights, loader
from workflows.stages import export, generate
from workflows.training.roles import Roles

STAGES = {"pretrain": "stage1", "distill": "stage2", "export": "student", "generate": "generated"}


@dataclass(frozen=True)
class Fault:
    stage: str
    owner: object
    name: str
    broken: Callable  # Takes the real function, then its arguments.

    def inject(self):
        real = getattr(self.owner, self.name)
        return mock.patch.object(self.owner, self.name, lambda *args, **named: self.broken(real, *args, **named))

    def reopen(self, root):
        """Undo this fault's stage and those after it, so that a resumed run repeats only them."""
        for stage in list(STAGES)[list(STAGES).index(self.stage) :]:
            shutil.rmtree(root / STAGES[stage])
            (root / "manifests" / f"{stage}.json").unlink()


def never_steps(has_average):
    def broken(real, *arguments):
        train_state = real(*arguments)
        if bool(train_state.ema) == has_average:  # Only the student keeps one.
            train_state.optimizer.config = replace(train_state.optimizer.config, lr=0.0)
        return train_state

    return broken


def drops_a_tensor(real, file, *arguments):
    sums = real(file, *arguments)
    tensors = {name: value.clone() for name, value in load_file(file).items()}
    del tensors["visual_transformer_blocks.1.cross_attention.out_layer.bias"]
    save_file(tensors, file)
    return sums


def exports_the_teacher(real, job, start, *_):
    return weights.SafetensorsWeights(start).get


def skips_the_scaling(real, vae, latents):
    return real(vae, latents * vae.config.scaling_factor)


def other_caption(real, loader, model, prompts):
    other = SHOTS[1].caption
    return dict.fromkeys(prompts, real(loader, model, [other])[other])


FAULTS = {
    "a flipped DMD gradient": Fault("distill", dmd2, "dmd_gradient", lambda real, *scores: -real(*scores)),
    "the student's optimiser never steps": Fault("distill", Roles, "train_state", never_steps(True)),
    "the critic never trains": Fault("distill", Roles, "train_state", never_steps(False)),
    "teacher weights exported": Fault("export", checkpoint_weights, "CheckpointWeights", exports_the_teacher),
    "the teacher's scheduler exported": Fault("export", export, "write_pipeline", lambda real, *a: real(*a[:4])),
    "a tensor dropped from the export": Fault("export", weights, "write_file", drops_a_tensor),
    "no latent scaling before decoding": Fault("generate", AutoencoderKLHunyuanVideo, "decode", skips_the_scaling),
    "the prompt swapped for another caption": Fault("generate", generate, "encode_prompts", other_caption),
    "captions swapped in training": Fault(
        "pretrain",
        Store,
        "__getitem__",
        lambda real, store, i: real(store, i)._replace(condition=real(store, i - 1).condition),
    ),
    "swapped colour channels": Fault("generate", loader, "to_pixels", lambda real, *a: real(*a)[..., ::-1]),
    "two frames out of order": Fault(
        "generate", loader, "to_pixels", lambda real, *a: real(*a)[[0, 1, 2, 3, 4, 8, 6, 7, 5, 9, 10, 11, 12]]
    ),
    "the last frames cut": Fault("generate", loader, "to_pixels", lambda real, *a: real(*a)[:-4]),
}
