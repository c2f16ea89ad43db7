"""`model.init_from`: a pipeline folder, or the name of one on the Hugging Face hub."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError, safe_open

from workflows import models
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal, RunError, first_line
from workflows.models import hub
from workflows.models.protocol import Architecture, Outline, with_weights

# Everything but pickles.
PATTERNS = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model")


@dataclass(frozen=True)
class PipelineInfo:
    architecture: Architecture
    size: int
    to_download: int = 0
    parts: dict[str, int] = field(default_factory=dict)
    """The bytes of each component's weights."""
    pinned: str | None = field(default=None, compare=False)
    """Of a hub model, NAME@COMMIT."""


def inspect(source: str, outline: Outline, key: str = "model.init_from") -> PipelineInfo:
    """Refuses what is not a whole pipeline within reach. Downloads no weights."""
    name, wanted = f"{key}={source}", _wanted(outline)
    pinned = None
    if hub.is_folder(source):
        _refuse_other_folders(folder := Path(source), name)
    else:
        outline.check_name(hub.split(source)[0])
        try:
            folder, silence = hub.reach(source, ["model_index.json", "*/config.json"])
            pinned = f"{hub.split(source)[0]}@{folder.name}"  # The cache names a snapshot by its commit.
            if not silence:
                files = hub.promptly(lambda: hub.download(source, wanted, dry_run=True))
            elif damage(folder, outline):
                raise silence
        except Exception as error:
            raise Refusal(
                f"{name} is no folder here, and the Hugging Face hub does not serve it ({first_line(error)}).\n"
                "Check the name, the network and HF_TOKEN; or download it elsewhere and give its folder; or use "
                "scale=mini, which needs no download."
            ) from None
        if not silence:
            if not any(file.filename.endswith(".safetensors") for file in files):
                raise Refusal(f"{name} has no safetensors weights, and pickles are never loaded.")
            parts: Counter[str] = Counter()
            for file in files:
                parts[file.filename.partition("/")[0]] += file.file_size or 0
            absent = sum(file.file_size or 0 for file in files if file.will_download)
            return PipelineInfo(describe(folder, outline, name), parts.total(), absent, dict(parts), pinned)
    architecture = describe(folder, outline, name)
    if fault := damage(folder, outline):
        raise Refusal(f"{name} is not whole: {fault}. Give a complete diffusers pipeline.")
    total = sum(path.stat().st_size for pattern in wanted for path in folder.glob(pattern))
    return PipelineInfo(architecture, total, 0, sizes(folder), pinned)


def sizes(folder: Path) -> dict[str, int]:
    return {part.name: sum(path.stat().st_size for path in part.glob("*.safetensors")) for part in folder.glob("*/")}


def architecture(config: Config) -> Architecture:
    """For an estimate: it needs no weights, and for a published model that we know, no network."""
    outline, source = models.outline(config.model.family), config.model.init_from
    outline.check_geometry(config.video)
    for bucket in config.buckets:
        models.check_bucket(config, bucket)
    if source is None:
        return outline.mini_architecture(config.model.mini)
    if hub.is_folder(source):
        return describe(Path(source), outline, f"model.init_from={source}")
    return outline.published.get(hub.split(source)[0]) or inspect(source, outline).architecture


def describe(folder: Path, outline: Outline, name: str) -> Architecture:
    files = {part: folder / part / "config.json" for part in with_weights(outline)}
    found: Architecture = {}
    for part, path in ({"model_index": folder / "model_index.json"} | files).items():
        try:
            if path.exists() or part in ("model_index", "transformer"):
                found[part] = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise Refusal(f"{name} has no readable {path.relative_to(folder)}: {error}") from None
    outline.check_architecture(found, name)
    return found


def damage(folder: Path, outline: Outline) -> str | None:
    """Why the pipeline would not load, as far as its listing and the headers of its weights tell."""
    for name in outline.components:
        part = path = folder / name
        if name in outline.optional and not _is_listed(folder, name):
            continue
        if not any(part.glob("config.json" if name in with_weights(outline) else "*")):
            return f"it lacks {name}"
        try:
            weights = set(part.glob("*.safetensors"))
            for path in part.glob("*.safetensors.index.json"):
                weights |= {part / shard for shard in json.loads(path.read_bytes())["weight_map"].values()}
            for path in sorted(weights):
                safe_open(path, "numpy")
        except (OSError, ValueError, KeyError, TypeError, SafetensorError):
            return f"{name}/{path.name} is {'cut short or damaged' if path.exists() else 'missing'}"
        if name in with_weights(outline) and not weights:
            return f"{name} has no safetensors weights, and pickles are never loaded"
    return None


def _is_listed(folder: Path, component: str) -> bool:
    try:
        return any(json.loads((folder / "model_index.json").read_bytes()).get(component) or ())
    except (OSError, ValueError):
        return True


def fetch(source: str, outline: Outline, *more: str) -> Path:
    if hub.is_folder(source):
        return Path(source)
    try:
        folder, silence = hub.reach(source, ["model_index.json"])
        wanted = [*_wanted(outline), *more]
        return folder if silence else Path(hub.download(source, wanted))
    except Exception as error:
        raise RunError(f"The download of {source} broke: {error}\nRun again: finished files are kept.") from error


def tokenizers(source: str, outline: Outline) -> Path:
    """A folder that has at least those of the pipeline."""
    names = [f"{name}/*" for name, kind in outline.components.items() if kind == "tokenizer"]
    return Path(source) if hub.is_folder(source) else hub.reach(source, ["model_index.json", *names])[0]


def _wanted(outline: Outline) -> list[str]:
    return ["model_index.json", *(f"{name}/{pattern}" for name in outline.components for pattern in PATTERNS)]


def _refuse_other_folders(folder: Path, name: str) -> None:
    if (folder / "checkpoint.json").exists():
        raise Refusal(
            f"{name} is a training checkpoint, not a pipeline. A finished stage 1 is in teacher/. "
            f"Turn a stage-2 checkpoint into student/ with\n"
            f"python -m workflows.export root={folder.parent.parent} export.checkpoint={folder}"
        )
    if not (folder / "model_index.json").is_file():
        problem = "has no model_index.json" if folder.exists() else "does not exist"
        raise Refusal(f"{name} {problem}. Give a diffusers pipeline's folder, or its hub name.")
