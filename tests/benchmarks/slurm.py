"""docs/distil.sbatch under a real Slurm: python -m tests.benchmarks.slurm [--script FILE] [--gpus N]

It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. Without them it is skipped. Two nodes,
n9 and n10, run in a network namespace that has only loopback. A tiny job on their CPUs meets its time limit and is
requeued. Rank 0 is then held up in its last stages for longer than torch's launcher would wait.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.workflows import tiny

NEEDED = ("slurmctld", "slurmd", "sbatch", "munged", "unshare", "ip")
NODES = {"n9": "127.0.0.9", "n10": "127.0.0.10"}
STEPS = 40
LONG_STAGE_SECONDS = 330
INSIDE = "DISTILLGATE_SLURM_NAMESPACE"
CONFIG = """\
ClusterName=study
SlurmctldHost=n9
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
ReturnToService=2
NodeName=n9 Port=17009 CPUs=4 Gres=gpu:{gpus}
NodeName=n10 Port=17010 CPUs=4 Gres=gpu:{gpus}
PartitionName=all Nodes=ALL Default=YES
"""


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def wait_for(what, happened, seconds=600):
    end = time.monotonic() + seconds
    while not happened():
        if time.monotonic() > end:
            raise SystemExit(f"FAIL: {what} did not come in {seconds} s.")
        time.sleep(0.05)


def start_cluster(folder, gpus, stack):
    def daemon(host, *command):
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host, *command]
        log = stack.enter_context((folder / f"{command[0]}-{host}.log").open("w"))
        stack.callback(stack.enter_context(subprocess.Popen(named, stdout=log, stderr=log)).terminate)

    call("ip", "link", "set", "lo", "up")
    call("ip", "address", "add", "192.0.2.1/32", "dev", "lo")  # With loopback alone, glibc resolves no name.
    (folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{ip} {name}\n" for name, ip in NODES.items()))
    call("mount", "--bind", str(folder / "hosts"), "/etc/hosts")
    (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, gpus=gpus))
    for number in range(gpus):  # Slurm wants a device for each GPU, and nothing opens it.
        (folder / f"gpu{number}").symlink_to(("/dev/null", "/dev/zero")[number])
    (folder / "gres.conf").write_text("".join(f"Name=gpu File={folder}/gpu{number}\n" for number in range(gpus)))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")

    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    daemon("n9", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
    wait_for("munge's socket", (folder / "munge.socket").exists, 30)
    daemon("n9", "slurmctld", "-D")
    for node in NODES:
        daemon(node, "slurmd", "-D", "-N", node)
    wait_for("Two idle nodes", lambda: call("sinfo", "--noheader", "--format=%D %T") == "2 idle", 60)


def rank_0():
    """All that runs in this namespace is the study's."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("RANK") == "0" and "workflows.e2e" in process.cmdline():
                return process
    raise SystemExit("FAIL: rank 0 is gone.")


def has_pending(process, number):
    (mask,) = (line for line in Path(f"/proc/{process.pid}/status").read_text().splitlines() if "ShdPnd" in line)
    return bool(int(mask.split()[1], 16) >> (number - 1) & 1)


def run_job(folder, script, gpus):
    root, log, ranks = folder / "run", folder / "job.log", 2 * gpus
    keys = [f"stage2.steps={STEPS}", f"stage1.global_batch={ranks}", f"stage2.global_batch={ranks}"]
    keys = tiny.overrides("null", root, *keys, "model.mini.width=64", "model.mini.blocks=2", "checkpoint.every=2")
    options = [f"--gpus-per-node={gpus}", "--cpus-per-task=4", f"--output={log}", "--parsable"]
    job = call("sbatch", *options, str(script), *keys)

    def field(name):
        return dict(word.partition("=")[::2] for word in call("scontrol", "show", "job", job).split())[name]

    def has_ended():
        time.sleep(0.5)
        return field("JobState") in ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED")

    wait_for("Stage 2", lambda: any(root.glob("stage2/checkpoint-*")))
    held = rank_0()
    held.suspend()  # The tiny job would end before Slurm next looks at its clock.
    call("scontrol", "update", f"JobId={job}", "TimeLimit=15")
    wait_for("The signal", lambda: has_pending(held, signal.SIGTERM), 120)
    held.resume()
    wait_for("The requeue", lambda: time.sleep(0.5) or field("JobState") == "PENDING", 300)
    call("scontrol", "update", f"JobId={job}", "TimeLimit=240")

    wait_for("The export", lambda: "== export" in log.read_text())
    held = rank_0()
    held.suspend()
    time.sleep(LONG_STAGE_SECONDS)
    with suppress(psutil.NoSuchProcess):
        held.resume()
    wait_for("The job's end", has_ended)

    said = log.read_text()
    summary = json.loads((root / "summary.json").read_text()) if (root / "summary.json").exists() else {}
    return {
        "It saved at its time limit": "Stopped by SIGTERM, after saving stage2" in said,
        "It was requeued once, and went on": field("Restarts") == "1" and "Continuing from" in said,
        "Each rank had its share of the cores": f"Using {4 // gpus} thread" in said,
        "No traceback was printed": "Traceback" not in said,
        "It outlived a long last stage": summary.get("verdict") == "pass"
        and summary["stage2"]["critic_updates"] == STEPS,
        "Slurm has it as completed": field("JobState") == "COMPLETED",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--script", type=Path, default=tiny.REPOSITORY / "docs/distil.sbatch")
    parser.add_argument("--gpus", type=int, choices=(1, 2), default=2, help="ranks on each node")
    arguments = parser.parse_args()
    if os.geteuid() or not all(map(shutil.which, NEEDED)):
        print(f"Skipped: the study of Slurm needs root, and {', '.join(NEEDED)}.")
        return 0
    if INSIDE not in os.environ:
        apart = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        # The shell is the first process there, and reaps the orphans.
        again = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", __spec__.name, *sys.argv[1:]]
        return subprocess.run([*apart, *again], env=tiny.environment(PYTHON=sys.executable, **{INSIDE: "1"})).returncode

    os.environ.pop("OMP_NUM_THREADS", None)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, checks = Path(name), {"The job ran": False}
        try:
            start_cluster(folder, arguments.gpus, stack)
            checks = run_job(folder, arguments.script, arguments.gpus)
        finally:
            for log in () if all(checks.values()) else sorted(folder.glob("*.log")):
                print(f"--- {log.name}\n{log.read_text()[-3000:]}")
    for check, holds in checks.items():
        print(f"{'pass' if holds else 'FAIL'}: {check}")
    return 0 if all(checks.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
