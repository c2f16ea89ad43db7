"""The Triton kernel: run in Triton's interpreter, compiled ahead of time, and run on a GPU where there is one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from workflows.runtime.attention import qat

triton = pytest.importorskip("triton", reason="Triton is not installed")

import triton.language as tl  # noqa: E402

from workflows.runtime.attention import qat_triton  # noqa: E402

pytestmark = pytest.mark.slow

# dtype, head size, queries, keys, queries in a slab.
CASES = [
    ("float32", 32, 70, 101, 2048),
    ("float32", 16, 100, 45, 32),
    ("float32", 64, 1, 7, 2048),
    ("float16", 64, 130, 96, 64),
    ("float16", 128, 20, 33, 2048),
    ("bfloat16", 64, 70, 75, 64),
]
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1e-2}


def widened_dot(a, b):
    """The interpreter cannot multiply bfloat16 matrices, so this rounds as the kernel does and then widens."""
    return tl.dot(a.to(b.dtype).to(tl.float32), b.to(tl.float32), input_precision="ieee")


def interpret():
    """Runs in a process of its own: Triton reads TRITON_INTERPRET when it is imported."""
    cpu, found = torch.device("cpu"), []
    q, k, v = (torch.randn(2, 40, 3, 16, generator=torch.Generator().manual_seed(i)).requires_grad_() for i in range(3))
    results = []
    for kernel in ("triton", "torch"):
        out = qat.attend(3 * q, k, v, kernel=kernel)
        results.append([out, *torch.autograd.grad(out.square().sum(), (q, k, v))])
    through_autograd = max(((a - b).norm() / b.norm()).item() for a, b in zip(*results, strict=True))
    own_dot = qat_triton._dot
    for dtype, head_dim, queries, keys, qat_triton.QUERY_SLAB in CASES:
        qat_triton._dot = triton.jit(widened_dot) if dtype == "bfloat16" else own_dot
        found.append(qat.disagreement(qat_triton, cpu, getattr(torch, dtype), head_dim, queries, keys))
    print(json.dumps({"cases": found, "through_autograd": through_autograd}))


@pytest.fixture(scope="module")
def interpreted():
    done = subprocess.run(
        [sys.executable, "-c", f"from {__name__} import interpret; interpret()"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).resolve().parents[3],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_kernel_matches_pytorch_forward_and_backward(interpreted, case):
    errors = interpreted["cases"][CASES.index(case)]
    assert list(errors) == ["sampling output", "training output", "dQ", "dK", "dV"]
    assert all(error < TOLERANCE[case[0]] for error in errors.values()), errors


def test_a_batch_matches_through_autograd_after_the_self_check(interpreted):
    assert interpreted["through_autograd"] < 1e-5


# What a block may use, in KiB.
SHARED_MEMORY = {80: 163, 86: 99, 90: 227, 100: 227, 120: 99}
KERNELS = {
    "sampling": (qat_triton.forward_kernel, {"TRAINING": False}),
    "forward": (qat_triton.forward_kernel, {"TRAINING": True}),
    "dq": (qat_triton.dq_kernel, {}),
    "dkdv": (qat_triton.dkdv_kernel, {}),
}


def compile_for(sm, name, dtype, head_dim):
    from triton.backends.compiler import GPUTarget

    kernel, constants = KERNELS[name]
    options = qat_triton.launch_options(head_dim, dtype)
    known = options | constants | {"COLUMNS": options["ROWS"]}
    constants = {argument: known[argument] for argument in kernel.arg_names if argument in known}
    element = {torch.bfloat16: "*bf16", torch.float16: "*fp16", torch.float32: "*fp32"}[dtype]
    signature = {
        argument: "constexpr" if argument in constants else "i32" if argument.islower() else element
        for argument in kernel.arg_names
    }
    signature |= {key: "*fp32" for key in ("LogTotal", "Delta", "Maxima", "DK", "DV") if key in signature}
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind.startswith("*")}
    return triton.compile(
        triton.compiler.ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", sm, 32),
        options={key: options[key] for key in ("num_warps", "num_stages")},
    )


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("sm", [90, 100, 120])
def test_the_kernel_compiles_ahead_of_time_and_fits_in_shared_memory(sm, name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = compile_for(sm, name, torch.bfloat16, 64)
    assert compiled.asm["cubin"].startswith(b"\x7fELF")
    assert f".target sm_{sm}" in compiled.asm["ptx"]
    assert "mma" in compiled.asm["ptx"]
    assert compiled.metadata.shared <= SHARED_MEMORY[sm] * 1024


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("head_dim", [32, 64, 128])
def test_the_kernel_matches_pytorch_on_a_gpu(dtype, head_dim):
    errors = qat.disagreement(qat_triton, torch.device("cuda"), dtype, head_dim, queries=4500, keys=3001)
    assert all(error < qat.SELF_CHECK_TOLERANCE for error in errors.values()), errors
