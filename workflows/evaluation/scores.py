"""From a model's samples to its value on each measure, and to findings against another model's."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from oracle.sets import scoring
from oracle.sets.broken import ALLOWED_EXCESS, count_faults, share
from oracle.sets.paired import LEAST_PROMPTS, MEASURES, Finding, compare, far_out
from oracle.sets.samples import Values
from workflows.evaluation.samples import Samples

# A solid colour has an MS-SSIM of up to 0.71 against a real clip, and a sharp clip of the same scene less than that.
MEMORISED = 0.75
# A few seeds of a model that memorises may all pick one clip by chance. They still differ by more than this share.
LEAST_MEMORISED_DIVERSITY = 0.04
# These span decades from sample to sample.
CORRECTIONS = ("correction", "local_correction")
TINY = 1e-12
# Of a model that memorises, these mostly tell which of a caption's clips its seeds happened to pick.
NOT_IF_MEMORISED = ("feature_distance", "distinctness", "heading")


@dataclass(frozen=True)
class Scores:
    values: Values
    faults: Counter[int] = field(default_factory=Counter)
    """How many samples have each fault, when judged alone."""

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
            sites = [sample["sites"].tolist() for sample in seeds]
            values.setdefault("entropy", {})[prompt] = np.array([entropy(sites)])
    return Scores(values, count_faults(samples))


def correction_ratios(samples: Samples, teacher: Samples, name: str = "correction") -> dict[str, np.ndarray]:
    """By prompt, each sample's correction over the geometric mean of the teacher's. Empty if there is none."""
    ratios = {}
    for prompt, seeds in samples.items():
        if name in seeds[0]:
            ours, theirs = (np.log([x[name] + TINY for x in side]) for side in (seeds, teacher[prompt]))
            ratios[prompt] = np.exp(ours - theirs.mean())
    return ratios


def entropy(samples: Sequence[Sequence[int]]) -> float:
    """In bits, of what the checker read at each site over the samples of one caption. The mean over sites."""
    readings = np.array(samples)
    shares = (readings[..., None] == np.arange(readings.max() + 1)).mean(0)
    return float(-(shares * np.log2(np.maximum(shares, 1e-9))).sum(1).mean())


def findings(ours: Scores, theirs: Scores, teacher: Scores) -> dict[str, Finding]:
    """Over prompts. With too few of those, over seeds, which speaks for these prompts alone."""
    found = {}
    for measure in MEASURES:
        # Unless the model memorises, haze is nearer to a training clip than any sharp video is.
        if measure.name == "fidelity" and not teacher.memorises:
            continue
        if measure.name in NOT_IF_MEMORISED and teacher.memorises:
            continue
        one = ours.values.get(measure.name, {})
        other = theirs.values.get(measure.name, {})
        # For each prompt, a row of (ours, theirs) for each seed.
        pairs = [np.stack([one[prompt], other[prompt][: len(one[prompt])]], 1) for prompt in one if prompt in other]
        if teacher.memorises and measure.name in CORRECTIONS:  # `fidelity` knows the right answer.
            measure = replace(measure, limits=(-np.inf, np.inf), sure=(0, np.inf))
        if teacher.memorises and measure.name == "diversity":
            measure = replace(measure, limits=(LEAST_MEMORISED_DIVERSITY, np.inf), sure=(0, np.inf))
        elif teacher.memorises and "nearest" in ours.values and measure.name != "entropy":
            pairs = _clip_by_clip(measure.name, ours, theirs)
        if len(pairs) >= LEAST_PROMPTS:
            pairs = [_over_seeds(measure.name, pair) for pair in pairs]
        if not pairs:
            continue
        our_values, their_values = np.concatenate(pairs).T
        weigh = compare if len(our_values) >= LEAST_PROMPTS else far_out
        if finding := weigh(measure, our_values, their_values):
            found[measure.name] = finding
    return found


def _over_seeds(name: str, pairs: np.ndarray) -> np.ndarray:
    if name in CORRECTIONS:
        return np.exp(np.log(pairs + TINY).mean(0, keepdims=True))
    return pairs.mean(0, keepdims=True)


def _clip_by_clip(name: str, ours: Scores, theirs: Scores) -> list[np.ndarray]:
    """Each sample beside the others' of the same training clip. Which of a caption's clips a seed picks is chance."""
    found = []
    for prompt, values in ours.values.get(name, {}).items():
        other = theirs.values.get(name, {}).get(prompt)
        if other is None or prompt not in ours.values["nearest"]:
            continue
        their_picks = theirs.values["nearest"][prompt]
        pairs = []
        for value, pick in zip(values, ours.values["nearest"][prompt], strict=True):
            if pick in their_picks:
                pairs.append((value, other[their_picks == pick].mean()))
        if pairs:
            found.append(np.array(pairs))
    return found


def merit(ours: Scores, teacher: Scores) -> float:
    """For choosing among samplers or checkpoints: the best measure that there is, or else nearness to the teacher's."""
    if (accuracy := ours.mean("accuracy")) is not None:
        return accuracy
    if teacher.memorises and (fidelity := ours.mean("fidelity")) is not None:
        return fidelity
    found = findings(ours, teacher, teacher)
    distance = sum(finding.shortfall for name, finding in found.items() if name not in CORRECTIONS)
    if "edges" in found and found["edges"].is_above:  # Too sharp is no fault, but is as far off as too soft.
        distance += replace(found["edges"], mean=1 / found["edges"].mean).shortfall
    if all(name in found for name in CORRECTIONS):
        distance += abs(math.log(found["correction"].mean)) + max(math.log(found["local_correction"].mean), 0) / 2
    return -distance - share(ours.faults) / ALLOWED_EXCESS


def is_clearly_better(ours: Scores, theirs: Scores, teacher: Scores) -> bool:
    """By the checker if there is one, or else in any quality that distillation is meant to restore."""
    leads = {name: lead for name, lead in findings(ours, theirs, teacher).items() if lead.is_clear}
    if "accuracy" in ours.values:
        return "accuracy" in leads and leads["accuracy"].is_above
    if "local_correction" in leads and not leads["local_correction"].is_above:
        return True
    return any(leads[name].is_above for name in ("fidelity", "edges", "prompt_match") if name in leads)
