"""A folder of generated videos, named as VBench wants them, with its record and its page.

Those lie beside the folder: VBench takes the videos' extension from whichever file in it is listed first.
"""

import hashlib
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from oracle.files import write_text
from oracle.report import page as html
from workflows.core import records
from workflows.core.errors import Refusal
from workflows.core.folder import is_writable_folder, nearest_existing

# Of 255, less the seed's number and the extension.
NAME_BYTES = 240
MOST_SHOWN = 200
_UNSAFE = re.compile(
    r'[\\/:*?"<>|\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]|^[-.~ ]|(?i:^(con|prn|aux|nul|com\d|lpt\d)\.)'
)


def stems(prompts: Iterable[str]) -> dict[str, str]:
    """The prompt itself, wherever every file system takes it and tells it from the others. Else it gains a hash."""
    found: dict[str, str] = {}
    taken: set[str] = set()
    for prompt in dict.fromkeys(prompts):
        stem = _UNSAFE.sub("_", prompt)
        if stem != prompt or len(stem.encode()) > NAME_BYTES or _folded(stem) in taken:
            start = stem.encode()[: NAME_BYTES // 2].decode(errors="ignore")
            stem = f"{start}~{hashlib.sha256(prompt.encode()).hexdigest()[:16]}"
        found[prompt] = stem
        taken.add(_folded(stem))
    return found


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())


@dataclass(frozen=True)
class Gallery:
    folder: Path

    def beside(self, suffix: str) -> Path:
        whole = Path(os.path.abspath(self.folder))
        return whole.with_name(f"{whole.name}{suffix}")

    def check_usable(self) -> None:
        if not Path(os.path.abspath(self.folder)).name:
            raise Refusal("generation.output_dir is the top of the file system. Name a folder.")
        for place in (self.folder.absolute(), self.beside("").parent):
            if not is_writable_folder(existing := nearest_existing(place)):
                raise Refusal(
                    f"generation.output_dir={self.folder} cannot be used: {existing} is not a writable folder."
                )
        if self.recorded() is None:
            for path in filter(os.path.lexists, map(self.beside, (".json", ".html", ".prompts.json"))):
                raise Refusal(f"Generating would replace {path}, which is not ours. Choose another output_dir.")

    def recorded(self) -> dict[str, dict[str, Any]] | None:
        return (records.read_record(self.beside(".json")) or {}).get("generated")

    def plan(self, videos: Mapping[str, dict[str, Any]]) -> list[str]:
        """Record what each name is to hold. Returns those yet to be made: a file appears only when it is whole."""
        before = self.recorded() or {}
        for name, video in videos.items():
            if os.path.lexists(self.folder / name) and before.get(name) != video:
                differing = [key for key in video if name in before and before[name].get(key) != video[key]]
                cause = f"was made with another {' and '.join(differing)}" if differing else "is not ours"
                raise Refusal(f"{self.folder / name} {cause}. Move it away, or choose another generation.output_dir.")
        self.folder.mkdir(parents=True, exist_ok=True)
        for leftover in self.folder.glob(".tmp-" + "[0-9a-f]" * 12 + ".mp4") if before else ():
            leftover.unlink()
        kept = {name: video for name, video in before.items() if (self.folder / name).exists()} | dict(videos)
        records.write_record(self.beside(".json"), {"generated": kept})
        write_text(self.beside(".prompts.json"), json.dumps({name: x["prompt"] for name, x in kept.items()}, indent=1))
        return [name for name in videos if not (self.folder / name).exists()]

    def write_page(self, title: str, about: str, videos: Mapping[str, dict[str, Any]]) -> Path:
        rows: dict[str, list[str]] = {}
        for name, video in videos.items():
            address = quote(os.fsencode(f"{self.beside('').name}/{name}"))
            player = f'<video controls loop muted playsinline preload="metadata" src="{escape(address)}"></video>'
            rows.setdefault(video["prompt"], []).append(
                f"<figure>{player}<figcaption>seed {video['seed']}</figcaption></figure>"
            )
        # A browser makes only so many players.
        shown = list(rows.items())[: max(MOST_SHOWN * len(rows) // len(videos), 1)]
        parts = [f'<h2>{escape(prompt)}</h2><div class="charts">{"".join(row)}</div>' for prompt, row in shown]
        rest = [html.paragraph(f"{len(rows) - len(shown)} more prompts are not shown.", "dim")] * (
            len(rows) > len(shown)
        )
        html.write_page(self.beside(".html"), title, None, [html.paragraph(about, "dim"), *parts, *rest], links=True)
        return self.beside(".html")
