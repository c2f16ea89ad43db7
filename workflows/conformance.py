"""Test a model family at a small size: that training feeds it what sampling does, and that the chain runs on it."""

from collections.abc import Sequence
from dataclasses import replace

from workflows.driver import cli
from workflows.driver.command import Command
from workflows.driver.resolve import ResolvedConfig

# A small model, and a few steps of every part of the method. The user's keys come after these, and so beat them.
SMALL_AND_BRIEF = (
    "scale=mini",
    "device=cpu",
    "distributed.nproc=1",
    "video.height=32",
    "video.width=64",
    "model.mini.width=64",
    "model.mini.feed_forward=64",
    "model.mini.blocks=2",
    "data.raw_dir=null",
    "data.preprocessed_dir=null",
    "stage1.steps=2",
    "stage2.steps=3",
    "method.generator_update_interval=1",
    "method.teacher_guidance=2",
    "method.regression_steps=1",
    "method.regression_substeps=1",
    "method.gan_weight=0.1",
    "validation.every=3",
    "export.lora_rank=2",
    "evaluation.teacher_steps=2",
    "evaluation.teacher_guidance=[2]",
    "evaluation.max_prompts=1",
    "evaluation.samples_per_clip=1",
    "oracle.reference=null",
    "oracle.write_reference=false",
    "wandb.mode=disabled",
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = cli.parser("conformance", __doc__).parse_intermixed_args(argv)
    return cli.carry_out("conformance", arguments, _run, _made_small)


def _made_small(command: Command) -> Command:
    return replace(command, overrides=[*SMALL_AND_BRIEF, *command.overrides])


def _run(resolved: ResolvedConfig) -> int:
    from workflows.tools.conformance.command import run  # It imports torch, which --help should not wait for.

    return run(resolved)


if __name__ == "__main__":
    raise SystemExit(main())
