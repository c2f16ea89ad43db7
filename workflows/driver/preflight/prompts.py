"""The prompts of a run, and what its evaluation will be able to say with them."""

import tempfile
from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path

from oracle.paired import LEAST_PROMPTS
from workflows import models
from workflows.core import dots, logs
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.evaluation import good, workload
from workflows.models import source
from workflows.stages.base import build_mini
from workflows.stages.plan import Plan
from workflows.stages.prompts import as_understood

# Room for the tokens that a template puts after a prompt.
MARK_TOKENS = 16


def settle_evaluation(
    plan: Plan, given: list[str] | None, captions: Iterable[str], trained: Iterable[str] = ()
) -> None:
    """`captions` are those of the clips, and `trained` the prompts of stage 2."""
    config, clips = plan.config, Counter(captions)
    if given is None and config.evaluation.prompts == "captions" and clips:
        given = [plan.prompt, *clips]
    elif given is None and config.data.sample == "dots":
        given = [scene.caption for scene in dots.HELD_OUT]
    elif given is None:
        given = files("workflows.evaluation").joinpath("prompts.txt").read_text("utf-8").splitlines()
    prompts = list(dict.fromkeys(as_understood(config, prompt) for prompt in given))
    seen = {caption.strip().casefold() for caption in (*clips, *trained)}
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


def overlong(config: Config, pipeline: str | None, texts: Iterable[str]) -> str | None:
    """A sentence that names the first text that the encoder of `pipeline`, or else the mini one, would cut."""
    outline = models.outline(config.model.family)
    # No token is shorter than a byte, so most files need no tokenizer.
    suspects = [text for text in dict.fromkeys(texts) if len(text.encode()) > outline.text_limit - MARK_TOKENS]
    if not suspects:
        return None
    logs.quieten_libraries()
    with tempfile.TemporaryDirectory(prefix="distillgate-") as scratch:
        folder = source.tokenizers(pipeline, outline) if pipeline else Path(scratch)
        if not pipeline:
            build_mini(config, folder)
        counts = models.family(config.model.family).count_tokens(folder, suspects)
    if not (long := [(text, n) for text, n in zip(suspects, counts, strict=True) if n > outline.text_limit]):
        return None
    (text, count), more = long[0], f", as do {len(long) - 1} more" * (len(long) > 1)
    return (
        f"{text[:60] + '...'!r} has {count} tokens, and passes the text encoder's limit of {outline.text_limit}{more}"
    )


def require_whole(config: Config, pipeline: str | None, texts: Iterable[str]) -> None:
    if fault := overlong(config, pipeline, texts):
        raise Refusal(f"The prompt {fault}. Shorten it: the model would never see its end.")
