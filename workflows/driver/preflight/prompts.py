"""The prompts of a run, and what its evaluation will be able to say with them."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path

from oracle.sets.paired import LEAST_PROMPTS
from workflows import models
from workflows.core import logs
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.datasets import images
from workflows.datasets.prompts import Request
from workflows.evaluation import good, workload
from workflows.models import source
from workflows.stages.base import build_mini
from workflows.stages.plan import Plan
from workflows.stages.prompts import as_understood, require_images
from workflows.toy import dots

# Room for the tokens that a template puts after a prompt.
MARK_TOKENS = 16


def settle_evaluation(
    plan: Plan, given: list[Request] | None, captions: Iterable[str], trained: Sequence[Request] = ()
) -> None:
    """`captions` are those of the clips, and `trained` the prompts of stage 2."""
    config, clips, takes_images = plan.config, Counter(captions), bool(plan.outline.image_keys)
    if given is None and config.evaluation.prompts == "captions" and clips:
        given = [plan.request, *map(Request, clips)]
    elif given is None and config.data.sample == "dots":
        given = [Request(scene.caption) for scene in dots.HELD_OUT]
    elif given is None and takes_images:  # Our own held-out prompts have no images.
        if not (given := [*map(Request, clips)] or list(trained)):
            raise Refusal(f"{config.model.family} starts from an image. Give evaluation.prompt_file a column, image.")
        plan.notes.append("The evaluation uses training images. For others, give evaluation.prompt_file with images.")
    elif given is None:
        given = [*map(Request, files("workflows.evaluation").joinpath("prompts.txt").read_text("utf-8").splitlines())]
    requests = list(dict.fromkeys(as_understood(config, request) for request in given))[: config.evaluation.max_prompts]
    require_images(config, requests, {x.strip() for x in clips}, "Give evaluation.prompt_file a column, image.")
    asked = {request.prompt.casefold() for request in requests}
    known = (request for request in (*map(Request, clips), *trained) if request.prompt.strip().casefold() in asked)
    seen = {(request.prompt.strip().casefold(), images.digest(request.image)) for request in known}
    unseen = [request for request in requests if (request.prompt.casefold(), images.digest(request.image)) not in seen]
    if LEAST_PROMPTS <= len(unseen) < len(requests):
        plan.notes.append(
            f"The evaluation leaves out {len(requests) - len(unseen)} prompt(s) that are training captions."
        )
        requests = unseen
    plan.evaluation_prompts, plan.evaluation_images = (
        [request.prompt for request in requests],
        [request.image for request in requests],
    )
    plan.unseen_prompts = len(unseen)
    counts = [
        min(clips[request.prompt], not request.image) if takes_images else clips[request.prompt] for request in requests
    ]
    plan.notes.append(workload.describe(config, counts))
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
