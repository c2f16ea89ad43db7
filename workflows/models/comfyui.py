"""What a family says of itself so that a workflow for ComfyUI can be written, in that program's API format."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from workflows.core.geometry import Geometry

# A node's id, and the number of one of its outputs.
Link = tuple[str, int]


class Graph:
    def __init__(self) -> None:
        self.nodes: dict[str, dict[str, Any]] = {}

    def add(self, kind: str, **inputs: object) -> Link:
        """Returns the node's first output. An input of None is left out."""
        node = str(len(self.nodes) + 1)
        given = {name: value for name, value in inputs.items() if value is not None}
        self.nodes[node] = {"class_type": kind, "inputs": given, "_meta": {"title": kind}}
        return node, 0


class Scene(NamedTuple):
    """What a sampler starts from."""

    positive: Link
    negative: Link
    latent: Link

    @classmethod
    def of(cls, node: Link) -> "Scene":
        """From a node whose first three outputs are these."""
        return cls(*((node[0], output) for output in range(3)))


def size(video: Geometry) -> dict[str, int]:
    return {"width": video.width, "height": video.height, "length": video.num_frames, "batch_size": 1}


class ComfyModel(Protocol):
    base_files: Sequence[str]
    """ComfyUI's names for the files of the published model, one for each expert. There are none for another model."""
    vae_file: str

    def text_encoder(self, graph: Graph) -> Link: ...

    def scene(
        self, graph: Graph, prompt: Link, negative: Link, vae: Link, image: Link | None, video: Geometry
    ) -> Scene: ...

    def after_sampling(self, graph: Graph, scene: Scene, latent: Link, has_image: bool) -> Link:
        return latent

    def caveat(self, video: Geometry) -> str:
        """What a card should say of how ComfyUI differs, or of what was never run there."""
