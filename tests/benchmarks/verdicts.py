"""Gives a finished run bad students, with no golden, and lists why each went red. Exits 1 on a wrong reason.

python -m tests.benchmarks.verdicts data/kandinsky5_toy [CASE ...]

The root is only read: each case works on a copy.
"""

import shutil
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from tests.workflows import tiny
from workflows.core import records
from workflows.methods import dmd2
from workflows.methods.flow import per_sample, to_clean
from workflows.models.diffusers_pipeline import DiffusersSampler


def student_samples(broken):
    """Changes what the export samples, and leaves the teacher's samples alone."""
    real = DiffusersSampler.__call__

    def call(sampler, *arguments, **named):
        is_student = Path(sampler.transformer.config._name_or_path).parent.name == "student"
        return broken(real, sampler, *arguments, **named) if is_student else real(sampler, *arguments, **named)

    return mock.patch.object(DiffusersSampler, "__call__", call)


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
        heard.append(condition)
        return real(sampler, heard[0], *arguments, **named)

    return sample


def cases(settings):
    """By name: keys for stage 2, keys for the rest, a fault there or else in sampling, and the reason to give."""
    barely = ["stage2.steps=2", "stage2.student.lr=1e-8"]
    wild = [f"stage2.{role}.lr={100 * settings[f'stage2.{role}.lr']}" for role in ("student", "critic")]
    found = {
        "one update at 1e-8": (barely, [], None, "hardly differs"),
        "one update at 1e-8, evaluation off": (barely, ["evaluation.enabled=false"], None, "hardly differs"),
        "rates 100x too high": (wild, [], None, "videos are"),
    }
    if settings["model.family"].endswith("i2v"):
        fast, copy = ["stage2.student.lr=1e-3", "validation.patience=0"], "copies of their first frames"
        return {
            "copies its first frame": ([], [], copies_first_frame, "a copy of one frame"),
            "trained to copy, checker off": (fast, ["evaluation.checker=false"], learns_to_copy, copy),
        }
    broken = {
        "collapsed": (collapsed, "the same at every seed"),
        "frozen": (frozen, "frozen"),
        "ignores its prompt": (deaf(), "the same for every prompt"),
    }
    for name, (fault, reason) in broken.items() if settings["evaluation.checker"] else ():
        found[name] = [], [], fault, reason
        found[f"{name}, checker off"] = [], ["evaluation.checker=false"], fault, reason
    return found


def attempt(finished, training, keys, fault):
    injected = nullcontext() if not fault else fault() if training else student_samples(fault)
    with tempfile.TemporaryDirectory() as scratch, injected:
        root = Path(shutil.copytree(finished, Path(scratch, "run")))
        if training:
            shutil.rmtree(root / "stage2")
        else:
            # Stored samples are known by the weights, which this fault leaves as they are.
            for path in (root / "generated" / "video.mp4", *(root / "evaluation").rglob("*.*")):
                path.unlink()
        keys = [f"root={root}", "resume=true", "oracle.reference=null", "wandb.mode=disabled", *training, *keys]
        outcome = tiny.call("e2e", keys, root)
        if outcome.status == 2:
            sys.exit(outcome.err)
        refusals = [answer["why"] for answer in outcome.summary["questions"].values() if answer["holds"] is False]
        return outcome.status, " ".join(map(" ".join, refusals)) or outcome.summary["message"].splitlines()[0]


def main(finished, *names):
    known, right = cases(records.read_record(Path(finished, "settings.json"))["settings"]), True
    print("| student | exit status | why |\n|---|---|---|")
    for name in names or known:
        *how, reason = known[name]
        status, why = attempt(finished, *how)
        print(f"| {name} | {status} | {why} |", flush=True)
        # Training that reaches NaN is stopped there, as a broken stage, before anything is judged.
        right &= (status == 1 and reason in why) or ("100x" in name and status == 3 and "not finite" in why)
    return int(not right)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
