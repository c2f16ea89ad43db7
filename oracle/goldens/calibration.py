"""Sets a golden's limits just beyond its known-good clips, then proves them on known-bad ones."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oracle.errors import DegenerateClip, OracleError, UndecodableVideo
from oracle.files import StrPath
from oracle.goldens import sidecar
from oracle.goldens.defects import CORE, LIBRARY
from oracle.goldens.harmless import HARMLESS
from oracle.goldens.limits import fit_limits, fit_rerun_limits, scores, tighten
from oracle.judge import exact
from oracle.judge.clip import golden_frames, mismatches, probe_golden, require_tolerance
from oracle.judge.result import align
from oracle.measure import looks
from oracle.measure.measurement import Measurement
from oracle.measure.stream import measure
from oracle.media.stills import Array, Source, as_source
from oracle.video import Frame, Geometry, iter_frames, probe

# Good real generations have edges of 35 or more, and a `static` of 0.13 or less unless they are dithered.
HAZY_EDGES, NOISY_STATIC = 20.0, 0.2


@dataclass(frozen=True)
class Calibration:
    limits: dict[str, float]
    worst_good: dict[str, float]
    """For each limit, the worst score of any known-good clip."""
    good: dict[str, float]
    """The mean MS-SSIM of each known-good clip."""
    bad: dict[str, float]
    """The same for the solid and frozen clips and the user's bad ones."""
    exposed: dict[str, list[str]]
    """Each known-bad clip that fails, and the checks that caught it first."""
    blind: list[str]
    """The known-bad clips that pass."""
    notes: list[str]
    tolerance: str = "exact"
    warnings: Sequence[str] = ()
    """What a person should look for in the golden itself."""

    def table(self) -> str:
        limits = [[name, f"{self.worst_good[name]:.4g}", f"{limit:.4g}"] for name, limit in self.limits.items()]
        exposed = [[name, _some(checks)] for name, checks in self.exposed.items()]
        return "\n".join(
            [
                *align([["limit", "worst good clip", "set to"], *limits]),
                "",
                *align([["defect", "caught first by"], *exposed]),
                "",
                *(f"note: {note}" for note in self.notes),
                self.summary(),
            ]
        )

    def summary(self) -> str:
        blind = f" It cannot expose: {', '.join(self.blind)}." if self.blind else ""
        power = f"This golden exposes {len(self.exposed)} of {len(self.exposed) + len(self.blind)} defects"
        drifting = " at `rerun`, and fewer in a clip that has drifted from it" if self.tolerance == "rerun" else ""
        return " ".join([f"{power}{drifting}.{blind}", *(f"Warning: {warning}" for warning in self.warnings)])

    def sidecar(self, golden: Path, provenance: dict[str, Any] | None) -> sidecar.Sidecar:
        seen = {
            "good_ms_ssim": self.good,
            "bad_ms_ssim": self.bad,
            "worst_good": self.worst_good,
            "exposed": {name: _some(checks) for name, checks in self.exposed.items()},
            "blind": self.blind,
            "notes": [*self.notes, *self.warnings],
        }
        return sidecar.Sidecar(sidecar.digest(golden), self.limits, provenance, seen, self.tolerance)


def calibrate(
    golden: StrPath,
    good: Iterable[Any] = (),
    bad: Iterable[Any] = (),
    provenance: dict[str, Any] | None = None,
    *,
    tolerance: str = "exact",
) -> Calibration:
    """Fit the limits and write the golden's sidecar. Raises `DegenerateClip`, and writes nothing, on overlap."""
    golden = Path(golden)
    if golden.is_dir():
        raise OracleError(f"{golden} is a folder. `oracle accept` records a folder's clips, or its frames, as goldens.")
    probe_golden(golden)
    old = sidecar.replaceable(golden)
    if provenance is None and old.get("sha256") == sidecar.digest(golden):
        provenance = old.get("provenance")
    sidecar.Sidecar("", {}, provenance).text()
    calibration = fit(golden, good, bad, tolerance)
    calibration.sidecar(golden, provenance).write(golden)
    return calibration


