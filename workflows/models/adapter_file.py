"""An adapter from any tool, as the change that it makes to each weight. No key or scale of it is left unused."""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from workflows.core.errors import Refusal
from workflows.models.completeness import some
from workflows.models.protocol import Family
from workflows.models.tensor_file import FLOAT8, FLOATS, TensorFile
from workflows.models.weights import shapes_of

PREFIX = re.compile(r"(lora_unet_+|(base_model\.model|model|diffusion_model|transformer)\.)*")
# How a key ends: which part of a change it holds, and how the name of the weight that it changes may end.
ENDINGS = {
    r"\.(lora_A|lora_down|lora\.down)(\.default)?\.weight": ("down", [".weight"]),
    r"\.(lora_B|lora_up|lora\.up)(\.default)?\.weight": ("up", [".weight"]),
    r"\.alpha": ("alpha", [".weight"]),
    r"\.diff": ("whole", [".weight", ""]),
    r"\.diff_b": ("whole", [".bias"]),
    r"\.diff_m": ("whole", [".modulation"]),
}
DIFFUSERS_HEADER, KOHYA_ALPHA = "lora_adapter_metadata", "ss_network_alpha"
PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"


class AdapterFile:
    def __init__(self, path: Path, family: Family, skeleton: nn.Module) -> None:
        """Whatever would not load is refused here."""
        self.file = TensorFile(path, f"The adapter {path}")
        self.shapes = shapes_of(skeleton)
        self.parts = self._match(_names_by_spelling(family, list(self.shapes)))
        """By the name of a weight, the file's key for each part of its change."""
        for name, keys in self.parts.items():
            self._require_fit(name, keys)
        changes = [key for keys in self.parts.values() for part, key in keys.items() if part in ("up", "whole")]
        if not any(self.file[key].float().any() for key in changes):
            raise Refusal(f"{self.file.title} changes no weight: all its up projections are zero.")
        try:
            stated = self._stated_config()
            self.scales = {name: self._scale(name, keys, stated) for name, keys in self.parts.items() if "up" in keys}
        except (OSError, ValueError, TypeError, AttributeError, re.error) as error:
            raise Refusal(f"{self.file.title} states a scale that cannot be read: {error}") from None

    def change(self, name: str) -> Tensor:
        """At a strength of 1, in float32: alpha / rank x up @ down, and any difference that is stored whole."""
        keys, shape = self.parts[name], self.shapes[name]
        change = self.file[keys["whole"]].float().reshape(shape) if "whole" in keys else torch.zeros(())
        if "up" in keys:
            up, down = (self.file[keys[part]].float().flatten(1) for part in ("up", "down"))
            change = change + self.scales[name] * (up @ down).view(shape)
        return change

    def _match(self, names: dict[str, str]) -> dict[str, dict[str, str]]:
        parts: dict[str, dict[str, str]] = defaultdict(dict)
        left_over = []
        for key in self.file.shapes:
            name, part = _read_key(key, names)
            if not name or part in parts[name]:
                left_over.append(key)
            else:
                parts[name][part] = key
        total = len(self.file.shapes)
        if left_over or not total:
            amount = f"only {total - len(left_over)} of its {total} weights" if parts else "no weight"
            raise Refusal(
                f"{self.file.title} loads {amount} into this model. These have no place: {some(left_over) or 'none'}. "
                "It may be for another model, or be no plain LoRA."
            )
        return dict(parts)

    def _require_fit(self, name: str, keys: dict[str, str]) -> None:
        file, shape = self.file, self.shapes[name]
        for part, key in keys.items():
            if part != "alpha" and file.dtypes[key] not in (*FLOATS, *FLOAT8):
                raise Refusal(f"{file.title} holds {key} as {file.dtypes[key]}. Give one in floating point.")
        fits = "whole" not in keys or _squeezed(file.shapes[keys["whole"]]) == _squeezed(shape)
        if keys.keys() != {"whole"}:
            if not {"up", "down"} <= keys.keys():
                raise Refusal(f"{file.title} has {some(sorted(keys.values()))}, and not both factors of that layer.")
            up, down = (_as_matrix(file.shapes[keys[part]]) for part in ("up", "down"))
            fits = fits and up[1] == down[0] > 0 and (up[0], down[1]) == _as_matrix(shape)
        if not fits:
            found = ", ".join(f"{key} is {list(file.shapes[key])}" for part, key in keys.items() if part != "alpha")
            raise Refusal(f"{file.title} is for a model of another size: {found}, and the weight is {list(shape)}.")

    def _stated_config(self) -> dict[str, Any]:
        """PEFT's settings, from wherever a tool leaves them."""
        metadata, path = self.file.metadata, self.file.path
        stated: dict[str, Any] = {}
        for key in (KOHYA_ALPHA, "lora_alpha"):
            if metadata.get(key, "None") != "None":
                stated["lora_alpha"] = metadata[key]
        if path.name == PEFT_WEIGHTS and path.with_name(PEFT_CONFIG).exists():
            stated |= json.loads(path.with_name(PEFT_CONFIG).read_bytes())
        header = json.loads(metadata.get(DIFFUSERS_HEADER, "{}"))
        return stated | {key.removeprefix("transformer."): value for key, value in header.items()}

    def _scale(self, name: str, keys: dict[str, str], stated: dict[str, Any]) -> float:
        """A layer's own alpha comes first. With none stated anywhere, the scale is 1."""
        rank = self.file.shapes[keys["down"]][0]
        alpha = stated.get("lora_alpha", rank)
        layer = name.removesuffix(".weight")
        for pattern, own in (stated.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                alpha = own
                break
        if "alpha" in keys:
            alpha = self.file[keys["alpha"]].tolist()
            (alpha,) = alpha if isinstance(alpha, list) else [alpha]
        if not math.isfinite(float(alpha)):
            raise ValueError(f"the alpha of {layer} is {alpha}")
        return float(alpha) / (math.sqrt(rank) if stated.get("use_rslora") else rank)


def _names_by_spelling(family: Family, names: list[str]) -> dict[str, str]:
    found = {_spelling(name): name for name in names}
    for name in names:
        found.setdefault(_spelling(family.own_name(name)), name)
        if name.endswith(".weight"):
            found.setdefault(_spelling(family.adapter_key(name.removesuffix(".weight")) + ".weight"), name)
    return found


def _spelling(name: str) -> str:
    """kohya's tools write a layer's dots as underscores."""
    return PREFIX.sub("", name, count=1).replace(".", "_")


def _read_key(key: str, names: dict[str, str]) -> tuple[str | None, str]:
    """The weight that it changes, if there is one, and its part in that change."""
    for ending, (part, suffixes) in ENDINGS.items():
        if match := re.fullmatch(f"(.+){ending}", key):
            found = [names.get(_spelling(match[1] + suffix)) for suffix in suffixes]
            return next(filter(None, found), None), part
    return None, ""


def _as_matrix(shape: tuple[int, ...]) -> tuple[int, int]:
    """A convolution counts as a matrix with a row for each output."""
    return math.prod(shape[:1]), math.prod(shape[1:])


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side != 1]
