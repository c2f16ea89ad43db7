"""The ways a run ends early. Entry points print the message, with no traceback, and exit with its status."""

import difflib
import time
from collections.abc import Iterable


class RunError(Exception):
    """A stage broke for a reason that we can name."""

    exit_status = 3

    def __init__(self, message: str) -> None:
        super().__init__(message)
        # When one rank fails the others soon do too, and the earliest error is the cause.
        self.time = time.time()

    def __str__(self) -> str:
        return "\n".join([super().__str__(), *notes_of(self)])


class Refusal(RunError):
    """Bad input, found before any long work."""

    exit_status = 2


class OtherFamily(Refusal):
    """A pipeline of another class than the recipe's."""

    def __str__(self) -> str:
        return f"{super().__str__()} docs/models.md says which +recipe takes which model."


class Stopped(RunError):
    """By Ctrl-C, or by another signal."""


class Diverged(RunError):
    """A loss or a gradient is not finite."""


class RankLost(RunError):
    """Another rank ended while this one waited for it."""


class JudgedBad(RunError):
    """The work finished, and its result is not good."""

    exit_status = 1


def notes_of(error: BaseException) -> list[str]:
    return list(getattr(error, "__notes__", ()))


def with_notes(error: RunError, notes: Iterable[str]) -> RunError:
    for note in notes:
        error.add_note(note)
    return error


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def suggest(name: str, valid: Iterable[str]) -> str:
    """A sentence that leads from a wrong name to the nearest valid one, or lists them all."""
    by_folded = {choice.casefold(): choice for choice in valid}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.5)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]}?"
    return f"Choose from: {', '.join(by_folded.values())}."


def require_choice(key: str, value: str, choices: Iterable[str]) -> None:
    if value not in choices:
        raise Refusal(f"{key}={value} is not known. {suggest(value, choices)}")
