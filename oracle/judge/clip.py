"""`check`: from two files to a verdict."""

import math
import shlex
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from oracle.errors import OracleError, UndecodableVideo
from oracle.files import StrPath
from oracle.goldens import sidecar
from oracle.judge import exact, no_golden, rerun
from oracle.judge.checks import TOLERANCES
from oracle.judge.result import RERUN_HINT, Check, Result
from oracle.measure.measurement import Measurement
from oracle.media.stills import Source, as_source, is_file
from oracle.threads import read_ahead
from oracle.video import Frame, Geometry, iter_frames, probe

_READ_AHEAD_BYTES = 8 << 20


def check(
    clip: Any,
    reference: Any = None,
    *,
    frames: int | None = None,
    size: tuple[int, int] | None = None,
    fps: float | None = None,
    tolerance: str | None = None,
) -> Result:
    """Judge `clip`, against the golden `reference` if there is one. `size` is (width, height).

    Each is a video file, a folder of frames, or an array. `tolerance` defaults to the sidecar's, or else to `rerun`.
    A bad clip, even one that does not decode, gives a failed result. `OracleError` means that nothing was judged.
    """
    for name, value in (("frames", frames), ("fps", fps), *(("size", side) for side in size or ())):
        if value is not None and not 0 < value < math.inf:
            raise OracleError(f"The expected {name} must be positive; it is {value}.")
    require_tolerance(tolerance)
    clip, golden = as_source(clip), None if reference is None else as_source(reference)
    wanted = None if golden is None else probe_golden(golden)
    tolerance, limits, notes = _limits(golden, tolerance)
    if wanted and (clash := mismatches(wanted, None, frames, size, fps)):
        raise OracleError(f"The golden {golden} is not what was asked for ({'; '.join(clash)}), so no clip can pass.")
    try:
        found = probe(clip)
        comparable = wanted is not None and (found.width, found.height) == (wanted.width, wanted.height)
        measured, counts = _measure(clip, golden if comparable else None, found)
    except UndecodableVideo as error:
        unmeasured = [Check(name, False) for name in ("geometry", "luma_std", "temporal_diff", "ms_ssim")]
        return Result(clip, golden, [Check("decode", False, detail=str(error)), *unmeasured], notes, tolerance)
    found = replace(found, frames=counts[0])
    checks = (
        exact.against_golden(measured, limits, tolerance) if comparable and tolerance else no_golden.checks(measured)
    )
    if golden and not comparable:
        unlike = Check("ms_ssim", False, limit=limits.get("ms_ssim"), detail="the sizes differ", is_floor=True)
        checks = [unlike if each.name == "ms_ssim" else each for each in checks]
    if wanted and comparable:
        wanted = replace(wanted, frames=counts[1])
        notes += _comparison_notes(found, measured.frames, max(counts))
    if found.variable_rate:
        notes.append("The clip's frame rate varies; its mean rate was judged.")
    if found.fps is None and found.frames > 1 and (fps or (wanted and wanted.fps)):
        notes.append("The clip has no frame rate, so none was judged.")
    geometry = _geometry(found, wanted, frames, size, fps)
    if comparable and geometry.passed:
        notes += _tolerance_notes(measured, checks, tolerance)
    return Result(clip, golden, [Check("decode", True, f"{found.frames} decoded"), geometry, *checks], notes, tolerance)


def assert_video(
    clip: Any,
    reference: Any = None,
    *,
    frames: int | None = None,
    size: tuple[int, int] | None = None,
    fps: float | None = None,
    tolerance: str | None = None,
    report: StrPath | None = None,
) -> Result:
    """`check` for a test suite: raises `AssertionError` with the table, after writing the page to `report` if given."""
    __tracebackhide__ = True
    result = check(clip, reference, frames=frames, size=size, fps=fps, tolerance=tolerance)
    if report is not None:
        from oracle.report import write_html

        write_html(result, report)
    if not result.passed:
        raise AssertionError(f"{result.headline()}\n{result.table()}")
    return result


def require_tolerance(tolerance: str | None) -> None:
    if tolerance not in (None, *TOLERANCES):
        raise OracleError(f"The tolerance must be exact or rerun; it is {tolerance!r}.")


def probe_golden(golden: Source) -> Geometry:
    if isinstance(golden, Path) and not golden.exists():
        raise OracleError(f"The golden {golden} does not exist. Check the path, or record one with `oracle accept`.")
    try:
        return probe(golden)
    except UndecodableVideo as error:
        raise unusable(error) from None


def golden_frames(golden: Source) -> Generator[Frame, None, None]:
    try:
        yield from iter_frames(golden)
    except UndecodableVideo as error:
        raise unusable(error) from None


def unusable(reason: object) -> OracleError:
    return OracleError(f"The golden is unusable: {reason} Restore it, or record a new one.")


