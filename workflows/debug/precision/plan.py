"""From `debug.config` and `debug.recipe` to the rules of each linear layer."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

from torch import nn

import recipes
from workflows.core.errors import Refusal, require_choice, suggest
from workflows.debug.precision import layer_selection, yaml_reader
from workflows.debug.precision.casts import RECIPES
from workflows.debug.precision.features import FEATURES, Feature
from workflows.debug.precision.probe import Probe
from workflows.debug.precision.rules import Rules
from workflows.debug.precision.yaml_reader import Node
from workflows.models import experts
from workflows.runtime.world import World

log = logging.getLogger(__name__)

EXAMPLES = Path(recipes.__file__).parent / "debug"
NAMESPACE = "transformer_engine"
LORA_PART = re.compile(r"\.(base_layer|lora_[AB]\.[^.]+)$")


@dataclass(frozen=True)
class Section:
    """One top-level entry of the file."""

    name: str
    node: Node
    selector: layer_selection.Selector
    rules: Rules


@dataclass(frozen=True)
class Plan:
    recipe: str | None
    sections: tuple[Section, ...] = ()

    def numerics(self) -> list[str]:
        """What its sections do to the numbers, as text that a resumed run must match. Logging is left out."""
        lines = []
        for section in self.sections:
            rules = section.rules
            if rules.modified or rules.high_precision:
                casts = sorted(rules.modified.items())
                lines.append(f"{section.name}: casts {casts}, unquantised {sorted(rules.high_precision)}")
        return lines

    def attach(self, module: nn.Module, log_path: Path, world: World) -> Probe:
        """Call it before sharding the model, and after making any copy of it."""
        rules: dict[str, Rules] = {}
        for component, transformer in experts.each(module).items():
            prefix = "" if transformer is module else f"{component}."
            rules |= {prefix + name: own for name, own in self.rules_by_layer(transformer).items()}
        return Probe(module, rules, Path(log_path), world)

    def rules_by_layer(self, module: nn.Module) -> dict[str, Rules]:
        """Refuses what does not fit this model, which may be on the meta device."""
        layers = [name for name, layer in module.named_modules() if isinstance(layer, nn.Linear)]
        # LoRA splits a layer into three, which all follow the section of the layer that they came from.
        original_names = {name: LORA_PART.sub("", name) for name in layers}
        owners: dict[str, Section] = {}
        for section in self.sections:
            for name in section.selector.select(dict.fromkeys(original_names.values())):
                if name in owners:
                    raise section.node.error(
                        f"{name} is also selected by section {owners[name].name}, and a layer can be in only one."
                        " Narrow a selector, or put both sections' features in one."
                    )
                owners[name] = section
        rules = {}
        for name, original in original_names.items():
            rules[name] = owners[original].rules if original in owners else Rules(self.recipe)
        return rules


def load(config_path: Path | str | None, recipe: str | None) -> Plan | None:
    """`config_path` is a YAML file, or the name of a shipped example. None if neither key is set."""
    if recipe is not None:
        require_choice("debug.recipe", recipe, RECIPES)
    if config_path is None:
        return None if recipe is None else Plan(recipe)
    root = yaml_reader.read(locate(config_path))
    sections = []
    for name, node in root.mapping(of_mappings=True).items():
        section = _parse_section(name, node, recipe)
        if section is not None:
            sections.append(section)
    if not any(section.rules.logs or section.rules.modified or section.rules.high_precision for section in sections):
        log.warning("%s turns nothing on.", root.where)
    return Plan(recipe, tuple(sections))


def locate(config_path: Path | str) -> Path:
    """The file that `debug.config` means. The user's own file wins over an example of the same name."""
    path = Path(os.path.expanduser(config_path))
    if os.path.isfile(path):
        return path
    examples = {example.stem: example for example in sorted(EXAMPLES.glob("*.yaml"))}
    name = str(path).removesuffix(".yaml")
    if name not in examples:
        hint = suggest(path.stem, examples)
        raise Refusal(f"debug.config={config_path} is not a file, nor the name of a shipped example. {hint}")
    return examples[name]


def _parse_section(name: str, node: Node, recipe: str | None) -> Section | None:
    """None if the section is disabled."""
    # A feature may also be written outside the namespace, as nvdlfw-inspect's own LogTensorStats is.
    fields = node.mapping(("enabled", "layers", NAMESPACE, *FEATURES))
    if not node.required(fields, "enabled", "True").flag():
        return None
    selector = layer_selection.parse(node.required(fields, "layers", "{layer_types: [all]}"))
    namespaced = {}
    if NAMESPACE in fields:
        namespaced = fields[NAMESPACE].mapping(FEATURES, "feature", of_mappings=True)
    if not namespaced and not any(key in FEATURES for key in fields):
        raise node.error(f"it has no feature. Add one under `{NAMESPACE}`, with `enabled: True` below its name.")
    rules = Rules(recipe)
    for feature_name, feature in FEATURES.items():
        for given in (fields, namespaced):
            if feature_name in given:
                _apply_feature(feature, given[feature_name], rules)
    return Section(name, node, selector, rules)


def _apply_feature(feature: Feature, node: Node, rules: Rules) -> None:
    warnings = []
    for entry in feature.entries(node):
        warning = feature.apply(rules, entry)
        if warning and warning not in warnings:
            warnings.append(warning)
    for warning in warnings:
        log.warning("%s %s.", node.where, warning)
