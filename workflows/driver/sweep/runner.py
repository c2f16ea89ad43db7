"""Checks every run of a sweep, and then runs those that have no verdict yet."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from oracle.errors import OracleError
from workflows.core import logs, records, saved_settings
from workflows.core.config.compose import changes, settings_of
from workflows.core.errors import Refusal, RunError, Stopped
from workflows.core.folder import RunFolder, locked, require_writable
from workflows.core.torchrun import refuse_lone_tasks, under_torchrun
from workflows.driver.command import Command
from workflows.driver.resolve import ResolvedConfig, resolve
from workflows.driver.run import run_stages
from workflows.driver.sweep import grid, sharing
from workflows.driver.sweep.grid import Point
from workflows.driver.threads import Load

log = logging.getLogger(__name__)

MARKER = ".distillgate-sweep"
RECORD = "sweep.json"


class Trial(NamedTuple):
    swept: dict[str, str]
    resolved: ResolvedConfig

    @property
    def run(self) -> RunFolder:
        return RunFolder(Path(self.resolved.config.root))

    def __str__(self) -> str:
        return grid.title(self.run.root, self.swept)


def prepare(command: Command) -> tuple[Path, list[Trial]]:
    """The sweep's root and its runs. Changes nothing."""
    refuse_lone_tasks()
    if under_torchrun():
        raise Refusal("A sweep is started as one process, without torchrun. distributed.nproc starts its ranks.")
    points = grid.points(command.overrides)
    first = replace(command, overrides=points[0].overrides).compose()
    root = Path(first.config.root if "root" in first.chosen else f"data/{first.config.name}_sweep")
    _check_usable(root)
    known = _known(root)
    if known and "recipe" not in first.given and not points[0].swept:
        raise Refusal(f"root={root} holds a sweep. To resume it, give its whole command again, with the swept keys.")
    known += [point.swept for point in points if point.swept not in known]
    return root, [_trial(command, point, root / str(known.index(point.swept))) for point in points]


def run(root: Path, trials: Sequence[Trial]) -> int:
    """0 if a run passed; else 1 if one was judged bad; else 3."""
    from workflows.driver.preflight import checks, machine
    from workflows.driver.sweep import report

    due = [trial for trial in trials if not _is_judged(trial)]
    for trial in due:
        with _named(trial), logs.silenced():
            config = trial.resolved.config
            checks.checked(trial.resolved, machine.on_device(config, trial.resolved.command.ranks(config)))
    log.info("The sweep has %s, of which %d are still to do.", logs.counted(len(trials), "run"), len(due))

    root.mkdir(parents=True, exist_ok=True)
    with locked(root / MARKER, f"root={root} is in use by another sweep. Wait for it, or choose another root."):
        known = _known(root)
        records.write_record(root / RECORD, {"runs": known + [x.swept for x in trials if x.swept not in known]})
        runs = {trial.run: trial.swept for trial in trials}
        errors: dict[RunFolder, str] = {}
        try:
            for trial in due:
                if error := _carry_out(trial, [other for other in trials if other is not trial]):
                    errors[trial.run] = error
                report.write(root, report.rows_of(runs, errors))
        finally:
            rows = report.rows_of(runs, errors)
            report.write(root, rows)
    return report.close(root, rows)


def _carry_out(trial: Trial, others: Sequence[Trial]) -> str | None:
    """Returns the message of an error that ended it. Only a signal ends the sweep."""
    log.info("\n==== %s", str(trial))
    resolved = trial.resolved
    try:
        sharing.give(resolved.config, [other.resolved.config for other in others if other.run.scale])
        run_stages(replace(resolved, command=replace(resolved.command, load=Load())))
    except Stopped as stop:
        raise Stopped(f"{trial}: {stop.args[0].partition('. ')[0]}. The same command resumes the sweep.") from None
    except (RunError, OracleError, OSError) as error:
        log.error("%s: %s", str(trial), error)
        return str(error)
    return None


def _trial(command: Command, point: Point, folder: Path) -> Trial:
    command = replace(command, overrides=point.overrides)
    with _named(grid.title(folder, point.swept)):
        composed = command.compose()
        if "resume" in composed.typed and not composed.config.resume:
            raise Refusal("A sweep always resumes. To start afresh, choose another root.")
        if composed.config.oracle.write_reference:
            raise Refusal("A sweep records no golden. Record one with the settings that win.")
        values: dict[str, object] = {"root": str(folder), "resume": True}
        if "oracle.reference" not in composed.chosen:  # A golden belongs to one set of settings.
            values["oracle.reference"] = None
        return Trial(point.swept, resolve(replace(command, values=values)))


@contextmanager
def _named(run: object) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{run}: {error}\nNo run was started.") from None


def _check_usable(root: Path) -> None:
    require_writable(root, f"root={root} cannot be used")
    if root.is_dir() and not (root / MARKER).is_file() and (stranger := next(root.iterdir(), None)):
        raise Refusal(f"root={root} is not a sweep's: it holds {stranger.name}. Choose a new or empty folder.")


def _known(root: Path) -> list[dict[str, str]]:
    """The swept values of each run so far. Its place in the list is the name of its folder."""
    return list((records.read_record(root / RECORD) or {"runs": []})["runs"])


def _is_judged(trial: Trial) -> bool:
    """With the settings that it has now. A run that was stopped as bad must not train on."""
    summary, saved = records.read_record(trial.run / "summary.json"), saved_settings.read(trial.run)
    if not (summary and saved) or summary["verdict"] not in ("pass", "fail"):
        return False
    now = settings_of(trial.resolved.config)
    del now["root"]
    return not changes(saved.as_seen_from_here(), now)
