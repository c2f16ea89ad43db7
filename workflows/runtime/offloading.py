"""Where frozen components live."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from workflows.config.schema import OffloadConfig


def is_offloaded(config: OffloadConfig, component: str) -> bool:
    return bool({component, "all"} & set(config.components)) and component not in config.exclude_modules


def placer(config: OffloadConfig, device: torch.device, scratch: Path) -> Callable[[str, nn.Module], None]:
    def place(component: str, module: nn.Module) -> None:
        module.to(device)

    return place
