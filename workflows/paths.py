"""Questions about a path that may not exist yet."""

import os
from pathlib import Path


def nearest_existing(path: Path) -> Path:
    """`path`, or its nearest ancestor. A broken link counts, as nothing can be made in its place."""
    return next(place for place in (path, *path.parents) if os.path.lexists(place))


def is_writable_folder(path: Path) -> bool:
    return path.is_dir() and os.access(path, os.W_OK | os.X_OK)
