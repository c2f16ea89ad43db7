"""Strict loading of one component of a diffusers pipeline."""

import gc
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from workflows.core.errors import RunError
from workflows.core.experts import EXPERTS


def load_strictly(kind: Any, folder: Path, dtype: torch.dtype) -> Any:
    """diffusers and transformers fill a missing tensor with noise and only warn. Safetensors only: no pickle."""
    try:
        model, report = kind.from_pretrained(
            str(folder), dtype=dtype, use_safetensors=True, local_files_only=True, output_loading_info=True
        )
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise RunError(f"Cannot load {folder}: {error}") from error
    faults = ["missing_keys", "mismatched_keys"]
    # A text encoder saved with its vision tower has tensors to spare, and loses nothing by it.
    if folder.name in EXPERTS:
        faults.append("unexpected_keys")
    for fault in faults:
        if names := sorted(map(str, report.get(fault) or ())):
            raise RunError(f"{folder} does not fit its config: {fault.replace('_', ' ')} {', '.join(names[:5])}.")
    return model.eval().requires_grad_(False)


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
