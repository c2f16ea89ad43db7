"""Per-layer precision features and the activation trace. Both choose layers by name."""

from collections.abc import Collection

from workflows.core.errors import suggest


def suggest_layer(wanted: str, layers: Collection[str]) -> str:
    """A sentence that leads from a name that matches no layer to the nearest one, or lists the parts of all names."""
    # `wanted` may be a piece of a name, so it is compared with every piece that has as many parts.
    length = wanted.count(".") + 1
    pieces = []
    parts = []
    for layer in layers:
        split = layer.split(".")
        pieces += [".".join(split[start : start + length]) for start in range(len(split))]
        parts += [part for part in split if not part.isdecimal()]
    hint = suggest(wanted, (piece for piece in pieces if not piece.isdecimal()))
    if hint.startswith("Did you mean"):
        return hint
    return f"Layer names are made of: {', '.join(dict.fromkeys(parts))}."
