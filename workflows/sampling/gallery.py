"""A folder of generated videos, named as VBench wants them, and the record of what each was made from.

The record and the page lie beside the folder: VBench takes the videos' extension from whichever file is listed first.
"""

import hashlib
import json
import os
import re
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oracle.files import write_text
from workflows.core import records
from workflows.core.errors import Refusal
from workflows.core.folder import locked, require_writable

# Of 255, less the seed's number and the extension.
NAME_BYTES = 240
_UNSAFE = re.compile(
    r'[\\/:*?"<>|\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]|^[-.~ ]|(?i:^(con|prn|aux|nul|com\d|lpt\d)\.)'
)
# By file name, what a video is made from.
Recipes = Mapping[str, dict[str, Any]]


def stems(prompts: Iterable[str], keeps_case: bool) -> dict[str, str]:
    """A name for each prompt: itself, or with a hash if it is unsafe, too long, or would collide with another.

    `keeps_case` says whether the disk tells `A` from `a`.
    """
    found: dict[str, str] = {}
    taken: set[str] = set()
    for prompt in dict.fromkeys(prompts):
        stem = _UNSAFE.sub("_", prompt)
        if stem != prompt or len(stem.encode()) > NAME_BYTES or _as_on_disk(stem, keeps_case) in taken:
            start = stem.encode()[: NAME_BYTES // 2].decode(errors="ignore")
            stem = f"{start}~{hashlib.sha256(prompt.encode()).hexdigest()[:16]}"
        found[prompt] = stem
        taken.add(_as_on_disk(stem, keeps_case))
    return found


def _as_on_disk(name: str, keeps_case: bool) -> str:
    return unicodedata.normalize("NFC", name if keeps_case else name.casefold())


@dataclass(frozen=True)
class Gallery:
    folder: Path

    def beside(self, suffix: str) -> Path:
        whole = Path(os.path.abspath(self.folder))
        return whole.with_name(f"{whole.name}{suffix}")

    def check_usable(self) -> None:
        if not Path(os.path.abspath(self.folder)).name:
            raise Refusal("generation.output_dir is the top of the file system. Name a folder.")
        for place in (self.folder, self.beside("").parent):
            require_writable(place, f"generation.output_dir={self.folder} cannot be used")
        if self._recorded() is None:
            for suffix in (".json", ".html", ".prompts.json"):
                if os.path.lexists(self.beside(suffix)):
                    raise Refusal(
                        f"Generating would replace {self.beside(suffix)}, which is not ours. Choose another output_dir."
                    )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """One command at a time: two would record one model's videos as the other's."""
        self.folder.mkdir(parents=True, exist_ok=True)
        busy = f"generation.output_dir={self.folder} is in use by another command. Wait for it, or choose another."
        # NFS locks only a file that is open for writing, and VBench wants no other file in the folder.
        whole = self.folder.resolve()
        with locked(whole.with_name(f".{whole.name}.lock"), busy):
            yield

    def require_shared(self) -> None:
        if not self.beside(".json").exists():
            raise Refusal(f"generation.output_dir={self.folder} is not the same folder on every node.")

    def keeps_case(self) -> bool:
        with tempfile.NamedTemporaryFile(prefix=".tmp-", suffix=".case", dir=self.folder) as probe:
            return not Path(probe.name).with_suffix(".CASE").exists()

    def rename(self, names: Mapping[str, str]) -> None:
        """Give recorded videos new names, where those are free."""
        recorded = self._recorded() or {}
        for old, new in names.items():
            if old in recorded and (self.folder / old).exists() and not os.path.lexists(self.folder / new):
                # Recorded under both names first, so that a kill leaves no file that is not ours.
                recorded[new] = recorded[old]
                records.write_record(self.beside(".json"), {"generated": recorded})
                (self.folder / old).rename(self.folder / new)

    def plan(self, videos: Recipes) -> list[str]:
        """Record what each name is to hold. Returns those yet to be made: a file appears only when it is whole."""
        before = self._recorded() or {}
        for name, video in videos.items():
            if os.path.lexists(self.folder / name) and before.get(name) != video:
                cause = "is not ours"
                if name in before:
                    differing = [key for key in video | before[name] if before[name].get(key) != video.get(key)]
                    cause = f"was made with another {' and '.join(differing)}"
                raise Refusal(f"{self.folder / name} {cause}. Move it away, or choose another generation.output_dir.")
        if before:
            for leftover in self.folder.glob(".tmp-" + "[0-9a-f]" * 12 + ".mp4"):
                leftover.unlink()
        kept = {name: video for name, video in before.items() if (self.folder / name).exists()} | dict(videos)
        records.write_record(self.beside(".json"), {"generated": kept})
        prompts = {name: video["prompt"] for name, video in kept.items()}
        write_text(self.beside(".prompts.json"), json.dumps(prompts, indent=1))
        return [name for name in videos if not (self.folder / name).exists()]

    def _recorded(self) -> dict[str, dict[str, Any]] | None:
        return (records.read_record(self.beside(".json")) or {}).get("generated")
