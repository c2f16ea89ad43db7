"""Counts the bytes of live tensors, one operator at a time."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class MemoryTracker(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = 0.0
        self.phase: str | None = None
        # The most that was live after each kind of operator. Unlike their maximum, each is linear in the model's depth.
        self.peaks: dict[Hashable, float] = {}
        self._charged: dict[int, float] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, tuple | list) else [result]
        tensors = [output for output in outputs if isinstance(output, Tensor)]
        new = [tensor for tensor in tensors if id(tensor.untyped_storage()) not in self._charged]
        self.charge(new)
        if new and self.phase:
            kind = self.phase, func, new[0].shape
            self.peaks[kind] = max(self.peaks.get(kind, 0), self.live)
        return result

    def charge(self, tensors: Iterable[Tensor], share: float = 1.0) -> None:
        """From now until it is freed, count `share` of each tensor's storage."""
        for tensor in tensors:
            storage = tensor.untyped_storage()
            key = id(storage)
            if key not in self._charged:
                weakref.finalize(storage, self._release, key)
            self.live += storage.nbytes() * share - self._charged.get(key, 0)
            self._charged[key] = storage.nbytes() * share

    def _release(self, key: int) -> None:
        self.live -= self._charged.pop(key)
