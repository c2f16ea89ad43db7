"""`model.init_from`: a pipeline folder, or the name of one on the Hugging Face hub."""

import json
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from workflows import models
from workflows.core import records
from workflows.core.config.printing import command
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal, RunError, first_line
from workflows.core.experts import EXPERTS
from workflows.core.ownership import MARKER
from workflows.models import hub
from workflows.models.protocol import TRANSFORMER, Architecture, Outline, with_weights

# Everything but pickles.
PATTERNS = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model")
LIBRARIES = ("diffusers", "transformers")
WEIGHT_NAMES = ("diffusion_pytorch_model.safetensors", "model.safetensors")


@dataclass(frozen=True)
class PipelineInfo:
    architecture: Architecture
    size: int
    to_download: int = 0
    parts: dict[str, int] = field(default_factory=dict)
    """The bytes of each component's weights."""
    pinned: str | None = field(default=None, compare=False)
    """Of a hub model, NAME@COMMIT."""


def inspect(
    source: str, outline: Outline, key: str = "model.init_from", replaced: Collection[str] = ()
) -> PipelineInfo:
    """Refuses what is not a whole pipeline within reach. Downloads no weights.

    Single files take the place of the `replaced` components, of which only the config is needed.
    """
    name = f"{key}={source}"
    if hub.is_folder(source):
        _refuse_other_folders(Path(source), name)
        return _inspect_folder(Path(source), outline, name, replaced)

    repository, _ = hub.split(source)
    outline.check_name(repository)
    try:
        folder, hub_error = hub.reach(source, ["model_index.json", "*/config.json"])
        if hub_error is None:
            files = hub.promptly(lambda: hub.download(source, _wanted(outline, replaced), dry_run=True))
        elif damage(folder, outline, replaced):  # The cached copy is not whole either.
            raise hub_error
    except Exception as error:
        raise Refusal(
            f"{name} is no folder here, and the Hugging Face hub does not serve it ({first_line(error)}).\n"
            "Check the name, the network and HF_TOKEN; or download it elsewhere and give its folder; or use "
            "scale=mini, which needs no download."
        ) from None
    pinned = f"{repository}@{folder.name}"  # The cache names a snapshot by its commit.
    if hub_error is not None:
        return replace(_inspect_folder(folder, outline, name, replaced), pinned=pinned)

    if not any(file.filename.endswith(".safetensors") for file in files):
        raise Refusal(f"{name} has no safetensors weights, and pickles are never loaded.")
    parts: Counter[str] = Counter()
    for file in files:
        parts[file.filename.partition("/")[0]] += file.file_size or 0
    absent = sum(file.file_size or 0 for file in files if file.will_download)
    return PipelineInfo(describe(folder, outline, name), parts.total(), absent, dict(parts), pinned)


def _inspect_folder(folder: Path, outline: Outline, name: str, replaced: Collection[str]) -> PipelineInfo:
    architecture = describe(folder, outline, name)
    if fault := damage(folder, outline, replaced):
        raise Refusal(f"{name} is not whole: {fault}. Give a complete diffusers pipeline.")
    total = sum(path.stat().st_size for pattern in _wanted(outline, replaced) for path in folder.glob(pattern))
    return PipelineInfo(architecture, total, 0, sizes(folder))


def sizes(folder: Path) -> dict[str, int]:
    return {part.name: sum(path.stat().st_size for path in part.glob("*.safetensors")) for part in folder.glob("*/")}


def digest_of_transformers(pipeline: Path) -> str:
    return records.digest(*(pipeline / component for component in EXPERTS))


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
            if path.exists() or part in ("model_index", TRANSFORMER):
                found[part] = dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise Refusal(f"{name} has no readable {path.relative_to(folder)}: {error}") from None
    outline.check_architecture(found, name)
    return found


