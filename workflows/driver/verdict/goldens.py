"""Where a run's golden is, and whether it is a golden for this run."""

import re
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

import recipes
from oracle.golden import load_golden
from oracle.goldens import sidecar
from workflows.core.chain import CUTTING
from workflows.core.config.compose import changes, with_settings
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.folder import require_writable
from workflows.datasets import images
from workflows.datasets.sample import SAMPLES
from workflows.evaluation import signature
from workflows.models.overlay import Overlay
from workflows.stages import resume
from workflows.stages.plan import Case, Plan

REFERENCES = Path("data", "references")
_PACKAGE = Path(recipes.__file__).parent
RECORD = "Record one with DISTILLGATE_WRITE_REFERENCE=1 (or KANDINSKY5_E2E_WRITE_REFERENCE=1)"
WITHOUT = "or judge without one: oracle.reference=null"
HYPERPARAMETERS = ("seed", "model", "stage1", "stage2", "method", "export.weights", "attention", "debug", *CUTTING)


def device_name(device: str) -> str:
    return "cpu" if device == "cpu" else torch.cuda.get_device_name(0)


def locate(config: Config) -> Path | None:
    """`auto` looks in the working directory, then in the checkout or the wheel. It records in the working directory."""
    if config.oracle.reference != "auto":
        return None if config.oracle.reference is None else Path(config.oracle.reference)
    folder = Path(config.name, f"{config.scale}-prompts" if config.data.prompts else config.scale)
    if config.data.sample == "changing_dots":  # The plain name is taken by the released goldens, of `dots`.
        folder = folder.with_name(f"{folder.name}-changing")
    if config.oracle.per_device:  # The whole name, never a part of it: a B200's golden is not a GB200's.
        folder /= re.sub(r"\W+", "-", device_name(config.device).lower())
    places = [top / folder / "video.mp4" for top in (REFERENCES, _PACKAGE.parent / REFERENCES, _PACKAGE / "references")]
    if config.oracle.write_reference:
        return places[0]
    for place in places:
        if place.exists():
            return place
    # We ship none for a user's prompts. Only a nightly run must have one.
    return None if config.data.prompts and config.scale != "nightly" else places[0]


def provenance(plan: Plan, case: Case) -> dict[str, Any]:
    config = plan.config
    chosen = resume.chosen(config, HYPERPARAMETERS)
    if config.model.init_from and Path(config.model.init_from).exists():
        chosen["model.init_from"] = Path(config.model.init_from).resolve().name
    overlay = Overlay.of(config.model)
    chosen |= {f"model.{component}": path.name for component, path in overlay.transformers.items()}
    chosen["model.loras"] = list(map(str, overlay.loras))
    return {
        "prompt": case.request.prompt,
        "image": images.digest(case.request.image),
        "seed": config.generation.seed,
        "geometry": asdict(config.video),
        "dataset": plan.dataset,
        "prompts": plan.prompts,
        "source": plan.source,
        "device": device_name(config.device),
        "settings": chosen,
        "libraries": {name: version(name) for name in ("torch", "diffusers", "transformers")},
    }


def pinned_source(plan: Plan) -> str | None:
    """The golden's commit of the hub model, so that no upload can turn the gate red. Recording takes the newest."""
    if not plan.golden or plan.config.oracle.write_reference:
        return None
    pinned = (load_golden(Path(plan.golden)).provenance or {}).get("source")
    return pinned if isinstance(pinned, str) and pinned.startswith(f"{plan.config.model.init_from}@") else None


def first_release_settings(config: Config) -> dict[str, Any]:
    """Those of the golden, if it is to be judged against and was recorded before goldens had a training signature."""
    golden = locate(config)
    if not golden or config.oracle.write_reference or not golden.is_file():
        return {}
    recorded = load_golden(golden).provenance or {}
    return {} if "training" in recorded else dict(recorded.get("settings", {}))


