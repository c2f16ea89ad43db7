"""Gives a run what an earlier run of its sweep has made with the same settings.

Files are hard-linked, so each root is whole by itself. The run checks them by their digests, as on any resume.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

from oracle.files import atomic_path
from workflows.core import records
from workflows.core.chain import MODEL, PRECISION, STAGES
from workflows.core.config.compose import is_under, settings_of
from workflows.core.config.schema import Config
from workflows.core.folder import RunFolder

ENCODED_BY = (*MODEL, *PRECISION, "scale", "video", "data", "device")
# By stage: its folders, and the keys that two runs must agree on.
SHARED = {
    "base": (("base",), ENCODED_BY),
    "preprocess": (("raw", "preprocessed", "prompts"), ENCODED_BY),
    "pretrain": (("teacher",), (*ENCODED_BY, *STAGES["pretrain"].keys)),
}
# What validation draws of the teacher depends on none of these.
OF_THE_STUDENT = (
    "root",
    "stage2",
    "method",
    "validation",
    "checkpoint",
    "export",
    "model.lora_rank",
    "model.lora_layers",
)


def give(config: Config, earlier: Iterable[Config]) -> None:
    run = RunFolder(Path(config.root))
    with run.claim(config.scale, clear=False):
        for other in earlier:
            theirs, differing = RunFolder(Path(other.root)), _differing(config, other)
            for stage, (folders, keys) in SHARED.items():
                if not run.manifest(stage) and theirs.manifest(stage) and not any(is_under(x, keys) for x in differing):
                    _link_stage(theirs, run, stage, folders)
            if _have_one_teacher(config, other) and not run.manifest("evaluate"):
                _link_files(theirs, run, "evaluation/samples/*.safetensors")  # They are named by what they depend on.
                if all(is_under(key, OF_THE_STUDENT) for key in differing):
                    _link_files(theirs, run, "stage2/validation/teacher-*.safetensors")
                    _link_files(theirs, run, "stage2/validation/start-*.safetensors")


def _differing(one: Config, other: Config) -> list[str]:
    ours, theirs = settings_of(one), settings_of(other)
    return [key for key in ours if ours[key] != theirs[key]]


def _have_one_teacher(one: Config, other: Config) -> bool:
    keys = SHARED["pretrain"][1] if one.stage1.steps or other.stage1.steps else ENCODED_BY
    return not any(is_under(key, keys) for key in _differing(one, other))


def _link_stage(theirs: RunFolder, run: RunFolder, stage: str, folders: Iterable[str]) -> None:
    for name in folders:
        if (theirs / name).is_dir():
            records.link_folder(theirs / name, run / name)
    # Last, as it is the proof that the stage is finished.
    with atomic_path(run.manifest_path(stage)) as partial:
        shutil.copyfile(theirs.manifest_path(stage), partial)


def _link_files(theirs: RunFolder, run: RunFolder, pattern: str) -> None:
    for path in theirs.root.glob(pattern):
        target = run.root / path.relative_to(theirs.root)
        if not target.exists():
            records.link_file(path, target)
