"""The table of checks. A new one is a function in `statistics` and a line here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from oracle.measure import statistics as s

MIN_LUMA_STD = 2.0
MIN_TEMPORAL_DIFF = 0.2
MIN_MOVEMENT = 3.0
MARGIN = 1.25


@dataclass(frozen=True)
class ExactCheck:
    """A statistic of the clip against its golden, which must stay at or under a limit."""

    statistic: Callable[[Any], s.Reading]
    default: float
    """The limit without a sidecar."""
    slack: float
    """Added to a calibrated limit, so that it is no hair trigger where harmless copies happen to score near 0."""
    fault: str
    margin: float = MARGIN
    """Over the worst harmless copy. Wider for the maximum of very many values, which has a long tail."""
    lowest: float = 0.0
    """Calibration sets no limit below this: for a statistic that a mild codec can raise more than a rough one."""

    @property
    def name(self) -> str:
        return self.statistic.__name__


PER_FRAME = (
    ExactCheck(s.worst_frame, 0.1, 0.005, "a frame is unlike the golden's"),
    ExactCheck(s.timing, 0.95, 0.05, "a frame comes early or late"),
    ExactCheck(s.ghost, 0.95, 0.08, "a neighbouring frame shows through", lowest=0.65),
    ExactCheck(s.motion, 1.0, 0.02, "things move differently"),
    ExactCheck(s.flicker, 1.8, 0.2, "the level or colour jumps between frames"),
    ExactCheck(s.brightness, 4.2, 0.7, "too bright or too dark"),
    ExactCheck(s.tint, 1.7, 0.3, "a colour cast"),
    ExactCheck(s.contrast, 0.03, 0.005, "contrast differs"),
    ExactCheck(s.saturation, 0.13, 0.01, "saturation or hue differs"),
    ExactCheck(s.shading, 4.0, 0.1, "light and dark differ from place to place"),
    ExactCheck(s.colour, 2.8, 0.1, "colours differ from place to place"),
    ExactCheck(s.patch, 16.0, 1.0, "a patch of one frame differs", margin=1.7),
    ExactCheck(s.speck, 45.0, 3.0, "single pixels differ", margin=1.5),
    ExactCheck(s.shift, 0.8, 0.03, "the picture is displaced"),
    ExactCheck(s.blur, 1.5, 0.03, "edges are softer"),
    ExactCheck(s.sharpen, 1.15, 0.03, "edges are harder"),
    ExactCheck(s.noise, 0.45, 0.02, "flat areas are noisy"),
)
PER_SPAN = (
    ExactCheck(s.tile, 3.6, 0.2, "a tile stays too bright, dark or coloured"),
    ExactCheck(s.frozen_patch, 0.35, 0.03, "a region does not change as the golden does"),
    ExactCheck(s.smudge, 1.05, 0.03, "a region has lost or gained detail"),
    ExactCheck(s.seam, 3.2, 0.75, "a line runs across the picture"),
    ExactCheck(s.pattern, 1.2, 0.15, "a regular pattern lies over the picture"),
    ExactCheck(s.tone, 2.5, 0.1, "levels are bent, clipped or banded"),
)
EXACT_CHECKS = PER_FRAME + PER_SPAN

TOLERANCES = ("exact", "rerun")

# At `exact`. `ms_ssim` is a floor; where the golden's temporal difference is under `pause`, none is asked for.
DEFAULT_LIMITS = {"ms_ssim": 0.95, "pause": 1.0} | {check.name: check.default for check in EXACT_CHECKS}
