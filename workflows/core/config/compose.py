"""From a command line to a `Config`. Only frozen dataclasses leave this module."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import reduce
from itertools import chain
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from workflows.core import plugins
from workflows.core.config.cases import CASES
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal, first_line, require_choice, suggest
from workflows.core.torchrun import under_torchrun

VARIABLES = {
    "DISTILLGATE_DATA_DIR": "data.raw_dir",
    "DISTILLGATE_PREPROCESSED_DIR": "data.preprocessed_dir",
    "DISTILLGATE_WRITE_REFERENCE": "oracle.write_reference",
    "DISTILLGATE_NUM_GPUS": "distributed.nproc",
    "KANDINSKY5_OVERFIT_DATA_DIR": "data.raw_dir",
    "KANDINSKY5_OVERFIT_OUTPUT_DIR": "data.preprocessed_dir",
    "KANDINSKY5_E2E_WRITE_REFERENCE": "oracle.write_reference",
    "KANDINSKY5_E2E_NUM_GPUS": "distributed.nproc",
    "DISTILLGATE_ATTENTION_BACKEND": "attention.backend",
}
GROUPS = ("recipe", "scale")
DEFAULT_RECIPE = "+recipe=kandinsky5"
NO_RECIPE = f"No recipe was given. Add {DEFAULT_RECIPE}, or another of docs/models.md."
# For each key that the first release lacked, the value that does what that release did. A record without it had that.
ADDED_KEYS: dict[str, Any] = {
    "data.encoding": None,
    "data.sample": "photos",
    "model.mini.attention": "nearby",
    "generation.prompt_count": 1,
    "generation.image": None,
    "evaluation.prompts": "captions",
    "evaluation.prompt_model": None,
    "data.prompts": None,
    "data.buckets": [],
    "data.windows": 1,
    "export.lora_rank": 0,
    "attention.stage1": None,
    "distributed.sequence_parallel": 1,
    "model.lora_layers": "blocks",
    "method.regression_lr": 0.0,
    "method.regression_huber": 0.0,
}

OmegaConf.register_new_resolver("round_up", lambda least, unit: -(-least // max(unit, 1)) * unit, replace=True)


@dataclass(frozen=True)
class Composed:
    config: Config
    given: set[str]
    """The keys set on the command line or by a variable."""
    own: dict[str, Any]
    """What the user's own recipe and scale files set."""
    follows: dict[str, str]
    """Keys that only repeat another, as `generation.seed` does `seed`."""
    cases: dict[str, list[str]]
    """The keys that each case of the `when:` section sets, whether or not it holds."""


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


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Another config. The values are final: a `${x}` in a caption stays text."""
    tree = asdict(config)
    for key, value in settings.items():
        *sections, name = key.split(".")
        reduce(dict.__getitem__, sections, tree)[name] = value
    return from_dict(tree)


def from_dict(tree: Mapping[str, Any], kind: Any = Config) -> Any:
    fields = kind.__dataclass_fields__
    return kind(**{k: from_dict(v, fields[k].type) if isinstance(v, Mapping) else v for k, v in tree.items()})


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    before = {**ADDED_KEYS, **before}
    return [f"{key}: {before[key]!r} -> {value!r}" for key, value in now.items() if before.get(key, value) != value]


KEYS = tuple(settings_of(Config()))


def compose(overrides: Sequence[str], config_dir: Path | None = None) -> Composed:
    """A command-line key beats an environment variable, which beats the recipe. Of two alike, the later counts."""
    given = {key for override in overrides for key in _keys_of(override)}
    groups = {key: value for key, _, value in (each.lstrip("+").partition("=") for each in overrides) if key in GROUPS}
    # Hydra wants `+recipe=` and `scale=`; either spelling of either means the same to a user.
    arguments = [f"+recipe={groups['recipe']}" if "recipe" in groups else DEFAULT_RECIPE]
    arguments += [f"scale={groups['scale']}"] if "scale" in groups else []
    arguments += [each for each in overrides if each.lstrip("+").partition("=")[0] not in GROUPS]
    if config_dir is not None and not config_dir.is_dir():
        raise Refusal(f"--config-dir {config_dir} is not a folder.")
    if folders := [*filter(None, [config_dir]), *plugins.recipe_folders()]:
        quoted = (str(folder.resolve()).replace("'", "\\'") for folder in folders)
        arguments.append("hydra.searchpath=[{}]".format(",".join(f"'file://{each}'" for each in quoted)))
    try:
        with hydra.initialize_config_module("recipes", version_base="1.3"):
            tree = _plain(hydra.compose("config", arguments))
            own = dict(_own_settings(config_dir, arguments)) if config_dir else {}
        cases = {name: flatten(dict(values or {})) for name, values in dict(tree.pop("when", None) or {}).items()}
        for name in cases:
            require_choice("A case under when", name, tuple(CASES))
        for key in chain(flatten(tree), *cases.values()):
            _require_known(key)
        merged = OmegaConf.merge(_writable(OmegaConf.structured(Config)), tree)
        for variable, key in list(_variables(given)):
            try:
                OmegaConf.update(merged, key, os.environ[variable].replace("${", "\\${"))
            except OmegaConfBaseException as error:
                raise Refusal(f"{variable}={os.environ[variable]} cannot set {key}: {first_line(error)}") from None
            given.add(key)
        for name, case in CASES.items():
            if case.holds_for(OmegaConf.select(merged, case.key)):
                for key in cases.get(name, {}).keys() - given - own.keys():
                    OmegaConf.update(merged, key, cases[name][key])
        repeats = {key: re.fullmatch(r"\$\{([\w.]+)\}", str(value)) for key, value in flatten(_plain(merged)).items()}
        follows = {key: match[1] for key, match in repeats.items() if match and match[1] in KEYS}
        return Composed(
            cast(Config, OmegaConf.to_object(merged)), given, own, follows, {k: [*v] for k, v in cases.items()}
        )
    except MissingConfigException as error:
        choices = f" Choose from: {', '.join(error.options)}." if error.options else ""
        raise Refusal(f"There is no {error.missing_cfg_file}.{choices}") from None
    except OmegaConfBaseException as error:
        raise Refusal(f"Bad value for {error.full_key or 'a key'}: {first_line(error)}") from None
    except (HydraException, yaml.YAMLError, ValueError, TypeError) as error:
        raise Refusal(f"The recipe does not compose: {error}") from None


def _plain(node: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node))


def _writable(node: DictConfig) -> DictConfig:
    """OmegaConf merges nothing into a frozen dataclass."""
    OmegaConf.set_readonly(node, False)
    for _, child in node.items_ex(resolve=False):
        if isinstance(child, DictConfig):
            _writable(child)
    return node


def _own_settings(config_dir: Path, arguments: list[str]) -> Iterator[tuple[str, Any]]:
    loader = GlobalHydra.instance().config_loader()
    for used in loader.compute_defaults_list("config", arguments, RunMode.RUN).defaults:
        if (file := config_dir / f"{used.config_path}.yaml").is_file():
            yield from ((key, value) for key, value in flatten(_plain(OmegaConf.load(file))).items() if key in KEYS)


def _keys_of(override: str) -> list[str]:
    try:
        parsed = OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        parsed = None
    if parsed is None or parsed.is_sweep_override():
        raise Refusal(
            f"Cannot read the override {override!r}. Write key=value. Text with commas, '#' or non-Latin "
            "letters needs inner quotes, as in \"key='a, b'\"; a prompt can also come from generation.prompt_file."
        )
    if parsed.key_or_group not in GROUPS:
        _require_known(parsed.key_or_group)
    return list(flatten({parsed.key_or_group: parsed.value()}))


def _require_known(key: str) -> None:
    if not any(f"{known}.".startswith(f"{key}.") or key.startswith(f"{known}.") for known in KEYS):
        raise Refusal(f"Unknown key {key}. {suggest(key, (*KEYS, *GROUPS))}")


def _variables(typed: set[str]) -> Iterator[tuple[str, str]]:
    setters: dict[str, str] = {}
    for name, key in VARIABLES.items():
        if os.environ.get(name) and key not in typed:
            if os.environ[first := setters.setdefault(key, name)] != os.environ[name]:
                raise Refusal(f"{first} and {name} both set {key}, and they differ. Unset one.")
            yield name, key
    # Under the user's own torchrun the ranks already exist, and the default batch follows their number.
    if under_torchrun():
        yield "WORLD_SIZE", "distributed.nproc"
