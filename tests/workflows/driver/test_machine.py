"""The machine's facts are injected; all that reads them is real."""

import shutil
import socket
import subprocess
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch

from tests.workflows import rig, tiny
from workflows.core.errors import Refusal
from workflows.driver.command import Command
from workflows.driver.preflight import hardware, machine
from workflows.driver.resolve import resolve
from workflows.driver.verdict import goldens
from workflows.evaluation.features import FeatureModel
from workflows.models import hub, source
from workflows.runtime.attention import backends
from workflows.stages.plan import Plan

pytestmark = pytest.mark.slow

GIB = 2**30
HUB = "kandinskylab/Kandinsky-5.0-T2V-Lite-sft-5s-Diffusers"
CHAIN = ["base", "preprocess", "pretrain", "distill", "export", "generate"]


@pytest.fixture(autouse=True)
def here(monkeypatch, tmp_path):
    """A large machine with no GPU and no network."""
    facts = SimpleNamespace(gpus=[], memory=256 * GIB, disk=hardware.Disk(1, 1000 * GIB), cache_disk=None)
    cache = tmp_path / "hub"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("asked the network"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(hardware, "gpus", lambda: facts.gpus)
    monkeypatch.setattr(hardware, "host_memory", lambda: facts.memory)
    monkeypatch.setattr(hardware, "disk", lambda path: (path == cache and facts.cache_disk) or facts.disk)
    monkeypatch.setattr(goldens, "device_name", lambda device: facts.gpus[0].name if device == "cuda" else "cpu")
    return facts


def cards(total, count=1, free=None):
    return [hardware.Gpu("Test Card", total * GIB, (free or total) * GIB)] * count


def resolved(*overrides):
    config = resolve(Command("e2e", ["+recipe=kandinsky5", *overrides])).config
    return machine.on_device(config, config.distributed.nproc)


def checked(*overrides):
    config = resolved("scale=nightly", *overrides)
    plan = Plan(config, CHAIN, True, architecture=source.architecture(config))
    machine.check(plan, source.PipelineInfo(plan.architecture, 24 * GIB, 24 * GIB))
    return "\n".join(plan.notes)


@pytest.mark.parametrize("asked", ["scale=nightly", "scale=full", "device=cuda"])
def test_no_gpu_is_the_first_refusal(asked, tmp_path):
    outcome = tiny.call("e2e", ["+recipe=kandinsky5", asked, "data.raw_dir=absent", "root=run"])
    assert outcome.status == 2
    assert f"{asked} needs a GPU" in outcome.err
    assert "make nightly SCALE=mini" in outcome.err
    assert not list(tmp_path.iterdir())


def test_the_cpu_can_be_asked_for(here):
    assert resolved("scale=nightly", "device=cpu").device == "cpu"
    assert resolved("scale=mini", "distributed.nproc=2").device == "cpu"
    here.gpus = cards(80)
    assert resolved("scale=mini").device == "cuda"


def test_too_few_gpus(here, monkeypatch):
    here.gpus = cards(80, count=2)
    with pytest.raises(Refusal, match=r"(?s)4 ranks .* sees 2.*distributed.nproc=2"):
        resolved("scale=nightly", "distributed.nproc=4")
    for name, value in {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}.items():
        monkeypatch.setenv(name, value)
    assert resolved("scale=nightly").distributed.nproc == 4


@pytest.mark.parametrize(
    ("gpus", "overrides", "reason"),
    [
        ([], [], "there is no GPU"),
        (cards(80), ["device=cpu"], "device=cpu was asked for"),
        (cards(80), ["distributed.nproc=2"], "needs 2 GPUs, and there are 1"),
        (cards(80), [], "no golden at data/references/kandinsky5/nightly/test-card/video.mp4"),
        (cards(48), ["oracle.write_reference=true"], "the Test Card has 48.0 GiB free"),
        (cards(80, free=30), ["oracle.write_reference=true"], "the Test Card has 30.0 GiB free"),
        (cards(80), ["oracle.write_reference=true"], None),
        (cards(80), ["oracle.reference=null"], None),
    ],
)
def test_why_not_nightly(here, gpus, overrides, reason):
    here.gpus = gpus
    found = machine.why_not_nightly(rig.configure("scale=nightly", *overrides))
    assert found is None if reason is None else reason in found


@pytest.mark.long
def test_auto_follows_the_golden_and_the_estimate(here, tmp_path):
    here.gpus = cards(80)
    assert resolved().scale == "mini"
    golden = tmp_path / "data/references/kandinsky5/nightly/test-card/video.mp4"
    golden.parent.mkdir(parents=True)
    golden.touch()
    assert resolved().scale == "nightly"
    here.gpus = cards(24)
    assert resolved().scale == "mini"
    assert resolved("model.lora_rank=64").scale == "nightly"


def test_gpu_memory(here):
    here.gpus = cards(80)
    notes = checked()
    assert "Estimated memory for stage1" in notes and "Estimated memory for stage2" in notes and "tight" not in notes
    here.gpus = cards(54)
    assert "Memory is tight" in checked()
    here.gpus = cards(40)
    with pytest.raises(Refusal, match=r"(?s)stage2 needs .* 40.0 GiB free.*offload.*nproc.*lora_rank=64.*scale=mini"):
        checked()
    here.gpus = cards(80, free=40)
    with pytest.raises(Refusal, match="Other processes hold the rest"):
        checked()


def test_host_memory(here):
    here.gpus, here.memory = cards(80), 4 * GIB
    with pytest.raises(Refusal, match=r"stage2 needs about 9.5 GiB of this computer's 4.0 GiB"):
        checked()


def test_frozen_models_that_pass_the_hosts_memory_are_named(here):
    here.gpus, here.memory = cards(80, count=2), 24 * GIB
    config = resolved("scale=nightly", "model.lora_rank=64", "distributed.nproc=2")
    plan = Plan(config, CHAIN[:2], True, architecture=source.architecture(config))
    machine.check(
        plan, source.PipelineInfo(plan.architecture, 0, 0, {"text_encoder": 15 * GIB, "transformer": 4 * GIB})
    )
    assert [note[:36] for note in plan.notes if "will pass" in note] == ["The text encoders will pass 30.0 GiB"]


@pytest.mark.parametrize(("total", "said"), [(80, "once a step, which takes 7.5 GiB"), (40, "after each microbatch")])
@pytest.mark.long
def test_gradients_are_summed_once_where_they_fit(here, total, said):
    here.gpus = cards(total, count=2)
    assert f"In stage2 the ranks sum their gradients {said}" in checked(
        "distributed.nproc=2", "stage2.global_batch=4", "stage1.steps=0"
    )


def test_an_old_driver_and_an_old_card_are_named(here, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(hardware, "_nvidia_smi", lambda fields: ["550.54.15"])
    with pytest.raises(Refusal, match=r"driver is 550.54.15, .* CUDA 13.0, which needs 580 .*oldest.txt"):
        resolved("scale=nightly")
    here.gpus = cards(32)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 0))
    with pytest.raises(Refusal, match=r"it is sm_70, .* needs sm_75"):
        resolved("scale=nightly")


