"""TransformerEngine's features. Each is a function that adds one entry of its YAML to a section's rules."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from workflows.debug.precision import statistics
from workflows.debug.precision.casts import (
    CURRENT,
    DELAYED,
    FAKE_FORMATS,
    GEMMS,
    INPUTS,
    NVFP4,
    PER_TENSOR,
    RECIPES,
    TENSORS,
)
from workflows.debug.precision.rules import Rules, Schedule
from workflows.debug.precision.statistics import BLOCKWISE_RANGE, PLAIN, QUANTISED, Statistic
from workflows.debug.precision.yaml_reader import Node

TENSOR_KEYS = ("tensors", "tensors_struct")
GEMM_KEYS = ("gemms", "gemms_struct")
LOG_KEYS = ("stats", "freq", "start_step", "end_step", "start_end_list")
NO_LIMIT = -1  # as a start_step or an end_step


class Fp8Stat(NamedTuple):
    recipe: str | None  # None for the layer's own
    stat: str
    columnwise: bool


def _fp8_stats() -> dict[str, Fp8Stat]:
    """Every name of the form [RECIPE_]STAT[_columnwise]."""
    fp8_recipes = [recipe for recipe in RECIPES if recipe != NVFP4]
    by_name = {}
    for recipe in (None, *fp8_recipes):
        for stat in QUANTISED:
            name = f"{recipe}_{stat}" if recipe else stat
            by_name[name] = Fp8Stat(recipe, stat, columnwise=False)
            by_name[f"{name}_columnwise"] = Fp8Stat(recipe, stat, columnwise=True)
    return by_name


FP8_STATS = _fp8_stats()
NVFP4_STATS = [stat for stat in QUANTISED if stat != "overflows%"]


@dataclass(frozen=True)
class Entry:
    """A feature on one gemm and tensor, with the keys that hold there. Either is "" if the feature takes none."""

    node: Node
    gemm: str
    tensor: str
    keys: dict[str, Node]

    @property
    def exists(self) -> bool:
        """False for a tensor that its gemm does not have, such as the gradient of fprop."""
        if self.gemm and self.tensor:
            return self.tensor in GEMMS[self.gemm]
        return True


# Returns a warning if some of the entry has no effect.
Apply = Callable[[Rules, Entry], str | None]


@dataclass(frozen=True)
class Feature:
    apply: Apply
    takes_gemms: bool = False
    tensors: tuple[str, ...] = ()  # those that it can act on
    keys: tuple[str, ...] = ()  # its other keys

    def entries(self, node: Node) -> list[Entry]:
        """One for each gemm and tensor that the file names, or none if the feature is disabled."""
        tensor_keys = TENSOR_KEYS if self.tensors else ()
        gemm_keys = GEMM_KEYS if self.takes_gemms else ()
        fields = node.mapping(("enabled", *gemm_keys, *tensor_keys, *self.keys))
        if not node.required(fields, "enabled", "True").flag():
            return []
        gemms = tuple(GEMMS) if self.takes_gemms else ()
        named = []
        for gemm, gemm_fields in _expand(node, fields, "gemm", gemms, (*tensor_keys, *self.keys)):
            for tensor, keys in _expand(node, gemm_fields, "tensor", self.tensors, self.keys):
                named.append(Entry(node, gemm, tensor, keys))
        # `gemms` x `tensors` may hold pairs that do not exist. That is an error only if a gemm is left with none.
        existing = [entry for entry in named if entry.exists]
        for entry in named:
            if not any(other.gemm == entry.gemm for other in existing):
                usable = ", ".join(tensor for tensor in GEMMS[entry.gemm] if tensor in self.tensors)
                raise node.error(f"{entry.gemm} has no tensor {entry.tensor}. Choose from: {usable}.")
        return existing


def _expand(
    node: Node, fields: dict[str, Node], kind: str, valid: tuple[str, ...], own_keys: tuple[str, ...]
) -> list[tuple[str, dict[str, Node]]]:
    """Each name in `KINDs` or `KINDs_struct`, with the keys that hold for it: its own over the enclosing ones."""
    if not valid:
        return [("", fields)]
    list_key = f"{kind}s"
    struct_key = f"{kind}s_struct"
    if struct_key not in fields:
        names = [item.choice(valid, kind) for item in node.required(fields, list_key, f"[{valid[0]}]").items()]
        return [(name, fields) for name in dict.fromkeys(names)]
    if list_key in fields:
        raise node.error(f"both {list_key} and {struct_key} are given. Keep one.")
    expanded = []
    for item in fields[struct_key].items():
        own = item.mapping((kind, *own_keys))
        name = item.required(own, kind, valid[0]).choice(valid, kind)
        inherited = fields
        if any(key in own for key in TENSOR_KEYS):  # Its own tensors replace the enclosing ones, in either form.
            inherited = {key: value for key, value in fields.items() if key not in TENSOR_KEYS}
        expanded.append((name, inherited | own))
    return expanded


def _disable(rules: Rules, entry: Entry) -> str | None:
    if entry.gemm:
        rules.high_precision.add(entry.gemm)
    else:
        rules.high_precision.update(GEMMS)
    if rules.recipe is None:
        return "has no effect, because debug.recipe is not set and nothing is quantised"
    return None


def _per_tensor_scaling(rules: Rules, entry: Entry) -> None:
    if rules.recipe != DELAYED:
        raise entry.node.error(f"it replaces delayed scaling, so it needs debug.recipe={DELAYED}.")
    if entry.gemm in rules.high_precision:
        raise entry.node.error(
            f"two features decide the {entry.tensor} of {entry.gemm}: this one quantises it, and another disables"
            " quantisation there. Keep one."
        )
    _modify(rules, entry, CURRENT)


def _fake_quant(rules: Rules, entry: Entry) -> None:
    quant_format = entry.node.required(entry.keys, "quant_format", "FP8E4M3").choice(FAKE_FORMATS, "format")
    _modify(rules, entry, quant_format)
    rules.high_precision.add(entry.gemm)


def _modify(rules: Rules, entry: Entry, cast: str) -> None:
    if earlier := rules.modified.get((entry.gemm, entry.tensor)):
        other = "PerTensorScaling" if earlier == CURRENT else "FakeQuant"
        raise entry.node.error(
            f"the {entry.tensor} of {entry.gemm} is already changed by {other}. Keep one of the two."
        )
    rules.modified[entry.gemm, entry.tensor] = cast


def _log_plain(rules: Rules, entry: Entry) -> None:
    for item in _stats(entry):
        rules.logs.append((entry.tensor, _plain_statistic(item, entry.tensor), _schedule(entry)))


def _plain_statistic(item: Node, tensor: str) -> Statistic:
    """`item` is a name, or the blockwise range's name with its options below it."""
    options = {}
    if isinstance(item.value, dict) and item.value:
        given = item.mapping((BLOCKWISE_RANGE,), "statistic", of_mappings=True)
        options = given[BLOCKWISE_RANGE].mapping(("block_size", "dims"))
    else:
        name = item.choice((*PLAIN, BLOCKWISE_RANGE), "statistic")
        if name != BLOCKWISE_RANGE:
            return statistics.plain(name)
    block_size = options["block_size"].integer(minimum=1) if "block_size" in options else 32
    dims = int(options["dims"].choice(("1", "2"), "number of dims")) if "dims" in options else 1
    return statistics.blockwise_range(tensor, block_size, dims)


