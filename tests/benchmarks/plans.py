"""`plan` on every row of the memory table, at each size of card: python -m tests.benchmarks.plans [MODEL ...]

An answer is right if it agrees with the table's own estimate, and if the job of its command fits by that estimate.
Each answer is timed with nothing cached, and with the time that this program took to import added.
"""

import shlex
import sys
import time
from collections import Counter
from unittest import mock

from tests.benchmarks.estimates import MODELS, SETUPS, STAGES
from tests.workflows import rig
from workflows import models
from workflows.core import gpus
from workflows.driver import planning
from workflows.driver.command import Command
from workflows.driver.preflight.machine import room_in
from workflows.driver.resolve import resolve
from workflows.models import source
from workflows.training.memory import estimate

MOST_SECONDS = 30


def fits(keys, card):
    config = rig.configure(*keys)
    peak = max(estimate.estimate(config, source.architecture(config), stage).peak for stage in STAGES)
    return peak <= room_in(gpus.memory_of(card))


def timed(keys, seconds_of):
    """A trace that is taken from the cache counts with the time that it first took."""
    used, real = set(), estimate.estimate

    def recording(*given):
        started = time.process_time()
        found = real(*given)
        seconds_of.setdefault(id(found), time.process_time() - started)
        used.add(id(found))
        return found

    known, started = set(seconds_of), time.process_time()
    with mock.patch.object(planning, "estimate", recording):
        planned = planning.plan(resolve(Command("plan", keys)))
    return planned, time.process_time() - started + sum(seconds_of[each] for each in used & known)


def main(*names):
    for family in models.FAMILIES:
        models.family(family)
    importing, seconds_of, answers, slowest = time.process_time(), {}, Counter(), 0
    jobs = [
        (name, [*MODELS[name], f"distributed.nproc={ranks}", *keys])
        for name in names or SETUPS
        for ranks, *keys in SETUPS[name]
    ]
    cards = [f"{size}GB" for size in gpus.SIZES]
    plans = {
        (*keys, card): timed(["+recipe=kandinsky5", *keys, f"cost.gpu={card}"], seconds_of)
        for _, keys in jobs
        for card in cards
    }
    for (*keys, card), (planned, seconds) in plans.items():
        answer = "fits" if planned.fits else "a command" if planned.command else "nothing fits"
        is_right = planned.fits == fits(["scale=full", *keys], card)
        if planned.command:
            is_right &= fits(shlex.split(planned.command)[3:], card)
        answers[answer if is_right else "WRONG"] += 1
        slowest = max(slowest, importing + seconds)
        print(
            " ".join(keys),
            card,
            answer,
            planned.changes or "",
            f"{importing + seconds:.0f} s",
            "" if is_right else "WRONG",
        )
    print(f"{dict(answers)}. The slowest took {slowest:.0f} s of CPU time, and the target is {MOST_SECONDS}.")
    return 1 if answers["WRONG"] else 0


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]))
