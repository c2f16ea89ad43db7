"""Manifests: what each stage read and wrote, by digest, and so which of a root's results are up to date."""

from collections.abc import Iterable
from typing import Any

from workflows.core import records
from workflows.core.chain import PIPELINES, STAGES, downstream, reads
from workflows.core.config.compose import changes
from workflows.core.experts import adapter_files
from workflows.core.folder import RunFolder
from workflows.datasets import images
from workflows.datasets.sample import OWN
from workflows.models import source
from workflows.models.protocol import TRANSFORMER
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
        files = [folder / "model_index.json", *sorted(folder.glob("*/*"))]
        if name == "student":
            files += [*adapter_files(plan.run.adapter).values(), *plan.run.single_files]
        return records.digest_of(files)
    if name == "stage2":
        newest = list(checkpoints.numbered(folder).values())[:1]
        return records.digest(*newest)
    return records.digest_of(sorted(folder.glob("[!.]*.mp4")))


def inputs(plan: Plan, name: str) -> Manifest:
    stage = STAGES[name]
    settings = resume.chosen(plan.config, stage.keys)
    requests = []
    if "generation" in stage.keys:
        requests = [case.request for case in plan.cases]
        settings["generation.prompt"] = requests[0].prompt
        settings["more prompts"] = [request.prompt for request in requests[1:]]
    if "evaluation" in stage.keys:
        requests += plan.evaluation_requests
        settings["prompts"] = [request.prompt for request in plan.evaluation_requests]
    if requests and plan.outline.image_keys:
        settings["images"] = [images.digest(request.image) for request in requests]
    is_fitted_to_the_data = name == "base" and plan.config.data.sample == OWN and not plan.config.model.init_from
    if "data" in (*stage.reads, stage.writes) or is_fitted_to_the_data:
        settings["dataset"] = plan.trained_on(stage.trains or "")
    return {"inputs": settings, "read": {needed: digest(plan, needed) for needed in reads(name, plan.config)}}


def is_up_to_date(plan: Plan, name: str, now: Manifest) -> bool:
    """Whether the stage finished on the inputs that it has `now`, and what it wrote is as it left it."""
    manifest = read(plan, name)
    if not manifest or changes(manifest["inputs"], now["inputs"]) or manifest["read"] != now["read"]:
        return False
    if name == "evaluate" and "gap_closed" not in manifest["result"]["distillation"]:
        return False  # An earlier release judged it, by a weaker rule.
    return bool(manifest["wrote"] == {STAGES[name].writes: digest(plan, STAGES[name].writes)})


def mark(run: RunFolder, names: Iterable[str], cause: str | None) -> list[str]:
    """Note in the manifests of `names` that `cause` has put them out of date, or with None that they are up to date."""
    finished = []
    for name in names:
        manifest = run.manifest(name)
        if not manifest:
            continue
        finished.append(name)
        if manifest.get("outdated_by") != cause:
            records.write_record(run.manifest_path(name), manifest | {"outdated_by": cause})
    return finished


def left_behind(plan: Plan, wrote: dict[str, str]) -> list[str]:
    """The stages that read another version of this, and all after them."""
    behind = set()
    for name in STAGES:
        manifest = read(plan, name)
        if manifest and changes(manifest["read"], wrote):
            behind.update([name, *downstream(name)])
    return [name for name in STAGES if name in behind]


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
    stage = STAGES[name]

    def digest_of(part: str) -> str:
        if part != "data":
            return digest(plan, part)
        dataset = manifest["inputs"].get("dataset")
        data = plan.run.result("preprocess")
        return str(data["rows"]) if data and data["dataset"] == dataset else dataset

    # That release had no adapters, so its export and evaluation never read `base/`.
    parts = [part for part in stage.reads if part != "base" or name not in ("export", "evaluate")]
    was_read = {part: digest_of(part) for part in parts}
    outdated_by = _overtaken_by(plan, name, manifest)
    wrote = {}
    if not outdated_by and _is_vouched_for(plan, name, manifest):
        wrote[stage.writes] = digest_of(stage.writes)
    return manifest | {"read": was_read, "wrote": wrote, "outdated_by": outdated_by}


def _overtaken_by(plan: Plan, name: str, manifest: Manifest) -> str | None:
    """A manifest of the first release holds, under `after`, a copy of the result of the stage before."""
    before = {"distill": "pretrain", "export": "distill", "generate": "export", "evaluate": "export"}.get(name)
    if before is None:
        return None
    has_changed = manifest["inputs"]["after"] != plan.run.result(before)
    is_outdated = (read(plan, before) or {}).get("outdated_by")
    return before if has_changed or is_outdated else None


def _is_vouched_for(plan: Plan, name: str, manifest: Manifest) -> bool:
    folder = plan.run / STAGES[name].writes
    if name == "distill":
        return checkpoints.read(folder / f"checkpoint-{manifest['inputs']['stage2.steps']}") is not None
    if folder.name not in PIPELINES:
        return name not in ("generate", "evaluate")
    hashed = [folder / TRANSFORMER]
    if name == "export":
        hashed.append(folder / "scheduler")
    now = records.digest(*hashed)
    return not source.damage(folder, plan.outline) and manifest["result"].get("weights", now) == now
