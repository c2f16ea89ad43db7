"""What the stages and methods need of a model. Latents are [B, T, H, W, C], whatever the transformer's own order.

A family subclasses `Outline` and `Family`, and so gets the members that have a default. All that it needs of
distillgate can be imported from here.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager as Opened
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor, dtype, nn

from workflows.core.config.schema import Guidance as Guidance
from workflows.core.config.schema import MiniSize as MiniSize
from workflows.core.errors import Refusal as Refusal
from workflows.core.experts import TRANSFORMER as TRANSFORMER
from workflows.core.geometry import Geometry as Geometry
from workflows.models.comfyui import ComfyModel
from workflows.runtime.attention.external import Attend as Attend
from workflows.runtime.offloading import Loading as Loading
from workflows.runtime.sequence import Split as Split

# What one sample is conditioned on, by Parquet column. Only its family knows what the tensors mean.
Condition = Mapping[str, Tensor]
# `model_index`, and the config of each component that has weights.
Architecture = dict[str, dict[str, Any]]
# What a sampler is given in place of `image_keys`: the picture itself, as uint8 [H, W, 3] at the video's size.
IMAGE = "image"
Kind = Literal["transformer", "vae", "text_encoder", "image_encoder", "tokenizer", "other"]


class Denoiser(Protocol):
    def __call__(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> Tensor:
        """The velocity, noise - clean, in float32. `sigma` is [B]. The geometry is that of `noisy`.

        On `Shapes.given_frames`, the model sees the image in place of `noisy`, and the velocity leads to the image.
        """

    def with_features(self, noisy: Tensor, sigma: Tensor, conditions: Sequence[Condition]) -> tuple[Tensor, Tensor]:
        """The velocity, and the tokens half-way through the network as [B, T, H', W', width]."""


@dataclass(frozen=True)
class Shapes:
    """What an architecture implies at one geometry."""

    latent: tuple[int, int, int, int]
    token_grid: tuple[int, int, int]
    width: int
    head_dim: int
    condition: Mapping[str, tuple[int, ...]]
    """At its largest. Only the first axis may be shorter."""
    given_frames: int = 0
    """How many latent frames the pipeline takes from the image, whatever the model predicts. No loss counts them."""

    @property
    def tokens(self) -> int:
        return math.prod(self.token_grid)


class Flops(NamedTuple):
    """Of one sample's forward pass. A multiplication and an addition count as two."""

    linear: float
    attention: float


class Frozen(NamedTuple):
    """The sizes of the encoders and of the VAE, for the estimates."""

    encoder_weights: int
    """Of all that read a prompt or an image, apart from the VAE."""
    vae_weights: int
    decoding_values: int
    """The most that are alive while it decodes, for each pixel of one frame."""
    decoding_flops: float
    """For each pixel of each frame."""


class Handover(NamedTuple):
    """How a model card says that the student is run."""

    pipeline: str = "DiffusionPipeline"
    """The class of diffusers that loads it."""
    setup: str = ""
    """Lines of Python that `pipe` needs once it is loaded."""
    fits_comfyui: bool = True
    """Whether ComfyUI knows the transformer's weights by the names that diffusers gives them."""


class Sampler(Protocol):
    """The family's diffusers pipeline around a loaded transformer."""

    scheduler: Any

    @property
    def transformer(self) -> nn.Module:
        """With two experts, both, as `experts.joined` gives them."""

    def __call__(
        self,
        condition: Condition,
        negative: Condition,
        geometry: Geometry,
        steps: int,
        guidance: Guidance,
        on_step: Callable[[int], None] = ...,
        seeds: Sequence[int] = ...,
    ) -> Tensor:
        """One sample, drawn from torch's global generator; or a batch, each as if that had been given its seed.

        `on_step(i)` is called before step i. Only a family of two experts is ever given a pair for `guidance`.
        """


class Outline(Protocol):
    """What a family knows without importing diffusers, so that bad input is refused at once."""

    components: Mapping[str, Kind]
    """By the name of each one's folder in the pipeline."""
    optional: tuple[str, ...] = ()
    """The components that only some of the family's pipelines have."""
    text_keys: tuple[str, ...]
    """The parts of a condition that come from the caption. A negative condition has another caption's."""
    image_keys: tuple[str, ...] = ()
    """The parts that come from a clip's first frame."""
    text_limit: int
    """The tokens of a prompt that the model sees."""
    published: Mapping[str, Architecture] = {}
    """By hub name, so that their memory can be estimated with no network."""

    def check_geometry(self, geometry: Geometry) -> None:
        """Refuse a size or a number of frames that the model cannot make."""

    def check_name(self, source: str) -> None:
        """Refuse a hub model that is known not to work, before the hub is asked."""
        return

    def check_architecture(self, architecture: Architecture, source: str) -> None:
        """Refuse a pipeline that is not of this family. `source` names it, for the message."""

    def boundary(self, architecture: Architecture) -> float | None:
        """With two experts, the sigma from which `transformer` denoises. Below it, `transformer_2` does."""
        return None

    def frozen(self, architecture: Architecture) -> Frozen | None:
        """None if they are small, or not known."""
        return None

    def mini_architecture(self, size: MiniSize) -> Architecture:
        """That of the pipeline which `Family.build_mini` writes."""

    def shapes(self, architecture: Architecture, geometry: Geometry) -> Shapes:
        """Of one sample. The estimates of memory and time rest on them."""

    def flops(self, architecture: Architecture, shapes: Shapes) -> Flops:
        """Of one call of the transformer on one sample."""


