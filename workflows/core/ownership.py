"""Which files in a run's folder are ours. Any other is a user's, and is never deleted."""

import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from workflows.core.chain import ENCODED_TEXTS, EVALUATION_FILES, STAGES

log = logging.getLogger(__name__)

MARKER = ".distillgate"
KEPT = "kept"
# What belongs to no one stage. The stages list their own files, in `chain.py`.
FILES = ("run.json", "plan.json", "settings.json", "metrics.jsonl", "summary.json", "report.html", "junit.xml")
_SHARED_FOLDERS = {
    "manifests": (r"\w+\.json",),
    "prompts": (ENCODED_TEXTS,),
    "inputs": (r"(libraries|data\.prompts|(generation|evaluation)\.prompt_file)\.json",),
    "wandb": (r".*",),
    "offload": (r".*",),
    "benchmark": (r".*\.(json|gz|mp4)",),
    "comparison": (*EVALUATION_FILES, r"prompt-\d+\.mp4", r"summary\.json", r"report\.html"),
}
# What a kill leaves of a file or folder that was being written or removed.
_UNFINISHED = r"\.tmp-[0-9a-f]{12}[^/]*|\.[\w-]+\.(partial|discarded)"


def _patterns(folder: str) -> list[str]:
    """Of the files that we write in that folder of the root. There are none for a user's folder."""
    patterns = list(_SHARED_FOLDERS.get(folder, ()))
    for stage in STAGES.values():
        patterns += stage.files.get(folder, ())
    return patterns


def is_ours(name: str) -> bool:
    """Whether a file or folder of this name, directly in the root, is ours."""
    return name in FILES or bool(_patterns(name)) or bool(re.fullmatch(_UNFINISHED, name))


def is_our_file(folder: str, path: str) -> bool:
    """`path` is relative to `folder`, which is one of the root's."""
    if any(re.fullmatch(_UNFINISHED, part) for part in path.split("/")):
        return True
    return any(re.fullmatch(pattern, path, re.DOTALL) for pattern in _patterns(folder))


def unused_name(path: Path, pattern: str = "{name}-{number}") -> Path:
    number = 1
    while True:
        candidate = path.with_name(pattern.format(name=path.name, number=number))
        if not os.path.lexists(candidate):
            return candidate
        number += 1


def rescue(folder: Path) -> None:
    """Before a folder of a root is removed: move what a user put in it to the same place under `kept/`."""
    root = next((each for each in folder.parents[:3] if (each / MARKER).is_file()), None)
    if root is None or folder.is_symlink():
        return
    top = folder.relative_to(root).parts[0]
    if not _patterns(top):
        return
    for path in list(_files(folder)):
        inside = path.relative_to(root / top).as_posix()
        if is_our_file(top, inside):
            continue
        target = root / KEPT / top / inside
        if os.path.lexists(target):
            target = unused_name(target, "{number}-{name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        path.rename(target)
        log.warning("%s is not ours, and its folder is being replaced. It is now %s.", path, target)


def _files(folder: Path) -> Iterator[Path]:
    for parent, subfolders, names in os.walk(folder):
        links = [name for name in subfolders if Path(parent, name).is_symlink()]
        for name in (*names, *links):
            yield Path(parent, name)
