"""Whether the text encoder would cut a prompt short."""

import logging
import tempfile
from collections.abc import Iterable
from pathlib import Path

from workflows import models
from workflows.core import logs
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.driver.preflight.data import TrainingData
from workflows.models import source
from workflows.stages.base import build_mini
from workflows.stages.plan import Plan

log = logging.getLogger(__name__)

# Room for the tokens that a template puts after a prompt.
MARK_TOKENS = 16


def check(plan: Plan, pipeline: str | None, training: TrainingData) -> None:
    """The first release let the encoder cut a caption or a judged prompt, so those only warn."""
    if {"preprocess", "distill"} & set(plan.stages):
        require_whole(plan.config, pipeline, [request.prompt for request in training.requests])
    texts = [case.request.prompt for case in plan.cases]
    texts += [request.prompt for request in plan.evaluation_requests]
    texts.append(plan.config.generation.negative_prompt)
    if "preprocess" in plan.stages and not plan.foreign_parquet:
        texts += training.captions
    if fault := _overlong(plan.config, pipeline, texts):
        log.warning("The text %s. The model never sees its end.", fault)


def require_whole(config: Config, pipeline: str | None, texts: Iterable[str]) -> None:
    if fault := _overlong(config, pipeline, texts):
        raise Refusal(f"The prompt {fault}. Shorten it: the model would never see its end.")


def _overlong(config: Config, pipeline: str | None, texts: Iterable[str]) -> str | None:
    """A clause that names the first text that the encoder of `pipeline`, or else the mini one, would cut."""
    outline = models.outline(config.model.family)
    # No token is shorter than a byte, so most files need no tokenizer.
    suspects = [text for text in dict.fromkeys(texts) if len(text.encode()) > outline.text_limit - MARK_TOKENS]
    if not suspects:
        return None
    logs.quieten_libraries()
    with tempfile.TemporaryDirectory(prefix="distillgate-") as scratch:
        if pipeline:
            folder = source.tokenizers(pipeline, outline)
        else:
            folder = Path(scratch)
            build_mini(config, folder)
        counts = models.family(config.model.family).count_tokens(folder, suspects)
    too_long = [(text, count) for text, count in zip(suspects, counts, strict=True) if count > outline.text_limit]
    if not too_long:
        return None
    text, count = too_long[0]
    fault = f"{text[:60] + '...'!r} has {count} tokens, and passes the text encoder's limit of {outline.text_limit}"
    return fault if len(too_long) == 1 else f"{fault}, as do {len(too_long) - 1} more"
