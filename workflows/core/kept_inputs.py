"""`inputs/`: the prompts that a run read and the libraries that it ran on, so that its root can repeat it."""

import platform
from collections.abc import Iterable
from importlib.metadata import distributions
from pathlib import Path

from workflows.core import records
from workflows.core.config.compose import changes
from workflows.core.folder import RunFolder

FOLDER = "inputs"
PROMPT_KEYS = ("data.prompts", "generation.prompt_file", "evaluation.prompt_file")
# Those whose version can change a result.
LIBRARIES = (
    *("distillgate", "torch", "torchvision", "triton", "diffusers", "transformers", "tokenizers", "peft"),
    *("accelerate", "safetensors", "numpy", "pillow", "av", "ftfy"),
)


def prompts_of(run: RunFolder, key: str) -> Path:
    return run / FOLDER / f"{key}.json"


def keep_prompts(run: RunFolder, key: str, requests: Iterable[tuple[str, str]]) -> None:
    """As a prompt file. Each request is a prompt and its image, which stays where it is."""
    rows = [{"prompt": prompt, "image": image} if image else {"prompt": prompt} for prompt, image in requests]
    records.write_record(prompts_of(run, key), {"prompts": rows})


def libraries() -> dict[str, str]:
    installed = {each.name.lower(): each.version for each in distributions() if each.name}
    return {"python": platform.python_version()} | {name: installed[name] for name in LIBRARIES if name in installed}


def keep_libraries(run: RunFolder) -> None:
    records.write_record(run / FOLDER / "libraries.json", {"libraries": libraries()})


def changed_libraries(run: RunFolder) -> list[str]:
    kept = records.read_record(run / FOLDER / "libraries.json") or {}
    return changes(kept.get("libraries", {}), libraries())