def with_weights(outline: Outline) -> list[str]:
    return [name for name, kind in outline.components.items() if kind not in ("tokenizer", "other")]


def denoising_components(outline: Outline) -> list[str]:
    """Those that are trained, exported and adapted: `transformer`, and with two experts `transformer_2`."""
    return [name for name, kind in outline.components.items() if kind == "transformer"]


class Family(Outline, Protocol):
    lora_targets: tuple[str, ...]
    """How the names of the layers end that get adapters with `model.lora_layers=blocks`."""

    def build_mini(self, folder: Path, size: MiniSize, footage: Tensor, words: Sequence[str] = ()) -> None:
        """Write a small, untrained pipeline. Its VAE is fitted to `footage`, [B, 3, T, H, W] in -1..1.

        Where captions have only a few `words`, its text encoder keeps each apart, so that new captions can be learnt.
        """

    def new_transformer(self, architecture: Architecture) -> nn.Module:
        """A diffusers model, built from its config alone."""

    def blocks(self, transformer: nn.Module) -> list[nn.Module]:
        """The parts that are sharded and compiled one by one."""

    def hidden_matrices(self, transformer: nn.Module) -> list[nn.Parameter]:
        """The weights that Muon trains."""
        return [weight for block in self.blocks(transformer) for weight in block.parameters() if weight.ndim == 2]

    def denoiser(self, transformer: nn.Module, attend: Attend, dtype: dtype, split: Split = ...) -> Denoiser:
        """It takes and gives whole samples. Between its first block and its last, it holds only `split.mine`."""

    def normaliser(self, pipeline: Path) -> Callable[[Tensor], Tensor]:
        """From a stored latent, [C, T, H, W], to the transformer's, [T, H, W, C]."""

    def video_encoder(self, pipeline: Path, loading: Loading, /) -> Opened[Callable[[Tensor], Tensor]]:
        """[3, T, H, W] in -1..1 to the latent that is stored."""

    def video_decoder(self, pipeline: Path, loading: Loading) -> Opened[Callable[[Tensor], Tensor]]:
        """The transformer's latents to [B, T, H, W, 3] in 0..1."""

    def text_encoder(self, pipeline: Path, loading: Loading, /) -> Opened[Callable[[str], Condition]]:
        """From a caption to the tensors of `text_keys`."""

    def text_template(self) -> str:
        """What `text_encoder` does to a prompt besides running its models. It is part of the cache's key."""
        return ""

    def count_tokens(self, pipeline: Path, texts: Sequence[str], /) -> list[int]:
        """As `text_limit` counts them. It needs only the pipeline's tokenizers."""

    def own_name(self, name: str) -> str:
        """What the model's makers, and ComfyUI, call a tensor of the transformer."""
        return name

    def adapter_key(self, layer: str) -> str:
        """What an adapter's file calls a linear layer of the transformer, before `.lora_A.weight`."""
        return f"transformer.{layer}"

    def load_adapter(self, transformer: nn.Module, tensors: dict[str, Tensor]) -> None:
        """As the diffusers pipeline's `load_lora_weights` does."""

    def image_encoder(self, pipeline: Path, loading: Loading) -> Opened[Callable[[Tensor, Geometry], Condition]]:
        """From [3, H, W] in -1..1, the first frame of a video of that geometry."""
        return nullcontext(lambda image, geometry: {})

    def handover(self, architecture: Architecture, loading: Loading) -> Handover:
        """What the model card says about running the student."""
        return Handover()

    def comfyui(self, architecture: Architecture, source: str | None) -> ComfyModel | None:
        """Its nodes and files in ComfyUI, if that runs it. `source` is the base's name on the hub, if it has one."""
        return None

    def sampler(self, pipeline: Path, loading: Loading, attend: Attend | None) -> Opened[Sampler]:
        """With `attend` None, the attention is the diffusers pipeline's own."""
