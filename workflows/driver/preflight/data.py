"""Which data a run uses."""

import logging
import math
from pathlib import Path

from workflows import models
from workflows.core.errors import Refusal
from workflows.core.folder import is_writable_folder, nearest_existing
from workflows.datasets.folder import check_output, is_foreign
from workflows.datasets.manifests import Dataset, read_dataset
from workflows.datasets.prompts import Request
from workflows.datasets.sample import SAMPLES
from workflows.datasets.windows import Cutting, first_usable, require_first_frame
from workflows.driver.preflight.prompts import overlong, require_whole, settle_evaluation
from workflows.stages import prompts
from workflows.stages.plan import Plan

log = logging.getLogger(__name__)


def settle(plan: Plan) -> tuple[list[str], list[str]]:
    """Fill in the data folders, their fingerprints and the prompts. Data that no stage reads may be gone.

    Returns the captions that are to be encoded, and the prompts of stage 2.
    """
    config = plan.config
    listed, count = prompts.to_generate(config), config.generation.prompt_count
    (prompt, image), *more = listed[:count]
    if len(listed) < count:
        found = len(listed) * bool(config.generation.prompt_file)
        raise Refusal(f"generation.prompt_count={count} needs as many prompts in generation.prompt_file, not {found}.")
    more = [prompts.as_understood(config, each) for each in more]
    given = prompts.read(config, "evaluation.prompt_file") if plan.judged or "evaluate" in plan.stages else None
    starts_from_image = plan.outline.image_keys and not image and config.data.sample != "dots"
    captions: list[str] = []
    dataset = None
    needs_data = "data" in plan.reads or starts_from_image or not (prompt or plan.first_caption)
    trained = prompts.for_training(config) if needs_data or "preprocess" in plan.stages else []
    plan.prompts = prompts.fingerprint(trained) if trained else ""
    if trained and not config.has_clips:
        _only_prompts(plan, trained)
    elif "preprocess" in plan.stages:
        captions, dataset = _to_preprocess(plan)
    elif needs_data:
        captions = _preprocessed(plan)
    judged = [prompts.as_understood(config, Request(prompt or plan.first_caption, image)), *more]
    paired = dict(reversed(trained)) if not config.has_clips else {}
    plan.prompt, *plan.more_prompts = [request.prompt for request in judged]
    plan.images = [request.image or paired.get(request.prompt, "") for request in judged]
    requests = [
        *(each.request for each in plan.per_prompt()),
        *trained * bool({"preprocess", "distill"} & set(plan.stages)),
    ]
    prompts.require_images(config, requests, {caption.strip() for caption in captions}, "Give generation.image.")
    if prompt.strip() not in ("", plan.prompt):
        plan.notes.append(f"The toy model reads the prompt as {plan.prompt!r}.")
    if "evaluate" in plan.stages:
        settle_evaluation(plan, given, captions, trained)
    if dataset and plan.outline.image_keys and config.data.sample != "dots":
        _require_first_frames(plan, dataset)
    if plan.clears_root:
        plan.run.check_holds_none(
            {f"the image {x.image}": x.image for x in (*requests, *plan.evaluation_requests) if x.image}
        )
    return captions if "preprocess" in plan.stages and not plan.foreign_parquet else [], [x.prompt for x in trained]


def _require_first_frames(plan: Plan, dataset: Dataset) -> None:
    """A prompt with no image starts at the first frame of its clip, so preprocessing must not skip that clip."""
    cutting = Cutting.of(plan.config)
    for each in plan.per_prompt():
        if not each.request.image:
            require_first_frame(dataset, cutting, [each.prompt], "Give generation.image, or another prompt.")
    # The evaluation leaves out the prompts that get no image, and needs only one that does.
    if "evaluate" in plan.stages and not any(request.image for request in plan.evaluation_requests):
        captions = [request.prompt for request in plan.evaluation_requests]
        require_first_frame(dataset, cutting, captions, "Give evaluation.prompt_file a column, image.")


def check_lengths(plan: Plan, pipeline: str | None, captions: list[str], trained: list[str]) -> None:
    """The first release let the encoder cut a caption or a judged prompt, so those are still taken."""
    require_whole(plan.config, pipeline, trained if {"preprocess", "distill"} & set(plan.stages) else ())
    sampled = [
        plan.prompt,
        *plan.more_prompts,
        *(plan.evaluation_prompts or ()),
        plan.config.generation.negative_prompt,
    ]
    if fault := overlong(plan.config, pipeline, [*sampled, *captions]):
        log.warning("The text %s. The model never sees its end.", fault)


def _only_prompts(plan: Plan, trained: list[Request]) -> None:
    out = Path(plan.config.data.preprocessed_dir or plan.run / "preprocessed")
    if not is_writable_folder(existing := nearest_existing(out.absolute())):
        raise Refusal(f"The encoded prompts cannot be kept in {out}: {existing} is not a writable folder.")
    plan.data_dir, plan.dataset, plan.first_caption = str(out), plan.prompts, trained[0].prompt


