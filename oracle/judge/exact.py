"""Holds a measurement against limits. Every test is written so that NaN fails it."""

from collections.abc import Mapping

import numpy as np

from oracle.judge import rerun
from oracle.judge.checks import EXACT_CHECKS, MIN_LUMA_STD, MIN_MOVEMENT, MIN_TEMPORAL_DIFF
from oracle.judge.result import Check
from oracle.measure.measurement import Measurement

SOLID = "a frame is solid or nearly so"
FROZEN = "a frame repeats the one before"


def against_golden(measured: Measurement, limits: Mapping[str, float], tolerance: str = "exact") -> list[Check]:
    """Every check but `decode` and `geometry`. A flat frame or a pause that the golden has too is no fault."""
    flatness = np.clip((measured.curve("golden_luma_std") - 1) / 2, 0, MIN_LUMA_STD)
    scores = measured.curve("ms_ssim")
    mean, floor = float(scores.mean()), limits["ms_ssim"] if "ms_ssim" in limits else rerun.floor(measured)
    unlike = "" if mean >= floor else "the clip is unlike the golden"
    core = [
        each_frame("luma_std", measured.curve("luma_std"), flatness, SOLID),
        _temporal_diff(measured, limits["pause"]),
        Check("ms_ssim", mean >= floor, mean, floor, int(scores.argmin()), detail=unlike, is_floor=True, curve=scores),
    ]
    if tolerance == "rerun":
        return [*core, *rerun.checks(measured, limits)]
    return [
        *core,
        *(_ceiling(measured, c.name, limits.get(c.name), c.fault) for c in EXACT_CHECKS if c.name in measured.peaks),
    ]


def golden_fault(measured: Measurement, prefix: str = "") -> str | None:
    """Why a golden would let a broken clip through, if it would. `prefix` picks its curves in `measured`."""
    if measured.peaks[f"{prefix}luma_std"].value < MIN_LUMA_STD:
        return "every frame is solid"
    # A rough codec moves a frozen picture by a few levels at its keyframes, and not at all in between.
    repeats = np.median(measured.curve(f"{prefix}temporal_diff")) < MIN_TEMPORAL_DIFF / 10
    if measured.frames > 1 and measured.peaks[f"{prefix}movement"].value < MIN_MOVEMENT * (3 if repeats else 1):
        return "it is frozen"
    return None


def _temporal_diff(measured: Measurement, pause: float) -> Check:
    diffs, golden = measured.curve("temporal_diff"), measured.curve("golden_temporal_diff")
    moving = golden[1:] >= pause
    if moving.any() or not len(moving):
        return each_frame("temporal_diff", diffs, np.append(0, moving * MIN_TEMPORAL_DIFF), FROZEN, first=1)
    # A codec may freeze any one pair of so calm a golden, but not the whole clip.
    mean, floor = float(diffs[1:].mean()), min(float(golden[1:].mean()) / 20, MIN_TEMPORAL_DIFF)
    detail = "the golden is calm throughout, so this is the mean" if mean >= floor else "the clip is frozen"
    frame = 1 + int(diffs[1:].argmin())
    curve = np.append(np.nan, diffs[1:])
    return Check("temporal_diff", mean >= floor, mean, floor, frame, detail=detail, is_floor=True, curve=curve)


def each_frame(name: str, values: np.ndarray, floors: np.ndarray, fault: str, first: int = 0) -> Check:
    """Every frame against its own floor. A floor of 0 exempts the frame."""
    if len(values) <= first:
        return Check(name, True, detail="there is only one frame")
    values[:first] = floors[:first] = np.nan
    room = np.where((floors > 0) | np.isnan(values), values - floors, np.inf)
    frame = first + int(room[first:].argmin())
    value, floor = float(values[frame]), float(floors[frame])
    detail = "" if value >= floor else fault
    return Check(name, value >= floor, value, floor, frame, None, detail, True, values, floors)


def _ceiling(measured: Measurement, name: str, limit: float | None, fault: str) -> Check:
    if limit is None:
        return Check(name, True, detail="the sidecar has no limit for it")
    value, frame, region = measured.peaks[name]
    return Check(
        name, value <= limit, value, limit, frame, region, "" if value <= limit else fault, curve=measured.curve(name)
    )
