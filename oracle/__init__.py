"""A snapshot test for video generators. Importing it loads neither torch nor numba."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oracle.acceptance import accept
    from oracle.calibration import Calibration, calibrate
    from oracle.errors import OracleError
    from oracle.gate import assert_video, check
    from oracle.result import Check, Result
    from oracle.sets import compare
    from oracle.suite import check_suite

__all__ = [
    "Calibration",
    "Check",
    "OracleError",
    "Result",
    "accept",
    "assert_video",
    "calibrate",
    "check",
    "check_suite",
    "compare",
]

_HOMES = {
    "Calibration": "calibration",
    "calibrate": "calibration",
    "OracleError": "errors",
    "assert_video": "gate",
    "check": "gate",
    "accept": "acceptance",
    "check_suite": "suite",
    "compare": "sets",
    "Check": "result",
    "Result": "result",
}


def __getattr__(name: str) -> Any:
    """Load on first use, so that the command line can start with as little as it needs."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"oracle.{_HOMES[name]}"), name)
    if name in ("files", "folders", "golden", "metrics", "report", "video"):
        return importlib.import_module(f"oracle.{name}")
    raise AttributeError(f"module 'oracle' has no attribute {name!r}")
