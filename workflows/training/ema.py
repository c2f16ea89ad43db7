"""The student's exponential moving average (EMA). It lives on the host, to save a model's worth of device memory."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor

from workflows.runtime.sharding import local


class EMA:
    """Beside a GPU it is updated by a thread, on a stream of its own, while the critic trains."""

    def __init__(self, weights: Mapping[str, Tensor], decay: float) -> None:
        """With a decay of 0, no average is kept."""
        self.weights = weights if decay > 0 else {}
        self.decay = decay
        self._values = {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}
        device = next((weight.device for weight in self.weights.values() if weight.is_cuda), None)
        self._stream = torch.cuda.Stream(device) if device else None
        self.worker = ThreadPoolExecutor(1) if device else None
        self._pending: Future[None] | None = None

    def wait(self) -> dict[str, Tensor]:
        """The average, once any pending update is done. Call this before the weights change."""
        if self._pending:
            self._pending.result()
        return self._values

    @torch.no_grad()
    def restart(self) -> None:
        """From the weights as they are now."""
        for average, weight in zip(self.wait().values(), self.weights.values(), strict=True):
            local(average).copy_(local(weight.detach()))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Inside, the model has the average for its weights. They trade places in turn, which takes no room."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for average, weight in zip(self.wait().values(), self.weights.values(), strict=True):
            shard = local(weight.detach())
            trained = shard.to("cpu", copy=True)
            shard.copy_(local(average))
            local(average).copy_(trained)

    def update(self) -> None:
        # Sharded weights are swapped for their gathered selves during a model call, but their shards stay in place.
        shards = [local(weight.detach()) for weight in self.weights.values()]
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        if self.worker:
            self._pending = self.worker.submit(self._blend, shards)
        else:
            self._blend(shards)

    @torch.no_grad()
    def _blend(self, shards: list[Tensor]) -> None:
        with torch.cuda.stream(self._stream) if self._stream else nullcontext():
            for average, shard in zip(self._values.values(), shards, strict=True):
                local(average).lerp_(shard.cpu(), 1 - self.decay)
