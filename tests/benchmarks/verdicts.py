"""Gives a finished run bad students, with no golden, and lists why each went red. Exits 1 on a wrong reason.

python -m tests.benchmarks.verdicts data/kandinsky5_toy [CASE ...]

The root is only read: each case works on a copy.
"""

import shutil
import sys
import tempfile
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

from tests.workflows import tiny
from workflows.core import records
from workflows.methods import dmd2
from workflows.methods.flow import per_sample, to_clean
from workflows.models import experts
from workflows.models.diffusers_pipeline import DiffusersSampler
from workflows.models.protocol import IMAGE
from workflows.sampling import loader

# No checker, and as few samples as a real run has.
AS_IF_REAL = ("evaluation.checker=false", "evaluation.samples_per_clip=4")


class Case(NamedTuple):
    reason: str
    """What the verdict must say."""
    training: tuple = ()
    """Keys with which stage 2 is run again."""
    keys: tuple = ()
    fault: object = nullcontext
    """Gives a context in which something is broken."""


def student_samples(broken):
    """Changes what the export samples, and leaves the teacher's samples alone."""
    real = DiffusersSampler.__call__

    def call(sampler, *arguments, **named):
        is_student = (
            Path(experts.each(sampler.transformer)["transformer"].config._name_or_path).parent.name == "student"
        )
        return broken(real, sampler, *arguments, **named) if is_student else real(sampler, *arguments, **named)

    return lambda: mock.patch.object(DiffusersSampler, "__call__", call)


def student_videos(broken, every=1):
    """Changes every so many of the student's videos in the evaluation. The judged video stays sound."""
    real, numbers = loader.to_pixels, count()

    def to_pixels(frames, name):
        video = real(frames, name)
        if name.startswith("A sample of the student (") and next(numbers) % every == 0:
            return np.ascontiguousarray(broken(video))
        return video

    return lambda: mock.patch.object(loader, "to_pixels", to_pixels)


def noise(video, low=0, high=256):
    return np.random.default_rng(video.sum()).integers(low, high, video.shape, np.uint8)


def four_videos():
    seen, numbers = [], count()

    def repeat(video):
        seen.append(video)
        return seen[next(numbers) % 4]

    return repeat


def collapsed(real, *arguments):
    *others, seeds = arguments
    return real(*others, [0] * max(len(seeds), 1))


def frozen(real, *arguments, **named):
    latents = real(*arguments, **named)
    return latents[:, 1:2].expand_as(latents)


def copies_first_frame(real, *arguments, **named):
    latents = real(*arguments, **named)
    return latents[:, :1].expand_as(latents)


def learns_to_copy():
    """Stage 2 with a teacher who says that every frame is the first. The export is then a real student that copies."""

    def guided(model, noisy, sigma, batch, guidance):
        first = to_clean(noisy, model(noisy, sigma, batch.conditions), sigma)[:, :1]
        return (noisy - first) / per_sample(sigma, noisy)

    return mock.patch.object(dmd2, "guided", guided)


def deaf():
    heard = []

    def sample(real, sampler, condition, *arguments, **named):
        heard.append({key: value for key, value in condition.items() if key != IMAGE})
        return real(sampler, {**condition, **heard[0]}, *arguments, **named)

    return sample


def cases(settings):
    if settings["model.family"].endswith("i2v"):
        fast = ("stage2.student.lr=1e-3", "validation.patience=0")
        return {
            "copies its first frame": Case("a copy of one frame", fault=student_samples(copies_first_frame)),
            "trained to copy": Case("copies of their first frames", fast, AS_IF_REAL, learns_to_copy),
            "ignores its prompt": Case("wrong more often", fault=student_samples(deaf())),
            "ignores its prompt, with no checker": Case("every prompt", (), AS_IF_REAL, student_samples(deaf())),
        }
    barely = ("stage2.steps=2", "stage2.student.lr=1e-8")
    wild = tuple(f"stage2.{role}.lr={100 * settings[f'stage2.{role}.lr']}" for role in ("student", "critic"))
    found = {
        "one update at 1e-8": Case("hardly differs", barely, ("evaluation.enabled=false",)),
        "rates 100x too high": Case("videos are", wild),
    }
    if settings["data.sample"] != "dots":
        few = ("evaluation.max_prompts=2", "evaluation.samples_per_clip=2")
        return found | {"16 such steps, and 4 samples": Case("videos are", (*wild, "stage2.steps=16"), few)}
    faults = {
        "collapsed": ("the same at every seed", student_samples(collapsed)),
        "frozen": ("frozen", student_samples(frozen)),
        "ignores its prompt": ("the same for every prompt", student_samples(deaf())),
        "every sixth is black": ("8 blank", student_videos(np.zeros_like, every=6)),
        "every twelfth is noise": ("4 noise", student_videos(noise, every=12)),
        "every second is frozen": ("24 frozen", student_videos(lambda video: video[[0] * len(video)], every=2)),
        "backwards": ("moving the wrong way", student_videos(lambda video: video[::-1])),
        "noise on a flat colour": ("48 noise", student_videos(lambda video: noise(video, 100, 140))),
        "four videos for all prompts": ("repeated from prompt to prompt", student_videos(four_videos())),
    }
    found |= {name: Case(reason, (), AS_IF_REAL, fault) for name, (reason, fault) in faults.items()}
    found["four updates"] = Case("no better than the undistilled", ("stage2.steps=8",), AS_IF_REAL)
    found["an adapter of rank 32"] = Case("export.lora_rank=128", (), (*AS_IF_REAL, "export.lora_rank=32"))
    return found


def attempt(finished, case):
    with tempfile.TemporaryDirectory() as scratch, case.fault():
        root = Path(shutil.copytree(finished, Path(scratch, "run"), symlinks=True))
        if case.training:
            shutil.rmtree(root / "stage2")
        else:
            # Stored samples are known by the weights, which a fault leaves as they are.
            for path in (root / "generated" / "video.mp4", *(root / "evaluation").rglob("*.*")):
                path.unlink()
        keys = [f"root={root}", "resume=true", "oracle.reference=null", "wandb.mode=disabled"]
        outcome = tiny.call("e2e", [*keys, *case.training, *case.keys], root)
        if outcome.status == 2:
            sys.exit(outcome.err)
        refusals = [answer["why"] for answer in outcome.summary["questions"].values() if answer["holds"] is False]
        return outcome.status, " ".join(map(" ".join, refusals)) or outcome.summary["message"].splitlines()[0]


def main(finished, *names):
    known, right = cases(records.read_record(Path(finished, "settings.json"))["settings"]), True
    print("| student | exit status | why |\n|---|---|---|")
    for name in names or known:
        status, why = attempt(finished, known[name])
        print(f"| {name} | {status} | {why} |", flush=True)
        # Training that reaches NaN is stopped there, as a broken stage, before anything is judged.
        diverged = "100x" in name and status == 3 and "not finite" in why
        right &= diverged or (status == 1 and known[name].reason in why)
    return int(not right)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
