"""Manifests: what each stage read and wrote, by digest, and so which of a root's results still stand."""

from collections.abc import Iterable
from typing import Any

from workflows.core import records
from workflows.core.chain import PIPELINES, STAGES, downstream, reads
from workflows.core.config.compose import changes
from workflows.core.folder import RunFolder
from workflows.datasets import images
from workflows.models import source
from workflows.stages import resume
from workflows.stages.plan import Plan
from workflows.training import checkpoints

Manifest = dict[str, Any]


def digest(plan: Plan, name: str) -> str:
    """Of what a stage writes, as it is on disk now."""
    folder = plan.run / name
    if name == "data":
        return plan.open_store().fingerprint() if plan.config.has_clips else plan.prompts
    if name in PIPELINES:
        adapter = [plan.run.adapter] * (name == "student")
        return records.digest_of([folder / "model_index.json", *sorted(folder.glob("*/*")), *adapter])
    if name == "stage2":
        return records.digest(*list(checkpoints.numbered(folder).values())[:1])
    return records.digest_of(sorted(folder.glob("[!.]*.mp4")))


def inputs(plan: Plan, name: str) -> Manifest:
    stage = STAGES[name]
    settings = resume.chosen(plan.config, stage.keys)
    if "generation" in stage.keys:
        settings["generation.prompt"] = plan.prompt
        settings["more prompts"] = plan.more_prompts
    if "evaluation" in stage.keys:
        settings["prompts"] = plan.evaluation_prompts
    if "generation" in stage.keys and plan.outline.image_keys:
        files = [*plan.images, *plan.evaluation_images * ("evaluation" in stage.keys)]
        settings["images"] = [images.digest(file) for file in files]
    if "data" in (*stage.reads, stage.writes):
        settings["dataset"] = plan.trained_on(stage.trains or "")
    return {"inputs": settings, "read": {needed: digest(plan, needed) for needed in reads(name, plan.config)}}


def is_up_to_date(plan: Plan, name: str, now: Manifest) -> bool:
    """Whether the stage finished on the inputs that it has `now`, and what it wrote is as it left it."""
    manifest = read(plan, name)
    if not manifest or changes(manifest["inputs"], now["inputs"]) or manifest["read"] != now["read"]:
        return False
    return bool(manifest["wrote"] == {STAGES[name].writes: digest(plan, STAGES[name].writes)})


def mark(run: RunFolder, names: Iterable[str], cause: str | None) -> list[str]:
    """Note in the manifests of `names` that `cause` has put them out of date, or with None that they stand."""
    manifests = {name: manifest for name in names if (manifest := run.manifest(name))}
    for name, manifest in manifests.items():
        if manifest.get("outdated_by") != cause:
            records.write_record(run.manifest_path(name), manifest | {"outdated_by": cause})
    return list(manifests)


def left_behind(plan: Plan, wrote: dict[str, str]) -> list[str]:
    """The stages that read another version of this, and all after them."""
    readers = [name for name in STAGES if (manifest := read(plan, name)) and changes(manifest["read"], wrote)]
    return [name for name in STAGES if any(name in (reader, *downstream(reader)) for reader in readers)]


def upgrade(plan: Plan) -> None:
    """Before any stage runs, while the disk still shows what the manifests of the first release meant."""
    for name, manifest in {name: read(plan, name) for name in STAGES}.items():
        if manifest and manifest != plan.run.manifest(name):
            records.write_record(plan.run.manifest_path(name), manifest)


def read(plan: Plan, name: str) -> Manifest | None:
    manifest = plan.run.manifest(name)
    return manifest if manifest is None or "wrote" in manifest else _with_digests(plan, name, manifest)


def _with_digests(plan: Plan, name: str, manifest: Manifest) -> Manifest:
    """The first release hashed only some weights. What those hashes still vouch for gets its digests from the disk."""
    run, stage, settings = plan.run, STAGES[name], manifest["inputs"]
    data, dataset = run.result("preprocess"), settings.get("dataset")
    rows = data["rows"] if data and data["dataset"] == dataset else dataset
    # `after` is a copy of the result of the stage before.
    before = {"distill": "pretrain", "export": "distill", "generate": "export", "evaluate": "export"}.get(name)
    is_behind = before and (settings["after"] != run.result(before) or (read(plan, before) or {}).get("outdated_by"))
    parts = [part for part in (*stage.reads, stage.writes) if (name, part) != ("export", "base")]
    now = {part: rows if part == "data" else digest(plan, part) for part in parts}
    wrote = {stage.writes: now.pop(stage.writes)}
    is_intact = not is_behind and _is_vouched_for(plan, name, manifest)
    return manifest | {"read": now, "wrote": wrote if is_intact else {}, "outdated_by": before if is_behind else None}


def _is_vouched_for(plan: Plan, name: str, manifest: Manifest) -> bool:
    folder = plan.run / STAGES[name].writes
    if name == "distill":
        return checkpoints.read(folder / f"checkpoint-{manifest['inputs']['stage2.steps']}") is not None
    if folder.name not in PIPELINES:
        return name not in ("generate", "evaluate")
    hashed = records.digest(folder / "transformer", *[folder / "scheduler"] * (name == "export"))
    return not source.damage(folder, plan.outline) and manifest["result"].get("weights", hashed) == hashed