def test_a_triton_kernel_that_cannot_run_is_refused_before_any_work(tiny_base, tmp_path, monkeypatch):
    monkeypatch.setattr(backends.Target, "need_ampere", lambda target: None)
    outcome = tiny.run("e2e", tiny_base, "run", "attention.backend=ATTN_QAT_TRAIN")
    assert outcome.status == 2 and "did not run" in outcome.err and "C headers" in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.long
def test_the_golden_pins_the_hubs_commit(silent_hub, tiny_base, trained_run, tmp_path):
    repository, old, new = tmp_path / "hub" / "models--some--model", "0" * 40, "1" * 40
    shutil.copytree(trained_run / "teacher", repository / "snapshots" / old)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(old)
    keys = (*tiny.TRAINED, "stage1.steps=0", "oracle.reference=golden.mp4", "export.lora_rank=2")
    assert tiny.run("e2e", "some/model", "run", *keys, "oracle.write_reference=true").status == 0
    assert f"some/model@{old}" in (tmp_path / "golden.json").read_text()

    shutil.copytree(tiny_base, repository / "snapshots" / new)
    (repository / "refs/main").write_text(new)
    outcome = tiny.run("e2e", "some/model", "run", *keys)
    assert outcome.status == 0 and f"The base is some/model@{old}." in outcome.out, outcome.out + outcome.err
    assert f"'some/model', revision='{old}'" in (tmp_path / "run/lora/README.md").read_text()
    assert source.inspect("some/model", rig.FAMILY).pinned == f"some/model@{new}"


