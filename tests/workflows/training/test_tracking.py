import json
import logging
import os
import signal
import socket
import struct
import sys
from functools import partial
from unittest.mock import MagicMock

import numpy as np
import pytest
import wandb

from oracle.video import write_video
from workflows.core.errors import Refusal
from workflows.training.tracking import Tracker, read_metrics

KEY = "0" * 40


@pytest.fixture
def server():
    """The address of a port that the test holds, and at which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.fixture(autouse=True)
def home(tmp_path, server, monkeypatch):
    """A user who has never heard of wandb."""
    for name in [name for name in os.environ if name.startswith(("WANDB_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("WANDB_BASE_URL", f"http://{server}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.chdir(tmp_path / "home")
    return tmp_path / "home"


@pytest.fixture
def root(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def init(monkeypatch):
    init = MagicMock()
    init.return_value.dir = "run/wandb/offline-run/files"
    monkeypatch.setattr("wandb.init", init)
    return init


def tracker(root, mode="disabled", **options):
    return Tracker(root, config={"stage1": {"lr": 0.5}}, mode=mode, project="distillgate", **options)


def wandb_records(file):
    """A .wandb file is a LevelDB log: after a 7-byte header, 32 KiB blocks of (checksum, length, kind, payload)."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, payload = file.read_bytes(), 7, b""
    while position + 7 <= len(data):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def logged_rows(folder):
    """Of each offline run under the folder, without wandb's own columns."""
    runs = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        rows = [as_dict(record.history.item) for record in wandb_records(file) if record.HasField("history")]
        runs.append([{name: value for name, value in row.items() if name[0] != "_"} for row in rows])
    return runs


def process_state():
    loggers = [logging.getLogger(name) for name in (None, "workflows", "wandb")]
    return {
        "environment": dict(os.environ),
        "logging": [(list(logger.handlers), logger.level, logger.propagate) for logger in loggers],
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "hooks": (sys.exit, sys.excepthook, sys.stdout, sys.stderr),
    }


@pytest.fixture
def open_users_run(tmp_path, monkeypatch):
    """Opens a run as a notebook would before it calls us."""
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(sys, "exit", sys.exit)
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    settings = wandb.Settings(console="off", x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True)
    yield partial(wandb.init, dir=tmp_path / "user", mode="offline", settings=settings)
    wandb.teardown()


