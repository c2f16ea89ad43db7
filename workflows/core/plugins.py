"""Model families that other packages bring, through an entry point."""

from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

GROUP = "distillgate.families"


@cache
def installed() -> dict[str, list[str]]:
    """By family, the packages that claim that name."""
    found: dict[str, list[str]] = {}
    for entry in entry_points(group=GROUP):
        found.setdefault(entry.name, []).append(entry.value.partition(":")[0].strip())
    return found


def recipe_folders() -> list[Path]:
    """The `recipes/` of each. They are found without importing anything, so a broken family stops only its own runs."""
    folders: list[Path] = []
    for packages in installed().values():
        for package in packages:
            top, *rest = package.split(".")
            spec = find_spec(top)
            if spec and spec.submodule_search_locations:
                folders += [Path(place, *rest, "recipes") for place in spec.submodule_search_locations]
    return [folder for folder in dict.fromkeys(folders) if folder.is_dir()]
