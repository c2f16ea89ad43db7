"""A transformer's weights, read and written one tensor at a time, so that the host never holds a whole model."""

import json
import re
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workflows.core.errors import Refusal, RunError
from workflows.models.protocol import TRANSFORMER, Family
from workflows.models.tensor_file import TensorFile
from workflows.runtime import sharding
from workflows.runtime.float8 import Float8Linear

STEM = "diffusion_pytorch_model"
INDEX = f"{STEM}.safetensors.index.json"
FLOAT32_BYTES = 4
TYPE_NAMES = {torch.float32: "F32", torch.bfloat16: "BF16"}
# As diffusers splits a model. Kandinsky Lite is then one file, which ComfyUI needs.
FILE_BYTES = 10 * 10**9


class Weights(Mapping[str, Tensor]):
    """A transformer's, by diffusers' names. Each is read when it is asked for."""

    @torch.no_grad()
    def fill(self, transformer: nn.Module, device: torch.device) -> None:
        """Give an `empty` transformer its weights. Of a sharded one, only this rank's rows are read."""
        allocate(transformer, device)
        for name, weight in transformer.state_dict().items():
            value = self[name]
            layer = transformer.get_submodule(name.rpartition(".")[0])
            if isinstance(layer, Float8Linear) and name.endswith(".weight"):
                value = layer.narrowed(value)
            sharding.local(weight).copy_(sharding.share_of(value, weight))


class SafetensorsWeights(Weights):
    """The files of one denoising component."""

    def __init__(self, pipeline: Path, component: str = TRANSFORMER) -> None:
        self.folder = pipeline / component
        with _reading(self.folder):
            files = [TensorFile(path, str(path)) for path in _weight_files(self.folder)]
        self.files = {name: file for file in files for name in file.shapes}
        self.shapes = {name: file.shapes[name] for name, file in self.files.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self.files[name][name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.files))

    def __len__(self) -> int:
        return len(self.files)

    def require_fit(self, transformer: nn.Module) -> None:
        wanted = shapes_of(transformer)
        faults = {
            "missing": wanted.keys() - self.shapes.keys(),
            "mismatched": {name for name, shape in wanted.items() if self.shapes.get(name, shape) != shape},
            "unexpected": {name for name in self.shapes.keys() - wanted.keys() if not is_ignored(transformer, name)},
        }
        for fault, names in faults.items():
            if names:
                raise RunError(f"{self.folder} does not fit its config: {fault} keys {', '.join(sorted(names)[:5])}.")


@torch.no_grad()
def allocate(transformer: nn.Module, device: torch.device) -> None:
    """Make room for a skeleton's weights, and keep its tables."""
    tables = {name: buffer.to(device) for name, buffer in transformer.named_buffers()}
    transformer.to_empty(device=device)
    for name, table in tables.items():
        transformer.get_buffer(name).copy_(table)


def shapes_of(transformer: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in transformer.state_dict().items()}


def is_ignored(transformer: nn.Module, name: str) -> bool:
    """Whether diffusers passes over a stored tensor of that name. Wan 2.1 I2V was published with some."""
    patterns = getattr(transformer, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, name) for pattern in patterns)


def _weight_files(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        return [folder / f"{STEM}.safetensors"]
    names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    return [folder / name for name in dict.fromkeys(names)]


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, Refusal) as error:
        raise RunError(f"Cannot load {folder}: {error}") from error


def empty(family: Family, pipeline: Path, dtype: torch.dtype, component: str = TRANSFORMER) -> Any:
    """A `skeleton` that the pipeline's own weights are known to fit."""
    transformer = skeleton(family, pipeline, dtype, component)
    SafetensorsWeights(pipeline, component).require_fit(transformer)
    return transformer


def skeleton(family: Family, pipeline: Path, dtype: torch.dtype, component: str = TRANSFORMER) -> Any:
    """With its weights on the meta device. Its tables, such as RoPE's, are in no file, and so are real."""
    from accelerate import init_empty_weights

    folder = pipeline / component
    with _reading(folder):
        config = json.loads((folder / "config.json").read_bytes())
    with init_empty_weights(include_buffers=False):
        transformer = family.new_transformer({TRANSFORMER: config})
    return as_loaded(transformer, dtype)


def as_loaded(transformer: Any, dtype: torch.dtype) -> nn.Module:
    """Frozen, and in the types that diffusers would load it in."""
    float32_layers = set(transformer._keep_in_fp32_modules or ())
    for name, weight in transformer.named_parameters():
        stays_float32 = any(part in float32_layers for part in name.split("."))
        weight.data = weight.data.to(torch.float32 if stays_float32 else dtype)
    return transformer.eval().requires_grad_(False)


def write(pipeline: Path, skeleton: Any, weight: Callable[[str], Tensor], component: str = TRANSFORMER) -> None:
    """In float32, as `save_pretrained` would. `weight` is asked for each name in order. The files are read back."""
    folder = pipeline / component
    skeleton.register_to_config(_name_or_path="")
    skeleton.save_config(folder)

    parts: dict[int, dict[str, Tensor]] = defaultdict(dict)
    total_bytes = 0
    for name, like in sorted(skeleton.state_dict().items()):
        total_bytes += FLOAT32_BYTES * like.numel()
        parts[total_bytes // FILE_BYTES][name] = like.float()

    files: dict[str, str] = {}
    sums: dict[str, int] = {}
    for number, shapes in enumerate(parts.values(), 1):
        suffix = f"-{number:05}-of-{len(parts):05}" if len(parts) > 1 else ""
        path = folder / f"{STEM}{suffix}.safetensors"
        sums |= write_file(path, shapes, weight, {"format": "pt"})
        files |= dict.fromkeys(shapes, path.name)
    if len(parts) > 1:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")

    stored = SafetensorsWeights(pipeline, component)
    stored.require_fit(skeleton)
    changed = [name for name in stored if zlib.crc32(stored[name].numpy().data) != sums[name]]
    if changed:
        raise RunError(f"The exported {component} does not reload as it was saved: {', '.join(changed[:5])}.")


def write_file(
    path: Path, likes: Mapping[str, Tensor], weight: Callable[[str], Tensor], metadata: Mapping[str, str]
) -> dict[str, int]:
    """In the shapes and types of `likes`. Returns each tensor's CRC-32.

    safetensors' own writer wants all of a file's tensors in memory at once.
    """
    entries: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name, like in likes.items():
        start = end
        end += like.nbytes
        entries[name] = {"dtype": TYPE_NAMES[like.dtype], "shape": list(like.shape), "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    sums = {}
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for name, like in likes.items():
            data = weight(name).to(like.dtype).contiguous().view(-1).view(torch.uint8).numpy().data
            file.write(data)
            sums[name] = zlib.crc32(data)
    return sums
