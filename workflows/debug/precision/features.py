"""TransformerEngine's features. Each is a function that adds one entry of its YAML to a section's rules."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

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
from workflows.debug.precision.statistics import BLOCKWISE_RANGE, PLAIN, QUANTISED
from workflows.debug.precision.yaml_reader import Node

LOG_KEYS = ("stats", "freq", "start_step", "end_step", "start_end_list")

FP8_STATS = {
    f"{recipe}_{stat}{suffix}".removeprefix("_"): (recipe, stat, bool(suffix))
    for recipe in ("", *RECIPES)
    for stat in QUANTISED
    for suffix in ("", "_columnwise")
    if recipe != NVFP4
}
NVFP4_STATS = [stat for stat in QUANTISED if stat != "overflows%"]


@dataclass(frozen=True)
class Entry:
    """A feature on one gemm and tensor, with the keys that hold there. Either is "" if the feature takes none."""

    node: Node
    gemm: str
    tensor: str
    keys: dict[str, Node]


# Returns a warning if some of the entry has no effect.
Apply = Callable[[Rules, Entry], str | None]


@dataclass(frozen=True)
class Feature:
    apply: Apply
    takes_gemms: bool = False
    tensors: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()

    def entries(self, node: Node) -> list[Entry]:
        """Empty if it is disabled. `gemms` x `tensors` keeps the pairs that exist: fprop has no gradient."""
        tensor_keys = ("tensors", "tensors_struct") if self.tensors else ()
        gemm_keys = ("gemms", "gemms_struct") if self.takes_gemms else ()
        fields = node.mapping(("enabled", *gemm_keys, *tensor_keys, *self.keys))
        if not node.required(fields, "enabled", "True").flag():
            return []
        gemms = tuple(GEMMS) if self.takes_gemms else ()
        entries = [
            Entry(node, gemm, tensor, keys)
            for gemm, gemm_fields in _expand(node, fields, "gemm", gemms, (*tensor_keys, *self.keys))
            for tensor, keys in _expand(node, gemm_fields, "tensor", self.tensors, self.keys)
        ]
        real = [entry for entry in entries if not (entry.gemm and entry.tensor) or entry.tensor in GEMMS[entry.gemm]]
        for entry in entries:
            if all(other.gemm != entry.gemm for other in real):
                usable = ", ".join(tensor for tensor in GEMMS[entry.gemm] if tensor in self.tensors)
                raise node.refuse(f"{entry.gemm} has no tensor {entry.tensor}. Choose from: {usable}.")
        return real


def _expand(
    node: Node, fields: dict[str, Node], kind: str, valid: tuple[str, ...], own_keys: tuple[str, ...]
) -> Iterator[tuple[str, dict[str, Node]]]:
    """Each name in `KINDs` or `KINDs_struct`, with the keys that hold for it: its own over the enclosing ones."""
    listed, struct = f"{kind}s", f"{kind}s_struct"
    if not valid:
        yield "", fields
    elif struct not in fields:
        names = node.required(fields, listed, f"[{valid[0]}]").items()
        yield from ((name, fields) for name in dict.fromkeys(item.choice(valid, kind) for item in names))
    elif listed in fields:
        raise node.refuse(f"both {listed} and {struct} are given. Keep one.")
    else:
        for item in fields[struct].items():
            own = item.mapping((kind, *own_keys))
            replaced = ("tensors", "tensors_struct") if own.keys() & {"tensors", "tensors_struct"} else ()
            inherited = {key: value for key, value in fields.items() if key not in replaced}
            yield item.required(own, kind, valid[0]).choice(valid, kind), inherited | own


def _disable(rules: Rules, entry: Entry) -> str | None:
    rules.high_precision.update([entry.gemm] if entry.gemm else GEMMS)
    return None if rules.recipe else "has no effect, because debug.recipe is not set and nothing is quantised"


def _per_tensor_scaling(rules: Rules, entry: Entry) -> None:
    if rules.recipe != DELAYED:
        raise entry.node.refuse(f"it replaces delayed scaling, so it needs debug.recipe={DELAYED}.")
    if entry.gemm in rules.high_precision:
        raise entry.node.refuse(
            f"two features decide the {entry.tensor} of {entry.gemm}: this one quantises it, and another disables"
            " quantisation there. Keep one."
        )
    _modify(rules, entry, CURRENT)


def _fake_quant(rules: Rules, entry: Entry) -> None:
    number = entry.node.required(entry.keys, "quant_format", "FP8E4M3").choice(FAKE_FORMATS, "format")
    _modify(rules, entry, number)
    rules.high_precision.add(entry.gemm)


def _modify(rules: Rules, entry: Entry, cast: str) -> None:
    if earlier := rules.modified.get((entry.gemm, entry.tensor)):
        other = "PerTensorScaling" if earlier == CURRENT else "FakeQuant"
        raise entry.node.refuse(
            f"the {entry.tensor} of {entry.gemm} is already changed by {other}. Keep one of the two."
        )
    rules.modified[entry.gemm, entry.tensor] = cast


def _log_plain(rules: Rules, entry: Entry) -> None:
    for item in _stats(entry):
        if (isinstance(item.value, dict) and item.value) or item.value == BLOCKWISE_RANGE:
            given = item.mapping((BLOCKWISE_RANGE,), "statistic") if isinstance(item.value, dict) else {}
            options = given[BLOCKWISE_RANGE].mapping(("block_size", "dims")) if given else {}
            size = options["block_size"].whole(1) if "block_size" in options else 32
            dims = int(options["dims"].choice(("1", "2"), "number of dims")) if "dims" in options else 1
            statistic = statistics.blockwise_range(entry.tensor, size, dims)
        else:
            statistic = statistics.plain(item.choice((*PLAIN, BLOCKWISE_RANGE), "statistic"))
        rules.logs.append((entry.tensor, statistic, _schedule(entry)))


def _log_fp8(rules: Rules, entry: Entry) -> str | None:
    in_use, schedule, dropped = rules.recipe_of(entry.tensor), _schedule(entry), []
    for item in _stats(entry):
        name = item.choice(FP8_STATS, "statistic")
        prefix, stat, columnwise = FP8_STATS[name]
        recipe = prefix or in_use
        if recipe is None or recipe == NVFP4:
            dropped.append(name)
            continue
        if stat == "overflows%" and DELAYED not in (recipe, prefix or rules.recipe):
            raise item.refuse(f"{name} exists only for {DELAYED}: {recipe} fits its scales to the values it casts.")
        if recipe == DELAYED and rules.recipe != DELAYED:
            raise item.refuse(f"{name} needs the amax history that only debug.recipe={DELAYED} keeps.")
        if columnwise and recipe in PER_TENSOR:
            raise item.refuse(
                f"{recipe} has one scale for the whole tensor, so {name} does not exist. Drop the suffix."
            )
        rules.logs.append((entry.tensor, statistics.quantised(name, stat, recipe, columnwise), schedule))
    if not dropped:
        return None
    state = "is NVFP4 (see LogNvfp4TensorStats)" if in_use else "is not quantised"
    return (
        f"drops {', '.join(dropped)}, because the {entry.tensor} {state}. A prefix, as in mxfp8_mse, measures what"
        " an FP8 recipe would do"
    )


def _log_nvfp4(rules: Rules, entry: Entry) -> str | None:
    stats, schedule = [item.choice(NVFP4_STATS, "statistic") for item in _stats(entry)], _schedule(entry)
    if rules.recipe_of(entry.tensor) != NVFP4:
        return f"skips the {entry.tensor}, which is not NVFP4 in these layers. It needs debug.recipe={NVFP4}"
    rules.logs += [(entry.tensor, statistics.quantised(f"{NVFP4}_{stat}", stat, NVFP4), schedule) for stat in stats]
    return None


def _stats(entry: Entry) -> list[Node]:
    return entry.node.required(entry.keys, "stats", "[...]").items()


def _schedule(entry: Entry) -> Schedule:
    keys = entry.keys
    pairs = [[keys.get("start_step"), keys.get("end_step")]]
    if "start_end_list" in keys:
        pairs = [[*pair.items()] for pair in keys["start_end_list"].items()]
        if any(len(pair) != 2 for pair in pairs):
            raise keys["start_end_list"].refuse("expected pairs of steps, such as [[0, 20], [80, 100]].")
    windows = []
    for start, end in pairs:
        # TransformerEngine writes -1 for "no limit".
        first, last = start.whole(-1) if start else 0, end.whole(-1) if end else -1
        if 0 <= last < first:
            raise entry.node.refuse(f"the steps from {first} to {last} end before they start.")
        windows.append((first, math.inf if last < 0 else last))
    return Schedule(keys["freq"].whole(1) if "freq" in keys else 1, tuple(windows))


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
