import json
import sys
from types import SimpleNamespace

import pytest
import torch

from workflows import collect_env
from workflows.runtime import attention
from workflows.runtime.attention import backends, trial


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_secrets_are_left_out(monkeypatch, capsys, options):
    secrets = ("HF_TOKEN", "WANDB_API_KEY", "NCCL_Secret", "TORCH_HUB_TOKEN", "CUDA_api", "NVIDIA_ACCESS_ID")
    for name in (*secrets, "DISTILLGATE_PASSWORD", "KANDINSKY5_KEY", "UNRELATED"):
        monkeypatch.setenv(name, "made-up-value")
    monkeypatch.setenv("TORCH_INDEX", "https://user:made-up-value@example.invalid/simple?sig=made-up-value")
    monkeypatch.setenv("DISTILLGATE_ATTENTION_BACKEND", "FLASH_ATTN")
    assert collect_env.main(options) == 0
    output = capsys.readouterr().out
    assert "made-up-value" not in output
    assert "TORCH_INDEX=https://***@example.invalid/simple?***" in output
    assert "DISTILLGATE_ATTENTION_BACKEND=FLASH_ATTN" in output


def test_it_gives_versions_and_each_backends_availability_with_a_reason(capsys):
    collect_env.main(["--json"])
    report = json.loads(capsys.readouterr().out)
    assert report.pop("version") == 1
    assert not any("error" in group for group in report.values())
    assert report["torch"]["torch_version"] == torch.__version__
    assert any(package.startswith("diffusers==") for package in report["software"]["pip_packages"])
    assert tuple(report["attention_backends"]) == attention.NAMES
    assert report["attention_backends"]["TORCH_SDPA"].startswith("available: ")
    if not torch.cuda.is_available():
        assert report["attention_backends"]["FLASH_ATTN"].startswith("unavailable: it needs an NVIDIA GPU")


@pytest.mark.parametrize(
    ("fault", "line"),
    [(None, "available: the Triton kernel, compiled and checked"), ("No compiler.", "unavailable: No compiler.")],
)
def test_the_triton_kernel_is_available_only_if_its_check_passes(monkeypatch, fault, line):
    pytest.importorskip("triton", reason="Triton is not installed")
    monkeypatch.setattr(backends.Target, "need_ampere", lambda target: None)
    monkeypatch.setattr(trial, "fault", lambda device, dtype, head_dim: fault)
    assert collect_env.attention_backends()["ATTN_QAT_TRAIN"] == line


def test_each_gpu_is_listed(monkeypatch):
    card = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, total_memory=80 * 2**30)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    assert collect_env.gpus()["nvidia_gpu_models"] == 2 * ["NVIDIA H100, sm_90, 80.0 GiB"]


def test_a_torch_that_does_not_import_is_reported_and_the_rest_still_is(monkeypatch):
    for name in ("torch", "torch.utils.collect_env"):
        monkeypatch.setitem(sys.modules, name, None)
    report = collect_env.collect()
    assert report["torch"]["error"].startswith("ModuleNotFoundError")
    assert report["host"]["python_version"].startswith("3.")
