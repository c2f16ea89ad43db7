"""Students from the best to the worst, and the scores that a run keeps so that it can be ranked among others."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oracle.sets.samples import Values
from workflows.evaluation import samples
from workflows.evaluation.scores import Scores, is_clearly_better, merit

FILE = "scores.safetensors"
FAULTS = "faults"


class Entry(NamedTuple):
    good: bool | None
    scores: Scores
    teacher: Scores


def rank(entries: Mapping[str, Entry]) -> tuple[list[str], list[str]]:
    """From the best to the worst, and those that tie with the best.

    Good ones come first, and bad ones last. Another ties unless the best is clearly ahead of it in some quality.
    """

    def place(name: str) -> tuple[int, float]:
        good, scores, teacher = entries[name]
        return [True, None, False].index(good), -merit(scores, teacher)

    ranked = sorted(entries, key=place)
    return ranked, [name for name in ranked[1:] if _ties(entries[ranked[0]], entries[name])]


def _ties(best: Entry, other: Entry) -> bool:
    are_alike = (best.good is False) == (other.good is False)
    drew_the_same = best.scores.values["edges"].keys() == other.scores.values["edges"].keys()
    return are_alike and drew_the_same and not is_clearly_better(best.scores, other.scores, best.teacher)


def store(folder: Path, student: Scores, teacher: Scores, names: Mapping[str, str]) -> None:
    """`names` has one for each prompt, which tells it from any other prompt, and from itself at other seeds."""
    rows = []
    for scores in (student, teacher):
        row = {FAULTS: np.array(list(scores.faults.elements()), int)}
        for measure, by_prompt in scores.values.items():
            row |= {f"{measure}/{names[prompt]}": np.ascontiguousarray(each) for prompt, each in by_prompt.items()}
        rows.append(row)
    samples.store(folder / FILE, rows)


def recall(folder: Path, good: bool | None) -> Entry | None:
    found = []
    for row in samples.recall(folder / FILE) or []:
        faults = Counter(row.pop(FAULTS).tolist())
        values: Values = {}
        for key, each in row.items():
            measure, _, name = key.partition("/")
            values.setdefault(measure, {})[name] = each
        found.append(Scores(values, faults))
    return Entry(good, *found) if found else None
