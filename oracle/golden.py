"""Loading a golden, and recording a new one."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from oracle.errors import DegenerateClip
from oracle.files import StrPath, atomic_path
from oracle.goldens import sidecar
from oracle.judge import exact
from oracle.judge.checks import MIN_TEMPORAL_DIFF
from oracle.judge.clip import check, golden_frames, probe_golden, unusable
from oracle.video import Geometry

if TYPE_CHECKING:
    from oracle.goldens.calibration import Calibration

__all__ = ["DegenerateClip", "Golden", "load_golden", "record"]


@dataclass(frozen=True)
class Golden:
    path: Path
    geometry: Geometry
    provenance: dict[str, Any] | None


def load_golden(path: StrPath) -> Golden:
    """Raises `OracleError` for any golden that `check` would refuse, so that a job can find out before it starts."""
    path = Path(path)
    geometry = probe_golden(path)
    calibrated = sidecar.read(path)
    if calibrated:  # its hash shows that this is the video that calibration accepted
        return Golden(path, geometry, calibrated.provenance)
    from oracle.measure.stream import measure

    measured = measure(golden_frames(path), None, geometry.frames)
    if fault := exact.golden_fault(measured):
        raise unusable(f"{path} proves nothing, as {fault}.")
    return Golden(path, geometry, None)


def record(
    clip: StrPath,
    golden_path: StrPath,
    provenance: dict[str, Any] | None,
    good: Iterable[Any] = (),
    *,
    tolerance: str = "exact",
) -> "Calibration":
    """Install `clip` as the golden, calibrated. Raises `DegenerateClip`, with nothing changed, if it is not fit to be.

    A golden that was there is kept as `<stem>.previous.*`, and `<stem>.review.png` shows the two side by side.
    Those before it are kept as `<stem>.N.previous.*`.
    """
    from oracle.goldens.calibration import fit
    from oracle.media.pictures import review_sheet

    clip, golden = Path(clip), Path(golden_path)
    previous = previous_path(golden)
    sidecar.replaceable(golden)
    sidecar.replaceable(previous)
    refuse_broken(clip)
    calibration = fit(clip, good, tolerance=tolerance)
    fresh = calibration.sidecar(clip, provenance)
    fresh.text()
    with atomic_path(golden) as staged:
        shutil.copyfile(clip, staged)
        if golden.exists() and sidecar.digest(golden) != fresh.sha256:
            with atomic_path(golden.with_name(f"{golden.stem}.review.png")) as picture:
                review_sheet({"previous": golden, "new": staged}).save(picture)
            _keep_older(previous, {sidecar.digest(golden), fresh.sha256})
            _copy(golden, previous)
            if sidecar.sidecar_path(golden).exists():
                _copy(sidecar.sidecar_path(golden), sidecar.sidecar_path(previous))
            else:
                sidecar.sidecar_path(previous).unlink(missing_ok=True)
        # The sidecar goes first: a crash in between leaves a stale pair, which is refused, not an uncalibrated golden.
        fresh.write(golden)
    return calibration


def previous_path(golden: Path) -> Path:
    return golden.with_name(f"{golden.stem}.previous{golden.suffix}")


def _keep_older(previous: Path, held: set[str]) -> None:
    """Two recordings in a row must not lose the last golden that someone looked at."""
    if previous.exists() and sidecar.digest(previous) not in held:
        stem = previous.stem.removesuffix(".previous")
        numbered = (previous.with_stem(f"{stem}.{number}.previous") for number in count(1))
        older = next(path for path in numbered if not path.exists())
        if sidecar.sidecar_path(previous).exists():
            _copy(sidecar.sidecar_path(previous), sidecar.sidecar_path(older))
        _copy(previous, older)


def refuse_broken(clip: Path) -> None:
    result = check(clip)
    faults = [each for each in result.failures if each.detail]
    diffs = result["temporal_diff"].curve
    # A long pause may be recorded. A clip that repeats its frames most of the time, or ends frozen, may not.
    if diffs is not None and np.median(diffs[1:]) >= MIN_TEMPORAL_DIFF / 10:
        faults = [each for each in faults if each.name != "temporal_diff"]
    if faults:
        reasons = "; ".join(f"{each.name}: {each.detail}" for each in faults)
        raise DegenerateClip(f"{clip} is degenerate and was not recorded as the golden ({reasons}). Look at it first.")


def _copy(source: Path, target: Path) -> None:
    with atomic_path(target) as temporary:
        shutil.copyfile(source, temporary)
