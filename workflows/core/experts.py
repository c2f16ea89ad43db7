"""The names of a two-expert model's parts. One expert denoises from the boundary's sigma up, and the other below it."""

import re
from pathlib import Path

# The components of a diffusers pipeline. Every family has the first.
TRANSFORMER, TRANSFORMER_2 = "transformer", "transformer_2"
EXPERTS = {TRANSFORMER: "high_noise", TRANSFORMER_2: "low_noise"}


def in_words(component: str) -> str:
    return f"{EXPERTS[component].replace('_', '-')} expert"


def named_by(file: Path) -> str | None:
    """The component that a file's name says it is for. Both experts have the same tensors, so no shape can say."""
    found = [part for part, name in EXPERTS.items() if re.search(name.replace("_", "[-_ ]?"), file.name, re.IGNORECASE)]
    return found[0] if len(found) == 1 else None


def adapters_in(folder: Path) -> dict[str, list[Path]]:
    """By component, the files of a folder that are named for its expert. A pipeline's folder has none."""
    found: dict[str, list[Path]] = {}
    if not (folder / "model_index.json").exists():
        for file in sorted(folder.glob("*.safetensors")):
            if component := named_by(file):
                found.setdefault(component, []).append(file)
    return found


def adapter_files(adapter: Path) -> dict[str, Path]:
    """By component. An adapter is one file, or for two experts a folder with a file for each."""
    if adapter.is_dir():
        return {component: files[0] for component, files in adapters_in(adapter).items()}
    return {TRANSFORMER: adapter}
