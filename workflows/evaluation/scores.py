"""From a model's samples to its value on each measure, and to findings against another model's."""

from dataclasses import dataclass, replace

import numpy as np

from oracle.sets import scoring
from oracle.sets.paired import LEAST_PROMPTS, MEASURES, Finding, compare
from workflows.evaluation.samples import Samples
from workflows.toy import checker

# A solid colour has an MS-SSIM of up to 0.71 against a real clip, and a sharp clip of the same scene less than that.
MEMORISED = 0.75
# A few seeds of a model that memorises may all pick one clip by chance. They still differ by more than this share.
LEAST_MEMORISED_DIVERSITY = 0.04


@dataclass(frozen=True)
class Scores:
    values: scoring.Values

    def mean(self, name: str) -> float | None:
        by_prompt = self.values.get(name)
        return float(np.concatenate(list(by_prompt.values())).mean()) if by_prompt else None

    @property
    def memorises(self) -> bool:
        return (self.mean("fidelity") or 0) >= MEMORISED


def score(samples: Samples, teacher: Samples) -> Scores:
    values = scoring.score(samples, teacher)
    for prompt, seeds in samples.items():
        if "nearest" in seeds[0]:
            values.setdefault("nearest", {})[prompt] = np.array([sample["nearest"] for sample in seeds])
        if len(seeds) > 1 and "sites" in seeds[0]:
            entropy = checker.entropy([sample["sites"].tolist() for sample in seeds])
            values.setdefault("entropy", {})[prompt] = np.array([entropy])
    return Scores(values)


def findings(ours: Scores, theirs: Scores, teacher: Scores) -> dict[str, Finding]:
    """Over prompts. With too few of those, over seeds, which speaks for these prompts alone."""
    found = {}
    for measure in MEASURES:
        # Unless the model memorises, haze is nearer to a training clip than any sharp video is.
        if measure.name == "fidelity" and not teacher.memorises:
            continue
        one, other = (scores.values.get(measure.name, {}) for scores in (ours, theirs))
        pairs = [np.stack([one[prompt], other[prompt][: len(one[prompt])]], 1) for prompt in one if prompt in other]
        if teacher.memorises and measure.name == "diversity":
            measure = replace(measure, limits=(LEAST_MEMORISED_DIVERSITY, np.inf), usual=(0, np.inf))
        elif teacher.memorises and "nearest" in ours.values and measure.name != "entropy":
            pairs = _clip_by_clip(measure.name, ours, theirs)
        if len(pairs) >= LEAST_PROMPTS:
            pairs = [pair.mean(0, keepdims=True) for pair in pairs]
        if sum(map(len, pairs)) >= LEAST_PROMPTS and (finding := compare(measure, *np.concatenate(pairs).T)):
            found[measure.name] = finding
    return found


def _clip_by_clip(name: str, ours: Scores, theirs: Scores) -> list[np.ndarray]:
    """Each sample beside the others' of the same training clip. Which of a caption's clips a seed picks is chance."""
    found = []
    for prompt, values in ours.values.get(name, {}).items():
        if prompt in ours.values["nearest"] and (other := theirs.values.get(name, {}).get(prompt)) is not None:
            picks, their_picks = (scores.values["nearest"][prompt] for scores in (ours, theirs))
            pairs = [
                (x, other[their_picks == pick].mean())
                for x, pick in zip(values, picks, strict=True)
                if pick in their_picks
            ]
            found += [np.array(pairs)] * bool(pairs)
    return found


def merit(ours: Scores, teacher: Scores) -> float:
    """For choosing among samplers or checkpoints: the best measure that there is, or else nearness to the teacher's."""
    for name in ("accuracy", *["fidelity"] * teacher.memorises):
        if (value := ours.mean(name)) is not None:
            return value
    return -sum(finding.shortfall for finding in findings(ours, teacher, teacher).values())
