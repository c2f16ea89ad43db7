"""The real resolver, on a table of devices and of packages that the tests write to disk."""

import sys

import pytest
import torch
from diffusers.models import attention_dispatch
from diffusers.models.transformers import transformer_kandinsky

from tests.workflows.debug import tiny
from workflows.core.errors import Refusal
from workflows.runtime import attention

SDPA, FLASH, SAGE, SAGE3, TRAIN, INFER = attention.NAMES

HEADS_FIRST = """
import torch
def {}(q, k, v, is_causal):
    k -= k.mean(2, keepdim=True)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
"""
FILES = {
    "flash": {
        "flash_attn/__init__.py": "flash_attn_func = None",
        "flash_attn-2.8.3.dist-info/METADATA": "Name: flash-attn\nVersion: 2.8.3",
    },
    "old_flash": {
        "flash_attn/__init__.py": "flash_attn_func = None",
        "flash_attn-2.5.0.dist-info/METADATA": "Name: flash-attn\nVersion: 2.5.0",
    },
    "broken_flash": {"flash_attn/__init__.py": "raise OSError('undefined symbol')"},
    "sage": {
        "sageattention.py": "sageattn = None",
        "sageattention-2.2.0.dist-info/METADATA": "Name: sageattention\nVersion: 2.2.0",
    },
    "sage3": {"sageattn3.py": HEADS_FIRST.format("sageattn3_blackwell")},
    "sm12x": {"attn_qat_infer.py": HEADS_FIRST.format("sageattn_blackwell")},
    "fa4": {"flash_attn/cute/interface.py": "def _flash_attn_fwd(q, k, v): ..."},
    "fa4_fp4": {
        "flash_attn/cute/interface.py": "def _flash_attn_fwd(q, k, v, mSFQ, mSFK): ...",
        "flashinfer.py": "nvfp4_quantize = None",
    },
    "triton": {"triton.py": "jit = None"},
}
MODULES = ("flash_attn", "sageattention", "sageattn3", "attn_qat_infer", "flashinfer", "triton")
EVERYTHING = "flash sage sage3 sm12x fa4_fp4 triton"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Returns `resolve` as it acts on a machine with this device and only these packages."""
    monkeypatch.delenv("DISTILLGATE_QAT_KERNEL", raising=False)
    loaded = {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in MODULES}

    def build(sm, packages=""):
        for package in packages.split():
            for name, text in FILES[package].items():
                (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name).write_text(text)
        for module in MODULES:
            if not list(tmp_path.glob(f"{module}*")):
                (tmp_path / f"{module}.py").write_text(f"raise ModuleNotFoundError(name={module!r})")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: divmod(sm, 10))
        defaults = {"training": False, "device": "cuda" if sm else "cpu", "dtype": torch.bfloat16, "head_dim": 64}
        return lambda name, **given: attention.resolve(name, **defaults | given)

    yield build
    for name in [name for name in sys.modules if name.split(".")[0] in MODULES]:
        del sys.modules[name]
    sys.modules.update(loaded)


@pytest.mark.parametrize(
    ("sm", "packages", "auto", "flash", "sage", "sage3", "infer"),
    [
        (None, EVERYTHING, SDPA, SDPA, SDPA, SDPA, SDPA),
        (75, EVERYTHING, SDPA, SDPA, SDPA, SDPA, SDPA),
        (80, EVERYTHING, FLASH, FLASH, SAGE, FLASH, FLASH),
        (90, EVERYTHING, FLASH, FLASH, SAGE, FLASH, FLASH),
        (90, "sm12x", SDPA, SDPA, SDPA, SDPA, SDPA),
        (90, "old_flash", SDPA, SDPA, SDPA, SDPA, SDPA),
        (90, "broken_flash sage", SDPA, SDPA, SAGE, SDPA, SDPA),
        (100, EVERYTHING, FLASH, FLASH, FLASH, FLASH, INFER),
        (100, "flash sm12x", FLASH, FLASH, FLASH, FLASH, FLASH),
        (100, "fa4", SDPA, SDPA, SDPA, SDPA, SDPA),
        (103, "fa4_fp4", SDPA, SDPA, SDPA, SDPA, INFER),
        (120, EVERYTHING, FLASH, FLASH, SAGE, SAGE3, INFER),
        (120, "fa4_fp4", SDPA, SDPA, SDPA, SDPA, SDPA),
        (120, "", SDPA, SDPA, SDPA, SDPA, SDPA),
        (121, "sm12x", SDPA, SDPA, SDPA, SDPA, INFER),
    ],
)
def test_what_runs_on_each_machine(machine, caplog, sm, packages, auto, flash, sage, sage3, infer):
    resolve = machine(sm, packages)
    table = {"auto": auto, SDPA: SDPA, FLASH: flash, SAGE: sage, SAGE3: sage3, TRAIN: TRAIN, INFER: infer}
    for requested, expected in table.items():
        caplog.clear()
        backend = resolve(requested)
        assert (backend.to_dict()["requested"], backend.to_dict()["name"]) == (requested, expected)
        fell_back = requested not in ("auto", expected)
        assert (f"{requested} is unavailable" in caplog.text) == fell_back
        assert backend.reason.startswith(f"{requested} is unavailable") == fell_back


@pytest.mark.parametrize(
    ("sm", "packages", "name", "given", "reason"),
    [
        (90, EVERYTHING, INFER, {}, "only on sm_100, sm_103, sm_120, sm_121, and the device is sm_90"),
        (120, EVERYTHING, INFER, {"head_dim": 32}, "no kernel for head size 32"),
        (90, EVERYTHING, FLASH, {"dtype": torch.float32}, "needs bfloat16 or float16"),
        (90, "", FLASH, {}, "flash-attn is not installed"),
        (90, "old_flash", FLASH, {}, "2.6.3 or later, and 2.5.0 is installed"),
        (90, "broken_flash", FLASH, {}, "does not import (OSError: undefined symbol)"),
        (100, "fa4", INFER, {}, "has no FP4 kernel"),
        (90, "triton", TRAIN, {}, "runs the Triton kernel"),
        (90, "", TRAIN, {}, "PyTorch version (no Triton kernel: triton is not installed)"),
        (90, "triton", TRAIN, {"head_dim": 48}, "PyTorch version"),
        (75, "triton", TRAIN, {}, "PyTorch version"),
    ],
)
def test_the_reason_names_the_cause(machine, sm, packages, name, given, reason):
    assert reason in machine(sm, packages)(name, **given).reason


def test_only_the_triton_kernel_says_that_it_uses_triton(machine, monkeypatch):
    resolve = machine(120, EVERYTHING)
    assert [name for name in ("auto", *attention.NAMES) if resolve(name).uses_triton] == [TRAIN]
    assert not resolve(TRAIN, head_dim=48).uses_triton
    monkeypatch.setenv("DISTILLGATE_QAT_KERNEL", "torch")
    assert not resolve(TRAIN).uses_triton


def test_training_never_falls_back(machine):
    resolve = machine(120, "sage sage3 sm12x")
    with pytest.raises(Refusal, match="FLASH_ATTN is unavailable: flash-attn is not installed"):
        resolve(FLASH, training=True)
    for name in (SAGE, SAGE3, INFER):
        with pytest.raises(Refusal, match=r"no backward pass.*ATTN_QAT_TRAIN"):
            resolve(name, training=True)
    assert [resolve(name, training=True).name for name in ("auto", SDPA, TRAIN)] == [SDPA, SDPA, TRAIN]


def test_the_qat_kernel_can_be_chosen(machine, monkeypatch):
    resolve = machine(90, "triton")
    monkeypatch.setenv("DISTILLGATE_QAT_KERNEL", "torch")
    assert "PyTorch version" in resolve(TRAIN).reason
    monkeypatch.setenv("DISTILLGATE_QAT_KERNEL", "triton")
    with pytest.raises(Refusal, match="asks for the Triton kernel, but it needs an NVIDIA GPU"):
        resolve(TRAIN, device="cpu")
    monkeypatch.setenv("DISTILLGATE_QAT_KERNEL", "tritn")
    with pytest.raises(Refusal, match="Did you mean triton"):
        resolve(TRAIN)


def test_names_are_forgiving_about_case_and_helpful_about_typos():
    assert [attention.check_name(name) for name in (" flash-attn", "AUTO")] == [FLASH, "auto"]
    with pytest.raises(Refusal, match=r"Did you mean ATTN_QAT_TRAIN\?"):
        attention.check_name("ATTN_QAT_TRIAN")
    with pytest.raises(Refusal, match="Choose from: TORCH_SDPA"):
        attention.check_name("")


@pytest.mark.parametrize("name", [FLASH, SAGE, SAGE3, INFER])
@pytest.mark.parametrize("heads", [1, 3])
def test_each_external_kernel_gets_its_own_layout_and_cannot_change_our_keys(machine, monkeypatch, name, heads):
    resolve = machine(120, EVERYTHING)
    sdpa = resolve(SDPA).attend
    entry_point = {FLASH: "flash_attn_func", SAGE: "sageattn"}.get(name)
    if entry_point:
        monkeypatch.setattr(attention_dispatch, entry_point, lambda q, k, v, **options: sdpa(q, k, v))
    q, k, v = (torch.randn(2, n, heads, 64, generator=torch.Generator().manual_seed(n)) for n in (5, 7, 7))
    keys = k.clone()
    backend = resolve(name)
    assert backend.name == name
    torch.testing.assert_close(backend.attend(q, k, v), sdpa(q, keys, v))
    assert torch.equal(k, keys)


def test_sdpa_trains_exactly_as_the_stock_model_does_and_qat_does_not(monkeypatch):
    def trained(name):
        if name:
            attend = attention.resolve(name, training=True, device="cpu", dtype=torch.float32, head_dim=16).attend
            monkeypatch.setattr(transformer_kandinsky, "dispatch_attention_fn", lambda q, k, v, **_: attend(q, k, v))
        model = tiny.transformer()
        model.enable_gradient_checkpointing()
        tiny.train(model, steps=[1], seeds=[0])
        return model

    stock, quantised = trained(None), trained(TRAIN)
    assert tiny.same_weights(stock, trained(SDPA))
    assert not tiny.same_weights(stock, quantised)
    assert all(parameter.isfinite().all() for parameter in quantised.parameters())
