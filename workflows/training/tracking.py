"""A run's metrics: always in metrics.jsonl, and in Weights & Biases, which needs no server and never stops a run."""

import json
import logging
import math
import os
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from oracle.files import write_text
from workflows.core.environment import changed_environment
from workflows.core.errors import first_line, require_choice

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
RUN_ID = "wandb/run-id"
# Each mode that wandb knows, and the one of ours that it means.
WANDB_MODES = {
    "online": "online",
    "run": "online",
    "shared": "online",
    "offline": "offline",
    "dryrun": "offline",
    "disabled": "disabled",
}
CONNECT_SECONDS = 20.0
LOCAL_START_SECONDS = 90.0
FINISH_SECONDS = 120.0


def read_metrics(root: Path) -> list[dict[str, Any]]:
    """Every record, in the order written. A line that a kill cut short is left out."""
    path = Path(root) / METRICS
    if not path.exists():
        return []
    records = []
    for line in path.read_bytes().splitlines():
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
    if os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true", "yes"):
        return "disabled", "WANDB_DISABLED is set"
    return "auto", ""


def _caller_has_wandb_session() -> bool:
    """A process has one session for all its runs. wandb sets WANDB_SERVICE while that session's service runs."""
    return "WANDB_SERVICE" in os.environ or getattr(sys.modules.get("wandb"), "run", None) is not None


@contextmanager
def _own_wandb_session(root: Path) -> Iterator[None]:
    """A quiet session that keeps its files under the root, and leaves nothing behind in this process."""
    variables = {
        "WANDB_CACHE_DIR": str(root / "wandb" / "cache"),
        "WANDB_DATA_DIR": str(root / "wandb" / "data"),
        "WANDB_ARTIFACT_DIR": str(root / "wandb" / "artifact"),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_SILENT": "true",
    }
    # wandb replaces these two when its service starts, and never puts them back.
    exit_function, excepthook = sys.exit, sys.excepthook
    # The mode is passed to wandb.init instead, as wandb refuses a spelling such as "Offline".
    with changed_environment(variables, removed=["WANDB_MODE"]):
        import wandb

        try:
            yield
        finally:
            sys.exit, sys.excepthook = exit_function, excepthook
            wandb.teardown()


def _finish(run: Any, error_type: type[BaseException] | None, *_: object) -> None:
    run.finish(exit_code=0 if error_type is None else 1)