@pytest.fixture
def silent_server(monkeypatch):
    """The user is logged in to a server that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", KEY)
        monkeypatch.setenv("WANDB_INIT_TIMEOUT", "0.5")
        yield


def test_a_real_offline_run_holds_the_metrics_and_resumes_under_the_same_id(root, home, tmp_path, capfd):
    write_video(tmp_path / "clip.mp4", np.zeros((2, 16, 16, 3), np.uint8), 24)
    before = process_state()
    with tracker(root, "auto") as first:
        assert os.environ["WANDB_ERROR_REPORTING"] == "false"
        first.log("stage1", 1, {"loss": 0.5, "grad_norm": 2.0})
        first.log("stage1", 2, {"loss": 0.25})
    assert "wandb is offline: nobody is logged in" in first.description
    with tracker(root, "auto") as second:
        second.log("stage2", 1, {"critic/loss": 4.0})
        second.video("stage2", 1, "student", tmp_path / "clip.mp4")
        second.summary({"verdict": "pass"})

    records = [record for file in sorted(root.glob("wandb/offline-run-*/*.wandb")) for record in wandb_records(file)]
    of = lambda kind: [getattr(record, kind) for record in records if record.HasField(kind)]  # noqa: E731
    history = [as_dict(row.item) for row in of("history")]
    assert [{name: value for name, value in row.items() if name[0] != "_"} for row in history[:3]] == [
        {"stage1/step": 1, "stage1/loss": 0.5, "stage1/grad_norm": 2.0},
        {"stage1/step": 2, "stage1/loss": 0.25},
        {"stage2/step": 1, "stage2/critic/loss": 4.0},
    ]
    (video,) = root.glob(f"wandb/offline-run-*/files/{history[3]['stage2/student.path']}")
    assert video.read_bytes() == (tmp_path / "clip.mp4").read_bytes()
    assert {(m.name, m.step_metric) for m in of("metric") if m.step_metric} == {
        ("stage1/loss", "stage1/step"),
        ("stage1/grad_norm", "stage1/step"),
        ("stage2/critic/loss", "stage2/step"),
        ("stage2/student", "stage2/step"),
    }
    assert {"verdict": "pass"} in [as_dict(summary.update) for summary in of("summary")]
    assert [run.run_id for run in of("run")] == [(root / "wandb/run-id").read_text().strip()] * 2
    assert as_dict(of("run")[0].config.update)["stage1"] == {"lr": 0.5}
    assert len(read_metrics(root)) == 3
    assert list(home.iterdir()) == [] and process_state() == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("mode", "variables", "expected", "why"),
    [
        ("auto", {"WANDB_API_KEY": KEY}, "online", "you are logged in"),
        ("auto", {"WANDB_API_KEY": KEY, "WANDB_MODE": "Offline"}, "offline", "WANDB_MODE=offline"),
        ("auto", {"WANDB_API_KEY": "short"}, "offline", "WANDB_API_KEY invalid"),
        ("auto", {"WANDB_MODE": "online"}, "offline", "WANDB_MODE=online, but nobody is logged in"),
        ("auto", {"WANDB_MODE": "disabled"}, "disabled", "WANDB_MODE=disabled"),
        ("online", {}, "offline", "the configured mode is online, but nobody is logged in"),
        ("online", {"WANDB_API_KEY": KEY, "WANDB_MODE": "offline"}, "online", "the configured mode is online"),
        ("offline", {"WANDB_API_KEY": KEY}, "offline", "the configured mode is offline"),
    ],
)
def test_which_mode_runs_and_why(root, init, monkeypatch, mode, variables, expected, why):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with tracker(root, mode) as tracked:
        assert f"wandb is {expected}: {why}" in tracked.description
    assert [call.kwargs["mode"] for call in init.call_args_list] == ([] if expected == "disabled" else [expected])


def test_wandb_login_and_wandb_offline_are_both_respected(root, init, home, server):
    (home / ".netrc").write_text(f"machine {server}\n  login user\n  password {KEY}\n")
    (home / ".netrc").chmod(0o600)
    with tracker(root, "auto") as tracked:
        assert tracked.mode == "online"
    (home / "wandb").mkdir()
    (home / "wandb/settings").write_text("[default]\nmode = offline\n")
    with tracker(root, "auto") as tracked:
        assert "offline: wandb's settings file says offline" in tracked.description


def test_a_server_that_never_answers_turns_the_run_offline(root, silent_server):
    before = process_state()
    with tracker(root, "auto") as tracked:
        tracked.log("stage1", 1, {"loss": 1.0})
    assert "wandb is offline: " in tracked.description
    assert logged_rows(root) == [[{"stage1/step": 1, "stage1/loss": 1.0}]]
    assert process_state() == before


@pytest.mark.parametrize("reinit", ["default", "create_new"])
def test_a_run_that_the_user_has_open_goes_on_after_two_of_ours(root, tmp_path, open_users_run, monkeypatch, reinit):
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    theirs = open_users_run(reinit=reinit)
    theirs.log({"accuracy": 1})
    current, before = wandb.run, process_state()
    for step in (1, 2):
        with tracker(root, "auto") as ours:
            ours.log("stage1", step, {"loss": 0.5})
        assert ours.mode == "offline"
        assert wandb.run is current and process_state() == before
    theirs.log({"accuracy": 2})
    theirs.finish()
    assert logged_rows(tmp_path / "user") == [[{"accuracy": 1}, {"accuracy": 2}]]
    assert sorted(rows[0]["stage1/step"] for rows in logged_rows(root)) == [1, 2]


def test_a_server_that_never_answers_does_not_end_the_users_run(root, tmp_path, silent_server, open_users_run):
    theirs = open_users_run()
    with tracker(root, "auto") as ours:
        ours.log("stage1", 1, {"loss": 1.0})
    assert ours.mode == "offline" and "logged in" not in ours.description
    theirs.log({"accuracy": 1})
    theirs.finish()
    assert logged_rows(tmp_path / "user") == [[{"accuracy": 1}]]
    assert logged_rows(root) == [[{"stage1/step": 1, "stage1/loss": 1.0}]]


def test_the_one_run_of_a_sweep_is_left_to_the_user(root, tmp_path, open_users_run, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", "theirs")
    theirs = open_users_run()
    with tracker(root, "auto") as ours:
        ours.log("stage1", 1, {"loss": 1.0})
    assert "wandb is disabled: this process is in a wandb sweep" in ours.description
    theirs.log({"accuracy": 1})
    theirs.finish()
    assert logged_rows(tmp_path / "user") == [[{"accuracy": 1}]]
    assert len(read_metrics(root)) == 1


def test_an_interrupted_start_leaves_the_process_as_it_was(root, init, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "Offline")
    init.side_effect = KeyboardInterrupt
    before = process_state()
    with pytest.raises(KeyboardInterrupt), tracker(root, "auto"):
        pass
    assert process_state() == before


def test_an_error_of_the_run_passes_through_and_marks_it_failed(root, init):
    with pytest.raises(ZeroDivisionError), tracker(root, "offline") as tracked:
        raise ZeroDivisionError
    init.return_value.finish.assert_called_once_with(exit_code=1)
    assert tracked.mode == "offline"


def test_a_failing_wandb_is_reported_and_does_not_stop_the_run(root, init, caplog):
    init.return_value.log.side_effect = BrokenPipeError("service died")
    with tracker(root, "offline") as tracked:
        tracked.log("stage1", 1, {"loss": 1.0})
        tracked.log("stage1", 2, {"loss": 1.0})
    assert len(read_metrics(root)) == 2
    assert caplog.text.count("service died") == 1
    init.return_value.finish.assert_called_once_with(exit_code=0)


def test_an_unknown_mode_is_refused(root, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "onlin")
    with pytest.raises(Refusal, match="WANDB_MODE=onlin"):
        tracker(root, "auto")


def test_disabled_needs_no_wandb_and_the_file_is_strict_json(root, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with tracker(root) as tracked:
        tracked.log("stage1", 1, {"loss": np.float32(0.5), "grad_norm": float("nan"), "updates": 3})
        tracked.video("stage1", 1, "teacher", root / "none.mp4")
        tracked.summary({"verdict": "pass"})
        text = (root / "metrics.jsonl").read_text()
    assert text == '{"stage": "stage1", "step": 1, "loss": 0.5, "grad_norm": null, "updates": 3}\n'
    assert tracked.description.endswith("the configured mode is disabled.")


def test_rewind_drops_one_stages_later_steps_and_a_torn_line(root):
    with tracker(root) as tracked:
        for stage in ("stage1", "stage2"):
            for step in (1, 2):
                tracked.log(stage, step, {"loss": 1.0})
    with (root / "metrics.jsonl").open("a") as file:
        file.write('{"stage": "stage2", "st')
    assert len(read_metrics(root)) == 4
    with tracker(root) as tracked:
        tracked.log("generate", 1, {"loss": 3.0})
        tracked.rewind("stage2", 1)
        tracked.log("stage2", 2, {"loss": 2.0})
    assert [tuple(json.loads(line).values()) for line in (root / "metrics.jsonl").read_text().splitlines()] == [
        ("stage1", 1, 1.0),
        ("stage1", 2, 1.0),
        ("stage2", 1, 1.0),
        ("generate", 1, 3.0),
        ("stage2", 2, 2.0),
    ]


def test_other_ranks_write_nothing(root, init):
    with tracker(root, "offline", enabled=False) as tracked:
        tracked.log("stage1", 1, {"loss": 1.0})
        tracked.rewind("stage1", 0)
    assert not any(root.iterdir()) and not init.called
