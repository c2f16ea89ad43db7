"""A snapshot test for video generators. Importing it loads neither torch nor numba."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from oracle.errors import OracleError
    from oracle.goldens.acceptance import accept
    from oracle.goldens.calibration import Calibration, calibrate
    from oracle.judge.clip import assert_video, check
    from oracle.judge.result import Check, Result
    from oracle.judge.suite import check_suite
    from oracle.sets.compare import compare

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

_MODULES = {
    "Calibration": "goldens.calibration",
    "calibrate": "goldens.calibration",
    "OracleError": "errors",
    "assert_video": "judge.clip",
    "check": "judge.clip",
    "accept": "goldens.acceptance",
    "check_suite": "judge.suite",
    "compare": "sets.compare",
    "Check": "judge.result",
    "Result": "judge.result",
}


def __getattr__(name: str) -> Any:
    """Load on first use, so that the command line can start with as little as it needs."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"oracle.{_MODULES[name]}"), name)
    if name in ("files", "golden", "metrics", "report", "video"):
        return importlib.import_module(f"oracle.{name}")
    raise AttributeError(f"module 'oracle' has no attribute {name!r}")
