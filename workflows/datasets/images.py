"""The images that videos start from. They are turned upright and cropped as a clip's frames are."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from oracle.files import atomic_path
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets.archives import clip_hash
from workflows.datasets.clips import UnusableClip, load_clip, open_footage


@contextmanager
def _reading(file: str) -> Iterator[Path]:
    if not Path(file).exists():
        raise Refusal(f"The image {file} is missing.")
    try:
        yield Path(file)
    except (UnusableClip, OSError) as error:
        raise Refusal(f"The image {file} is unreadable: {error}.") from None


def load(file: str, geometry: Geometry, start: int = 0) -> np.ndarray:
    """uint8 [H, W, 3]. Of a video, the frame at the tick `start`."""
    with _reading(file) as path:
        return load_clip(path, replace(geometry, num_frames=1), start)[0]


def aspect(file: str) -> float:
    """It decodes the whole picture, and so refuses one that is cut short."""
    with _reading(file) as path, open_footage(path, 1) as footage:
        return footage.width / footage.height


def digest(file: str) -> str:
    if not file:
        return ""
    with _reading(file) as path:
        return clip_hash(path)


def nearest(file: str, geometries: Sequence[Geometry]) -> list[Geometry]:
    """Those that crop the least of the image. They differ only in size or length."""
    own = aspect(file) if len(geometries) > 1 else 1.0
    gaps = {each: abs(math.log(each.width / each.height / own)) for each in geometries}
    return [each for each, gap in gaps.items() if math.isclose(gap, min(gaps.values()), abs_tol=1e-9)]


def as_input(image: np.ndarray) -> Tensor:
    """[3, H, W] in -1..1."""
    return torch.from_numpy(image).permute(2, 0, 1).contiguous().float().div_(127.5).sub_(1)


def write(path: Path, image: np.ndarray) -> None:
    with atomic_path(path) as partial:
        Image.fromarray(image).save(partial, "PNG")