def is_of_plain_dots(config: Config) -> bool:
    """Whether the golden at hand was recorded when the toy world of image-to-video was still `dots`."""
    golden = locate(config)
    if not golden or config.oracle.write_reference:
        return False
    if config.oracle.reference == "auto":  # An older one counts only if the user keeps no newer one.
        golden = locate(with_settings(config, {"data.sample": "dots"}))
        if not golden or not golden.is_relative_to(REFERENCES) or golden.parent.with_name("toy-changing").exists():
            return False
    recorded = load_golden(golden).provenance if golden.is_file() else None
    return (recorded or {}).get("dataset") == SAMPLES["dots"].fingerprint()


def check_place(config: Config, golden: Path, good: list[Path]) -> None:
    """It must be there, or be possible to record. `good` are the clips that its limits are to let pass."""
    if config.oracle.write_reference:
        _check_recordable(config, golden, good)
    elif not golden.exists():
        others = sorted(path.parent.name for path in golden.parent.parent.glob("*/video.mp4"))
        devices = f" There are goldens for: {', '.join(others)}." if config.oracle.per_device and others else ""
        raise Refusal(f"There is no golden at {golden}.{devices}\n{RECORD}, {WITHOUT}.")


def check(plan: Plan) -> list[str]:
    """Refuse a golden that answers another question. Returns the differences that are the gate's to judge."""
    notes = []
    for case in plan.cases:
        if golden := plan.golden_of(case):
            check_place(plan.config, golden, good_clips(plan, case))
            if not plan.config.oracle.write_reference:
                notes += _compare(plan, case, golden)
    return list(dict.fromkeys(notes))


def _compare(plan: Plan, case: Case, golden: Path) -> list[str]:
    found = load_golden(golden)
    ours = provenance(plan, case)
    video = plan.config.video
    recorded = found.provenance or {}
    mismatches = changes(recorded, {key: ours[key] for key in ("prompt", "image", "seed")})
    shape = found.geometry
    if (shape.frames, shape.width, shape.height) != (video.num_frames, video.width, video.height) or (
        shape.fps is not None and abs(shape.fps - video.fps) > 0.01
    ):
        mismatches.append(f"geometry: {shape} -> {video}")
    if recorded.get("dataset", plan.dataset) != plan.dataset or recorded.get("prompts", plan.prompts) != plan.prompts:
        mismatches.append("dataset: other clips or captions, or other prompts")
    if mismatches:
        listed = "".join(f"\n  {mismatch}" for mismatch in mismatches)
        raise Refusal(
            f"The golden {golden} was recorded for another run:{listed}\n{RECORD} and oracle.reference=PATH, {WITHOUT}."
        )
    notes = []
    if signature.of_golden(recorded, str(golden)) is None:
        notes.append(
            f"{golden} has no training signature, so this run's training is not compared with it. Record it again."
        )
    if not recorded:
        unknown = "its prompt, seed and dataset could not be compared with this run's"
        return [f"{golden} has no provenance, so {unknown}.", *notes]
    changed = changes(recorded, {"device": ours["device"]})
    for part in ("settings", "libraries"):
        changed += changes(recorded.get(part, {}), ours[part])
    return [*notes, *(f"Changed since the golden was recorded: {change}" for change in changed)]


def good_clips(plan: Plan, case: Case) -> list[Path]:
    return [case.numbered(clip) for clip in plan.config.oracle.good]


def tolerance_to_record(config: Config) -> str:
    """Another GPU, driver or kernel gives another video. A CPU repeats itself."""
    usual = "exact" if config.device == "cpu" else "rerun"
    return usual if config.oracle.tolerance == "auto" else config.oracle.tolerance


def _check_recordable(config: Config, golden: Path, good: list[Path]) -> None:
    if golden.suffix.lower() != ".mp4" or golden.is_dir():
        raise Refusal(f"oracle.reference={golden} must name an .mp4 file to record to.")
    require_writable(golden.parent, f"The golden cannot be recorded at {golden}")
    if config.data.raw_dir and golden.resolve().is_relative_to(Path(config.data.raw_dir).resolve()):
        raise Refusal(f"oracle.reference={golden} lies in the raw dataset, which is only ever read. Record elsewhere.")
    if absent := [clip for clip in good if not clip.is_file()]:
        raise Refusal(f"oracle.good names {absent[0]}, which is no file.")
    sidecar.replaceable(golden)
