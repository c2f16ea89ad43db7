"""From a command line to a `Config`. Only frozen dataclasses leave this module."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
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
from workflows.core.config import published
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
DEFAULT_RECIPE = "kandinsky5"
NO_RECIPE = f"No recipe was given. Add +recipe={DEFAULT_RECIPE}, or another of docs/models.md."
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
    "method.regression_target": "end",
    "method.sampler": "renoise",
    "model.transformer": None,
    "model.loras": [],
    "model.transformer_2": None,
    "model.base_dtype": None,
    "method.teacher_guidance_2": None,
    "evaluation.teacher_guidance_2": None,
    "evaluation.teacher_shift": None,
    "export.single_file": False,
    "repeat": None,
    "stage2.init_from": None,
}


def _round_up(least: int, unit: int) -> int:
    return math.ceil(least / max(unit, 1)) * unit


OmegaConf.register_new_resolver("round_up", _round_up, replace=True)
OmegaConf.register_new_resolver("percent", lambda share, whole: share * whole // 100, replace=True)


@dataclass(frozen=True)
class Composed:
    config: Config
    typed: set[str]
    """The keys set on the command line, or in a call of the Python API."""
    given: set[str]
    """Those, and the keys set by an environment variable."""
    own: dict[str, Any]
    """What the user's own recipe and scale files set."""
    follows: dict[str, str]
    """Keys that only repeat another, as `generation.seed` does `seed`."""
    cases: dict[str, list[str]]
    """The keys that each case of the `when:` section sets, whether or not it holds."""

    @property
    def chosen(self) -> set[str]:
        """Every key that the user set, in any way."""
        return self.given | self.own.keys()


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def is_under(key: str, sections: Iterable[str]) -> bool:
    """Whether `key` is one of `sections`, or lies in one."""
    return any(key == section or key.startswith(f"{section}.") for section in sections)


def settings_of(config: Config, *sections: str) -> dict[str, Any]:
    """The flat keys of `config` that lie under `sections`, or all of them if none is named."""
    settings = flatten(asdict(config))
    if not sections:
        return settings
    return {key: value for key, value in settings.items() if is_under(key, sections)}


def with_settings(config: Config, settings: Mapping[str, Any]) -> Config:
    """Another config. The values are final: a `${x}` in a caption stays text."""
    tree = asdict(config)
    for key, value in settings.items():
        *sections, name = key.split(".")
        node = tree
        for section in sections:
            node = node[section]
        node[name] = value
    return from_dict(tree)


def from_dict(tree: Mapping[str, Any], kind: Any = Config) -> Any:
    values = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            value = from_dict(value, kind.__dataclass_fields__[name].type)
        values[name] = value
    return kind(**values)


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """A line for each key that both have, with different values."""
    before = {**ADDED_KEYS, **before}
    changed = [key for key in now if key in before and before[key] != now[key]]
    return [f"{key}: {before[key]!r} -> {now[key]!r}" for key in changed]


KEYS = tuple(settings_of(Config()))


def compose(
    overrides: Sequence[str],
    config_dir: Path | None = None,
    values: Mapping[str, Any] | None = None,
    reads_variables: bool = True,
) -> Composed:
    """A typed key beats an environment variable, which beats the recipe. Of two alike, the later counts.

    `overrides` are in Hydra's syntax. `values` are typed keys that need no parsing, by their flat names.
    """
    values = values or {}
    for key in values:
        _require_known(key)
    typed = set(values)
    for override in overrides:
        typed.update(_keys_of(override))
    try:
        tree, own = _load_recipe(overrides, config_dir)
        cases = _take_cases(tree)
        merged = OmegaConf.merge(_writable(OmegaConf.structured(Config)), tree)
        for key, value in values.items():
            OmegaConf.update(merged, key, literal(value), merge=False)
        given = typed | _apply_variables(merged, typed) if reads_variables else typed
        _apply_cases(merged, cases, given | own.keys())
        _apply_published_video(merged, given | own.keys())
        config = cast(Config, OmegaConf.to_object(merged))
    except MissingConfigException as error:
        choices = f" Choose from: {', '.join(error.options)}." if error.options else ""
        raise Refusal(f"There is no {error.missing_cfg_file}.{choices}") from None
    except OmegaConfBaseException as error:
        raise Refusal(f"Bad value for {error.full_key or 'a key'}: {first_line(error)}") from None
    except (HydraException, yaml.YAMLError, ValueError, TypeError) as error:
        raise Refusal(f"The recipe does not compose: {error}") from None
    return Composed(config, typed, given, own, _followers(merged), {name: list(keys) for name, keys in cases.items()})


