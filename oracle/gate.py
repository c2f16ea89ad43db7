"""`check`: from two files to a verdict."""

import math
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import chain
from pathlib import Path

from oracle import judge, sidecar
from oracle.checks import DEFAULT_LIMITS
from oracle.curves import Measurement
from oracle.errors import OracleError, UndecodableVideo
from oracle.files import StrPath
from oracle.result import Check, Result
from oracle.threads import read_ahead
from oracle.video import Frame, Geometry, iter_frames, probe

_READ_AHEAD_BYTES = 8 << 20


def check(
    clip: StrPath,
    reference: StrPath | None = None,
    *,
    frames: int | None = None,
    size: tuple[int, int] | None = None,
    fps: float | None = None,
) -> Result:
    """Judge `clip`, against the golden `reference` if there is one. `size` is (width, height).

    A bad clip, even one that does not decode, gives a failed result. `OracleError` means that nothing was judged.
    """
    for name, value in (("frames", frames), ("fps", fps), *(("size", side) for side in size or ())):
        if value is not None and not 0 < value < math.inf:
            raise OracleError(f"The expected {name} must be positive; it is {value}.")
    clip, golden = Path(clip), None if reference is None else Path(reference)
    wanted = None if golden is None else probe_golden(golden)
    limits, notes = _limits(golden)
    if wanted and (clash := mismatches(wanted, None, frames, size, fps)):
        raise OracleError(f"The golden {golden} is not what was asked for ({'; '.join(clash)}), so no clip can pass.")
    try:
        found = probe(clip)
        comparable = wanted is not None and (found.width, found.height) == (wanted.width, wanted.height)
        measured, counts = _measure(clip, golden if comparable else None, found)
    except UndecodableVideo as error:
        unmeasured = [Check(name, False) for name in ("geometry", "luma_std", "temporal_diff", "ms_ssim")]
        return Result(clip, golden, [Check("decode", False, detail=str(error)), *unmeasured], notes)
    found = replace(found, frames=counts[0])
    checks = judge.against_golden(measured, limits) if comparable else judge.alone(measured)
    if golden and not comparable:
        unlike = Check("ms_ssim", False, limit=limits["ms_ssim"], detail="the sizes differ", is_floor=True)
        checks = [unlike if each.name == "ms_ssim" else each for each in checks]
    if wanted and comparable:
        wanted = replace(wanted, frames=counts[1])
        notes += _comparison_notes(found, measured.frames, max(counts))
    if found.variable_rate:
        notes.append("The clip's frame rate varies; its mean rate was judged.")
    geometry = _geometry(found, wanted, frames, size, fps)
    return Result(clip, golden, [Check("decode", True, f"{found.frames} decoded"), geometry, *checks], notes)


def assert_video(
    clip: StrPath,
    reference: StrPath | None = None,
    *,
    frames: int | None = None,
    size: tuple[int, int] | None = None,
    fps: float | None = None,
    report: StrPath | None = None,
) -> Result:
    """`check` for a test suite: raises `AssertionError` with the table, after writing the page to `report` if given."""
    __tracebackhide__ = True
    result = check(clip, reference, frames=frames, size=size, fps=fps)
    if report is not None:
        from oracle.report import write_html

        write_html(result, report)
    if not result.passed:
        raise AssertionError(f"{result.headline()}\n{result.table()}")
    return result


def probe_golden(golden: Path) -> Geometry:
    if not golden.exists():
        raise OracleError(f"The golden {golden} does not exist. Check the path, or put a reviewed clip there.")
    try:
        return probe(golden)
    except UndecodableVideo as error:
        raise unusable(error) from None


def golden_frames(golden: Path) -> Generator[Frame, None, None]:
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


def _limits(golden: Path | None) -> tuple[dict[str, float], list[str]]:
    if golden is None:
        return DEFAULT_LIMITS, ["Judged without a golden: this finds broken video, not a wrong or worse one."]
    if calibrated := sidecar.read(golden):
        notes = [f"Calibrated limits from the sidecar {sidecar.sidecar_path(golden).name}."]
        if lacking := ", ".join(sorted(DEFAULT_LIMITS.keys() - calibrated.limits.keys())):
            notes.append(f"Skipped, as it has no limit for them: {lacking}. `python -m oracle calibrate` adds them.")
        return calibrated.limits, notes
    return DEFAULT_LIMITS, [
        "The golden has no sidecar, so FastVideo's limits apply to the core checks and wide defaults to the others. "
        f"`python -m oracle calibrate {golden}` fits them to it."
    ]


def _measure(clip: Path, golden: Path | None, found: Geometry) -> tuple[Measurement, list[int]]:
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
        from oracle.measure import measure  # imports numba, while the decoders get going

        measured = measure(sides[0], sides[1] if golden else None, found.frames)
        for _ in chain(*sides):
            pass
    if golden and measured.frames == counts[1] and (fault := judge.golden_fault(measured, "golden_")):
        raise unusable(f"{golden} proves nothing, as {fault}.")
    return measured, counts


def _comparison_notes(found: Geometry, compared: int, longest: int) -> list[str]:
    from oracle.pixels import scale_weights

    notes = []
    if (scales := len(scale_weights(found.height, found.width))) < 5:
        notes.append(f"MS-SSIM used {scales} of its 5 scales: all five need a short side of 161 px.")
    if compared < longest:
        notes.append(f"Only the first {compared} frames were compared.")
    return notes
