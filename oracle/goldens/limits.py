"""The arithmetic of calibration: from the scores of known-good and known-bad clips to limits."""

from collections.abc import Iterable, Mapping

from oracle.errors import DegenerateClip
from oracle.judge import rerun
from oracle.judge.checks import EXACT_CHECKS, MARGIN, MIN_TEMPORAL_DIFF
from oracle.measure.measurement import Measurement

Scores = dict[str, float]

_MARGINS = {check.name: check.margin for check in EXACT_CHECKS}
_SLACK = {"ms_ssim": 0.005, "pause": 0.5} | {check.name: check.slack for check in EXACT_CHECKS}
_CLEAR_GAP = 1.1
# Each of these is one signed number for a whole picture, so a handful of reruns can all lie near 0 by chance.
_SIGNED = ("flicker", "brightness", "tint", "contrast", "saturation", "blur")


def rerun_margin(count: int) -> float:
    """The margin over `count` clips that differ by more than a codec would. Few say little about the next one."""
    return min(3.0, 1.75 + 3 / count)


def scores(measured: Measurement, tolerance: str = "exact") -> Scores:
    """For each limit, the value at which this clip would only just pass."""
    stalled = measured.curve("temporal_diff") < 1.25 * MIN_TEMPORAL_DIFF
    return {
        "ms_ssim": float(measured.curve("ms_ssim").mean()),
        "pause": float(measured.curve("golden_temporal_diff")[stalled].max()),
    } | (
        rerun.scores(measured) if tolerance == "rerun" else {c.name: measured.peaks[c.name].value for c in EXACT_CHECKS}
    )


def fit_limits(
    harmless: Mapping[str, Measurement], given: Mapping[str, Measurement], core: Mapping[str, Measurement]
) -> tuple[Scores, Scores, list[str]]:
    """(limits, the worst good scores, notes). `core` holds the solid and the frozen clip."""
    notes = []
    library = _worst(_distances(scores(measured)) for measured in harmless.values())
    limits = {name: _MARGINS.get(name, MARGIN) * library[name] + _SLACK[name] for name in library}
    limits |= {check.name: max(limits[check.name], check.lowest) for check in EXACT_CHECKS}
    users = {name: _distances(scores(measured)) for name, measured in given.items()}
    worst = _worst([library, *users.values()])
    if users:
        reruns = any(worst[name] > limits[name] for name in limits)
        margin = rerun_margin(len(users)) if reruns else MARGIN
        # What they move no further than a codec does is no part of how they differ, and keeps its limit.
        moved = [name for name in limits if worst[name] > library[name]]
        for name in moved:
            least = limits[name] * (2 if reruns and name in _SIGNED else 1)
            limits[name] = max(least, margin * worst[name] + _SLACK[name])
        notes.append(
            f"The good clips ({len(users)}) move {len(moved)} of {len(limits)} statistics further than a codec does. "
            f"Those limits lie at least {margin:.3g} times as far out."
        )
    for kind, measured in core.items():
        distance = 1 - scores(measured)["ms_ssim"]
        if distance <= MARGIN * library["ms_ssim"]:
            notes.append(f"MS-SSIM cannot tell a {kind} clip ({1 - distance:.4f}) from a re-encode; other checks do.")
            continue
        for name, user in users.items():
            if _CLEAR_GAP * user["ms_ssim"] >= distance:
                raise DegenerateClip(
                    f"Known-good and known-bad clips overlap: the {name} has an MS-SSIM of {1 - user['ms_ssim']:.4f}, "
                    f"and a {kind} clip {1 - distance:.4f}. Leave that clip out, or make the generator more repeatable."
                )
        limits["ms_ssim"] = min(limits["ms_ssim"], worst["ms_ssim"] + 0.75 * (distance - worst["ms_ssim"]))
    return _rounded(_distances(limits)), _rounded(_distances(worst)), notes


def fit_rerun_limits(
    harmless: Mapping[str, Measurement], given: Mapping[str, Measurement], core: Mapping[str, Measurement]
) -> tuple[Scores, Scores, list[str]]:
    """As `fit_limits`. The defaults already admit reruns, so a limit moves only where a good clip comes near it."""
    limits = _distances(rerun.DEFAULT_LIMITS | {"ms_ssim": rerun.floor(core["solid"])})
    good = {name: _distances(scores(measured, "rerun")) for name, measured in {**harmless, **given}.items()}
    worst = _worst(good.values())
    margins = {name: (rerun_margin(len(given)) + MARGIN) / 2 if name in given else MARGIN for name in good}
    needed = _worst({check: margins[name] * value for check, value in each.items()} for name, each in good.items())
    # A floor that a solid clip reaches would prove nothing. A good clip that needs one is refused for failing this one.
    needed["ms_ssim"] = min(
        MARGIN * worst["ms_ssim"], max(1 - scores(each)["ms_ssim"] for each in core.values()) / _CLEAR_GAP
    )
    widened = [name for name in limits if needed[name] > limits[name]]
    notes = [f"Widened for this golden's good clips: {', '.join(widened)}."] if widened else []
    return _rounded(_distances(limits | {name: needed[name] for name in widened})), _rounded(_distances(worst)), notes


def tighten(limits: Scores, worst_good: Scores, name: str, bad: Scores) -> str:
    """Move the one limit that best parts a bad clip from the good ones to halfway between them. Returns a note."""
    good, far = _distances(worst_good), _distances(bad)
    gaps = {
        check: far[check] / (good[check] + _SLACK.get(check, limits[check] / 10)) for check in good if check != "pause"
    }
    check = max(gaps, key=lambda each: gaps[each])
    if not gaps[check] > _CLEAR_GAP:
        raise DegenerateClip(
            f"Known-good and known-bad clips overlap: no check tells the {name} from the good ones. "
            "Leave out a bad or a good clip, or choose a golden that shows this fault."
        )
    limits[check] = (worst_good[check] + bad[check]) / 2
    return f"`{check}` was tightened to catch the {name}, which leaves good clips less room."


def _distances(values: Scores) -> Scores:
    """Turn the MS-SSIM over, so that larger is worse throughout. Its own inverse."""
    return values | {"ms_ssim": 1 - values["ms_ssim"]}


def _worst(clips: Iterable[Scores]) -> Scores:
    every = list(clips)
    return {name: max(clip[name] for clip in every) for name in every[0]}


def _rounded(values: Scores) -> Scores:
    return {name: max(0.0, round(value, 4)) for name, value in values.items()}
