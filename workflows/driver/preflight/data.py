"""Which data a run uses."""

import logging
import math
from dataclasses import dataclass, field
from pathlib import Path

from workflows import models
from workflows.core.errors import Refusal
from workflows.core.folder import require_writable
from workflows.core.logs import counted
from workflows.datasets import own
from workflows.datasets.folder import check_output, is_foreign
from workflows.datasets.manifests import Dataset, read_dataset
from workflows.datasets.prompts import Request
from workflows.datasets.sample import OWN, sample_of
from workflows.datasets.windows import Cutting, first_usable
from workflows.stages import prompts
from workflows.stages.plan import Plan

log = logging.getLogger(__name__)


@dataclass
class TrainingData:
    captions: list[str] = field(default_factory=list)
    """One for each clip."""
    requests: list[Request] = field(default_factory=list)
    """Those of `data.prompts`."""
    dataset: Dataset | None = None
    """The user's raw clips, if this command preprocesses them."""


def find(plan: Plan) -> TrainingData:
    """Fill in the data folders, their fingerprints and the first caption."""
    found = TrainingData(requests=prompts.for_training(plan.config))
    if found.requests:
        plan.prompts = prompts.fingerprint(found.requests)
    if not plan.config.has_clips:
        _use_only_prompts(plan, found.requests)
    elif "preprocess" in plan.stages:
        found.captions, found.dataset = _clips_to_preprocess(plan)
    else:
        found.captions = _preprocessed_captions(plan)
    return found


def _use_only_prompts(plan: Plan, requests: list[Request]) -> None:
    output = Path(plan.config.data.preprocessed_dir or plan.run / "preprocessed")
    require_writable(output, f"The encoded prompts cannot be kept in {output}")
    plan.data_dir = str(output)
    plan.dataset = plan.prompts
    plan.first_caption = requests[0].prompt


def _choose_folders(plan: Plan, raw: Path | None, output: Path, as_last_time: bool) -> tuple[Path | None, Path]:
    """The raw and the preprocessed folder: as given, or else as the root last preprocessed, or else these."""
    data = plan.config.data
    last = plan.run.result("preprocess") if as_last_time else None
    if last:
        last_output = plan.run / last["preprocessed_dir"]
        if last_output.resolve() == Path(data.preprocessed_dir or last_output).resolve():
            raw = plan.run / last["raw_dir"] if last["raw_dir"] else None
            output = last_output
    if data.raw_dir:
        raw = Path(data.raw_dir)
    if data.preprocessed_dir:
        output = Path(data.preprocessed_dir)
    plan.raw_dir = str(raw) if raw else None
    plan.data_dir = str(output)
    return raw, output


def _clips_to_preprocess(plan: Plan) -> tuple[list[str], Dataset | None]:
    """Returns the captions, and the raw dataset if it is the user's own."""
    config, run = plan.config, plan.run
    if config.data.sample == OWN:
        own.require_clips(config)
    usual = Path(f"data/{config.name}_overfit")
    if plan.judged and config.scale != "full":
        default_raw, default_output = run / "raw", run / "preprocessed"
    else:
        default_raw, default_output = usual, Path(f"{usual}_preprocessed")
    as_last_time = not plan.clears_root if plan.judged else not usual.exists()
    raw, output = _choose_folders(plan, default_raw, default_output, as_last_time)
    if plan.judged and is_foreign(output):
        return _use_foreign_parquet(plan), None

    raw = raw or default_raw
    plan.raw_dir = str(raw)
    if config.data.raw_dir is None and raw == run / "raw":
        check_output(output, raw)
        return _use_embedded_sample(plan), None

    if config.data.prompts and not raw.exists():
        raise Refusal(f"Stage 1 needs clips, and {raw} does not exist. To distil on prompts alone, set stage1.steps=0.")
    dataset = read_dataset(raw, config.data.encoding, bool(config.buckets))
    if run.root.resolve().is_relative_to(dataset.root.resolve()):
        raise Refusal(f"root={run.root} lies inside the raw dataset {raw}, which is only ever read. Move the root.")
    check_output(output, dataset.root)
    if plan.judged:
        run.check_holds_none({f"the clip {entry.id}": str(entry.path) for entry in dataset.entries})
    plan.first_caption = first_usable(dataset, Cutting.of(config)).caption
    plan.dataset = dataset.fingerprint()
    captions = [entry.caption for entry in dataset.entries]
    if config.data.sample == OWN:
        plan.notes += own.limits(captions)
    return captions, dataset


def _use_foreign_parquet(plan: Plan) -> list[str]:
    plan.foreign_parquet = True
    plan.raw_dir = plan.config.data.raw_dir
    plan.notes += [
        f"{plan.data_dir} holds Parquet from another tool. It is trained on as it is; nothing is preprocessed.",
        "Its captions may have been encoded with another prompt template: see docs/datasets.md.",
    ]
    store = plan.open_store()
    plan.dataset = store.fingerprint()
    plan.first_caption = store.captions[0]
    return store.captions


def _use_embedded_sample(plan: Plan) -> list[str]:
    sample = sample_of(plan.config)
    captions = list(sample.captions.values())
    plan.embedded_sample = True
    plan.dataset = sample.fingerprint()
    plan.first_caption = captions[0]
    return captions


def _preprocessed_captions(plan: Plan) -> list[str]:
    _choose_folders(plan, None, Path(f"data/{plan.config.name}_overfit_preprocessed"), as_last_time=True)
    store = plan.open_store()
    log.info("Data: %s in %s.", counted(len(store), "clip"), store.folder)
    plan.dataset = store.fingerprint()
    plan.first_caption = store.captions[0]
    last = plan.run.result("preprocess")
    if last and last["rows"] == plan.dataset:  # The root knows them by the raw clips that they were made from.
        plan.dataset = last["dataset"]
        plan.first_caption = last["first_caption"]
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
