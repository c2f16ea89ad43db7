"""`compare`: a set of videos against a reference set from the same prompts, with which it is not aligned."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from oracle.errors import OracleError, UndecodableVideo
from oracle.files import StrPath
from oracle.judge.result import align
from oracle.measure import looks
from oracle.media import folders
from oracle.sets import paired, scoring
from oracle.sets.broken import FAULTS, INTACT, Tally, count_faults, fault_of
from oracle.sets.samples import Sample, Values
from oracle.threads import ordered_map, worker_count
from oracle.video import iter_frames, probe

# Enough for a clear fault. It takes `paired.LEAST_PROMPTS` to tell every real good set from the bad ones.
MIN_SHARED_PROMPTS = 4
MAX_FRAMES = 2000
HEADER = ["against the reference", "result", "mean", "95% interval", "limit", "why"]

Groups = dict[str, list[Path]]


@dataclass(frozen=True)
class Comparison:
    folder: Path
    reference: Path
    pairs: dict[str, tuple[list[Path], list[Path]]]
    """By prompt: the clips, and the reference's."""
    findings: dict[str, paired.Finding]
    broken: list[str]
    """Why some clips could not be measured."""
    notes: list[str]
    alone: Tally | None = None
    """Each clip that decodes, judged with no golden."""
    faulty: dict[Path, str] = field(default_factory=dict)
    """The clips that fail that, and how."""

    @property
    def passed(self) -> bool:
        return not self._faults()

    def _faults(self) -> list[str]:
        faults = [f.measure.faults[f.is_above] for f in self.findings.values() if f.status == "FAIL"]
        if self.alone and self.alone.status == "FAIL":
            faults.append(self.alone.in_words("the reference's"))
        if self.broken:
            faults.append("1 clip is broken" if len(self.broken) == 1 else f"{len(self.broken)} clips are broken")
        return faults

    @property
    def verdict(self) -> str:
        return "pass" if self.passed else "fail"

    def __bool__(self) -> bool:
        return self.passed

    def rows(self) -> list[list[str]]:
        def cells(found: paired.Finding) -> list[str]:
            limits = zip((">=", "<="), found.measure.limits, strict=True)
            bounds = ", ".join(f"{sign} {found.number(limit)}" for sign, limit in limits if np.isfinite(limit))
            why = {"FAIL": found.measure.faults[found.is_above], "unclear": "neither clearly bad nor clearly good"}
            interval = f"{found.number(found.low)} to {found.number(found.high)}"
            return [found.status, found.number(found.mean), interval, bounds, why.get(found.status, "")]

        rows = [[name, *cells(found)] for name, found in self.findings.items()]
        if self.alone:
            shares = self.alone.to_dict()
            why = "" if self.alone.status == "pass" else ", ".join(sorted(set(self.faulty.values())))
            limit = f"about {shares['reference_share']:.0%}"
            rows.append(["broken", self.alone.status, f"{shares['share']:.0%}", "", limit, why])
        return rows

    def headline(self) -> str:
        faults = self._faults()
        unclear = [f"{name} is unclear" for name, status, *_ in self.rows() if status == "unclear"]
        why = f": {', '.join(faults or unclear)}" if faults or unclear else ""
        return f"{self.verdict.upper()} {self.folder} against {self.reference}, on {len(self.pairs)} prompts{why}"

    def table(self) -> str:
        remarks = [*self.broken, *(f"{clip}: {fault}" for clip, fault in self.faulty.items())]
        remarks += [f"note: {note}" for note in self.notes]
        return "\n".join([*align([HEADER, *self.rows()]), *remarks, self.headline()])

    def to_dict(self) -> dict[str, Any]:
        measures = {name: found.to_dict() for name, found in self.findings.items()}
        rest: dict[str, Any] = {"broken": self.broken, "notes": self.notes, "alone": None}
        if self.alone:
            rest["alone"] = self.alone.to_dict() | {"clips": {str(clip): why for clip, why in self.faulty.items()}}
        return {"verdict": self.verdict, "prompts": list(self.pairs), "measures": measures} | rest


