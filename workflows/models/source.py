"""`model.init_from`: a pipeline folder, or the name of one on the Hugging Face hub."""

import json
import logging
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from workflows import models
from workflows.config.schema import Config
from workflows.errors import Refusal, RunError
from workflows.models import hub
from workflows.models.protocol import Family
from workflows.models.published import ARCHITECTURES

log = logging.getLogger(__name__)

# Everything but pickles.
PATTERNS = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model")


def describe(source: str, family: Family) -> dict[str, Any]:
    """The transformer's config, once the source is known to be a whole pipeline. Downloads no weights."""
    if hub.is_folder(source):
        _check_folder(Path(source))
    index, config = (_read_json(source, name) for name in ("model_index.json", "transformer/config.json"))
    family.check_pipeline(index, config, f"model.init_from={source}")
    if hub.is_folder(source) and (absent := [name for name in family.components if not (Path(source) / name).is_dir()]):
        raise Refusal(f"model.init_from={source} lacks {', '.join(absent)}. Give a complete diffusers pipeline.")
    return config


def architecture(config: Config) -> dict[str, Any]:
    """The transformer's config, for an estimate. A published model that we know needs no network."""
    family, source = models.family(config.model.family), config.model.init_from
    family.check_geometry(config.video)
    if source is None:
        return family.mini_config(config.model.mini)
    return ARCHITECTURES[source] if source in ARCHITECTURES and not hub.is_folder(source) else describe(source, family)


def sizes(source: str, family: Family) -> tuple[int, int]:
    """The bytes of the whole pipeline, and of what is still to download. Refuses weights that are out of reach."""
    if hub.is_folder(source):
        return _size_of(Path(source), family), 0
    from huggingface_hub import model_info

    try:
        listed = hub.promptly(lambda: model_info(source, files_metadata=True)).siblings or []
    except Exception as error:
        index = hub.cached(source, "model_index.json")
        if index is None or not _has_weights(index.parent, family):
            raise _out_of_reach(source, error) from None
        return _size_of(index.parent, family), 0
    wanted = _wanted(family)
    files = {file.rfilename: file.size or 0 for file in listed if any(fnmatch(file.rfilename, p) for p in wanted)}
    if not any(name.endswith(".safetensors") for name in files):
        raise Refusal(f"model.init_from={source} has no safetensors weights, and pickles are never loaded.")
    if not any(files.values()):
        log.warning("The hub gives no file sizes for %s, so the disk check leaves its download out.", source)
    return sum(files.values()), sum(size for name, size in files.items() if not hub.cached(source, name))


def fetch(source: str, family: Family) -> Path:
    if hub.is_folder(source):
        return Path(source)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=_wanted(family)))
    except Exception as error:  # The hub client raises its own, httpx's and the system's.
        raise RunError(f"The download of {source} broke: {error}\nRun again: finished files are kept.") from error


def _wanted(family: Family) -> list[str]:
    return ["model_index.json", *(f"{name}/{pattern}" for name in family.components for pattern in PATTERNS)]


def _size_of(folder: Path, family: Family) -> int:
    return sum(path.stat().st_size for pattern in _wanted(family) for path in folder.glob(pattern))


def _has_weights(folder: Path, family: Family) -> bool:
    parts = [folder / name for name in family.components]
    weighted = [part for part in parts if (part / "config.json").exists() and not part.name.startswith("tokenizer")]
    return all(map(Path.is_dir, parts)) and all(any(part.glob("*.safetensors")) for part in weighted)


def _check_folder(folder: Path) -> None:
    if (folder / "checkpoint.json").exists():
        raise Refusal(
            f"model.init_from={folder} is a training checkpoint, not a pipeline. A finished stage 1 is in teacher/. "
            f"Turn a stage-2 checkpoint into student/ with\n"
            f"python -m workflows.export +recipe=kandinsky5 root={folder.parent.parent} export.checkpoint={folder}"
        )
    if not (folder / "model_index.json").is_file():
        problem = "has no model_index.json" if folder.exists() else "does not exist"
        raise Refusal(f"model.init_from={folder} {problem}. Give a diffusers pipeline's folder, or its hub name.")


def _read_json(source: str, name: str) -> dict[str, Any]:
    path = Path(source, name) if hub.is_folder(source) else _download(source, name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"model.init_from={source} has no readable {name}: {error}") from None


def _download(source: str, name: str) -> Path:
    try:
        return hub.download_small(source, name)
    except Exception as error:
        if cached := hub.cached(source, name):
            return cached
        raise _out_of_reach(source, error) from None


def _out_of_reach(source: str, error: Exception) -> Refusal:
    return Refusal(
        f"model.init_from={source} is no folder here, and the Hugging Face hub does not serve it "
        f"({(str(error).strip() or repr(error)).splitlines()[0]}).\nCheck the name, the network and HF_TOKEN; or "
        "download it elsewhere and give its folder; or use scale=mini, which needs no download."
    )
