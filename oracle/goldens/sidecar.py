"""The JSON file beside a golden that holds its calibrated limits and where it came from."""

import hashlib
import json
import math
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from oracle.errors import OracleError
from oracle.files import write_text
from oracle.judge import rerun
from oracle.judge.checks import DEFAULT_LIMITS, TOLERANCES

FORMAT = "distillgate-oracle-sidecar"
VERSION = 1
DEFAULTS = {"exact": DEFAULT_LIMITS, "rerun": rerun.DEFAULT_LIMITS}
_CORE_LIMITS = {"ms_ssim", "pause"}


@dataclass(frozen=True)
class Sidecar:
    sha256: str
    limits: dict[str, float]
    provenance: dict[str, Any] | None = None
    calibration: dict[str, Any] = field(default_factory=dict)
    """What calibration saw. For people: no verdict depends on it."""
    tolerance: str = "exact"
    """What `limits` are for. A sidecar without the key is `exact`."""

    def text(self) -> str:
        try:
            return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=2, allow_nan=False) + "\n"
        except (TypeError, ValueError) as error:
            raise OracleError(f"The provenance must be plain JSON data: {error}.") from None

    def write(self, golden: Path) -> None:
        write_text(sidecar_path(golden), self.text())


def sidecar_path(golden: Path) -> Path:
    return golden.with_suffix(".json")


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read(golden: Path) -> Sidecar | None:
    """The golden's sidecar, or None if it has none. One that is damaged, stale or someone else's is refused."""
    path = sidecar_path(golden)
    if not path.exists():
        return None
    again = f"Run `python -m oracle calibrate {shlex.quote(str(golden))}` again."
    try:
        data = _load(path)
    except ValueError as error:
        raise OracleError(f"The sidecar {path} is not valid JSON ({error}). Mend it, or calibrate again.") from None
    if data.get("sha256") != digest(golden):
        raise OracleError(f"The sidecar {path} is stale: it was made for another video than {golden}. {again}")
    limits, provenance, calibration = data.get("limits"), data.get("provenance"), data.get("calibration", {})
    if not (isinstance(limits, dict) and isinstance(provenance, dict | None) and isinstance(calibration, dict)):
        raise OracleError(f"In {path}, `limits`, `provenance` and `calibration` must be objects. {again}")
    if (tolerance := data.get("tolerance", "exact")) not in TOLERANCES:
        raise OracleError(f"In {path}, `tolerance` is {tolerance!r}; it must be exact or rerun. {again}")
    # A sidecar may be older than a comparison, which is then skipped. The core limits have always been there.
    if odd := (limits.keys() - DEFAULTS[tolerance].keys() - _CORE_LIMITS) | (_CORE_LIMITS - limits.keys()):
        raise OracleError(f"{path} has missing or unknown limits: {', '.join(sorted(odd))}. {again}")
    for name, limit in limits.items():
        if type(limit) not in (int, float) or not 0 <= limit < math.inf:
            raise OracleError(f"In {path}, the limit `{name}` is {limit!r}; it must be a number, 0 or more.")
    limits = {name: float(limit) for name, limit in limits.items()}
    return Sidecar(data["sha256"], limits, provenance, calibration, tolerance)


def replaceable(golden: Path) -> dict[str, Any]:
    """What the sidecar that is about to be replaced holds. Raises if that file is not ours to replace."""
    path = sidecar_path(golden)
    try:
        return _load(path) if path.exists() else {}
    except ValueError:
        return {}


def _load(path: Path) -> dict[str, Any]:
    """Raises `ValueError` for a file of ours that no longer parses."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise OracleError(f"The sidecar {path} cannot be read: {error.strerror}.") from None
    try:
        data = json.loads(raw)
    except ValueError:
        if FORMAT.encode() in raw:
            raise
        data = None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise OracleError(
            f"{path} is where the golden's sidecar belongs, but it is not one. Move it, or rename the golden."
        )
    if data.get("version") != VERSION:
        raise OracleError(
            f"The sidecar {path} has version {data.get('version')!r}, and this oracle reads version {VERSION}. "
            "Upgrade distillgate, or delete the sidecar and calibrate again."
        )
    return data
