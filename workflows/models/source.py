"""`model.init_from`: a pipeline folder, or the name of one on the Hugging Face hub."""

import json
import re
from pathlib import Path
from typing import Any

from workflows.errors import Refusal, RunError
from workflows.models.protocol import Family

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Everything but pickles.
PATTERNS = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model")


def is_folder(source: str) -> bool:
    return Path(source).exists() or not HUB_NAME.fullmatch(source)


def describe(source: str, family: Family) -> dict[str, Any]:
    """The transformer's config, once the source is known to be a whole pipeline. Downloads no weights."""
    if is_folder(source):
        _check_folder(Path(source))
    index, config = (_read_json(source, name) for name in ("model_index.json", "transformer/config.json"))
    family.check_pipeline(index, config, f"model.init_from={source}")
    if is_folder(source) and (absent := [name for name in family.components if not (Path(source) / name).is_dir()]):
        raise Refusal(f"model.init_from={source} lacks {', '.join(absent)}. Give a complete diffusers pipeline.")
    return config


def fetch(source: str, family: Family) -> Path:
    if is_folder(source):
        return Path(source)
    from huggingface_hub import snapshot_download

    wanted = ["model_index.json", *(f"{name}/{pattern}" for name in family.components for pattern in PATTERNS)]
    try:
        return Path(snapshot_download(source, allow_patterns=wanted))
    except Exception as error:  # The hub client raises its own, httpx's and the system's.
        raise RunError(f"The download of {source} broke: {error}\nRun again: finished files are kept.") from error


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
    path = Path(source, name) if is_folder(source) else _download(source, name)
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise Refusal(f"model.init_from={source} has no readable {name}: {error}") from None


def _download(source: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(source, name))
    except Exception as error:
        raise Refusal(
            f"model.init_from={source} is no folder here, and the Hugging Face hub does not serve it "
            f"({str(error).strip().splitlines()[0]}).\nCheck the name, the network and HF_TOKEN; or download it "
            "elsewhere and give its folder; or use scale=mini, which needs no download."
        ) from None
