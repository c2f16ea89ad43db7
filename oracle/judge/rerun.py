"""The `rerun` tolerance, for a generator that does not repeat itself.

A rerun changes what is where, and leaves colour, sharpness, pace and steadiness alone. So most checks here compare a
figure of the whole frame with the golden's, and need no alignment. *Drift* is how far the picture at large has moved
from the golden's. Chaos reaches everywhere, so a local difference without drift is a fault. Each limit grows with the
drift: the local ones fast, and the others slowly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from oracle.judge.result import Check
from oracle.measure.measurement import Measurement
from oracle.measure.statistics import Trend

# In levels. Reruns of real models reach about 80, and a clip that is further off earns no wider limits.
MAX_DRIFT = 60.0
# A VAE treats the first frames apart from the rest, and its versions differ there. A fault lasts most of this many.
LASTING = 13
MAX_FLOOR, FLOOR_SHARE = 0.95, 0.25
# Where few blocks have colour, one small object sets the whole frame's hue and saturation, and a rerun moves it.
# Their limits are wider by this factor up to the first share of coloured blocks, and as usual from the second.
GREY_LEEWAY = 1.6
COLOURED_SHARES = (0.15, 0.35)
OF_CHROMA = ("saturation", "hue")

Curve = Callable[[Trend, Measurement], np.ndarray]


@dataclass(frozen=True)
class RerunCheck:
    name: str
    limit: float
    """Without drift."""
    doubles_at: float
    """The drift at which the limit is twice that."""
    fault: str
    curve: Curve | None = None
    """None for a statistic that the measurement already has under this name."""


def lasting(values: np.ndarray, frames: int = LASTING) -> np.ndarray:
    """The running median. Frames near an end take that of the nearest whole run."""
    run = min(frames, len(values))
    return np.pad(np.median(sliding_window_view(values, run), axis=1), (run // 2, (run - 1) // 2), "edge")


def _pace(trend: Trend, _: Measurement) -> np.ndarray:
    return np.full_like(trend.pace, abs(np.mean(trend.pace)))


def _course(trend: Trend, _: Measurement) -> np.ndarray:
    """1 - the correlation of the two clips' steps. The constant is a codec's own shimmer."""
    shared, clip, golden = (np.mean(each) for each in (trend.step_shared, trend.step_clip, trend.step_golden))
    return np.full_like(trend.pace, 1 - (shared + 0.3) / (np.sqrt(clip * golden) + 0.3))


def _jump(trend: Trend) -> np.ndarray:
    offsets = np.array([trend.luma, trend.blue, trend.red])
    return np.abs(np.diff(offsets, prepend=offsets[:, :1])).max(0)


RERUN_CHECKS = (
    RerunCheck("brightness", 3.2, 25, "too bright or too dark", lambda t, _: np.abs(lasting(t.luma))),
    RerunCheck("tint", 1.8, 35, "a colour cast", lambda t, _: np.hypot(lasting(t.blue), lasting(t.red))),
    RerunCheck("contrast", 0.04, 30, "contrast differs", lambda t, _: np.abs(lasting(t.contrast))),
    RerunCheck("saturation", 0.07, 40, "saturation differs", lambda t, _: np.abs(lasting(t.saturation))),
    RerunCheck("hue", 1.5, 15, "the hue is turned", lambda t, _: np.abs(lasting(t.hue))),
    RerunCheck("blur", 0.3, 120, "edges are softer", lambda t, _: np.maximum(-lasting(t.sharpness), 0)),
    RerunCheck("sharpen", 0.4, 200, "edges are harder", lambda t, _: np.maximum(lasting(t.sharpness), 0)),
    RerunCheck("noise", 0.35, 200, "flat areas are noisy", lambda t, _: np.maximum(lasting(t.grain), 0)),
    RerunCheck("flicker", 1.2, 60, "the level or colour flickers", lambda t, _: lasting(_jump(t))),
    RerunCheck("flash", 8.0, 100, "the level or colour jumps in one frame", lambda t, _: _jump(t)),
    RerunCheck("pace", 0.22, 30, "there is more motion, or less", _pace),
    RerunCheck("jolt", 1.6, 80, "motion stalls or leaps", lambda t, _: np.abs(np.diff(t.pace, prepend=0))),
    RerunCheck("course", 0.85, 500, "things move another way", _course),
    RerunCheck("ghost", 0.95, 400, "a frame comes early or late, or shows through"),
    RerunCheck("displacement", 0.7, 70, "the picture is displaced"),
    RerunCheck("line", 2.2, 30, "a line runs across the picture"),
    RerunCheck("pattern", 0.85, 15, "a regular pattern lies over the picture"),
    RerunCheck("banding", 0.9, 10, "levels are banded or clipped"),
    RerunCheck("patch", 24.0, 0.8, "a patch of one frame differs"),
    RerunCheck("speck", 54.0, 2.0, "single pixels differ"),
    RerunCheck("tile", 4.5, 1.0, "a tile stays too bright, dark or coloured"),
    RerunCheck("smudge", 0.9, 10, "a region has lost or gained detail"),
)
# The MS-SSIM floor is not here: `floor` takes it from the golden.
DEFAULT_LIMITS = {"pause": 1.0} | {each.name: each.limit for each in RERUN_CHECKS}


def drift(measured: Measurement) -> float:
    """High among the frames, as a continued or autoregressive video drifts only late."""
    return float(np.percentile(measured.trend().drift, 80))


def scores(measured: Measurement) -> dict[str, float]:
    """For each limit, the value at which this clip would only just pass."""
    ones = dict.fromkeys(DEFAULT_LIMITS, 1.0)
    return {check.name: float(check.value or 0) / float(check.limit or 1) for check in checks(measured, ones)}


def checks(measured: Measurement, limits: Mapping[str, float]) -> list[Check]:
    trend = measured.trend()
    drifted = min(drift(measured), MAX_DRIFT)
    leeway = float(np.interp(np.median(trend.coloured), COLOURED_SHARES, (GREY_LEEWAY, 1)))
    found = []
    for each in RERUN_CHECKS:
        if each.name not in limits:
            found.append(Check(each.name, True, detail="the sidecar has no limit for it"))
            continue
        curve = each.curve(trend, measured) if each.curve else measured.curve(each.name)
        value, frame, region = (curve.max(), curve.argmax(), None) if each.curve else measured.peaks[each.name]
        limit = limits[each.name] * (1 + drifted / each.doubles_at)
        if each.name in OF_CHROMA:
            limit *= leeway
        if limit > 255:
            found.append(Check(each.name, True, detail="at this drift, any local difference is allowed"))
            continue
        passed = bool(value <= limit)
        detail = "" if passed else each.fault
        found.append(Check(each.name, passed, float(value), limit, int(frame), region, detail, curve=curve))
    return found


def floor(measured: Measurement) -> float:
    """A quarter of the way from the lower of the golden's solid and frozen copies to a perfect MS-SSIM."""
    from oracle.metrics import ms_ssim

    first, *later = measured.golden_samples
    frames = np.stack(later or [first])
    solid = frames[:, ::4, ::4].mean((0, 1, 2)).astype(np.uint8)
    lowest = min(ms_ssim(np.broadcast_to(copy, frames.shape), frames).mean() for copy in (solid, first))
    return min(round(float(lowest + FLOOR_SHARE * (1 - lowest)), 4), MAX_FLOOR)


def blind_spots(measured: Measurement) -> str:
    drifted = drift(measured)
    # Past this, `patch` allows more than a block can differ.
    unseen = (
        "a blotch, a frozen or blurred patch, a watermark or a slight zoom" if drifted > 8 else "faint local faults"
    )
    return (
        f"Tolerance `rerun`: the picture has drifted {drifted:.3g} levels from the golden's. At that drift it misses "
        f"{unseen}, mild noise, or a colour fault that lasts under {LASTING // 2 + 1} frames."
    )
