"""Which data a run uses, and its prompts."""

import logging
from pathlib import Path

from workflows.datasets import sample
from workflows.datasets.clips import first_usable
from workflows.datasets.folder import check_output, is_foreign
from workflows.datasets.manifests import read_dataset
from workflows.datasets.store import Store
from workflows.datasets.text import read_text
from workflows.errors import Refusal
from workflows.models.protocol import Shapes
from workflows.plan import Plan

log = logging.getLogger(__name__)


def read_prompts(key: str, file: str) -> list[str]:
    """One prompt a line."""
    try:
        prompts = [line.strip() for line in read_text(Path(file)).splitlines() if line.strip()]
    except (OSError, Refusal) as error:
        raise Refusal(f"{key}={file} cannot be read: {error}") from None
    if not prompts:
        raise Refusal(f"{key}={file} is empty. Write one prompt a line.")
    return prompts


def settle(plan: Plan, shapes: Shapes) -> None:
    """Fill in the two data folders, the dataset's fingerprint and the prompts."""
    config = plan.config
    if config.generation.prompt_file:
        config.generation.prompt = read_prompts("generation.prompt_file", config.generation.prompt_file)[0]
    if config.evaluation.prompt_file:
        plan.evaluation_prompts = read_prompts("evaluation.prompt_file", config.evaluation.prompt_file)
    plan.first_caption = _to_preprocess(plan, shapes) if "preprocess" in plan.stages else _preprocessed(plan, shapes)
    config.generation.prompt = (config.generation.prompt or plan.first_caption).strip()


def _default(plan: Plan, suffix: str = "") -> str:
    return f"data/{plan.config.name}_overfit{suffix}"


def _to_preprocess(plan: Plan, shapes: Shapes) -> str:
    data = plan.config.data
    under_root = plan.judged and plan.config.scale != "full"
    out = Path(data.preprocessed_dir or (plan.run / "preprocessed" if under_root else _default(plan, "_preprocessed")))
    data.preprocessed_dir = str(out)
    if plan.judged and is_foreign(out):
        plan.foreign_parquet = True
        plan.notes.append(f"{out} holds Parquet from another tool. It is trained on as it is; nothing is preprocessed.")
        store = _fitting_store(plan, shapes)
        plan.dataset = store.fingerprint()
        return store.captions[0]

    plan.embedded_sample = under_root and data.raw_dir is None
    raw = Path(data.raw_dir or (plan.run / "raw" if plan.embedded_sample else _default(plan)))
    data.raw_dir = str(raw)
    if plan.embedded_sample:
        check_output(out, raw)
        plan.dataset = sample.fingerprint()
        return sample.SHOTS[0].caption
    dataset = read_dataset(raw)
    if plan.run.root.resolve().is_relative_to(dataset.root.resolve()):
        raise Refusal(
            f"root={plan.run.root} lies inside the raw dataset {raw}, which is only ever read. Move the root."
        )
    check_output(out, dataset.root)
    if plan.judged:
        plan.run.check_holds_none({f"the clip {entry.id}": str(entry.path) for entry in dataset.entries})
    first = first_usable(dataset, plan.config.video)
    plan.dataset = dataset.fingerprint()
    return first.caption


def _preprocessed(plan: Plan, shapes: Shapes) -> str:
    """A stage that runs alone uses what this root last preprocessed, unless it is told otherwise."""
    data, root = plan.config.data, plan.run.root
    last = plan.run.result("preprocess")
    if (
        last
        and data.preprocessed_dir
        and (root / last["preprocessed_dir"]).resolve() != Path(data.preprocessed_dir).resolve()
    ):
        last = None
    if last:
        data.preprocessed_dir = str(root / last["preprocessed_dir"])
        data.raw_dir = data.raw_dir or (last["raw_dir"] and str(root / last["raw_dir"]))
    data.preprocessed_dir = data.preprocessed_dir or _default(plan, "_preprocessed")
    store = _fitting_store(plan, shapes)
    log.info("Data: %d clip(s) in %s.", len(store), store.folder)
    if last and last["rows"] == store.fingerprint():
        plan.dataset = last["dataset"]
        return str(last["first_caption"])
    plan.dataset = store.fingerprint()
    return store.captions[0]


def _fitting_store(plan: Plan, shapes: Shapes) -> Store:
    store = Store(Path(str(plan.config.data.preprocessed_dir)))
    frames, rows, columns, channels = shapes.latent
    if store.latent_shapes != {(channels, frames, rows, columns)}:
        raise Refusal(
            f"{store.folder} holds {' and '.join(map(str, store.geometries))}, with latents of "
            f"{sorted(store.latent_shapes)}; this run needs {plan.config.video}, with {channels} latent channels.\n"
            "Set the video.* keys to match, or preprocess again."
        )
    if store.text_widths != {shapes.text_width}:
        raise Refusal(
            f"{store.folder} holds text embeddings of width {sorted(store.text_widths)}, and this model takes "
            f"{shapes.text_width}. Use the model that encoded them, or preprocess again."
        )
    return store
