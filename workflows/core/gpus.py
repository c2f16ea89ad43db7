"""The GPUs that we know: their makers' figures for dense bfloat16 matrix products, and their memory."""

import math
import re
from contextlib import suppress
from typing import NamedTuple

from workflows.core.errors import Refusal

# By card: its TFLOP/s, and the GiB that PyTorch can use of it.
CARDS = {
    "A10": (125, 22.0),
    "A40": (150, 44.4),
    "A100": (312, 79.1),
    "L4": (121, 22.0),
    "L40S": (362, 44.4),
    "RTX A6000": (155, 47.4),
    "RTX 6000 Ada": (364, 47.4),
    "RTX PRO 6000": (500, 94.9),
    "RTX 3090": (71, 23.5),
    "RTX 4090": (165, 23.5),
    "RTX 5090": (210, 31.3),
    "H100": (989, 79.1),
    "H100 PCIe": (756, 79.1),
    "H100 NVL": (835, 93.0),
    "H200": (989, 139.7),
    "H200 NVL": (835, 139.7),
    "GH200": (989, 94.5),
    "B200": (2250, 178.0),
    "GB200": (2500, 184.0),
}
# By the GB that cards are sold with: the usual one, and the GiB that PyTorch can use.
SIZES = {
    24: ("RTX 4090", 23.5),
    32: ("RTX 5090", 31.3),
    40: ("A100", 39.4),
    48: ("L40S", 44.4),
    80: ("H100", 79.1),
    141: ("H200", 139.7),
}
# Of any other size, as of the least generous above.
USABLE_SHARE = 0.925
_SIZE = r"(?i)(?<![a-z0-9])(\d{1,4}) ?Gi?B?\b"


class Speed(NamedTuple):
    name: str
    flops: float


def of_card(name: str) -> Speed | None:
    """By whole words, so that an A10 is no A100. The longest name that fits wins."""
    fitting = [known for known in CARDS if _words(known) <= _words(name) and "laptop" not in _words(name)]
    best = max(fitting, key=len, default=None)
    return Speed(best, CARDS[best][0] * 1e12) if best else None


def named(typed: str) -> Speed:
    """A size alone stands for the usual card of that size, or else of the next size down."""
    name, size = typed, _gigabytes(typed)
    if size and re.fullmatch(_SIZE, typed):
        name = SIZES[max((usual for usual in SIZES if usual <= size), default=min(SIZES))][0]
    if found := of_card(name) or of_card(f"RTX {name}"):
        return found
    with suppress(ValueError):
        if 0 < float(typed) < math.inf:
            return Speed(f"GPU of {float(typed):g} TFLOP/s", float(typed) * 1e12)
    raise Refusal(
        f"cost.gpu={typed} is not known. Give its dense bfloat16 TFLOP/s, a size such as 48GB, "
        f"or one of: {', '.join(CARDS)}."
    )


def memory_of(typed: str) -> int:
    """The bytes that PyTorch can use. A size in the name, as in A100-40GB, counts before the card's usual one."""
    name, size = named(typed).name, _gigabytes(typed)
    if name not in CARDS:
        raise Refusal(f"cost.gpu={typed} gives a speed and no memory. Name a card or a size, such as H100 or 48GB.")
    usable = CARDS[name][1]
    if size and not 0.9 * size <= usable <= size:
        usable = SIZES[size][1] if size in SIZES else USABLE_SHARE * size
    return round(usable * 2**30)


def _gigabytes(typed: str) -> int:
    found = re.search(_SIZE, typed)
    return int(found[1]) if found else 0


def _words(name: str) -> set[str]:
    return set(re.findall(r"rtx|[a-z0-9]+", name.casefold()))