def _log_fp8(rules: Rules, entry: Entry) -> str | None:
    own_recipe = rules.recipe_of(entry.tensor)
    schedule = _schedule(entry)
    dropped = []
    for item in _stats(entry):
        name = item.choice(FP8_STATS, "statistic")
        named_recipe, stat, columnwise = FP8_STATS[name]
        recipe = named_recipe or own_recipe
        if recipe is None or recipe == NVFP4:
            dropped.append(name)
            continue
        # debug.recipe decides, and not `own_recipe`: a tensor that PerTensorScaling took over may still log this.
        if stat == "overflows%" and (named_recipe or rules.recipe) != DELAYED:
            raise item.error(f"{name} exists only for {DELAYED}: {recipe} fits its scales to the values it casts.")
        if recipe == DELAYED and rules.recipe != DELAYED:
            raise item.error(f"{name} needs the amax history that only debug.recipe={DELAYED} keeps.")
        if columnwise and recipe in PER_TENSOR:
            raise item.error(f"{recipe} has one scale for the whole tensor, so {name} does not exist. Drop the suffix.")
        rules.logs.append((entry.tensor, statistics.quantised(name, stat, recipe, columnwise), schedule))
    if not dropped:
        return None
    state = "is NVFP4 (see LogNvfp4TensorStats)" if own_recipe else "is not quantised"
    return (
        f"drops {', '.join(dropped)}, because the {entry.tensor} {state}. A prefix, as in mxfp8_mse, measures what"
        " an FP8 recipe would do"
    )


