"""The arithmetic of calibration: from the scores of known-good and known-bad clips to limits."""

from collections.abc import Iterable, Mapping

from oracle.checks import COMPARISONS, MARGIN, MIN_TEMPORAL_DIFF
from oracle.curves import Measurement
from oracle.errors import DegenerateClip

Scores = dict[str, float]

_MARGINS = {check.name: check.margin for check in COMPARISONS}
_SLACK = {"ms_ssim": 0.005, "pause": 0.5} | {check.name: check.slack for check in COMPARISONS}
_CLEAR_GAP = 1.1
# Each of these is one signed number for a whole picture, so a handful of reruns can all lie near 0 by chance.
_SIGNED = ("flicker", "brightness", "tint", "contrast", "saturation", "blur")


def rerun_margin(count: int) -> float:
    """The margin over `count` clips that differ by more than a codec would. Few say little about the next one."""
    return min(3.0, 1.75 + 3 / count)


def scores(measured: Measurement) -> Scores:
    """For each limit, the value at which this clip would only just pass."""
    stalled = measured.curve("temporal_diff") < 1.25 * MIN_TEMPORAL_DIFF
    return {
        "ms_ssim": float(measured.curve("ms_ssim").mean()),
        "pause": float(measured.curve("golden_temporal_diff")[stalled].max()),
    } | {check.name: measured.peaks[check.name].value for check in COMPARISONS}


def fit_limits(
    harmless: Mapping[str, Measurement], given: Mapping[str, Measurement], core: Mapping[str, Measurement]
) -> tuple[Scores, Scores, list[str]]:
    """(limits, the worst good scores, notes). `core` holds the solid and the frozen clip."""
    notes = []
    library = _worst(_distances(scores(measured)) for measured in harmless.values())
    limits = {name: _MARGINS.get(name, MARGIN) * library[name] + _SLACK[name] for name in library}
    limits |= {check.name: max(limits[check.name], check.lowest) for check in COMPARISONS}
    users = {name: _distances(scores(measured)) for name, measured in given.items()}
    worst = _worst([library, *users.values()])
    if users:
        reruns = any(worst[name] > limits[name] for name in limits)
        margin = rerun_margin(len(users)) if reruns else MARGIN
        if reruns:
            limits |= {name: 2 * limits[name] for name in _SIGNED}
        for name, distance in _worst(users.values()).items():
            limits[name] = max(limits[name], margin * distance + _SLACK[name])
        notes.append(f"Limits lie at least {margin:.3g} times as far out as the good clips given ({len(users)}).")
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


def tighten(limits: Scores, worst_good: Scores, name: str, bad: Scores) -> str:
    """Move the one limit that best parts a bad clip from the good ones to halfway between them. Returns a note."""
    good, far = _distances(worst_good), _distances(bad)
    gaps = {check: far[check] / (good[check] + _SLACK[check]) for check in good if check != "pause"}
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