def _places(plan: Plan, raw: Path | None, out: Path, as_last_time: bool = True) -> tuple[Path | None, Path]:
    """The raw and the preprocessed folder: as given, or else as the root last preprocessed, or else these."""
    data, last = plan.config.data, plan.run.result("preprocess") if as_last_time else None
    if (
        last
        and (there := plan.run / last["preprocessed_dir"]).resolve() == Path(data.preprocessed_dir or there).resolve()
    ):
        raw, out = last["raw_dir"] and plan.run / last["raw_dir"], there
    raw, out = Path(data.raw_dir) if data.raw_dir else raw, Path(data.preprocessed_dir or out)
    plan.raw_dir, plan.data_dir = str(raw) if raw else None, str(out)
    return raw, out


def _to_preprocess(plan: Plan) -> tuple[list[str], Dataset | None]:
    """Returns the captions, and the raw dataset if it is the user's own."""
    config, run, usual = plan.config, plan.run, Path(f"data/{plan.config.name}_overfit")
    inside = plan.judged and config.scale != "full"
    defaults = (run / "raw", run / "preprocessed") if inside else (usual, Path(f"{usual}_preprocessed"))
    raw, out = _places(plan, *defaults, not plan.clears_root if plan.judged else not usual.exists())
    if plan.judged and is_foreign(out):
        plan.foreign_parquet, plan.raw_dir, store = True, config.data.raw_dir, plan.open_store()
        plan.notes.append(f"{out} holds Parquet from another tool. It is trained on as it is; nothing is preprocessed.")
        plan.notes.append("Its captions may have been encoded with another prompt template: see docs/datasets.md.")
        plan.dataset, plan.first_caption = store.fingerprint(), store.captions[0]
        return store.captions, None
    plan.raw_dir = str(raw := raw or defaults[0])
    if config.data.raw_dir is None and raw == run / "raw":
        check_output(out, raw)
        captions = list((sample := SAMPLES[config.data.sample]).captions.values())
        plan.embedded_sample, plan.dataset, plan.first_caption = True, sample.fingerprint(), captions[0]
        return captions, None
    if config.data.prompts and not raw.exists():
        raise Refusal(f"Stage 1 needs clips, and {raw} does not exist. To distil on prompts alone, set stage1.steps=0.")
    dataset = read_dataset(raw, config.data.encoding, bool(config.buckets))
    if run.root.resolve().is_relative_to(dataset.root.resolve()):
        raise Refusal(f"root={run.root} lies inside the raw dataset {raw}, which is only ever read. Move the root.")
    check_output(out, dataset.root)
    if plan.judged:
        run.check_holds_none({f"the clip {entry.id}": str(entry.path) for entry in dataset.entries})
    plan.first_caption, plan.dataset = first_usable(dataset, Cutting.of(config)).caption, dataset.fingerprint()
    return [entry.caption for entry in dataset.entries], dataset


def _preprocessed(plan: Plan) -> list[str]:
    _places(plan, None, Path(f"data/{plan.config.name}_overfit_preprocessed"))
    store, last = plan.open_store(), plan.run.result("preprocess")
    log.info("Data: %d clip(s) in %s.", len(store), store.folder)
    plan.dataset, plan.first_caption = store.fingerprint(), store.captions[0]
    if last and last["rows"] == plan.dataset:
        plan.dataset, plan.first_caption = last["dataset"], last["first_caption"]
    return store.captions


def check_fit(plan: Plan) -> None:
    """Of rows that this run does not encode itself. None may be larger than what the memory was estimated for."""
    if not (plan.data_dir and plan.config.has_clips) or ("preprocess" in plan.stages and not plan.foreign_parquet):
        return
    store, video = plan.open_store(), plan.config.video
    frames, rows, columns, channels = plan.shapes.latent
    fits = (channels, frames, rows, columns) in store.buckets or plan.config.buckets
    largest = plan.outline.shapes(plan.architecture, models.largest(plan.config, plan.architecture))
    for bucket in store.buckets.values():
        shapes = plan.outline.shapes(plan.architecture, bucket.geometry)
        is_smaller = math.prod(bucket.latent) <= math.prod(largest.latent)
        if not (fits and is_smaller and (*bucket.latent[1:], bucket.latent[0]) == shapes.latent):
            raise Refusal(
                f"{store.folder} holds {bucket.geometry}, with latents of {list(bucket.latent)}; this run needs "
                f"{video}, with {channels} latent channels.\n"
                "Set the video.* keys or data.buckets to match, or preprocess again."
            )
        models.check_bucket(plan.config, bucket.geometry)
        for column, shape in bucket.condition:
            if shape != shapes.condition[column][1:]:
                raise Refusal(
                    f"{store.folder} holds {column} of width {list(shape)}, and this model takes "
                    f"{list(shapes.condition[column][1:])}. Use the model that encoded it, or preprocess again."
                )