def test_disk(here):
    here.gpus, here.disk = cards(80), hardware.Disk(1, 90 * GIB)
    with pytest.raises(Refusal, match=r"stage1 22.4 GiB, stage2 37.4 GiB, teacher 7.5 GiB, .* download 24.0 GiB"):
        checked()
    checked("model.lora_rank=64")
    here.cache_disk = hardware.Disk(2, 23 * GIB)
    with pytest.raises(Refusal, match=r"(?s)24.0 GiB to download.*HF_HOME"):
        checked()
    here.cache_disk = hardware.Disk(2, 25 * GIB)
    with pytest.raises(Refusal, match=r"base 24.0 GiB"):
        checked()


def test_last_nights_files_count_as_room(here, tmp_path):
    here.gpus, here.disk = cards(80), hardware.Disk(1, 90 * GIB)
    (tmp_path / "run/stage2").mkdir(parents=True)
    with (tmp_path / "run/stage2/sparse").open("wb") as file:
        file.truncate(37 * GIB)
    assert "stage2" in checked("root=run")


@pytest.fixture
def silent_hub(monkeypatch):
    ended = threading.Event()
    monkeypatch.setattr(hub, "SECONDS", 0.05)
    for name in ("snapshot_download", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, lambda *_, **__: ended.wait())
    yield
    ended.set()


def test_a_hub_that_never_answers(silent_hub, tmp_path):
    arguments = ["+recipe=kandinsky5", "scale=nightly", "device=cpu", "oracle.reference=null", "root=run"]
    outcome = tiny.call("e2e", arguments)
    assert outcome.status == 2
    assert "no answer in 0.05 s" in outcome.err and "scale=mini" in outcome.err
    assert not (tmp_path / "run").exists()


def test_a_feature_model_on_a_hub_that_never_answers(silent_hub, tiny_base, tmp_path):
    outcome = tiny.run("e2e", tiny_base, "run", "evaluation.enabled=true", "evaluation.feature_model=some/features")
    assert outcome.status == 2
    assert "evaluation.feature_model=some/features cannot be loaded: no answer in 0.05 s" in outcome.err
    assert not (tmp_path / "run").exists()


def test_a_cached_feature_model_needs_no_hub(silent_hub, tmp_path):
    repository = tmp_path / "hub" / "models--some--features"
    tiny.feature_model(repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("0" * 40)
    assert FeatureModel("some/features").model.config.hidden_size == 16


def test_cached_weights_need_no_hub_and_a_cached_config_is_not_enough(silent_hub, tiny_base, tmp_path):
    repository = tmp_path / "hub" / f"models--{HUB.replace('/', '--')}"
    snapshot = shutil.copytree(tiny_base, repository / "snapshots" / ("0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0" * 40)
    assert source.inspect(HUB, rig.FAMILY) == source.inspect(str(tiny_base), rig.FAMILY)
    assert source.fetch(HUB, rig.FAMILY) == snapshot
    next(snapshot.glob("vae/*.safetensors")).unlink()
    with pytest.raises(Refusal, match="does not serve it"):
        source.inspect(HUB, rig.FAMILY)


def test_the_download_is_sized_from_the_hubs_listing_and_leaves_pickles_out(tiny_base, monkeypatch):
    def download(name, revision, allow_patterns, dry_run=False):
        files = [("vae/a.safetensors", 4, False), ("text_encoder/b.safetensors", 20, True), ("vae/a.bin", 4, True)]
        wanted = huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns, key=lambda f: f[0])
        listing = [SimpleNamespace(filename=f, file_size=size, will_download=absent) for f, size, absent in wanted]
        return listing if dry_run else tiny_base

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    survey = source.inspect(HUB, rig.FAMILY)
    assert (survey.size, survey.to_download) == (24, 20)


def test_free_memory_is_read_from_nvidia_smi(monkeypatch):
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(stdout="GPU-a, 81000\nGPU-b, [N/A]\n"))
    assert hardware._free_by_uuid() == {"GPU-a": 81000 * 2**20}
