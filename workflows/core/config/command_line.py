"""From a `Config` back to a command line that gives it."""

from importlib.resources import files
from typing import Any

from workflows.core.config.cases import CASES, SCALES
from workflows.core.config.compose import DEFAULT_RECIPE, compose, settings_of
from workflows.core.config.printing import command
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.saved_settings import NEVER_RESTORED

# The defaults of other keys go by these.
LEADERS = ("distributed.nproc", "model.init_from", *(case.key for case in CASES.values()))


def of(config: Config) -> str:
    """With only the keys that differ from the recipe's. A user's own recipe becomes keys too."""
    groups = _groups(config)
    wanted = {key: value for key, value in settings_of(config).items() if key not in (*NEVER_RESTORED, "scale")}
    keys: dict[str, Any] = {}
    while True:
        composed = compose(groups, values=keys, reads_variables=False)
        found = settings_of(composed.config)
        differing = [key for key in wanted if found[key] != wanted[key] and key not in keys]
        if not differing:
            break
        # Other keys follow these, and may need no mention once they are set.
        leaders = {*LEADERS, *composed.follows.values()}
        keys |= {key: wanted[key] for key in [key for key in differing if key in leaders] or differing}
    return command("e2e", keys, *groups)


def defaults_for(config: Config) -> dict[str, Any]:
    """The recipe's keys for that kind of student: at its scale, and with its sampler, steps, rank and GPUs."""
    kind = {key: value for key, value in settings_of(config, *LEADERS).items() if key != "scale"}
    return settings_of(compose(_groups(config), values=kind, reads_variables=False).config)


def _groups(config: Config) -> list[str]:
    return [f"+recipe={_recipe(config)}", f"scale={config.scale if config.scale in SCALES else 'full'}"]


def _recipe(config: Config) -> str:
    """A family's recipe has its name, or for a plug-in perhaps the run's."""
    if files("recipes").joinpath(f"recipe/{config.model.family}.yaml").is_file():
        return config.model.family
    for name in (config.model.family, config.name):
        try:
            compose([f"+recipe={name}", "scale=full"], reads_variables=False)
        except Refusal:
            continue
        return name
    return DEFAULT_RECIPE
