"""Whether this machine can do the run."""

import torch

from workflows.config.schema import Config
from workflows.plan import Plan


def settle_device(config: Config) -> None:
    if config.device == "auto":
        config.device = "cuda" if torch.cuda.is_available() else "cpu"


def why_not_nightly(nightly: Config) -> str | None:
    return "there is no GPU"


def check(plan: Plan) -> None:
    return
