"""The prompts that a run's keys name."""

from pathlib import Path

from workflows.core import dots
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.datasets.prompts import read_prompts


def read(config: Config, key: str) -> list[str] | None:
    """From the file that `key` names, if it names one."""
    if not (file := settings_of(config)[key]):
        return None
    try:
        return read_prompts(Path(file), config.data.encoding)
    except Refusal as error:
        raise Refusal(f"{key}: {error}") from None


def as_understood(config: Config, prompt: str) -> str:
    """The toy model knows one way to say each thing."""
    return dots.read(prompt).caption if config.data.sample == "dots" else prompt.strip()


def for_training(config: Config) -> list[str]:
    return [as_understood(config, prompt) for prompt in read(config, "data.prompts") or ()]
