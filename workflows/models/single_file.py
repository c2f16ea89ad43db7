"""`model.transformer`: a whole transformer in one file, by diffusers' names or its makers', in 16 bits or scaled 8."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor, nn

from workflows.core.errors import Refusal
from workflows.models.completeness import some
from workflows.models.protocol import TRANSFORMER, Family
from workflows.models.tensor_file import FLOAT8, FLOATS, TensorFile
from workflows.models.weights import Weights, is_ignored, shapes_of

PREFIXES = ("model.diffusion_model.", "diffusion_model.", "transformer.")
# ComfyUI's older form, and its newer one. A weight is what is stored, times its scale.
WEIGHT_SCALES = (".scale_weight", ".weight_scale")
# These scale a layer's input for a product in 8 bits, and are taken out again after it. Ours is not in 8 bits.
INPUT_SCALES = (".scale_input", ".input_scale")
OLDER_MARKER, LAYER_FORMAT, FORMATS_IN_HEADER = "scaled_fp8", ".comfy_quant", "_quantization_metadata"
FLOAT8_FORMATS = ("float8_e4m3fn", "float8_e5m2")
# A file that ComfyUI saved as a whole checkpoint has these too. They come from model.init_from.
OTHER_COMPONENTS = ("vae.", "text_encoders.")
WAY_OUT = "Give a file in fp16, bf16 or fp8."


class SingleFile(Weights):
    """By diffusers' names. Whatever would not load is refused here, before a weight is read."""

    def __init__(self, path: Path, family: Family, skeleton: nn.Module, component: str = TRANSFORMER) -> None:
        self.file = TensorFile(path, f"model.{component}={path}")
        keys = {_without_prefix(key): key for key in self.file.shapes if not key.startswith(OTHER_COMPONENTS)}
        self._refuse_other_formats(keys)
        is_scaled = OLDER_MARKER in keys or any(name.endswith(WEIGHT_SCALES) for name in keys)

        wanted = shapes_of(skeleton)
        self.keys_by_name: dict[str, str] = {}
        self.scales: dict[str, str] = {}
        for name in wanted:
            stored = name if name in keys else family.own_name(name)
            if stored not in keys:
                continue
            self.keys_by_name[name] = keys.pop(stored)
            for suffix in WEIGHT_SCALES if stored.endswith(".weight") else ():
                scale = stored.removesuffix(".weight") + suffix
                if scale in keys and name not in self.scales:
                    self.scales[name] = keys.pop(scale)

        unused = [name for name in keys if name != OLDER_MARKER and not name.endswith((*INPUT_SCALES, LAYER_FORMAT))]
        self._require_fit(wanted, [name for name in unused if not is_ignored(skeleton, name)])
        self._require_scales(is_scaled)

    def __getitem__(self, name: str) -> Tensor:
        weight = self.file[self.keys_by_name[name]].float()
        if name not in self.scales:
            return weight
        return weight * self.file[self.scales[name]].float().view(-1, *[1] * (weight.ndim - 1))

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self.keys_by_name))

    def __len__(self) -> int:
        return len(self.keys_by_name)

    def _refuse_other_formats(self, keys: dict[str, str]) -> None:
        file = self.file
        try:
            layers = list(json.loads(file.metadata.get(FORMATS_IN_HEADER, "{}")).get("layers", {}).values())
            layers += [json.loads(file[key].numpy().tobytes()) for key in keys.values() if key.endswith(LAYER_FORMAT)]
            formats = {layer if isinstance(layer, str) else layer["format"] for layer in layers}
        except (ValueError, KeyError, TypeError, AttributeError):
            raise Refusal(f"{file.title} says that it is quantised, and not how. {WAY_OUT}") from None
        if others := sorted(map(str, formats.difference(FLOAT8_FORMATS))):
            raise Refusal(f"{file.title} is quantised as {others[0]}, which makes a poor teacher. {WAY_OUT}")
        for key in keys.values():
            if file.dtypes[key] not in (*FLOATS, *FLOAT8) and not key.endswith(LAYER_FORMAT):
                raise Refusal(
                    f"{file.title} holds {key} as {file.dtypes[key]}. 4-bit and integer weights make a poor teacher. "
                    f"{WAY_OUT}"
                )

    def _require_fit(self, wanted: dict[str, tuple[int, ...]], unused: list[str]) -> None:
        title, way_out = self.file.title, "model.init_from must name a model of the same family and size."
        if any("lora" in name for name in unused):
            raise Refusal(f"{title} holds an adapter's weights, such as {unused[0]}. Give an adapter in model.loras.")
        missing = sorted(wanted.keys() - self.keys_by_name.keys())
        if len(missing) > len(wanted) / 2 and unused:
            raise Refusal(f"{title} is of another family: its tensors are like {some(sorted(unused))}. {way_out}")
        for name, key in self.keys_by_name.items():
            if self.file.shapes[key] != wanted[name]:
                found = f"{key} is {list(self.file.shapes[key])}, and the model's is {list(wanted[name])}"
                raise Refusal(f"{title} is of another size: {found}. {way_out}")
        if missing:
            raise Refusal(f"{title} lacks {some(missing)}. {way_out}")
        if unused:
            raise Refusal(f"{title} holds {some(sorted(unused))}, which the model has no place for. {way_out}")

    def _require_scales(self, is_scaled: bool) -> None:
        file = self.file
        for name, key in self.keys_by_name.items():
            if name in self.scales:
                shape, rows = file.shapes[self.scales[name]], file.shapes[key][0]
                if math.prod(shape) != 1 and shape not in ((rows,), (rows, 1)):
                    raise Refusal(f"{file.title} scales {key} block by block. Only a scale for it or a row is read.")
            elif is_scaled and file.dtypes[key] in FLOAT8 and len(file.shapes[key]) == 2:
                raise Refusal(f"{file.title} is a scaled fp8 file, and lacks the scale of {key}.")


def _without_prefix(key: str) -> str:
    return next((key.removeprefix(prefix) for prefix in PREFIXES if key.startswith(prefix)), key)
