"""The example runs for real, between stand-ins for Slurm's three commands."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from tests.workflows import tiny

COMMANDS = {
    "srun": 'echo $$ > "$NOTES/step"; while [ "${1#-}" != "$1" ]; do shift; done; exec "$@"',
    "scancel": 'kill -"${1#--signal=}" "$(cat "$NOTES/step")"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> "$NOTES/asked"; fi',
}


@pytest.mark.long
def test_a_job_that_runs_out_of_time_saves_requeues_and_resumes(tiny_base, tmp_path):
    for name, text in COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a", "SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "1"}
    job |= {"SLURM_CPUS_PER_TASK": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    env = tiny.environment(
        **job, PATH=f"{tmp_path}:{os.environ['PATH']}", NOTES=str(tmp_path), PYTHON=sys.executable, PORT=port
    )
    root, log = tmp_path / "run", tmp_path / "log"
    keys = tiny.overrides(tiny_base, root, "stage2.steps=60", "checkpoint.every=2")
    command = ["bash", str(tiny.REPOSITORY / "docs/distil.sbatch"), *keys]
    with log.open("w") as file, subprocess.Popen(command, env=env, stdout=file, stderr=file) as script:
        while not list(root.glob("stage2/checkpoint-*")) and script.poll() is None:
            time.sleep(0.01)
        script.send_signal(signal.SIGUSR1)
    assert "Stopped by SIGTERM, after saving stage2" in log.read_text()
    assert (tmp_path / "asked").read_text() == "requeue 7\n"

    assert "Continuing from" in subprocess.run(command, env=env, capture_output=True, text=True, timeout=600).stdout
    assert json.loads((root / "summary.json").read_text())["stage2"]["critic_updates"] == 60
    assert (tmp_path / "asked").read_text() == "requeue 7\n"


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "OMPI_COMM_WORLD_SIZE"])
def test_several_tasks_without_torchrun_are_refused(variable, tiny_base, tmp_path, monkeypatch):
    monkeypatch.setenv(variable, "2")
    outcome = tiny.run("e2e", tiny_base, tmp_path / "run")
    assert outcome.status == 2 and "without torchrun" in outcome.err and not (tmp_path / "run").exists()


def test_one_process_in_an_allocation_of_several_tasks_runs(copied_run, monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert tiny.call("generate", [f"root={copied_run}"]).status == 0
