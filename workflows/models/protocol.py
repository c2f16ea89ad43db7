"""What the stages and methods need of a model. A new family implements `Family` and joins `models.FAMILIES`.

Latents are [B, T, H, W, C], already scaled for the transformer. A text is one caption's packed embedding.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from workflows.config.schema import MiniSize
from workflows.geometry import Geometry

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Denoiser(Protocol):
    def __call__(self, noisy: Tensor, sigma: Tensor, texts: Sequence[Tensor]) -> Tensor:
        """The velocity, noise - clean, in float32. `sigma` is [B]."""

    def with_features(self, noisy: Tensor, sigma: Tensor, texts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The velocity, and the tokens half-way through the network as [B, T, H', W', width]."""


@dataclass(frozen=True)
class Loading:
    """How frozen components are loaded. `place(name, module)` puts one on the device, or offloads it."""

    device: torch.device
    dtype: torch.dtype
    vae_dtype: torch.dtype
    vae_tiling: bool
    place: Callable[[str, nn.Module], None]


@dataclass(frozen=True)
class Shapes:
    """What a transformer's config implies at one geometry."""

    latent: tuple[int, int, int, int]
    token_grid: tuple[int, int, int]
    width: int
    head_dim: int
    text_width: int


class Sampler(Protocol):
    """The family's stock pipeline around a loaded transformer."""

    scheduler: Any

    @property
    def transformer(self) -> nn.Module: ...

    def __call__(
        self, text: Tensor, negative: Tensor, steps: int, guidance: float, on_step: Callable[[int], None]
    ) -> Tensor:
        """Latents, drawn from torch's global generator. `on_step(i)` is called before step i."""


class Family(Protocol):
    components: tuple[str, ...]
    lora_targets: tuple[str, ...]

    def check_geometry(self, geometry: Geometry) -> None: ...

    def check_pipeline(self, index: dict[str, Any], transformer_config: dict[str, Any], source: str) -> None: ...

    def mini_config(self, size: MiniSize) -> dict[str, Any]: ...

    def build_mini(self, folder: Path, size: MiniSize, footage: Tensor) -> None:
        """Write a small, untrained pipeline. Its VAE is fitted to `footage`, [B, 3, T, H, W] in -1..1."""

    def shapes(self, transformer_config: dict[str, Any], geometry: Geometry) -> Shapes: ...

    def new_transformer(self, transformer_config: dict[str, Any]) -> nn.Module: ...

    def load_transformer(self, pipeline: Path, dtype: torch.dtype) -> nn.Module: ...

    def blocks(self, transformer: nn.Module) -> list[nn.Module]: ...

    def hidden_matrices(self, transformer: nn.Module) -> list[nn.Parameter]:
        """The weights that Muon trains."""

    def denoiser(self, transformer: nn.Module, attend: Attend, dtype: torch.dtype, geometry: Geometry) -> Denoiser: ...

    def latent_scale(self, pipeline: Path) -> float: ...

    def video_encoder(self, pipeline: Path, loading: Loading) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
        """[3, T, H, W] in -1..1 to unscaled [C, T, H, W]."""

    def video_decoder(self, pipeline: Path, loading: Loading) -> AbstractContextManager[Callable[[Tensor], Tensor]]:
        """Latents to [B, T, H, W, 3] in 0..1."""

    def text_encoder(self, pipeline: Path, loading: Loading) -> AbstractContextManager[Callable[[str], Tensor]]: ...

    def sampler(
        self, pipeline: Path, loading: Loading, geometry: Geometry, attend: Attend | None
    ) -> AbstractContextManager[Sampler]:
        """With `attend` None, the attention is the stock pipeline's own."""
