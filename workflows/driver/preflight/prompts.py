"""The prompts of a run, and what its evaluation will be able to say with them."""

from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from oracle.paired import LEAST_PROMPTS
from workflows.core import dots
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.datasets.text import read_text
from workflows.evaluation import good, workload
from workflows.stages.plan import Plan


def read(config: Config, section: str) -> list[str] | None:
    """From `SECTION.prompt_file`, one a line."""
    if not (file := getattr(config, section).prompt_file):
        return None
    try:
        lines = read_text(Path(file), config.data.encoding).splitlines()
    except Refusal as error:
        raise Refusal(f"{section}.prompt_file={file} cannot be read: {error}") from None
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise Refusal(f"{section}.prompt_file={file} is empty. Write one prompt a line.")
    return prompts


def as_understood(config: Config, prompt: str) -> str:
    """The toy model knows one way to say each thing."""
    return dots.read(prompt).caption if config.data.sample == "dots" else prompt.strip()


def settle_evaluation(plan: Plan, given: list[str] | None, captions: Iterable[str]) -> None:
    config, clips = plan.config, Counter(captions)
    if given is None and config.evaluation.prompts == "captions":
        given = [plan.prompt, *clips]
    elif given is None and config.data.sample == "dots":
        given = [scene.caption for scene in dots.HELD_OUT]
    elif given is None:
        given = files("workflows.evaluation").joinpath("prompts.txt").read_text("utf-8").splitlines()
    prompts = list(dict.fromkeys(as_understood(config, prompt) for prompt in given))
    seen = {caption.strip().casefold() for caption in clips}
    prompts = prompts[: config.evaluation.max_prompts]
    unseen = [prompt for prompt in prompts if prompt.casefold() not in seen]
    if LEAST_PROMPTS <= len(unseen) < len(prompts):
        plan.notes.append(
            f"The evaluation leaves out {len(prompts) - len(unseen)} prompt(s) that are training captions."
        )
        prompts = unseen
    plan.evaluation_prompts, plan.unseen_prompts = prompts, len(unseen)
    plan.notes.append(workload.describe(config, [clips[prompt] for prompt in prompts]))
    if why := good.why_unproved(len(unseen), config.evaluation.samples_per_clip):
        plan.notes.append(f"This run can find the student bad, but cannot prove it good: {why}.")
