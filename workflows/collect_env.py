"""python -m workflows.collect_env: describe this machine for a bug report, with secrets left out."""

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

VERSION = 1

VARIABLE_PREFIXES = (
    *("DISTILLGATE_", "KANDINSKY5_", "DIFFUSERS_", "TRITON_"),
    *("TORCH", "NCCL", "PYTORCH", "CUDA", "CUBLAS", "CUDNN", "OMP_", "MKL_", "NVIDIA"),
)
SECRET_NAME = re.compile(r"secret|token|api|access|passw|passphrase|pwd|key|credential|auth|cookie", re.IGNORECASE)
SECRET_IN_URL = re.compile(r"(?<=://)[^/\s]+(?=@)|(?<=\?)\S*=\S*")
PACKAGES = re.compile(
    r"torch|triton|diffusers|transformers|accelerate|peft|safetensors|hydra|omegaconf|numpy|numba|pyarrow|wandb"
    r"|huggingface|nvidia|cuda|flash|sageatt|fastvideo|^av$",
    re.IGNORECASE,
)
CPU_FEATURES = ("avx2", "avx512f", "avx512_bf16", "amx_bf16", "sve", "bf16")
HEAD_DIM = 64  # Kandinsky 5's


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    return {
        name: SECRET_IN_URL.sub("***", value)
        for name, value in sorted(environment.items())
        if name.startswith(VARIABLE_PREFIXES) and not SECRET_NAME.search(name)
    }


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=20, check=True)
    except FileNotFoundError:
        return None
    except (OSError, subprocess.SubprocessError) as error:
        return f"failed: {error}"
    return re.sub(r"\x1b\[[0-9;]*m", "", done.stdout).rstrip() or None


def _first_line(*command: str) -> str | None:
    return (_output(*command) or "").partition("\n")[0] or None


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    model = re.search(r"model name\s*: (.+)", text)
    features = [feature for feature in CPU_FEATURES if feature in text.split()]
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return ", ".join([model[1] if model else platform.machine(), f"{cores} usable cores", *features])


def _os() -> str:
    try:
        return f"{platform.freedesktop_os_release()['PRETTY_NAME']} ({platform.machine()})"
    except OSError:
        return platform.platform()


def host() -> dict[str, Any]:
    import psutil

    return {
        "os": _os(),
        "libc_version": " ".join(platform.libc_ver()).strip() or None,
        **{f"{tool}_version": _first_line(tool, "--version") for tool in ("gcc", "clang", "cmake")},
        "python_version": platform.python_version(),
        "python_platform": platform.platform(),
        "cpu_info": _cpu(),
        "memory": f"{psutil.virtual_memory().total / 2**30:.1f} GiB",
        "free_disk": f"{shutil.disk_usage('.').free / 2**30:.1f} GiB",
    }


def torch_build() -> dict[str, Any]:
    import torch

    return {
        "torch_version": str(torch.__version__),
        "is_debug_build": torch.version.debug,
        "cuda_compiled_version": torch.version.cuda,
        "hip_compiled_version": torch.version.hip,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "caching_allocator_config": os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF"),
    }


def gpus() -> dict[str, Any]:
    import torch

    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    toolkit = re.search(r"release [\d.]+, V([\d.]+)", _output("nvcc", "--version") or "")
    return {
        "is_cuda_available": torch.cuda.is_available(),
        "nvidia_gpu_models": [f"{c.name}, sm_{c.major}{c.minor}, {c.total_memory / 2**30:.1f} GiB" for c in cards],
        "nvidia_driver_version": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
        "cuda_runtime_version": toolkit[1] if toolkit else None,
        "cuda_module_loading": os.environ.get("CUDA_MODULE_LOADING"),
        "cudnn_version": torch.backends.cudnn.version() if cards else None,
        "gpu_topo": (_output("nvidia-smi", "topo", "-m") or "").splitlines(),
    }


def attention_backends() -> dict[str, Any]:
    import torch

    from workflows.runtime.attention import availability

    found = availability("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16, HEAD_DIM)
    return {name: f"{'available' if usable else 'unavailable'}: {reason}" for name, (usable, reason) in found.items()}


def software() -> dict[str, Any]:
    installed = {found.name: found.version for found in importlib.metadata.distributions() if found.name}
    checkout = Path(__file__).resolve().parents[1]
    describe = ("git", "-C", str(checkout), "--no-optional-locks", "rev-parse", "--short", "HEAD")
    return {
        "distillgate_version": installed.get("distillgate"),
        "distillgate_commit": _first_line(*describe) if (checkout / ".git").exists() else None,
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


def render(report: dict[str, dict[str, Any]]) -> str:
    lines = []
    for group, fields in report.items():
        lines += ["", f"[{group}]"]
        for key, value in fields.items():
            if isinstance(value, list) and value:
                lines += [f"{key}:", *(f"  {item}" for item in value)]
            else:
                lines.append(f"{key}: {'none' if value in (None, []) else value}")
    return "\n".join(lines[1:]).encode(errors="backslashreplace").decode()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m workflows.collect_env",
        description="Describe this machine for a bug report, with secrets left out.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    as_json = parser.parse_args(argv).json
    report = collect()
    print(json.dumps({"version": VERSION, **report}, indent=2) if as_json else render(report))
    return 0


if __name__ == "__main__":
    sys.exit(main())
