"""Which files in a run's folder are ours. Any other is a user's, and is never deleted."""

import logging
import os
import re
from collections.abc import Iterator
from itertools import count
from pathlib import Path

log = logging.getLogger(__name__)

MARKER = ".distillgate"
KEPT = "kept"
_WEIGHTS = r"[^/]+\.(json|safetensors|jinja|model)|(merges|vocab)\.txt"
_PIPELINE = rf"model_index\.json|README\.md|sampling\.json|[^/]+/({_WEIGHTS})"
_CHECKPOINT = r"(best/)?checkpoint-\d+/(checkpoint\.json|[^/]+\.safetensors)"
_VALIDATION = r"validation/(watch\.json|step-\d+\.mp4|\w+-[0-9a-f]{32}\.safetensors)"
_SAMPLES = r"summary\.json|report\.html|rows\.png|samples/\w+\.safetensors"
_SAMPLES += r"|(teacher|teacher_few_step|student)(-\d+)?(\.grid)?\.mp4"
_SHARDS = r"data_\d+-\w{16}\.parquet|distillgate-data\.json|contact_sheet\.png|validation_prompts\.json"
_TEXTS = r"[\w-]+\.safetensors"
# By the name of a folder of the root, the paths that we write under it.
FOLDERS = {
    **dict.fromkeys(("base", "teacher", "student"), _PIPELINE),
    **dict.fromkeys(("stage1", "stage2"), rf"settings\.json|{_CHECKPOINT}|{_VALIDATION}"),
    **dict.fromkeys(("evaluation", "comparison"), _SAMPLES),
    **dict.fromkeys(("wandb", "offload"), r".*"),
    "manifests": r"\w+\.json",
    "lora": r"README\.md|pytorch_lora_weights\.safetensors",
    "generated": r"video(-\d+)?\.mp4",
    "raw": r"videos2caption\.json|videos/(\d{3}|astronaut|cat|coffee|rocket)\.mp4",
    "preprocessed": rf"{_SHARDS}|\.distillgate-work/.*|prompts/{_TEXTS}",
    "prompts": _TEXTS,
    "debug": r"stage\d\.jsonl",
    "benchmark": r".*\.(json|gz|mp4)",
}
FILES = ("run.json", "plan.json", "settings.json", "metrics.jsonl", "summary.json", "report.html", "junit.xml")
# What a kill leaves of a file or folder that was being written or removed.
_UNFINISHED = r"\.tmp-[0-9a-f]{12}[^/]*|\.[\w-]+\.(partial|discarded)"


def is_ours(name: str) -> bool:
    """Of an entry of the root."""
    return name in FOLDERS or name in FILES or bool(re.fullmatch(_UNFINISHED, name))


def unused_name(path: Path, pattern: str = "{}-{}") -> Path:
    return next(each for n in count(1) if not os.path.lexists(each := path.with_name(pattern.format(path.name, n))))


def rescue(folder: Path) -> None:
    """Before a folder of a root is removed: move what a user put in it to the same place under `kept/`."""
    root = next((each for each in folder.parents[:3] if (each / MARKER).is_file()), None)
    if root is None or folder.is_symlink() or (top := folder.relative_to(root).parts[0]) not in FOLDERS:
        return
    for path in list(_files(folder)):
        inside = path.relative_to(root / top).as_posix()
        if not re.fullmatch(rf"(?s){FOLDERS[top]}|(.*/)?({_UNFINISHED})(/.*)?", inside):
            target = root / KEPT / top / inside
            target = unused_name(target, "{1}-{0}") if os.path.lexists(target) else target
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
            log.warning("%s is not ours, and its folder is being replaced. It is now %s.", path, target)


def _files(folder: Path) -> Iterator[Path]:
    for parent, subfolders, names in os.walk(folder):
        links = [name for name in subfolders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name) for name in (*names, *links))
