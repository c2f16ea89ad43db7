"""Describe this machine for a bug report, with secrets left out."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

VERSION = 1

VARIABLE_PREFIXES = (
    "DISTILLGATE_", "KANDINSKY5_", "DIFFUSERS_", "TRITON_",
    "TORCH", "NCCL", "PYTORCH", "CUDA", "CUBLAS", "CUDNN", "OMP_", "MKL_", "NVIDIA",
)  # fmt: skip
SECRET_NAME = re.compile(r"secret|token|api|access|passw|passphrase|pwd|key|credential|auth|cookie", re.IGNORECASE)
SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)\S*=\S*")
PACKAGES = re.compile(
    r"torch|triton|diffusers|transformers|accelerate|peft|safetensors|hydra|omegaconf|numpy|numba|pyarrow|wandb"
    r"|huggingface|nvidia|cuda|flash|sageatt|fastvideo|^av$",
    re.IGNORECASE,
)
TERMINAL_STYLE = re.compile(r"\x1b\[[0-9;]*m")
HEAD_DIM = 64  # Kandinsky 5's


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """The variables that affect a run. Secrets are left out, and a URL's password and query are masked."""
    shown = {}
    for name, value in sorted(environment.items()):
        if name.startswith(VARIABLE_PREFIXES) and not SECRET_NAME.search(name):
            shown[name] = SECRET_IN_URL.sub("***", value)
    return shown


def _output(*command: str) -> list[str]:
    """The lines that a program prints, or none if it is not installed."""
    if shutil.which(command[0]) is None:
        return []
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    return TERMINAL_STYLE.sub("", done.stdout).splitlines()


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def host() -> dict[str, Any]:
    import psutil

    return {
        "python_version": platform.python_version(),
        "python_platform": platform.platform(),
        "memory": _gib(psutil.virtual_memory().total),
        "free_disk": _gib(shutil.disk_usage(".").free),
    }


def torch_build() -> dict[str, Any]:
    from torch.utils.collect_env import get_env_info

    report = {}
    for key, value in get_env_info()._asdict().items():
        # `software` lists the packages, without the addresses that they were installed from.
        if not key.endswith("_packages"):
            text = str(value)
            report[key] = text.splitlines() if "\n" in text else text
    return report


def gpus() -> dict[str, Any]:
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return {
        "nvidia_gpu_models": [f"{card.name}, sm_{card.major}{card.minor}, {_gib(card.total_memory)}" for card in cards],
        "gpu_topo": _output("nvidia-smi", "topo", "-m"),
    }


def attention_backends() -> dict[str, Any]:
    import torch

    from workflows.runtime.attention import availability, trial

    device = "cuda" if torch.cuda.is_available() else "cpu"
    report = {}
    for name, kernel in availability(device, torch.bfloat16, HEAD_DIM).items():
        if isinstance(kernel, str):
            report[name] = f"unavailable: {kernel}"
        elif not kernel.uses_triton:
            report[name] = f"available: {kernel.description}"
        elif fault := trial.fault(device, "bfloat16", HEAD_DIM):
            report[name] = f"unavailable: {fault}"
        else:
            report[name] = f"available: {kernel.description}, compiled and checked"
    return report


def _commit() -> str | None:
    checkout = Path(__file__).resolve().parents[1]
    if not (checkout / ".git").exists():
        return None
    return "".join(_output("git", "-C", str(checkout), "--no-optional-locks", "rev-parse", "--short", "HEAD"))


def software() -> dict[str, Any]:
    installed = {package.name: package.version for package in importlib.metadata.distributions() if package.name}
    return {
        "distillgate_version": installed.get("distillgate"),
        "distillgate_commit": _commit(),
        "pip_version": installed.get("pip"),
        "pip_packages": sorted(f"{name}=={version}" for name, version in installed.items() if PACKAGES.search(name)),
        "env_vars": [f"{name}={value}" for name, value in variables(os.environ).items()],
    }


GROUPS: dict[str, Callable[[], dict[str, Any]]] = {
    "host": host,
    "torch": torch_build,
    "gpu": gpus,
    "attention_backends": attention_backends,
    "software": software,
}


def collect() -> dict[str, dict[str, Any]]:
    report = {}
    for name, describe in GROUPS.items():
        try:
            report[name] = describe()
        except Exception as error:  # A broken install is the very thing to report.
            report[name] = {"error": f"{type(error).__name__}: {error}"}
    return report


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m workflows.collect_env", description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    arguments = parser.parse_args(argv)
    report = collect()
    if arguments.json:
        print(json.dumps({"version": VERSION, **report}, indent=2))
    else:
        print(yaml.safe_dump(report, sort_keys=False, width=1000))
    return 0


if __name__ == "__main__":
    sys.exit(main())
