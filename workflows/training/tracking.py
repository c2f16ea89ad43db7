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

from oracle.files import write_text
from workflows.errors import Refusal, RunError, suggest

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
RUN_ID = "wandb/run-id"
MODES = ("auto", "online", "offline", "disabled")
WANDB_MODES = {"online": "online", "run": "online", "shared": "online", "offline": "offline", "dryrun": "offline"}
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
    if mode not in MODES:
        raise Refusal(f"{mode!r} is not a wandb mode. {suggest(mode, MODES)}")
    if mode != "auto":
        return mode, f"the configured mode is {mode}"
    variable = os.environ.get("WANDB_MODE", "").strip().lower()
    if variable and variable not in (*WANDB_MODES, "disabled"):
        raise Refusal(f"WANDB_MODE={variable} is not a wandb mode. {suggest(variable, MODES[1:])}")
    if variable:
        return WANDB_MODES.get(variable, variable), f"WANDB_MODE={variable}"
    if os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true", "yes"):
        return "disabled", "WANDB_DISABLED is set"
    return "auto", ""


class Tracker:
    """Does nothing at all where `enabled` is false, as on ranks above 0."""

    def __init__(self, root: Path, *, config: dict[str, Any], mode: str, project: str, enabled: bool = True) -> None:
        self.root, self.config, self.project, self.enabled = Path(root).absolute(), config, project, enabled
        self.mode, self._why = requested_mode(mode)
        self._run: Any = None
        self._defined: set[str] = set()
        self._stack = ExitStack()

    @property
    def description(self) -> str:
        if not self.enabled:
            return "Metrics are tracked by rank 0."
        return f"Metrics go to {self.root / METRICS}. wandb is {self.mode}: {self._why}."

    def __enter__(self) -> Self:
        if self.enabled:
            self.root.mkdir(parents=True, exist_ok=True)
            self._end_torn_line()
            if self.mode != "disabled":
                with self._sparing_the_run():
                    self._start_wandb()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._run is not None:
            with self._sparing_the_run():
                self._run.finish(exit_code=int(kind is not None))
        self._run = None
        self._stack.close()

    def log(self, stage: str, step: int, values: Mapping[str, float]) -> None:
        """A value that is not finite is stored as null: JSON has no NaN."""
        if not self.enabled:
            return
        numbers = {name: value if type(value) is int else float(value) for name, value in values.items()}
        record = {"stage": stage, "step": int(step)}
        record |= {
            name: value if math.isfinite(value) else None for name, value in numbers.items() if name not in record
        }
        try:
            with (self.root / METRICS).open("a", encoding="utf-8") as file:
                file.write(json.dumps(record, allow_nan=False) + "\n")
        except OSError as error:
            raise RunError(
                f"{self.root / METRICS} cannot be written: {error.strerror}. Put that right and resume."
            ) from error
        self._log_to_wandb(stage, step, numbers)

    def rewind(self, stage: str, step: int) -> None:
        """Drop the stage's records after `step` from metrics.jsonl, because a resumed run is about to repeat them."""
        if self.enabled and (self.root / METRICS).exists():
            self._rewrite([r for r in read_metrics(self.root) if r["stage"] != stage or r["step"] <= step])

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

    def _end_torn_line(self) -> None:
        path = self.root / METRICS
        if path.exists() and path.read_bytes()[-1:] not in (b"", b"\n"):
            self._rewrite(read_metrics(self.root))

    def _rewrite(self, records: list[dict[str, Any]]) -> None:
        write_text(self.root / METRICS, "".join(json.dumps(record) + "\n" for record in records))

    @contextmanager
    def _sparing_the_run(self) -> Iterator[None]:
        """Days of training must not end because their dashboard did."""
        try:
            yield
        except Exception as error:
            self._run, self.mode, self._why = None, "disabled", f"it failed ({_one_line(error)})"
            log.warning("%s", self.description)

    def _start_wandb(self) -> None:
        folder = self.root / "wandb"
        places = {f"WANDB_{kind}_DIR": str(folder / kind.lower()) for kind in ("CACHE", "DATA", "ARTIFACT")}
        # wandb and its service read these when they start. The mode is ours to pass: an odd spelling would stop them.
        variables = {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_MODE": None, **places}
        self._stack.enter_context(_environment(variables))
        import wandb

        self._stack.callback(self._stop_service)
        if self.mode in ("auto", "online"):
            self.mode, self._why = _online_if_possible(self.mode, self._why)
        if self.mode == "disabled":
            return
        try:
            self._run = self._init()
        except Exception as error:
            if self.mode != "online":
                raise
            self.mode, self._why = "offline", f"{self._why}, but going online failed ({_one_line(error)})"
            log.warning("%s", self.description)
            wandb.teardown()  # The service still holds the run's id.
            self._run = self._init()
        if self.mode == "offline":
            self._why += f". To upload it: wandb sync {Path(self._run.dir).parent}"
        else:
            self._why += f". Watch it at {self._run.url}"

    def _stop_service(self) -> None:
        import wandb

        with self._sparing_the_run():
            wandb.teardown()

    def _init(self) -> Any:
        import wandb

        id_file = self.root / RUN_ID
        run_id = id_file.read_text().strip() if id_file.exists() else ""
        if not run_id:
            run_id = os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6)
            write_text(id_file, run_id + "\n")
        connect_seconds = float(os.environ.get("WANDB_INIT_TIMEOUT") or CONNECT_SECONDS)
        settings = wandb.Settings(
            silent=True,
            console="off",
            init_timeout=connect_seconds if self.mode == "online" else LOCAL_START_SECONDS,
            finish_timeout=FINISH_SECONDS,
            disable_git=True,
            save_code=False,
            # The system monitor probes the host and its cloud's metadata service.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        return wandb.init(
            dir=str(self.root),
            project=self.project,
            id=run_id,
            resume="allow",
            mode="online" if self.mode == "online" else "offline",
            config=self.config,
            reinit="create_new",
            settings=settings,
        )


def _online_if_possible(mode: str, why: str) -> tuple[str, str]:
    """Looks only at this machine: wandb's settings files, its variables and .netrc."""
    import wandb
    from wandb.sdk.lib import wbauth

    settings = wandb.sdk.wandb_setup.singleton().settings
    if mode == "auto" and settings.mode in ("offline", "dryrun", "disabled"):
        return WANDB_MODES.get(settings.mode, "disabled"), f"wandb's settings file says {settings.mode}"
    try:
        credentials = wbauth.authenticate_session(host=settings.base_url, source="distillgate", prompt=False)
        lack = "" if credentials else "nobody is logged in (`wandb login`)"
    except wandb.Error as error:
        lack = f"the login is unusable ({_one_line(error)})"
    if not lack:
        return "online", why or "you are logged in"
    return "offline", f"{why}, but {lack}" if why else lack


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


@contextmanager
def _environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in variables}
    apply(variables)
    try:
        yield
    finally:
        apply(before)
