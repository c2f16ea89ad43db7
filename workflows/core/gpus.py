"""The makers' figures for dense bfloat16 matrix products."""

import math
import re
from contextlib import suppress
from typing import NamedTuple

from workflows.core.errors import Refusal

TERAFLOPS = {
    "A10": 125,
    "A40": 150,
    "A100": 312,
    "L4": 121,
    "L40S": 362,
    "RTX A6000": 155,
    "RTX 3090": 71,
    "RTX 4090": 165,
    "RTX 5090": 210,
    "H100": 989,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200": 989,
    "H200 NVL": 835,
    "GH200": 989,
    "B200": 2250,
    "GB200": 2500,
}


class Speed(NamedTuple):
    name: str
    flops: float


def of_card(name: str) -> Speed | None:
    """By whole words, so that an A10 is no A100. The longest name that fits wins."""
    fitting = [known for known in TERAFLOPS if _words(known) <= _words(name) and "laptop" not in _words(name)]
    best = max(fitting, key=len, default=None)
    return Speed(best, TERAFLOPS[best] * 1e12) if best else None


def named(typed: str) -> Speed:
    if found := of_card(typed) or of_card(f"RTX {typed}"):
        return found
    with suppress(ValueError):
        if 0 < float(typed) < math.inf:
            return Speed(f"GPU of {float(typed):g} TFLOP/s", float(typed) * 1e12)
    raise Refusal(f"cost.gpu={typed} is not known. Give its dense bfloat16 TFLOP/s, or one of: {', '.join(TERAFLOPS)}.")


def _words(name: str) -> set[str]:
    return set(re.findall(r"rtx|[a-z0-9]+", name.casefold()))
