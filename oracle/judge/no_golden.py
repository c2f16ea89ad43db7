"""The verdict on a clip that has no golden. What a scene may do for a moment is a fault only if it lasts."""

from itertools import groupby

import numpy as np

from oracle.judge.checks import MIN_LUMA_STD, MIN_MOVEMENT, MIN_TEMPORAL_DIFF
from oracle.judge.exact import FROZEN, SOLID, each_frame
from oracle.judge.rerun import lasting
from oracle.judge.result import Check
from oracle.measure.measurement import Measurement

# Shares of the clip: what may be faded out or at rest, and the end that must move.
MAX_IDLE_SHARE, TAIL = 1 / 3, 1 / 8
# Steps without movement that make a rest.
MIN_REST_STEPS = 3
# Beside a flat frame, a fade has at most this share of the clip's highest contrast.
FADED = 0.4
BLACK, WHITE = 24, 232


def checks(measured: Measurement) -> list[Check]:
    faded = _faded(measured)
    still = _still(measured) & ~faded
    tail = still[1:][-max(MIN_REST_STEPS, round(TAIL * measured.frames)) :]
    # A rough codec moves a frozen picture at each keyframe, so a frozen tail need not be still in every step.
    frozen_tail = _ceiling("frozen_tail", tail.mean() if len(tail) else 0, 0.7, "the clip ends frozen", len(still) - 1)
    is_frozen = not frozen_tail.passed or still.mean() > MAX_IDLE_SHARE
    diffs = measured.curve("temporal_diff")
    static = measured.curve("static")
    excused = (diffs < MIN_TEMPORAL_DIFF) & ~(still & is_frozen)
    churn = _churn(measured)
    flashes = measured.curve("flashing")
    # The first frames have too little past to come back to.
    flashing = np.median(flashes[min(6, len(flashes) // 2) :])
    moved = measured.peaks["movement"]
    moves = moved.value >= MIN_MOVEMENT or measured.frames == 1
    return [
        each_frame("luma_std", measured.curve("luma_std"), np.where(faded, 0, MIN_LUMA_STD), SOLID),
        each_frame("temporal_diff", diffs, np.where(excused, 0, MIN_TEMPORAL_DIFF), FROZEN, first=1),
        Check("ms_ssim", True, detail="there is no golden to compare with"),
        _ceiling("static", static.max(), 0.5, "the frame is mostly noise", static.argmax(), static),
        _ceiling("flashing", flashing, 0.3, "the picture keeps jumping away and back", flashes.argmax(), flashes),
        _ceiling("churn", churn.max(), 0.5, "each frame is unrelated to the last", churn.argmax(), churn),
        frozen_tail,
        Check(
            "movement",
            moves,
            moved.value if measured.frames > 1 else None,
            MIN_MOVEMENT,
            moved.frame,
            detail="" if moves else "nothing but noise ever changes",
            is_floor=True,
            curve=measured.curve("movement"),
        ),
    ]


def _churn(measured: Measurement) -> np.ndarray:
    steps = measured.curve("churn")[1:]
    if len(steps) <= 2:  # Too few to tell a fault from a cut.
        return np.zeros(max(len(steps), 1))
    # A flashlight or a swinging camera makes a few steps half unrelated.
    return np.maximum(lasting(steps, 15), lasting(steps, 5) - 0.2)


def _faded(measured: Measurement) -> np.ndarray:
    """The black or white frames that a fade leads to or from."""
    contrast, level = measured.curve("luma_std"), measured.curve("level")
    flat = contrast < MIN_LUMA_STD
    faded = np.zeros(measured.frames, bool)
    if flat.mean() > MAX_IDLE_SHARE:
        return faded
    start = 0
    for is_flat, run in groupby(flat):
        end = start + len(list(run))
        is_gradual = contrast[max(start - 1, 0) : end + 1].max() <= FADED * contrast.max()
        faded[start:end] = is_flat and is_gradual
        start = end
    return faded & ((level < BLACK) | (level > WHITE))


def _still(measured: Measurement) -> np.ndarray:
    """The frames that repeat the one before, or belong to a rest."""
    rested = measured.curve("rested")
    still = measured.curve("temporal_diff") < MIN_TEMPORAL_DIFF / 10
    for end in np.flatnonzero(rested >= MIN_REST_STEPS):
        still[end + 1 - MIN_REST_STEPS : end + 1] = True
    still[0] = False
    return still


def _ceiling(
    name: str, value: float, limit: float, fault: str, frame: int | np.integer, curve: np.ndarray | None = None
) -> Check:
    passed = bool(value <= limit)
    return Check(name, passed, float(value), limit, int(frame), detail="" if passed else fault, curve=curve)
