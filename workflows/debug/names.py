"""Leading from a selector that matches nothing to the names that the model has."""

from collections.abc import Collection

from workflows.core.errors import suggest


def nearest_layer(wanted: str, layers: Collection[str]) -> str:
    """Compares with runs of as many name parts as `wanted` has. If none is near, lists the single parts."""
    length = wanted.count(".") + 1
    split = [name.split(".") for name in layers]
    runs = dict.fromkeys(".".join(parts[i : i + length]) for parts in split for i in range(len(parts)))
    hint = suggest(wanted, (run for run in runs if not run.isdecimal()))
    if hint.startswith("Did you mean"):
        return hint
    words = dict.fromkeys(part for parts in split for part in parts if not part.isdecimal())
    return f"Layer names are made of: {', '.join(words)}."