def compare(folder: StrPath, reference: StrPath) -> Comparison:
    """Clips are named PROMPT-N, or PROMPT. Their numbers, sizes and lengths may differ between the two folders."""
    folder, reference = Path(folder), Path(reference)
    passed_over: list[Path] = []
    ours, theirs = _by_prompt(folder, reference, passed_over), _by_prompt(reference, folder, passed_over)
    pairs = {prompt: (clips, theirs[prompt]) for prompt, clips in ours.items() if prompt in theirs}
    if len(pairs) < MIN_SHARED_PROMPTS:
        raise OracleError(
            f"Too few prompts to compare: it takes {MIN_SHARED_PROMPTS}, and {folder} ({len(ours)}) and {reference} "
            f"({len(theirs)}) share {len(pairs)}. Name the clips PROMPT-N.mp4, with the same PROMPT in both folders."
        )
    notes = folders.passed_over_note(passed_over)
    if len(pairs) < paired.LEAST_PROMPTS:
        notes.append(
            f"{len(pairs)} prompts are few: under {paired.LEAST_PROMPTS}, a verdict near a limit can be wrong."
        )
    if lonely := sorted(ours.keys() ^ theirs.keys()):
        notes.append(f"Left out, as only one folder has them: {', '.join(lonely)}.")
    described = _described(clip for sides in pairs.values() for side in sides for clip in side)
    broken: list[str] = []
    sides: list[dict[str, list[Sample]]] = [defaultdict(list), defaultdict(list)]
    faulty = {}
    for prompt, both in pairs.items():
        for side, clip in ((side, clip) for side, clips in enumerate(both) for clip in clips):
            sample = described[clip]
            if not isinstance(sample, str):
                sides[side][prompt].append(sample)
                if not side and sample["fault"] != INTACT:
                    faulty[clip] = FAULTS[sample["fault"]]
            elif side:
                raise OracleError(f"The reference is unusable: {sample}")
            else:
                broken.append(sample)
    findings = _findings(*(scoring.score(side, sides[1]) for side in sides))
    if unasked := [name for name in ("diversity", "colour_distance", "prompt_following") if name not in findings]:
        notes.append(
            f"Not measured: {', '.join(unasked)}. That takes {MIN_SHARED_PROMPTS} prompts whose clips vary by seed."
        )
    notes.append("These measures read pixels. They do not know what a prompt means, or whether a scene makes sense.")
    alone = Tally(*map(count_faults, sides)) if sides[0] else None
    return Comparison(folder, reference, pairs, findings, broken, notes, alone, faulty)


def _findings(ours: Values, theirs: Values) -> dict[str, paired.Finding]:
    found = {}
    for measure in paired.MEASURES:
        one, other = ours.get(measure.name, {}), theirs.get(measure.name, {})
        means = np.array([(one[prompt].mean(), other[prompt].mean()) for prompt in one if prompt in other])
        if len(means) >= MIN_SHARED_PROMPTS and (finding := paired.compare(measure, *means.T)):
            found[measure.name] = finding
    return found


def _by_prompt(folder: Path, other: Path, passed_over: list[Path]) -> Groups:
    groups: Groups = defaultdict(list)
    for name, path in folders.clips_in(folder, passed_over, skip=other).items():
        groups[re.sub(r"(?<=.)-[0-9]+$", "", name)].append(path)
    return dict(groups)


def _described(clips: Iterable[Path]) -> dict[Path, Sample | str]:
    """A sample of each clip, or why it is broken. All are measured at one short side: edges and motion depend on it."""
    found: dict[Path, Sample | str] = {}
    sizes = {}
    lengths = {}
    for clip in clips:
        try:
            geometry = probe(clip)
        except UndecodableVideo as error:
            found[clip] = str(error)
            continue
        if geometry.frames > MAX_FRAMES:
            raise OracleError(f"{clip} has more than {MAX_FRAMES:,} frames, the limit of `compare`. Give an excerpt.")
        if geometry.frames < 2 or min(geometry.width, geometry.height) < 8:
            found[clip] = f"{clip} is {geometry}, which is no video."
        else:
            sizes[clip] = geometry.width, geometry.height
            lengths[clip] = geometry.frames
    side = min([looks.SHORT_SIDE, *map(min, sizes.values())])

    def describe(clip: Path) -> Sample | str:
        size = [round(length * side / min(sizes[clip])) for length in sizes[clip]]
        small = []

        def frames() -> Iterator[np.ndarray]:
            """Each is decoded once. The checks read it at its own size, and a small copy is kept."""
            for frame in iter_frames(clip):
                small.append(_shrunk([frame], *size))
                yield frame

        try:
            fault = fault_of(frames(), lengths[clip])
        except UndecodableVideo as error:
            return str(error)
        video = np.concatenate(small)
        # Of one shape, so that clips of any two can be compared.
        thumbnails = _shrunk(video[np.linspace(0, len(video) - 1, 4).astype(int)], 96, 96)
        return scoring.describe(video) | {"thumbnails": thumbnails, "fault": np.array(fault)}

    workers = worker_count(max((width * height for width, height in sizes.values()), default=1))
    return found | dict(zip(sizes, ordered_map(describe, sizes, workers), strict=True))


def _shrunk(frames: Iterable[np.ndarray], width: int, height: int) -> np.ndarray:
    return np.array([Image.fromarray(frame).resize((width, height), Image.Resampling.BOX) for frame in frames])
