"""The run's folder: what lies where, who may use it, and when it is cleared."""

import fcntl
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workflows.core import records
from workflows.core.errors import Refusal

MARKER = ".distillgate"
ADAPTER = "pytorch_lora_weights.safetensors"
MARKER_TEXT = "distillgate run folder, format 1. A fresh toy, mini or nightly run clears everything here.\n"


def nearest_existing(path: Path) -> Path:
    """`path`, or its nearest ancestor. A broken link counts, as nothing can be made in its place."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK | os.X_OK)


@dataclass(frozen=True)
class RunFolder:
    root: Path

    def __truediv__(self, name: str) -> Path:
        return self.root / name

    @property
    def video(self) -> Path:
        return self.root / "generated" / "video.mp4"

    @property
    def adapter(self) -> Path:
        return self.root / "lora" / ADAPTER

    @property
    def scale(self) -> str | None:
        """The scale of the run that is here, if there is one."""
        record = records.read_record(self.root / "run.json")
        return record["scale"] if record else None

    @property
    def student_steps(self) -> int:
        return int((self.result("export") or {})["num_inference_steps"])

    def manifest_path(self, stage: str) -> Path:
        return self.root / "manifests" / f"{stage}.json"

    def manifest(self, stage: str) -> dict[str, Any] | None:
        """Written last, so it is the only proof that a stage finished."""
        return records.read_record(self.manifest_path(stage))

    def result(self, stage: str) -> dict[str, Any] | None:
        manifest = self.manifest(stage)
        return manifest["result"] if manifest else None

    def check_ours(self) -> None:
        """Refuse a root that is someone else's or in use. Changes nothing."""
        existing = nearest_existing(self.root)
        if not is_writable_folder(existing):
            raise Refusal(f"root={self.root} cannot be used: {existing} is not a writable folder. Choose another root.")
        if (self.root / MARKER).is_file():
            with self._lock():
                return
        if self.root.is_dir() and (stranger := next(self.root.iterdir(), None)):
            raise Refusal(
                f"root={self.root} is not a distillgate run: it holds {stranger.name} and no {MARKER} marker.\n"
                "Choose a new or empty folder."
            )

    def check_holds_no_run(self) -> None:
        if inner := next((path.parent for path in self.root.rglob(MARKER) if path.parent != self.root), None):
            raise Refusal(f"root={self.root} holds another run, {inner}, which clearing it would delete. Move either.")

    def check_holds_none(self, inputs: Mapping[str, str | Path | None]) -> None:
        """Both where a path is written and where its links lead: clearing the root would break either."""
        root = Path(os.path.realpath(self.root))
        for key, value in inputs.items():
            if value is None:
                continue
            path = Path(value).absolute()
            places = [Path(os.path.realpath(path))]
            places += [Path(os.path.realpath(p.parent), p.name) for p in (path, *path.parents) if p.is_symlink()]
            if places[0] == root or any(root in place.parents for place in places):
                raise Refusal(
                    f"root={self.root} holds {value}, which this run needs as {key}.\n"
                    "Move that out of the root, or choose another root."
                )

    @contextmanager
    def claim(self, scale: str, clear: bool) -> Iterator[None]:
        self.check_ours()
        self.root.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            # Appending, not replacing: the lock belongs to this very file.
            with (self.root / MARKER).open("a") as marker:
                stack.enter_context(self._lock())
                marker.write("" if marker.tell() else MARKER_TEXT)
            if clear:
                # Manifests first, so that a kill part-way leaves no proof of a stage whose files are gone.
                for name in ("manifests", *sorted(set(os.listdir(self.root)) - {MARKER, "manifests"})):
                    records.discard(self.root / name)
            records.discard(self.root / "offload")  # What a killed run had offloaded to disk.
            records.write_record(self.root / "run.json", {"scale": scale})
            yield

    @contextmanager
    def _lock(self) -> Iterator[None]:
        """The system releases it however the process ends."""
        with (self.root / MARKER).open("r+") as marker:
            try:
                fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(
                    f"root={self.root} is in use by another run. Wait for it, or choose another root."
                ) from None
            yield