class Tracker:
    """Does nothing at all where `enabled` is false, as on ranks above 0.

    If the calling program already uses wandb, this adds a run of its own to that session, and finishes only that run.
    """

    def __init__(self, root: Path, config: dict[str, Any], mode: str, project: str, enabled: bool = True) -> None:
        self.root = Path(root).absolute()
        self.config = config
        self.project = project
        self.enabled = enabled
        self._requested = requested_mode(mode)
        self.mode, self._why = self._requested
        self._run: Any = None
        self._shares_session = False
        self._defined_metrics: set[str] = set()
        self._cleanup = ExitStack()

    @property
    def description(self) -> str:
        return f"Metrics go to {self.root / METRICS}. wandb is {self.mode}: {self._why}."

    def __enter__(self) -> Self:
        self.mode, self._why = self._requested
        self._defined_metrics.clear()
        if not self.enabled:
            return self
        self.rewind("", 0)  # No stage has that name, so this drops only a last line that was cut short.
        if self.mode != "disabled":
            with self._surviving_wandb_errors(), ExitStack() as cleanup:
                self._start_wandb(cleanup)
                self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._run = None
        with self._surviving_wandb_errors():
            self._cleanup.__exit__(*error)

    def log(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        """A value that is not finite is stored as null: JSON has no NaN."""
        if not self.enabled:
            return
        numbers = {name: value if type(value) is int else float(value) for name, value in values.items()}
        record: dict[str, Any] = {"stage": stage, "step": int(step)}
        for name, value in numbers.items():
            record.setdefault(name, value if math.isfinite(value) else None)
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

            with self._surviving_wandb_errors():
                self._log_to_wandb(stage, step, {name: wandb.Video(str(path), format=Path(path).suffix[1:])})

    def summary(self, values: Mapping[str, Any]) -> None:
        if self._run is not None:
            with self._surviving_wandb_errors():
                self._run.summary.update(dict(values))

    def _log_to_wandb(self, stage: str, step: int, values: Mapping[str, Any]) -> None:
        if self._run is None:
            return
        # wandb's own step can only rise, so each stage gets an axis that can start at 1 and repeat after a resume.
        axis = f"{stage}/step"
        row = {axis: step} | {f"{stage}/{name}": value for name, value in values.items()}
        with self._surviving_wandb_errors():
            for name in row:
                if name in self._defined_metrics:
                    continue
                self._defined_metrics.add(name)
                if name == axis:
                    self._run.define_metric(name, hidden=True)
                else:
                    self._run.define_metric(name, step_metric=axis)
            self._run.log(row)

    @contextmanager
    def _surviving_wandb_errors(self) -> Iterator[None]:
        """Days of training must not end because their dashboard did."""
        try:
            yield
        except Exception as error:
            self._run = None
            self.mode = "disabled"
            self._why = f"it failed ({first_line(error)})"
            log.warning("%s", self.description)

    def _start_wandb(self, cleanup: ExitStack) -> None:
        self._shares_session = _caller_has_wandb_session()
        if not self._shares_session:
            cleanup.enter_context(_own_wandb_session(self.root))
        import wandb

        session = wandb.setup().settings
        if self._shares_session and (session.sweep_id or session.launch):
            # There wandb gives every run the same id, so ours would write into the caller's.
            self.mode = "disabled"
            self._why = "this process is in a wandb sweep or launch, whose one run is the caller's"
            return
        if self.mode == "auto" and WANDB_MODES[session.mode] != "online":
            self.mode = WANDB_MODES[session.mode]
            source = "your wandb session" if self._shares_session else "wandb's settings file"
            self._why = f"{source} says {self.mode}"
        if self.mode in ("auto", "online"):
            self._start_online()
        if self.mode == "offline":
            self._run = self._init("offline", LOCAL_START_SECONDS)
            self._why += f". To upload it: wandb sync {Path(self._run.dir).parent}"
        if self._run is not None:
            cleanup.push(partial(_finish, self._run))

    def _start_online(self) -> None:
        """If that fails, the mode becomes offline."""
        import wandb
        from wandb.sdk.lib import wbauth

        try:
            # Not wandb.login, which says no whenever a run is open.
            host = wandb.setup().settings.base_url
            if not wbauth.authenticate_session(host=host, source="distillgate", prompt=False, update_session=False):
                raise wandb.Error("nobody is logged in (`wandb login`)")
            self._run = self._init("online", float(os.environ.get("WANDB_INIT_TIMEOUT") or CONNECT_SECONDS))
        except Exception as error:
            cause = first_line(error).rstrip(".")
            self.mode = "offline"
            self._why = f"{self._why}, but {cause}" if self._why else cause
        else:
            self.mode = "online"
            self._why = f"{self._why or 'you are logged in'}. Follow it at {self._run.url}"

    def _init(self, mode: Any, seconds: float) -> Any:
        import wandb

        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=seconds,
            finish_timeout=FINISH_SECONDS,
            disable_git=True,
            save_code=False,
            x_save_requirements=False,
            # The system monitor probes the host and its cloud's metadata service.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
        )
        run_id = self._run_id()
        try:
            return wandb.init(
                project=self.project,
                id=run_id,
                config=self.config,
                dir=str(self.root),
                mode=mode,
                reinit="create_new",
                resume="allow",
                settings=settings,
            )
        except Exception:
            # The service still holds the id, and would go on trying to connect.
            wandb.setup().assert_service().inform_finish(run_id)
            raise

    def _run_id(self) -> str:
        """It is kept in the root, so that a resumed run continues the same wandb run."""
        path = self.root / RUN_ID
        if not path.exists():
            # In a shared session, the variable names the caller's run.
            given = None if self._shares_session else os.environ.get("WANDB_RUN_ID")
            write_text(path, (given or secrets.token_hex(6)) + "\n")
        return path.read_text().strip()