def fit(golden: Path, good: Iterable[Any] = (), bad: Iterable[Any] = (), tolerance: str = "exact") -> Calibration:
    """`calibrate` without the writing."""
    require_tolerance(tolerance)
    geometry = probe_golden(golden)
    good_clips, bad_clips = _named("good", good), _named("bad", bad)
    for path in good_clips.values():
        if faults := mismatches(probe(path), geometry):
            raise DegenerateClip(f"The good clip {path} has {'; '.join(faults)}. Leave it out.")
    broken = {name: check for name, path in bad_clips.items() if (check := _broken(path, geometry))}
    with closing(FrameStore(golden_frames(golden))) as frames:
        warnings = _inspect(golden, frames)
        count = len(frames)
        given = {name: measure(iter_frames(path), frames, count) for name, path in good_clips.items()}
        known_bad = {n: measure(iter_frames(p), frames, count) for n, p in bad_clips.items() if n not in broken}
        core = {defect.name: measure(defect.clip(frames), frames, count) for defect in CORE if defect.name != "cut"}
        harmless = {name: measure(change(frames), frames, count) for name, change in HARMLESS.items()}
        limits, worst_good, notes = (fit_rerun_limits if tolerance == "rerun" else fit_limits)(harmless, given, core)
        for name, measured in given.items():
            if failed := _failures(measured, limits, tolerance):
                raise DegenerateClip(f"The {name} overlaps the known-bad clips: it fails {', '.join(failed)}.")
        for name, measured in (core | known_bad).items():
            if not _failures(measured, limits, tolerance):
                notes.append(tighten(limits, worst_good, name, scores(measured, tolerance)))
        caught = {name: _failures(measured, limits, tolerance) for name, measured in (core | known_bad).items()}
        caught |= {name: [check] for name, check in broken.items()}
        for defect in LIBRARY[len(core) :]:
            caught[defect.name] = _first_failures(defect.clip(frames), frames, limits, tolerance)
    return Calibration(
        limits,
        worst_good,
        good={name: round(scores(measured)["ms_ssim"], 4) for name, measured in (harmless | given).items()},
        bad={name: round(scores(measured)["ms_ssim"], 4) for name, measured in (core | known_bad).items()},
        exposed={name: checks for name, checks in caught.items() if checks},
        blind=[name for name, checks in caught.items() if not checks],
        notes=notes,
        tolerance=tolerance,
        warnings=warnings,
    )


class FrameStore(Sequence[Frame]):
    """Decoded frames in an unnamed temporary file, so that memory does not grow with the golden."""

    def __init__(self, frames: Iterable[Frame]) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.length = 0
        self.latest: dict[int, Frame] = {}
        for frame in frames:
            self.shape = frame.shape
            self.file.write(frame.data)
            self.length += 1

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        index = range(self.length)[index]
        if index not in self.latest:  # a frame that a defect left alone is then the same object, and needs no MS-SSIM
            frame = np.empty(self.shape, np.uint8)
            self.file.seek(index * frame.size)
            self.file.readinto(frame.data)
            self.latest = {index: frame}
        return self.latest[index]

    def close(self) -> None:
        self.file.close()


def _some(checks: list[str]) -> str:
    return ", ".join(checks[:4]) + (f" and {len(checks) - 4} more" if len(checks) > 4 else "")


def _named(kind: str, paths: Iterable[Any]) -> dict[str, Source]:
    """Numbered, since retrains tend to share a file name, and without folders, since the sidecar is committed."""
    clips = [as_source(paths)] if isinstance(paths, str | Path | Array) else [as_source(path) for path in paths]
    return {f"{kind} clip {number} ({path.name})": path for number, path in enumerate(clips, 1)}


def _broken(path: Source, golden: Geometry) -> str | None:
    """The check that a bad clip fails before its pixels are compared, if any."""
    try:
        if mismatches(probe(path), golden):
            return "geometry"
        for _ in iter_frames(path):
            pass
    except UndecodableVideo:
        return "decode"
    return None


def _inspect(golden: Path, frames: Sequence[Frame]) -> list[str]:
    """Refuses a golden that proves nothing, and returns warnings about one that looks like a failed generation."""
    measured = measure(frames, None, len(frames))
    fault = exact.golden_fault(measured)
    if len(frames) == 1:
        fault = "it has a single frame"
    if fault:
        raise DegenerateClip(f"{golden} cannot be a golden: {fault}. Use a clip with a picture that moves.")
    edges = looks.edges(np.stack([frames[index] for index in {len(frames) * part // 8 for part in (1, 3, 5, 7)}]))
    doubts = []
    if edges < HAZY_EDGES:
        doubts.append(
            f"it is hazy or blurred (its strongest edges are {edges:.0f} levels). Is that what a good run gives?"
        )
    if np.percentile(measured.curve("static"), 90) > NOISY_STATIC:
        doubts.append("it is noisy or dithered. Is that what a good run gives?")
    return doubts


def _failures(measured: Measurement, limits: dict[str, float], tolerance: str) -> list[str]:
    return [check.name for check in exact.against_golden(measured, limits, tolerance) if not check.passed]


def _first_failures(
    clip: Iterator[Frame], golden: Sequence[Frame], limits: dict[str, float], tolerance: str
) -> list[str]:
    # At `rerun` a limit depends on the whole clip, so no part of it settles the verdict.
    measured = measure(clip, golden, len(golden), stop_past=limits if tolerance == "exact" else None)
    failed = _failures(measured, limits, tolerance)
    if measured.frames == len(golden):
        return failed
    # The mean MS-SSIM of a part says nothing of the whole.
    return (
        [name for name in failed if name != "ms_ssim"]
        if tolerance == "exact" and measured.is_past(limits)
        else ["geometry"]
    )
