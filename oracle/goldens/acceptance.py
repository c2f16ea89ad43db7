"""`accept`: make reviewed clips the goldens, one or a folder at a time."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oracle.errors import DegenerateClip, OracleError, UndecodableVideo
from oracle.files import StrPath
from oracle.golden import previous_path, record
from oracle.goldens import sidecar
from oracle.judge.clip import check, mismatches, require_tolerance
from oracle.media import folders
from oracle.media.stills import as_source, is_file
from oracle.video import probe, read_video, write_video

# Only for playing the golden: frames that have no rate are judged without one.
PLAYBACK_FPS = 24


@dataclass(frozen=True)
class Acceptance:
    golden: Path
    outcome: str
    """new, updated, unchanged, or rejected for a clip that is not fit to be a golden."""
    remarks: list[str]

    @property
    def previous(self) -> Path | None:
        return previous_path(self.golden) if self.outcome == "updated" else None

    def text(self) -> str:
        return "\n".join([f"{self.outcome.upper():9} {self.golden}", *(f"  {remark}" for remark in self.remarks)])


def accept(clip: Any, reference: StrPath, *, tolerance: str | None = None, fps: float | None = None) -> Acceptance:
    """Record `clip` at `reference`, calibrated. `tolerance` defaults to the old sidecar's, or else to `rerun`.

    `fps` is the rate of frames that have none of their own, such as an array's.
    """
    if fps is not None and not 0 < fps < math.inf:
        raise OracleError(f"fps must be a positive number; it is {fps!r}.")
    require_tolerance(tolerance)
    source, golden = as_source(clip), Path(reference)
    if golden.is_dir() or golden.suffix.lower() not in folders.VIDEO_SUFFIXES:
        raise OracleError(f"The golden of one clip is a video file, such as golden.mp4, and {golden} is not.")
    old = sidecar.replaceable(golden)
    if tolerance is None:
        was_exact = old and old.get("tolerance") != "rerun"
        tolerance = "exact" if was_exact else "rerun"
    with tempfile.TemporaryDirectory() as scratch:
        video = source
        try:
            geometry = probe(source)
            if faults := mismatches(geometry, None, None, None, fps):
                raise OracleError(f"{source} has {faults[0]}. It was not recorded as the golden.")
            if not is_file(source):
                video = Path(scratch, "clip.mp4")
                write_video(video, read_video(source), geometry.fps or fps or PLAYBACK_FPS)
        except UndecodableVideo as error:
            raise DegenerateClip(f"{error} It was not recorded as the golden.") from None
        digest = sidecar.digest(Path(str(video)))
        remarks = []
        is_same = golden.exists() and digest == sidecar.digest(golden)
        if is_same and (old.get("sha256"), old.get("tolerance", "exact")) == (digest, tolerance):
            return Acceptance(golden, "unchanged", [])
        outcome = "unchanged" if is_same else "new"
        if golden.exists() and not is_same:
            outcome = "updated"
            with suppress(OracleError):  # the old golden may be stale or broken, which is a reason to replace it
                failed = ", ".join(each.name for each in check(source, golden).failures)
                remarks.append(f"Against the old golden it {f'fails {failed}' if failed else 'passes'}.")
            remarks.append(f"{golden.with_suffix('.review.png')} shows old beside new.")
        # The frames must pass their own encoded copy.
        good = [] if video is source else [source]
        provenance = old.get("provenance") if old.get("sha256") == digest else None
        calibration = record(str(video), golden, provenance, good, tolerance=tolerance)
    return Acceptance(golden, outcome, [*remarks, calibration.summary()])


def accept_all(clips: Path, reference: Path, tolerance: str | None) -> Iterator[Acceptance]:
    """One clip, or each of a folder. A golden whose clip is gone stays, and fails `check` until it is deleted."""
    if folders.is_one_clip(clips):
        targets = {folders.golden_in(reference, clips) if reference.is_dir() else reference: clips}
    elif found := folders.clips_in(clips, skip=reference):
        old = folders.clips_in(reference, skip=clips) if reference.exists() else {}
        targets = {old.get(name, reference / f"{name}{folders.golden_suffix(x)}"): x for name, x in found.items()}
    else:
        raise OracleError(f"{clips} holds no clips.")
    for golden in targets:
        sidecar.replaceable(golden)
    for golden, clip in targets.items():
        try:
            yield accept(clip, golden, tolerance=tolerance)
        except DegenerateClip as error:
            yield Acceptance(golden, "rejected", [str(error)])
