"""From a command line to a checked `Config`. Only dataclasses leave this module."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from workflows.config.schema import Config
from workflows.errors import Refusal, suggest
from workflows.geometry import Geometry
from workflows.runtime.torchrun import under_torchrun

VARIABLES = {
    "KANDINSKY5_OVERFIT_DATA_DIR": "data.raw_dir",
    "KANDINSKY5_OVERFIT_OUTPUT_DIR": "data.preprocessed_dir",
    "KANDINSKY5_E2E_WRITE_REFERENCE": "oracle.write_reference",
    "KANDINSKY5_E2E_NUM_GPUS": "distributed.nproc",
    "DISTILLGATE_ATTENTION_BACKEND": "attention.backend",
}
GROUPS = ("recipe", "scale")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat


def settings_of(config: Config, *prefixes: str) -> dict[str, Any]:
    """The flat keys of `config` that are, or lie under, one of `prefixes`; all of them if there is none."""
    under = tuple(f"{prefix}." for prefix in prefixes)
    return {key: value for key, value in flatten(asdict(config)).items() if not under or f"{key}.".startswith(under)}


KEYS = tuple(settings_of(Config(video=Geometry(0, 0, 0, 0))))


def compose(overrides: Sequence[str], config_dir: Path | None = None) -> Config:
    """A command-line key beats an environment variable, which beats the recipe."""
    typed = _keys_of(overrides)
    if "recipe" not in typed:
        raise Refusal("No recipe was given. Add +recipe=kandinsky5.")
    arguments = [_spell_group(override) for override in overrides]
    if config_dir is not None:
        if not config_dir.is_dir():
            raise Refusal(f"--config-dir {config_dir} is not a folder.")
        arguments.append(f"hydra.searchpath=[{_quote(f'file://{config_dir.resolve()}')}]")
    try:
        with hydra.initialize_config_module("recipes", version_base="1.3"):
            composed = hydra.compose("config", arguments)
        tree = cast(dict[str, Any], OmegaConf.to_container(composed))
        for key in flatten(tree):
            _require_known(key)
        merged = OmegaConf.merge(OmegaConf.structured(Config), tree)
        for variable, key, value in _environment(typed):
            try:
                OmegaConf.update(merged, key, value)
            except OmegaConfBaseException as error:
                raise Refusal(f"{variable}={os.environ[variable]} cannot set {key}: {_first_line(error)}") from None
        return cast(Config, OmegaConf.to_object(merged))
    except MissingConfigException as error:
        choices = f" Choose from: {', '.join(error.options)}." if error.options else ""
        raise Refusal(f"There is no {error.missing_cfg_file}.{choices}") from None
    except OmegaConfBaseException as error:
        raise Refusal(f"Bad value for {error.full_key or 'a key'}: {_first_line(error)}") from None
    except (HydraException, yaml.YAMLError, UnicodeDecodeError, ValueError, TypeError) as error:
        raise Refusal(f"The recipe does not compose: {error}") from None


def from_dict(tree: Mapping[str, Any]) -> Config:
    """Rebuild a resolved config. Its strings are final: a `${x}` in a caption stays text."""
    return _rebuild(Config, tree)


def _rebuild(kind: Any, tree: Mapping[str, Any]) -> Any:
    fields = kind.__dataclass_fields__
    return kind(**{k: _rebuild(fields[k].type, v) if isinstance(v, Mapping) else v for k, v in tree.items()})


def _keys_of(overrides: Sequence[str]) -> set[str]:
    keys = set()
    for override in overrides:
        try:
            parsed = OverridesParser.create().parse_overrides([override])[0]
            readable = not parsed.is_sweep_override()
        except (OverrideParseException, HydraException):
            readable = False
        if not readable:
            raise Refusal(
                f"Cannot read the override {override!r}. Write key=value. Text with commas, '#' or non-Latin "
                "letters needs inner quotes, as in \"key='a, b'\"; a prompt can also come from generation.prompt_file."
            )
        if parsed.key_or_group not in GROUPS:
            _require_known(parsed.key_or_group)
        keys.add(parsed.key_or_group)
    return keys


def _spell_group(override: str) -> str:
    """Hydra wants `+recipe=` and `scale=`; either spelling of either means the same to a user."""
    key, _, value = override.lstrip("+").partition("=")
    return {"recipe": f"+recipe={value}", "scale": f"scale={value}"}.get(key, override)


def _require_known(key: str) -> None:
    if not any(f"{known}.".startswith(f"{key}.") or key.startswith(f"{known}.") for known in KEYS):
        raise Refusal(f"Unknown key {key}. {suggest(key, (*KEYS, *GROUPS))}")


def _environment(typed: set[str]) -> Iterator[tuple[str, str, str]]:
    for variable, key in VARIABLES.items():
        if os.environ.get(variable) and key not in typed:
            yield variable, key, os.environ[variable].replace("${", "\\${")
    # Under the user's own torchrun the ranks already exist, and the default batch follows their number.
    if under_torchrun():
        yield "WORLD_SIZE", "distributed.nproc", os.environ["WORLD_SIZE"]


def _quote(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"


def _first_line(error: Exception) -> str:
    return str(error).splitlines()[0]
