"""Single files and adapters in the forms that people hold, against merges that are written out here."""

import hashlib
import json
import subprocess
import sys

import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors.torch import save_file

from tests.workflows import tiny
from workflows import models
from workflows.core.config.schema import MiniSize
from workflows.core.errors import Refusal
from workflows.models import weights
from workflows.models.adapter_file import AdapterFile
from workflows.models.overlay import LoraFile
from workflows.models.single_file import SingleFile

WAN, KANDINSKY = models.family("wan"), models.family("kandinsky5")
Q, OWN_Q = "blocks.0.attn1.to_q", "blocks.0.self_attn.q"
WIDTH, RANK = 64, 4


def new(family, width=WIDTH, blocks=2, **more):
    torch.manual_seed(0)
    architecture = family.mini_architecture(MiniSize(width, 96, blocks))
    transformer = family.new_transformer({"transformer": architecture["transformer"] | more}).requires_grad_(False)
    for weight in transformer.parameters():
        weight.normal_(0, 0.05)
    return transformer


@pytest.fixture(scope="module")
def wan():
    """With the image layers of the 14B."""
    return new(WAN, image_dim=16, added_kv_proj_dim=WIDTH, pos_embed_seq_len=4)


def saved(folder, tensors, metadata=None, name="model.safetensors"):
    save_file({key: tensor.clone().contiguous() for key, tensor in tensors.items()}, folder / name, metadata)
    return folder / name


def in_own_names(family, transformer, prefix=""):
    return {prefix + family.own_name(name): weight for name, weight in transformer.state_dict().items()}


def as_json_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def test_wans_own_names_are_those_that_diffusers_converts(wan):
    names = {WAN.own_name(name): name for name in wan.state_dict() if "pos_embed" not in name}
    converted = convert_wan_transformer_to_diffusers(dict(names))
    assert converted == {name: name for name in names.values()}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", None])
@pytest.mark.parametrize("family", [WAN, KANDINSKY], ids=["wan", "kandinsky"])
def test_a_plain_file_gives_its_weights(family, prefix, dtype, wan, tmp_path):
    transformer = wan if family is WAN else new(family)
    stored = transformer.state_dict() if prefix is None else in_own_names(family, transformer, prefix)
    read = SingleFile(saved(tmp_path, {key: x.to(dtype) for key, x in stored.items()}), family, transformer)
    assert all(torch.equal(read[name], x.to(dtype).float()) for name, x in transformer.state_dict().items())


@pytest.mark.parametrize("form", ["older", "by layer", "in the header", "by row"])
def test_a_scaled_file_gives_what_is_stored_times_its_scale(form, wan, tmp_path):
    tensors, expected, layers = {}, {}, {}
    for name, weight in wan.state_dict().items():
        key = WAN.own_name(name)
        if weight.ndim != 2:
            tensors[key] = expected[name] = weight
            continue
        layer = key.removesuffix(".weight")
        scale = (weight.abs().amax(1, keepdim=True) if form == "by row" else weight.abs().max()) / 448
        tensors[key] = (weight / scale).to(torch.float8_e4m3fn)
        expected[name] = tensors[key].float() * scale
        layers[layer] = {"format": "float8_e4m3fn"}
        if form == "older":
            tensors |= {f"{layer}.scale_weight": scale, f"{layer}.scale_input": torch.tensor(3.0)}
            tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
        else:
            tensors |= {f"{layer}.weight_scale": scale, f"{layer}.input_scale": torch.tensor(3.0)}
        if form == "by layer":
            tensors[f"{layer}.comfy_quant"] = as_json_bytes(layers[layer])
    header = {"_quantization_metadata": json.dumps({"layers": layers})} if form == "in the header" else None
    read = SingleFile(saved(tmp_path, tensors, header), WAN, wan)
    assert all(torch.equal(read[name], weight) for name, weight in expected.items())
    torch.testing.assert_close(read[f"{Q}.weight"], wan.state_dict()[f"{Q}.weight"], rtol=0.07, atol=1e-4)


