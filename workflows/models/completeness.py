"""Whether each component of a pipeline has the tensors that its config calls for. No weight is read."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from workflows.core.errors import Refusal, first_line
from workflows.models import source
from workflows.models.protocol import Outline, with_weights

MOST_NAMES = 3


def require(pipeline: Path, outline: Outline, name: str, replaced: Collection[str] = ()) -> None:
    """`name` is what the user called the pipeline. Each library maps the names, as it will when it loads them."""
    index = json.loads((pipeline / "model_index.json").read_bytes())
    for component in with_weights(outline):
        if component in replaced:
            continue
        library, class_name = index.get(component) or (None, None)
        if library not in REPORTERS:  # It is absent, or a plug-in's own.
            continue
        folder = pipeline / component
        if "quantization_config" in json.loads((folder / "config.json").read_bytes()):
            continue  # Its tensors are the quantiser's.
        try:
            module = import_module(library)
            with _silenced(module):
                report = REPORTERS[library](getattr(module, str(class_name)), folder)
        except (AttributeError, OSError, ValueError, RuntimeError) as error:
            raise Refusal(f"{name} is not whole: {component} does not load: {first_line(error)}") from None
        # A text encoder that was saved with its vision tower has tensors to spare, and loses nothing by it.
        fault = _fault(report, may_have_more=outline.components[component] != "transformer")
        if fault:
            raise Refusal(f"{name} is not whole: {component} {fault}. Give a complete diffusers pipeline.")


def _fault(report: Mapping[str, Any], may_have_more: bool) -> str | None:
    missing = sorted(report["missing_keys"])
    unknown = sorted(report["unexpected_keys"])
    misshapen = sorted(each if isinstance(each, str) else each[0] for each in report["mismatched_keys"])
    if missing and unknown:
        return f"has tensors of other names: it lacks {some(missing)}, and holds {some(unknown)}"
    if missing:
        return f"lacks {some(missing)}"
    if misshapen:
        return f"holds {some(misshapen)} in another shape than its config says"
    if unknown and not may_have_more:
        return f"holds {some(unknown)}, which its config has no place for"
    return None


def some(names: list[str]) -> str:
    shown = ", ".join(names[:MOST_NAMES])
    return f"{shown} and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else shown


def _ask_diffusers(kind: Any, folder: Path) -> Mapping[str, Any]:
    options = {"use_safetensors": True, "local_files_only": True, "output_loading_info": True}
    _, report = kind.from_pretrained(str(folder), device_map={"": "meta"}, **options)
    return report


def _ask_transformers(kind: Any, folder: Path) -> Mapping[str, Any]:
    """It cannot load onto the meta device. So it is given tensors of the right shapes that all share one number."""
    from transformers.initialization import no_init_weights

    tensors = {}
    for path in source.weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                tensors[name] = torch.zeros(()).expand(file.get_slice(name).get_shape())
    config = kind.config_class.from_pretrained(str(folder))
    options = {"dtype": torch.float32, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with no_init_weights():
        _, report = kind.from_pretrained(None, config=config, state_dict=tensors, **options)
    return report


@contextmanager
def _silenced(library: Any) -> Iterator[None]:
    """It would print a report of its own."""
    logging = library.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


REPORTERS = {"diffusers": _ask_diffusers, "transformers": _ask_transformers}