def _load_recipe(overrides: Sequence[str], config_dir: Path | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Hydra's tree, with nothing interpolated yet; and the keys in it that come from the user's own files."""
    arguments = _hydra_arguments(overrides, config_dir)
    with _our_hydra():
        tree = _plain(hydra.compose("config", arguments))
        own = _own_settings(config_dir, arguments) if config_dir else {}
    return tree, own


@contextmanager
def _our_hydra() -> Iterator[None]:
    """A process has one Hydra, and a caller of the Python API may be a Hydra application."""
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("recipes", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = theirs


def _hydra_arguments(overrides: Sequence[str], config_dir: Path | None) -> list[str]:
    # Hydra wants `+recipe=` and `scale=`. With or without the plus, a user means the same.
    groups = {"recipe": DEFAULT_RECIPE}
    others = []
    for override in overrides:
        key, _, value = override.lstrip("+").partition("=")
        if key in GROUPS:
            groups[key] = value
        else:
            others.append(override)
    arguments = [f"+recipe={groups['recipe']}"]
    if "scale" in groups:
        arguments.append(f"scale={groups['scale']}")
    arguments += others

    folders = plugins.recipe_folders()
    if config_dir is not None:
        if not config_dir.is_dir():
            raise Refusal(f"--config-dir {config_dir} is not a folder.")
        folders = [config_dir, *folders]
    if folders:
        paths = [str(folder.resolve()).replace("'", "\\'") for folder in folders]
        addresses = ",".join(f"'file://{path}'" for path in paths)
        arguments.append(f"hydra.searchpath=[{addresses}]")
    return arguments


def _own_settings(config_dir: Path, arguments: list[str]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    loader = GlobalHydra.instance().config_loader()
    for used in loader.compute_defaults_list("config", arguments, RunMode.RUN).defaults:
        file = config_dir / f"{used.config_path}.yaml"
        if file.is_file():
            settings |= flatten(_plain(OmegaConf.load(file)))
    return {key: value for key, value in settings.items() if key in KEYS}


def _take_cases(tree: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Remove the `when:` section from `tree`, and return it flat. Refuses an unknown key in either."""
    cases = {}
    for name, settings in dict(tree.pop("when", None) or {}).items():
        require_choice("A case under when", name, tuple(CASES))
        cases[name] = flatten(dict(settings or {}))
    for settings in (flatten(tree), *cases.values()):
        for key in settings:
            _require_known(key)
    return cases


def _apply_cases(merged: Any, cases: Mapping[str, Mapping[str, Any]], chosen: set[str]) -> None:
    for name, case in CASES.items():
        if name in cases and case.holds_for(OmegaConf.select(merged, case.key)):
            for key in cases[name].keys() - chosen:
                OmegaConf.update(merged, key, cases[name][key])


def _apply_published_video(merged: Any, chosen: set[str]) -> None:
    if video := published.video_of(merged.model.init_from, merged.scale):
        for key, value in flatten({"video": asdict(video)}).items():
            if not is_under(key, chosen):
                OmegaConf.update(merged, key, value)


def _apply_variables(merged: Any, typed: set[str]) -> set[str]:
    """Returns the keys that they set."""
    setters: dict[str, str] = {}
    for name, key in VARIABLES.items():
        if not os.environ.get(name) or key in typed:
            continue
        first = setters.setdefault(key, name)
        if os.environ[first] != os.environ[name]:
            raise Refusal(f"{first} and {name} both set {key}, and they differ. Unset one.")
    # Under the user's own torchrun the ranks already exist, and the default batch follows their number.
    if under_torchrun():
        setters["distributed.nproc"] = "WORLD_SIZE"
    for key, name in setters.items():
        try:
            OmegaConf.update(merged, key, literal(os.environ[name]))
        except OmegaConfBaseException as error:
            raise Refusal(f"{name}={os.environ[name]} cannot set {key}: {first_line(error)}") from None
    return set(setters)


def literal(value: Any) -> Any:
    """Escaped, so that OmegaConf does not interpolate a `${x}` in it."""
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    if isinstance(value, str | os.PathLike):
        # Backslashes before the dollar are doubled, and one more escapes it.
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", os.fspath(value))
    return value


def _followers(merged: Any) -> dict[str, str]:
    follows = {}
    for key, value in flatten(_plain(merged)).items():
        match = re.fullmatch(r"\$\{([\w.]+)\}", str(value))
        if match and match[1] in KEYS:
            follows[key] = match[1]
    return follows


def _plain(node: Any) -> dict[str, Any]:
    return cast(dict[str, Any], OmegaConf.to_container(node))


def _writable(node: DictConfig) -> DictConfig:
    """OmegaConf merges nothing into a frozen dataclass."""
    OmegaConf.set_readonly(node, False)
    for _, child in node.items_ex(resolve=False):
        if isinstance(child, DictConfig):
            _writable(child)
    return node


def _keys_of(override: str) -> list[str]:
    try:
        parsed = OverridesParser.create().parse_overrides([override])[0]
    except HydraException:
        parsed = None
    if parsed is None or parsed.is_sweep_override():
        sweep = " To run each value in turn, give e2e the flag -m." if parsed else ""
        raise Refusal(
            f"Cannot read the override {override!r}.{sweep} Write key=value. Text with commas, '#' or non-Latin "
            "letters needs inner quotes, as in \"key='a, b'\"; a prompt can also come from generation.prompt_file."
        )
    if parsed.key_or_group not in GROUPS:
        _require_known(parsed.key_or_group)
    return list(flatten({parsed.key_or_group: parsed.value()}))


def _require_known(key: str) -> None:
    """A section counts as known, and so does an item of a list."""
    is_section = any(is_under(known, [key]) for known in KEYS)
    if not is_section and not is_under(key, KEYS):
        raise Refusal(f"Unknown key {key}. {suggest(key, (*KEYS, *GROUPS))}")