FLOAT8_Q = torch.ones(WIDTH, WIDTH).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({f"{OWN_Q}.weight": torch.ones(WIDTH, WIDTH // 2, dtype=torch.uint8)}, "4-bit and integer"),
        ({f"{OWN_Q}.weight": torch.ones(WIDTH, WIDTH, dtype=torch.int8)}, "4-bit and integer"),
        ({f"{OWN_Q}.comfy_quant": as_json_bytes({"format": "nvfp4"})}, "quantised as nvfp4"),
        ({f"{OWN_Q}.comfy_quant": as_json_bytes([])}, "and not how"),
        ({f"{OWN_Q}.weight": FLOAT8_Q, "scaled_fp8": torch.zeros(0)}, "lacks the scale"),
        ({f"{OWN_Q}.weight": FLOAT8_Q, f"{OWN_Q}.weight_scale": torch.ones(WIDTH, 2)}, "block by block"),
        ({f"{OWN_Q}.weight_scale_2": torch.ones(())}, "has no place for"),
        ({f"{OWN_Q}.weight_scale": torch.ones(()), f"{OWN_Q}.scale_weight": torch.ones(())}, "has no place for"),
        ({f"{OWN_Q}.lora_A.weight": torch.ones(2, 2)}, "model.loras"),
    ],
)
def test_what_would_load_wrongly_is_refused(change, cause, wan, tmp_path):
    with pytest.raises(Refusal, match=cause):
        SingleFile(saved(tmp_path, in_own_names(WAN, wan) | change), WAN, wan)


@pytest.mark.parametrize(
    ("family", "size", "cause"),
    [(KANDINSKY, {}, "another family"), (WAN, {"width": 128}, "another size"), (WAN, {"blocks": 1}, "lacks blocks.1")],
)
def test_another_model_is_named(family, size, cause, tmp_path):
    with pytest.raises(Refusal, match=cause):
        SingleFile(saved(tmp_path, in_own_names(family, new(family, **size))), WAN, new(WAN))


@pytest.mark.parametrize("reader", [SingleFile, AdapterFile])
def test_other_kinds_of_file_are_named(reader, wan, tmp_path):
    whole = saved(tmp_path, wan.state_dict()).read_bytes()
    torch.save({}, tmp_path / "pickle")
    (tmp_path / "GGUF").write_bytes(b"GGUF\x03" + bytes(99))
    (tmp_path / "cut short").write_bytes(whole[:-9])
    for name in ("pickle", "GGUF", "cut short"):
        with pytest.raises(Refusal, match=f"is (a )?{name}"):
            reader(tmp_path / name, WAN, wan)
    with pytest.raises(Refusal, match="does not exist"):
        reader(tmp_path / "absent", WAN, wan)


def test_what_diffusers_ignores_in_published_weights_is_ignored(wan, tmp_path):
    published = wan.state_dict() | {"blocks.0.attn2.norm_added_q.weight": torch.ones(WIDTH)}
    wan.save_config(tmp_path / "transformer")
    file = saved(tmp_path / "transformer", published, name="diffusion_pytorch_model.safetensors")
    assert weights.empty(WAN, tmp_path, torch.float32).state_dict().keys() == wan.state_dict().keys()
    assert len(SingleFile(file, WAN, wan)) == len(wan.state_dict())


READ_ALL = """
import re, sys, torch
from pathlib import Path
from types import SimpleNamespace
from workflows.models.single_file import SingleFile

def peak():
    return int(re.search(r"VmHWM:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

skeleton = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, bias=False, device="meta") for _ in range(32)))
before = peak()
for weight in SingleFile(Path(sys.argv[1]), SimpleNamespace(own_name=str), skeleton).values():
    weight.sum()
print(peak() - before)
"""


def test_reading_a_gigabyte_takes_little_memory(tmp_path):
    size = 2 * 4096**2
    entry = {"dtype": "BF16", "shape": [4096, 4096]}
    header = json.dumps({f"{n}.weight": entry | {"data_offsets": [n * size, (n + 1) * size]} for n in range(32)})
    with (tmp_path / "large").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(8 + len(header) + 32 * size)
    command = [sys.executable, "-c", READ_ALL, tmp_path / "large"]
    added = int(subprocess.run(command, env=tiny.environment(), capture_output=True, check=True).stdout)
    assert added < 0.3e9


UP, DOWN = torch.randn(2, WIDTH, RANK, generator=torch.Generator().manual_seed(1)).unbind()
DOWN = DOWN.T


def factors(layer, down="lora_A.weight", up="lora_B.weight"):
    return {f"{layer}.{down}": DOWN, f"{layer}.{up}": UP}


def kohyas(layer):
    return factors(layer, "lora_down.weight", "lora_up.weight") | {f"{layer}.alpha": torch.tensor(1.0)}


def peft_header(**config):
    return {"lora_adapter_metadata": json.dumps({f"transformer.{key}": x for key, x in {"r": RANK, **config}.items()})}


LAYOUTS = {
    "musubi": (kohyas("lora_unet_blocks_0_self_attn_q"), {"ss_network_alpha": "32"}, 0.25),
    "VideoX-Fun": (kohyas("lora_unet__blocks_0_self_attn_q"), None, 0.25),
    "Lightning": (kohyas(f"diffusion_model.{OWN_Q}") | {f"diffusion_model.{OWN_Q}.alpha": torch.tensor([8])}, None, 2),
    "ComfyUI": (factors(f"diffusion_model.{OWN_Q}"), None, 1),
    "raw PEFT": (factors(OWN_Q, "lora_A.default.weight", "lora_B.default.weight"), None, 1),
    "diffusers": (factors(f"transformer.{Q}"), peft_header(lora_alpha=16), 4),
    "rank-stabilised": (factors(f"transformer.{Q}"), peft_header(lora_alpha=16, use_rslora=True), 8),
    "a layer's own alpha": (factors(f"transformer.{Q}"), peft_header(lora_alpha=16, alpha_pattern={"to_q": 2}), 0.5),
    "alpha only in the header": (factors(OWN_Q), {"ss_network_alpha": "2.0"}, 0.5),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_its_scaled_product(layout, wan, tmp_path):
    tensors, header, scale = LAYOUTS[layout]
    adapter = AdapterFile(saved(tmp_path, tensors, header), WAN, wan)
    assert list(adapter.parts) == [f"{Q}.weight"]
    torch.testing.assert_close(adapter.change(f"{Q}.weight"), scale * UP @ DOWN)


def test_pefts_own_folder_gives_what_peft_merges(tmp_path):
    from peft import LoraConfig, get_peft_model

    plain = new(KANDINSKY)
    config = LoraConfig(r=2, lora_alpha=6, target_modules=["to_query", "to_key"], alpha_pattern={"to_key": 1})
    config.init_lora_weights = False
    adapted = get_peft_model(new(KANDINSKY), config)
    adapted.save_pretrained(tmp_path, save_embedding_layers=False)
    adapter = AdapterFile(tmp_path / "adapter_model.safetensors", KANDINSKY, plain)
    merged = adapted.merge_and_unload().state_dict()
    for name, weight in plain.state_dict().items():
        torch.testing.assert_close(weight + adapter.change(name) if name in adapter.parts else weight, merged[name])


def test_an_extractions_whole_differences_are_applied(wan, tmp_path):
    keys = {
        f"{OWN_Q}.diff_b": f"{Q}.bias",
        "blocks.1.norm3.diff": "blocks.1.norm2.weight",
        "blocks.1.cross_attn.norm_k_img.diff": "blocks.1.attn2.norm_added_k.weight",
        "blocks.0.diff_m": "blocks.0.scale_shift_table",
        "head.modulation.diff": "scale_shift_table",
        "patch_embedding.diff": "patch_embedding.weight",
    }
    own = wan.state_dict()
    adapter = AdapterFile(saved(tmp_path, {f"diffusion_model.{key}": 2 * own[x] for key, x in keys.items()}), WAN, wan)
    assert all(torch.equal(adapter.change(name), 2 * own[name]) for name in keys.values())


@pytest.mark.parametrize(
    ("tensors", "header", "cause"),
    [
        (factors(OWN_Q) | {f"{OWN_Q}.dora_scale": UP}, None, "only 2 of its 3.*dora_scale"),
        (factors(OWN_Q) | factors("blocks.7.self_attn.q"), None, "blocks.7"),
        (factors(OWN_Q) | factors(Q), None, "only 2 of its 4"),
        (factors("double_blocks.0.qkv"), None, "loads no weight"),
        ({}, None, "loads no weight"),
        ({f"{OWN_Q}.lora_A.weight": DOWN}, None, "not both factors"),
        (factors("blocks.0.ffn.0"), None, "another size"),
        ({f"{OWN_Q}.diff_b": torch.ones(3)}, None, "another size"),
        (factors(OWN_Q) | {f"{OWN_Q}.lora_B.weight": UP.char()}, None, "floating point"),
        (factors(OWN_Q) | {f"{OWN_Q}.alpha": torch.ones(2)}, None, "scale that cannot be read"),
        (factors(OWN_Q), {"lora_adapter_metadata": "{"}, "scale that cannot be read"),
    ],
)
def test_an_adapter_that_cannot_be_applied_whole_is_refused(tensors, header, cause, wan, tmp_path):
    with pytest.raises(Refusal, match=cause):
        AdapterFile(saved(tmp_path, tensors, header), WAN, wan)


@pytest.mark.parametrize(
    ("held", "suffix", "expected"),
    [
        (["style"], ":0.5", ["style.safetensors:0.5"]),
        (["low_noise", "high_noise"], "", ["high_noise.safetensors:1", "low_noise.safetensors:1"]),
        (["low_noise", "high_noise"], ":2@low", ["low_noise.safetensors:2@low"]),
    ],
)
def test_a_folder_stands_for_its_adapter_or_its_pair(held, suffix, expected, tmp_path):
    for name in held:
        (tmp_path / f"{name}.safetensors").touch()
    assert list(map(str, LoraFile.read(f"{tmp_path}{suffix}").files())) == expected


@pytest.mark.parametrize("held", [[], ["one", "other"], ["high_noise", "low_noise", "style"]])
def test_any_other_folder_is_refused(held, tmp_path):
    for name in held:
        (tmp_path / f"{name}.safetensors").touch()
    with pytest.raises(Refusal, match=f"has {len(held)} .safetensors files"):
        LoraFile(tmp_path).files()


def test_a_strength_follows_the_last_colon():
    read = [LoraFile.read(text) for text in ("a.safetensors", "a:b.safetensors:-0.5", "a:b.safetensors")]
    assert [(str(path), strength) for path, strength, _ in read] == [
        ("a.safetensors", 1),
        ("a:b.safetensors", -0.5),
        ("a:b.safetensors", 1),
    ]
    with pytest.raises(Refusal, match="finite"):
        LoraFile.read("a.safetensors:nan")


# DiffSynth-Studio knows each of Wan's published files by this hash of its names and shapes.
@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("Wan2.1-T2V-1.3B", "9269f8db9040a9d860eaca435be61814"),
        ("Wan2.1-T2V-14B", "aafcfd9672c3a2456dc46e1cb6e52c70"),
        ("Wan2.1-I2V-14B-480P", "6bfcfb3b342cb286ce886889d519a77e"),
        ("Wan2.1-I2V-14B-720P", "6bfcfb3b342cb286ce886889d519a77e"),
        ("Wan2.2-TI2V-5B", "1f5ab7703c6fc803fdded85ff040c316"),
        ("Wan2.2-T2V-A14B", "aafcfd9672c3a2456dc46e1cb6e52c70"),
        ("Wan2.2-I2V-A14B", "5b013604280dd715f8457c6ed6d6a626"),
    ],
)
def test_the_tensors_that_we_expect_are_those_that_wans_makers_published(name, published):
    recipe = ("wan_a14b" if "A14B" in name else "wan") + ("_i2v" if "-I2V" in name else "")
    assert hash_of_tensors(recipe, f"Wan-AI/{name}-Diffusers") == published


# The same hash of the class of Kandinsky's makers, at each of their configs. They load their files into it strictly.
@pytest.mark.parametrize("recipe", ["kandinsky5", "kandinsky5_i2v"])
def test_the_tensors_that_we_expect_are_those_of_kandinskys_makers(recipe):
    lite, pro = (hash_of_tensors(recipe, name) for name in models.outline(recipe).published)
    assert (lite, pro) == ("99b9d4dc3f2166b4472f7f61f1d5ee68", "f24ec97b29f8697aeae817f17c7d2592")


def hash_of_tensors(recipe, name):
    family = models.family(recipe)
    with torch.device("meta"):
        skeleton = family.new_transformer(family.published[name])
    entries = []
    for key, weight in in_own_names(family, skeleton).items():
        entries += [key, f"{key}:{'_'.join(map(str, weight.shape))}"]
    return hashlib.md5(",".join(sorted(entries)).encode()).hexdigest()