def _log_nvfp4(rules: Rules, entry: Entry) -> str | None:
    stats = [item.choice(NVFP4_STATS, "statistic") for item in _stats(entry)]
    schedule = _schedule(entry)
    if rules.recipe_of(entry.tensor) != NVFP4:
        return f"skips the {entry.tensor}, which is not NVFP4 in these layers. It needs debug.recipe={NVFP4}"
    for stat in stats:
        rules.logs.append((entry.tensor, statistics.quantised(f"{NVFP4}_{stat}", stat, NVFP4), schedule))
    return None


def _stats(entry: Entry) -> list[Node]:
    return entry.node.required(entry.keys, "stats", "[...]").items()


def _schedule(entry: Entry) -> Schedule:
    keys = entry.keys
    windows = []
    if "start_end_list" in keys:
        for pair in keys["start_end_list"].items():
            bounds = pair.items()
            if len(bounds) != 2:
                raise pair.error("expected pairs of steps, such as [[0, 20], [80, 100]].")
            windows.append(_window(entry, *bounds))
    else:
        windows.append(_window(entry, keys.get("start_step"), keys.get("end_step")))
    freq = keys["freq"].integer(minimum=1) if "freq" in keys else 1
    return Schedule(freq, tuple(windows))


def _window(entry: Entry, start: Node | None, end: Node | None) -> tuple[int, float]:
    first = start.integer(minimum=NO_LIMIT) if start else 0
    last = end.integer(minimum=NO_LIMIT) if end else NO_LIMIT
    if last == NO_LIMIT:
        return first, math.inf
    if last < first:
        raise entry.node.error(f"the steps from {first} to {last} end before they start.")
    return first, last


# Applied in this order: a statistic must know how its tensor is cast.
FEATURES = {
    "DisableQuantizationLayer": Feature(_disable),
    "DisableFP8Layer": Feature(_disable),
    "DisableQuantizationGEMM": Feature(_disable, takes_gemms=True),
    "DisableFP8GEMM": Feature(_disable, takes_gemms=True),
    "PerTensorScaling": Feature(_per_tensor_scaling, takes_gemms=True, tensors=INPUTS),
    "FakeQuant": Feature(_fake_quant, takes_gemms=True, tensors=TENSORS, keys=("quant_format",)),
    "LogTensorStats": Feature(_log_plain, tensors=TENSORS, keys=LOG_KEYS),
    "LogFp8TensorStats": Feature(_log_fp8, tensors=INPUTS, keys=LOG_KEYS),
    "LogNvfp4TensorStats": Feature(_log_nvfp4, tensors=INPUTS, keys=LOG_KEYS),
}
