"""The folder of preprocessed data: which files in it are ours, and the index that says whether they are complete."""

import json
import os
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from oracle.files import write_text
from workflows.core.errors import Refusal
from workflows.core.folder import is_writable_folder, nearest_existing
from workflows.datasets.paths import is_junk

FORMAT_VERSION = 1
INDEX = "distillgate-data.json"
CONTACT_SHEET = "contact_sheet.png"
VALIDATION_PROMPTS = "validation_prompts.json"
WORK = ".distillgate-work"
SHARD_NAME = re.compile(r"data_\d{5,}-(?P<digest>[0-9a-f]{16})\.parquet")


@dataclass
class Index:
    version: int = FORMAT_VERSION
    finished: bool = False
    video_key: str = ""
    text_key: str = ""
    # File name -> size in bytes, in the order of the rows.
    shards: dict[str, int] = field(default_factory=dict)
    # Latent key -> reason, so that a clip is not decoded again only to be skipped again by the same decoder.
    unusable: dict[str, str] = field(default_factory=dict)
    decoder: str = ""
    # By the same keys, what became of each clip that was kept.
    uses: dict[str, Any] = field(default_factory=dict)
    account: dict[str, object] = field(default_factory=dict)

    def write(self, folder: Path) -> None:
        write_text(folder / INDEX, json.dumps(asdict(self), indent=1, ensure_ascii=False) + "\n")


def read_index(folder: Path) -> Index | None:
    """None where we never wrote. A damaged index reads as unfinished: preprocessing rebuilds it from the shards."""
    try:
        fields = json.loads((folder / INDEX).read_bytes())
        if fields["version"] > FORMAT_VERSION:
            raise Refusal(
                f"{folder} holds preprocessed data of format version {fields['version']}, and this distillgate reads "
                f"up to {FORMAT_VERSION}. Upgrade distillgate, or preprocess into another folder."
            )
        index = Index(**fields)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise Refusal(f"{folder / INDEX} cannot be read: {error.strerror}.") from error
    except (ValueError, KeyError, TypeError):
        return Index()
    return index if all(isinstance(part, dict) for part in (index.shards, index.unusable, index.uses)) else Index()


def split_parquet(folder: Path) -> tuple[list[Path], list[Path]]:
    """The Parquet files that we wrote into this folder, and all the others under it. Links are followed once."""
    files, seen = [], set()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        subfolders[:] = [] if real in seen else sorted(name for name in subfolders if not is_junk(name))
        if real not in seen:
            files += [Path(parent, n) for n in names if n.casefold().endswith(".parquet") and not is_junk(n)]
        seen.add(real)
    is_ours = (folder / INDEX).is_file()
    ours = {file for file in files if is_ours and file.parent == folder and SHARD_NAME.fullmatch(file.name)}
    return sorted(ours), sorted(set(files) - ours)


def is_foreign(folder: Path) -> bool:
    """Whether the folder holds Parquet that we did not write."""
    return bool(split_parquet(Path(folder))[1])


def check_output(out: Path, raw_root: Path) -> None:
    """Refuse, changing nothing, a folder that preprocessing must not write to."""
    way_out = "Set data.preprocessed_dir to"
    out, real = Path(out), Path(os.path.realpath(out))
    raw_root = Path(raw_root).parent if os.path.isfile(raw_root) else raw_root  # A manifest stands for its folder.
    if real.is_relative_to(os.path.realpath(raw_root)):
        raise Refusal(
            f"{out} is inside the raw dataset {raw_root}, which is only ever read. {way_out} a folder outside it."
        )
    existing = nearest_existing(real)
    if not existing.is_dir():
        raise Refusal(f"{out} cannot hold preprocessed data, because {existing} is a file. {way_out} a folder.")
    if not is_writable_folder(existing):
        raise Refusal(f"{existing} is not writable. {way_out} a folder that is.")
    if foreign := split_parquet(out)[1]:
        raise Refusal(
            f"{out} holds Parquet that distillgate did not write, such as {foreign[0].relative_to(out)}. "
            f"{way_out} another folder, or train on that Parquet as it is, without preprocessing."
        )
    if read_index(out) is None:
        for name in (VALIDATION_PROMPTS, CONTACT_SHEET):
            if os.path.lexists(out / name):
                raise Refusal(f"Preprocessing would replace {out / name}, which is not ours. {way_out} another folder.")
