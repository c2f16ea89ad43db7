"""The run's folder: what lies where, who may use it, and when it is cleared."""

import fcntl
import logging
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workflows.core import records, sampling_record
from workflows.core.config.printing import command
from workflows.core.errors import Refusal
from workflows.core.experts import EXPERTS, adapters_in
from workflows.core.ownership import MARKER as MARKER
from workflows.core.ownership import is_ours, unused_name

log = logging.getLogger(__name__)

UNFINISHED = "unfinished"
NIGHTLY_STEPS = 3
ADAPTER = "pytorch_lora_weights.safetensors"
# By the name of the expert, if there are two.
SINGLE_FILES = {None: "student.safetensors"} | {name: f"student.{name}.safetensors" for name in EXPERTS.values()}
MARKER_TEXT = (
    "distillgate run folder, format 1. A fresh toy, mini or nightly run clears what an earlier run wrote here.\n"
)


def nearest_existing(path: Path) -> Path:
    """`path`, or its nearest ancestor. A broken link counts, as nothing can be made in its place."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK | os.X_OK)


def require_writable(folder: Path, problem: str) -> None:
    """Refuse a folder that can neither be written in nor made. `problem` begins the message."""
    existing = nearest_existing(folder.absolute())
    if not is_writable_folder(existing):
        raise Refusal(f"{problem}: {existing} is not a writable folder. Choose another place.")


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Hold a file's lock, or refuse if another process does. The system releases it however the process ends."""
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Refusal(refusal) from None
        yield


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
        """Its file, or for two experts the folder of both."""
        folder = self.root / "lora"
        return folder if adapters_in(folder) and not (folder / ADAPTER).exists() else folder / ADAPTER

    @property
    def single_files(self) -> list[Path]:
        """Those that an export wrote. Their header says so: a user may have a file of the same name."""
        paths = [self.root / name for name in SINGLE_FILES.values()]
        return [path for path in paths if sampling_record.is_in(path)]

    @property
    def scale(self) -> str | None:
        """The scale of the run that is here, if there is one."""
        run = records.read_record(self.root / "run.json") or {}
        settings = records.read_record(self.root / "settings.json") or {}
        plan = records.read_record(self.root / "plan.json") or {}
        for keys in (run, settings.get("settings"), plan.get("config")):
            if isinstance(keys, dict) and isinstance(keys.get("scale"), str):
                return str(keys["scale"])
        return None

    @property
    def has_checkpoints(self) -> bool:
        return self.steps_done() > 0

    def manifest_path(self, stage: str) -> Path:
        return self.root / "manifests" / f"{stage}.json"

    def manifest(self, stage: str) -> dict[str, Any] | None:
        """Written last, so it is the only proof that a stage finished."""
        return records.read_record(self.manifest_path(stage))

    def result(self, stage: str) -> dict[str, Any] | None:
        manifest = self.manifest(stage)
        return manifest["result"] if manifest else None

    def outdated_by(self, stage: str) -> str | None:
        """The stage that ran after this one and changed what it had read, if any did."""
        return (self.manifest(stage) or {}).get("outdated_by")

    def check_ours(self) -> None:
        """Refuse a root that is someone else's or in use. Changes nothing."""
        require_writable(self.root, f"root={self.root} cannot be used")
        if (self.root / MARKER).is_file():
            if self.scale is None and self.has_checkpoints:
                raise Refusal(
                    f"root={self.root} holds checkpoints, and its run.json is damaged, so their scale is not known.\n"
                    'Write it again, as in {"version": 1, "scale": "full"}, or choose another root.'
                )
            with self._lock():
                return
        if self.root.is_dir() and (stranger := next(self.root.iterdir(), None)):
            raise Refusal(
                f"root={self.root} is not a distillgate run: it holds {stranger.name} and no {MARKER} marker.\n"
                "Choose a new or empty folder."
            )

    def require_shared(self) -> None:
        """On each rank, once rank 0 has claimed it."""
        if not (self.root / "run.json").exists():
            raise Refusal(f"root={self.root} is not the same folder on every node. Put it on a shared file system.")

    def check_holds_no_run(self) -> None:
        for marker in self.root.glob(f"*/**/{MARKER}"):
            if is_ours(marker.relative_to(self.root).parts[0]):
                raise Refusal(
                    f"root={self.root} holds another run, {marker.parent}, which clearing it would delete. Move either."
                )

    @property
    def merged_files(self) -> list[list[str]]:
        """The name and the SHA-256 of each file that was merged into `base/`."""
        return list((self.result("base") or {}).get("merged", []))

    def check_holds_none(self, inputs: Mapping[str, str | Path | None]) -> None:
        """Both where a path is written and where its links lead: clearing the root would break either."""
        root = Path(os.path.realpath(self.root))
        for key, value in inputs.items():
            if value is None:
                continue
            path = Path(value).absolute()
            places = [Path(os.path.realpath(path))]
            for step in (path, *path.parents):
                if step.is_symlink():
                    places.append(Path(os.path.realpath(step.parent), step.name))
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
                if marker.tell() == 0:
                    marker.write(MARKER_TEXT)
            if clear:
                self._start_afresh()
            records.discard(self.root / "offload")  # What a killed run had offloaded to disk.
            records.write_record(self.root / "run.json", {"scale": scale})
            yield

    def _start_afresh(self) -> None:
        """A run that was judged is cleared. One that was not may only have lacked resume=true, and is moved aside."""
        # Manifests first, so that a kill part-way leaves no proof of a stage whose files are gone.
        names = sorted(set(os.listdir(self.root)) - {MARKER}, key=lambda name: (name != "manifests", name))
        ours = [name for name in names if is_ours(name) or self.root / name in self.single_files]
        if self.has_checkpoints and not (records.read_record(self.root / "summary.json") or {}).get("oracle"):
            self._set_aside(ours)
        else:
            # With no raw/, it is a user's data. A cache by content cannot make a run less fresh.
            if "preprocessed" in ours and "raw" not in names:
                ours.remove("preprocessed")
            visible = [name for name in ours if not name.startswith(".")]
            shown = [f"{name}/" if (self.root / name).is_dir() else name for name in visible]
            if shown:
                log.info("Clearing the earlier run in %s: %s.", self.root, ", ".join(shown))
            for name in ours:
                records.discard(self.root / name)
        others = [name for name in names if name not in ours]
        if others:
            log.info("Left as they are in %s: %s.", self.root, ", ".join(others))

    def _set_aside(self, names: list[str]) -> None:
        earlier = [path for path in self.root.glob(f"{UNFINISHED}-*") if re.fullmatch(rf"{UNFINISHED}-\d+", path.name)]
        aside = unused_name(self.root / UNFINISHED)
        aside.mkdir()
        (aside / MARKER).write_text(MARKER_TEXT)
        for name in names:
            (self.root / name).rename(aside / name)
        log.warning(
            "%s held an unfinished run, and resume=true was not given. That run is now in %s. To continue it: `%s`",
            self.root,
            aside,
            command("e2e", {"root": aside, "resume": True}),
        )
        # A nightly job that keeps breaking must not fill the runner's disk with three steps of training.
        for run in map(RunFolder, earlier):
            if run.scale == "nightly" and (run / MARKER).is_file() and run.steps_done() <= NIGHTLY_STEPS:
                log.info("Clearing the earlier nightly run in %s.", run.root)
                with run._lock():
                    for name in filter(is_ours, os.listdir(run.root)):
                        records.discard(run / name)
                if os.listdir(run.root) == [MARKER]:
                    records.remove(run.root)

    def steps_done(self) -> int:
        numbers = (path.name.removeprefix("checkpoint-") for path in self.root.glob("stage[12]/checkpoint-*"))
        return max((int(each) for each in numbers if each.isdecimal()), default=0)

    def _lock(self) -> AbstractContextManager[None]:
        busy = f"root={self.root} is in use by another run. Wait for it, or choose another root."
        return locked(self.root / MARKER, busy)