def damage(folder: Path, outline: Outline, replaced: Collection[str] = ()) -> str | None:
    """Why the pipeline would not load, as far as its listing and the headers of its weights tell."""
    listing = _listing(folder)
    for name in outline.components:
        library, *_ = listing.get(name) or [None]
        if name in outline.optional and listing and not library:
            continue
        has_weights = name in with_weights(outline)
        if not any((folder / name).glob("config.json" if has_weights else "*")):
            return f"it lacks {name}"
        if name in replaced:
            continue
        if has_weights and (fault := _damage_to_weights(folder / name, library in LIBRARIES)):
            return fault
    return None


def _damage_to_weights(component: Path, has_usual_names: bool) -> str | None:
    """A plug-in's own class may name its files as it likes."""
    try:
        files = weight_files(component)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return f"the index of {component.name} is cut short or damaged"
    if not files and not has_usual_names:
        files = sorted(component.glob("*.safetensors"))
    if not files:
        others = sorted(path.name for path in component.glob("*.safetensors"))
        if others:
            return (
                f"{component.name} holds {others[0]}, and no weights under the usual name. "
                "If that is a variant, such as bf16, load the pipeline in diffusers and save it with no variant"
            )
        return f"{component.name} has no safetensors weights, and pickles are never loaded"
    for path in files:
        try:
            safe_open(path, "numpy")
        except (OSError, SafetensorError):
            return f"{component.name}/{path.name} is {'cut short or damaged' if path.exists() else 'missing'}"
    return None


def weight_files(component: Path) -> list[Path]:
    """The files that diffusers or transformers would load. A variant's, such as model.bf16.safetensors, are not."""
    for name in WEIGHT_NAMES:
        index = component / f"{name}.index.json"
        if index.exists():
            return sorted({component / shard for shard in json.loads(index.read_bytes())["weight_map"].values()})
        if (component / name).exists():
            return [component / name]
    return []


def _listing(folder: Path) -> dict[str, Any]:
    """By component, its library and class. `describe` refuses an index that cannot be read."""
    try:
        return dict(json.loads((folder / "model_index.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def fetch(source: str, outline: Outline, *more: str, replaced: Collection[str] = ()) -> Path:
    if hub.is_folder(source):
        return Path(source)
    try:
        cached, hub_error = hub.reach(source, ["model_index.json"])
        if hub_error is not None:
            return cached
        return Path(hub.download(source, [*_wanted(outline, replaced), *more]))
    except Exception as error:
        raise RunError(f"The download of {source} broke: {error}\nRun again: finished files are kept.") from error


def tokenizers(source: str, outline: Outline) -> Path:
    """A folder that has at least those of the pipeline."""
    names = [f"{name}/*" for name, kind in outline.components.items() if kind == "tokenizer"]
    return Path(source) if hub.is_folder(source) else hub.reach(source, ["model_index.json", *names])[0]


def _wanted(outline: Outline, replaced: Collection[str]) -> list[str]:
    wanted = ["model_index.json"]
    for name in outline.components:
        patterns = ["config.json"] if name in replaced else PATTERNS
        wanted += [f"{name}/{pattern}" for pattern in patterns]
    return wanted


def _refuse_other_folders(folder: Path, name: str) -> None:
    if (folder / "checkpoint.json").exists():
        root = next((each for each in folder.parents[:3] if (each / MARKER).is_file()), "ROOT")
        raise Refusal(
            f"{name} is a training checkpoint, not a pipeline. A finished stage 1 is in teacher/. "
            f"Turn a stage-2 checkpoint into student/ with\n"
            f"{command('export', {'root': root, 'export.checkpoint': folder})}"
        )
    if folder.is_file():
        raise Refusal(f"{name} is a file. Name its model's pipeline there, and give the file as model.transformer.")
    if not (folder / "model_index.json").is_file():
        problem = "has no model_index.json" if folder.exists() else "does not exist"
        raise Refusal(f"{name} {problem}. Give a diffusers pipeline's folder, or its hub name.")
