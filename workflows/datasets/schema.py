"""FastVideo's text-to-video Parquet schema, and tensors to and from its columns."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Array = NDArray[np.float32]

LATENT = "vae_latent"


def tensor_fields(prefix: str) -> dict[str, pa.DataType]:
    return {f"{prefix}_bytes": pa.binary(), f"{prefix}_shape": pa.list_(pa.int64()), f"{prefix}_dtype": pa.string()}


def schema_with(tensors: Iterable[str]) -> pa.Schema:
    """With `LATENT` and `text_embedding`, it is FastVideo's. Other conditions get columns of the same form."""
    stored = {name: kind for prefix in tensors for name, kind in tensor_fields(prefix).items()}
    words = dict.fromkeys(("file_name", "caption", "media_type"), pa.string())
    counts = dict.fromkeys(("width", "height", "num_frames"), pa.int64())
    return pa.schema(
        {"id": pa.string()} | stored | words | counts | dict.fromkeys(("duration_sec", "fps"), pa.float64())
    )


def to_cells(prefix: str, array: Array) -> dict[str, Any]:
    values = (array.astype("<f4", copy=False).tobytes(), list(array.shape), "float32")
    return dict(zip(tensor_fields(prefix), values, strict=True))


def from_cells(table: pa.Table, row: int, prefix: str) -> Array:
    """A float32 copy. As in FastVideo's loader, four bytes a value mean float32, whatever the dtype column says."""
    data, shape, dtype = (table.column(name)[row] for name in tensor_fields(prefix))
    if not data.is_valid or not shape.is_valid:
        raise ValueError(f"{prefix} is empty")
    buffer, sizes = data.as_buffer(), shape.as_py()
    count = math.prod(sizes)
    if buffer.size == 4 * count:
        return np.frombuffer(buffer, "<f4").reshape(sizes).copy()
    name = str(dtype.as_py()).removeprefix("torch.")
    if buffer.size == 2 * count and name == "float16":
        return np.frombuffer(buffer, "<f2").reshape(sizes).astype(np.float32)
    if buffer.size == 2 * count and name == "bfloat16":
        return (np.frombuffer(buffer, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(sizes)
    raise ValueError(f"{prefix} has {buffer.size} bytes, which is not {sizes} of {name}")
