"""A run's metrics: always in metrics.jsonl, and in Weights & Biases, which needs no server and never stops a run."""

import json
import logging
import math
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self
from unittest import mock

from oracle.files import write_text
from workflows.core.errors import first_line, require_choice

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
RUN_ID = "wandb/run-id"
WANDB_MODES = dict(
    online="online", run="online", shared="online", offline="offline", dryrun="offline", disabled="disabled"
)
CONNECT_SECONDS, LOCAL_START_SECONDS, FINISH_SECONDS = 20.0, 90.0, 120.0


def read_metrics(root: Path) -> list[dict[str, Any]]:
    """Every record, in the order written. A line that a kill tore is left out."""
    path = Path(root) / METRICS
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and "stage" in record and "step" in record:
            records.append(record)
    return records


def requested_mode(mode: str) -> tuple[str, str]:
    """The mode that was asked for, and by what. The key beats WANDB_MODE. Refuses an unknown one."""
    if mode != "auto":
        return mode, f"the configured mode is {mode}"
    if variable := os.environ.get("WANDB_MODE", "").strip().lower():
        require_choice("WANDB_MODE", variable, WANDB_MODES)
        return WANDB_MODES[variable], f"WANDB_MODE={variable}"
    is_off = os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true", "yes")
    return ("disabled", "WANDB_DISABLED is set") if is_off else ("auto", "")


class Tracker:
    """Does nothing at all where `enabled` is false, as on ranks above 0."""

    def __init__(self, root: Path, config: dict[str, Any], mode: str, project: str, enabled: bool = True) -> None:
        self.root, self.config, self.project, self.enabled = Path(root).absolute(), config, project, enabled
        self.mode, self._why = requested_mode(mode)
        self._run: Any = None
        self._defined: set[str] = set()
        self._stack = ExitStack()

    @property
    def description(self) -> str:
        return f"Metrics go to {self.root / METRICS}. wandb is {self.mode}: {self._why}."

    def __enter__(self) -> Self:
        if self.enabled:
            self.rewind("", 0)  # Drops only a torn last line.
            if self.mode != "disabled":
                with self._sparing_the_run():
                    self._start_wandb()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._sparing_the_run(), self._stack:
            if self._run is not None:
                self._run.finish(exit_code=int(kind is not None))

    def log(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        """A value that is not finite is stored as null: JSON has no NaN."""
        if not self.enabled:
            return
        numbers = {name: value if type(value) is int else float(value) for name, value in values.items()}
        record = {"stage": stage, "step": int(step)}
        record |= {
            name: value if math.isfinite(value) else None for name, value in numbers.items() if name not in record
        }
        with (self.root / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record, allow_nan=False) + "\n")
        self._log_to_wandb(stage, step, numbers)

    def rewind(self, stage: str, step: int) -> None:
        """Drop the stage's records after `step` from metrics.jsonl, because a resumed run is about to repeat them."""
        if self.enabled and (self.root / METRICS).exists():
            kept = (record for record in read_metrics(self.root) if record["stage"] != stage or record["step"] <= step)
            write_text(self.root / METRICS, "".join(json.dumps(record) + "\n" for record in kept))

    def video(self, stage: str, step: int, name: str, path: Path) -> None:
        if self._run is not None:
            import wandb

            with self._sparing_the_run():
                self._log_to_wandb(stage, step, {name: wandb.Video(str(path), format=Path(path).suffix[1:])})

    def summary(self, values: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._sparing_the_run():
                self._run.summary.update(dict(values))

    def _log_to_wandb(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        if self._run is None:
            return
        with self._sparing_the_run():
            # wandb's own step can only rise, so each stage gets an axis that can start at 1 and repeat after a resume.
            axis = f"{stage}/step"
            row = {axis: step} | {f"{stage}/{name}": value for name, value in values.items()}
            for name in [name for name in row if name not in self._defined]:
                self._defined.add(name)
                self._run.define_metric(name, **({"hidden": True} if name == axis else {"step_metric": axis}))
            self._run.log(row)

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        """Days of training must not end because their dashboard did."""
        try:
            yield
        except Exception as error:
            self._run, self.mode, self._why = None, "disabled", f"it failed ({first_line(error)})"
            log.warning("%s", self.description)

    def _start_wandb(self) -> None:
        places = {
            f"WANDB_{kind}_DIR": str(self.root / "wandb" / kind.lower()) for kind in ("CACHE", "DATA", "ARTIFACT")
        }
        # wandb and its service read these when they start. The mode is ours to pass: an odd spelling would stop them.
        self._stack.enter_context(
            mock.patch.dict(os.environ, places, WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        )
        os.environ.pop("WANDB_MODE", None)
        import wandb

        self._stack.callback(wandb.teardown)
        if self.mode == "auto" and (saved := WANDB_MODES[wandb.setup().settings.mode]) != "online":
            self.mode, self._why = saved, f"wandb's settings file says {saved}"
        if self.mode in ("auto", "online"):
            try:
                if not wandb.login(prompt=False, verify=False):
                    raise wandb.Error("nobody is logged in (`wandb login`)")
                self._run = self._init("online", float(os.environ.get("WANDB_INIT_TIMEOUT") or CONNECT_SECONDS))
                self.mode, self._why = "online", f"{self._why or 'you are logged in'}. Watch it at {self._run.url}"
            except Exception as error:
                self.mode, self._why = (
                    "offline",
                    ", but ".join(filter(None, [self._why, first_line(error).rstrip(".")])),
                )
                wandb.teardown()  # The service may still hold the run's id.
        if self.mode == "offline":
            self._run = self._init("offline", LOCAL_START_SECONDS)
            self._why += f". To upload it: wandb sync {Path(self._run.dir).parent}"

    def _init(self, mode: Any, seconds: float) -> Any:
        import wandb

        if not (id_file := self.root / RUN_ID).exists():
            write_text(id_file, (os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)) + "\n")
        # The system monitor probes the host and its cloud's metadata service.
        off = dict.fromkeys(("disable_git", "x_disable_stats", "x_disable_meta", "x_disable_machine_info"), True)
        off |= {"save_code": False, "x_save_requirements": False}
        settings = wandb.Settings(
            silent=True, console="off", init_timeout=seconds, finish_timeout=FINISH_SECONDS, **off
        )
        run: dict[str, Any] = {"project": self.project, "id": id_file.read_text().strip(), "config": self.config}
        return wandb.init(dir=str(self.root), mode=mode, reinit="create_new", resume="allow", settings=settings, **run)