def mismatches(
    found: Geometry,
    golden: Geometry | None,
    frames: int | None = None,
    size: tuple[int, int] | None = None,
    fps: float | None = None,
) -> list[str]:
    tolerance = found.fps_tolerance
    if golden:
        frames, size, fps = golden.frames, (golden.width, golden.height), golden.fps
        tolerance += golden.fps_tolerance
    faults = []
    if frames is not None and found.frames != frames:
        faults.append(f"{found.frames} frames, not {frames}")
    if size is not None and (found.width, found.height) != tuple(size):
        faults.append(f"{found.width}x{found.height}, not {size[0]}x{size[1]}")
    # The relative term lets 23.976 and 29.97 stand for their fractions, and still tells them from 24 and 30.
    if fps is not None and found.fps is not None and not abs(found.fps - fps) <= tolerance + 2e-4 * fps:
        faults.append(f"{found.fps:.5g} fps, not {float(fps):.5g}")
    return faults


def _geometry(
    found: Geometry, golden: Geometry | None, frames: int | None, size: tuple[int, int] | None, fps: float | None
) -> Check:
    faults = mismatches(found, golden, frames, size, fps)
    if found.frames == 1 and golden is None and frames is None:
        faults.append("a single frame is no video")
    asked = [frames and f"{frames} frames", size and f"{size[0]}x{size[1]}", fps and f"{float(fps):.5g} fps"]
    limit = str(golden) if golden else ", ".join(part for part in asked if isinstance(part, str)) or None
    return Check("geometry", not faults, str(found), limit, detail="; ".join(faults))


def _limits(golden: Source | None, tolerance: str | None) -> tuple[str | None, dict[str, float], list[str]]:
    if golden is None:
        return None, {}, ["Judged without a golden: this finds broken video, not a wrong or worse one."]
    calibrated = sidecar.read(golden) if isinstance(golden, Path) and is_file(golden) else None
    tolerance = tolerance or (calibrated.tolerance if calibrated else "rerun")
    defaults = sidecar.DEFAULTS[tolerance]
    if calibrated and calibrated.tolerance == tolerance:
        notes = [f"Calibrated limits from the sidecar {sidecar.sidecar_path(Path(golden.name)).name}."]
        if lacking := ", ".join(sorted(defaults.keys() - calibrated.limits.keys())):
            notes.append(f"Skipped, as it has no limit for them: {lacking}. `python -m oracle calibrate` adds them.")
        if blind := calibrated.calibration.get("blind"):
            notes.append(
                f"This golden cannot expose: {', '.join(map(str, blind)) if isinstance(blind, list) else blind}."
            )
        return tolerance, calibrated.limits, notes
    if calibrated:
        why = f"The golden's sidecar is for `{calibrated.tolerance}`"
    else:
        why = "The golden has no sidecar"
    if tolerance == "exact":
        note = f"{why}, so FastVideo's limits apply to the core checks and wide defaults to the others."
    else:
        note = f"{why}, so the default limits of `rerun` apply."
    if is_file(golden):
        note += f" `python -m oracle calibrate {shlex.quote(str(golden))} --tolerance {tolerance}` fits them to it."
    return tolerance, defaults, [note]


def _tolerance_notes(measured: Measurement, checks: list[Check], tolerance: str | None) -> list[str]:
    if tolerance == "rerun":
        return [rerun.blind_spots(measured)]
    if all(check.passed for check in checks):
        return []
    passes = all(check.passed for check in exact.against_golden(measured, rerun.DEFAULT_LIMITS, "rerun"))
    return [RERUN_HINT] * passes


def _measure(clip: Source, golden: Source | None, found: Geometry) -> tuple[Measurement, list[int]]:
    """Decode each file once, to its end. Also returns how many frames each gave, which packets do not always tell."""
    depth = max(1, min(32, _READ_AHEAD_BYTES // (found.width * found.height * 3)))
    sources = [iter_frames(clip), *([golden_frames(golden)] if golden else [])]
    counts = [0] * len(sources)

    def counted(side: int, frames: Iterator[Frame]) -> Iterator[Frame]:
        for frame in frames:
            counts[side] += 1
            yield frame

    with ExitStack() as stack:
        sides = [counted(side, stack.enter_context(read_ahead(each, depth))) for side, each in enumerate(sources)]
        from oracle.measure.stream import measure

        measured = measure(sides[0], sides[1] if golden else None, found.frames)
        for _ in chain(*sides):
            pass
    if golden and measured.frames == counts[1] and (fault := exact.golden_fault(measured, "golden_")):
        raise unusable(f"{golden} proves nothing, as {fault}.")
    return measured, counts


def _comparison_notes(found: Geometry, compared: int, longest: int) -> list[str]:
    from oracle.measure.pixels import scale_weights

    notes = []
    if (scales := len(scale_weights(found.height, found.width))) < 5:
        notes.append(f"MS-SSIM used {scales} of its 5 scales: all five need a short side of 161 px.")
    if compared < longest:
        notes.append(f"Only the first {compared} frames were compared.")
    return notes
