"""Runs the real entry points on a pipeline and clips small enough for a test."""

import contextlib
import hashlib
import io
import json
import logging
import os
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file

from workflows import benchmark, conformance, memory, plan
from workflows.driver import cli
from workflows.training.tracking import read_metrics

REPOSITORY = Path(__file__).resolve().parents[2]
SMALL = (
    "+recipe=kandinsky5",
    "scale=mini",
    "device=cpu",
    "video.height=32",
    "video.width=48",
    "video.num_frames=5",
    "stage1.steps=4",
    "stage2.steps=4",
    "method.generator_update_interval=2",
    "method.regression_steps=0",
    "validation.every=0",
    "evaluation.enabled=false",
    "evaluation.teacher_steps=6",
    "evaluation.samples_per_clip=1",
    "oracle.reference=null",
    "wandb.mode=disabled",
)
TRAINED = ("video.height=48", "video.width=64", "stage1.steps=600", "stage2.steps=40")


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    root: Path

    @property
    def summary(self):
        return json.loads((self.root / "summary.json").read_text())


def overrides(base, root, *extra, without=()):
    """A later key replaces an earlier one."""
    given = (*SMALL, f"model.init_from={base}", f"root={root}", *extra)
    by_key = {each.partition("=")[0]: each for each in given}
    return [each for key, each in by_key.items() if key not in without]


def call(entry, arguments, root=None):
    """`python -m workflows.ENTRY ARGUMENTS`, in this process."""
    logger, out, err = logging.getLogger("workflows"), io.StringIO(), io.StringIO()
    before = logger.handlers, logger.propagate, logger.level
    try:
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            tool = {"benchmark": benchmark, "conformance": conformance, "memory": memory, "plan": plan}.get(entry)
            status = tool.main(arguments) if tool else cli.main(entry, argv=arguments)
    finally:
        logger.handlers, logger.propagate = before[:2]
        logger.setLevel(before[2])
    return Outcome(status, out.getvalue(), err.getvalue(), root and Path(root))


def printed_commands(text):
    """Each `python -m workflows.ENTRY KEY=VALUE ...` in a message, between backticks or on a line of its own."""
    found = re.findall(r"(?m)`(python -m workflows\.\w+ [^`]+)`|^(python -m workflows\..+)$", text)
    return [quoted or alone for quoted, alone in found]


def paste(command, root=None):
    _, _, module, *arguments = shlex.split(command)
    return call(module.removeprefix("workflows."), arguments, root)


def run(entry, base, root, *extra, without=()):
    return call(entry, overrides(base, root, *extra, without=without), root)


def finish(entry, base, root, *extra, status=0, without=()):
    """The chain ran to its end. With status 1, it was the gate that failed."""
    outcome = run(entry, base, root, *extra, without=without)
    assert outcome.status == status, outcome.out + outcome.err
    assert status == 0 or outcome.summary["oracle"], outcome.out + outcome.err
    return outcome


def command(entry, base, root, *extra):
    return [sys.executable, "-m", f"workflows.{entry}", *overrides(base, root, *extra)]


def environment(**extra):
    return os.environ | {"PYTHONPATH": str(REPOSITORY)} | extra


def feature_model(folder):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)).save_pretrained(folder)
    BitImageProcessor().save_pretrained(folder)
    return folder


def weights(root, pipeline="student", component="transformer"):
    return load_file(Path(root, pipeline, component, "diffusion_pytorch_model.safetensors"))


def figures(root):
    """The metrics that do not depend on the clock."""
    return [{name: x for name, x in row.items() if not name.startswith("speed/")} for row in read_metrics(root)]


def largest_difference(one, other):
    assert one.keys() == other.keys()
    return max(float((one[name] - other[name]).abs().max()) for name in one)


def snapshot(folder):
    """Every path under `folder`, with a hash of each file."""
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in Path(folder).rglob("*")
    }
