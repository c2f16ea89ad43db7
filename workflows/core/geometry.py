"""The size, length and rate of the videos in a run."""

import re
from dataclasses import dataclass, replace
from typing import Any

from workflows.core.errors import Refusal


@dataclass(frozen=True)
class Geometry:
    height: int
    width: int
    num_frames: int
    fps: float

    def __str__(self) -> str:
        if self.num_frames == 1:
            return f"stills of {self.width}x{self.height}"
        return f"{self.num_frames} frames of {self.width}x{self.height} at {self.fps:g} fps"

    def require_grid(self, model: str, unit: int, stride: int, positions: int) -> None:
        """For a model whose tokens are `unit` pixels wide and `stride` frames long, with `positions` on each axis."""
        for name, side in (("height", self.height), ("width", self.width)):
            if side % unit or not unit <= side <= unit * positions:
                nearest = min(max(round(side / unit), 1), positions) * unit
                raise Refusal(
                    f"video.{name}={side}: {model} takes multiples of {unit} up to {unit * positions}. "
                    f"The nearest is {nearest}."
                )
        frames, most = self.num_frames, stride * (positions - 1) + 1
        if frames % stride != 1 or not stride < frames <= most:
            nearest = min(max(round((frames - 1) / stride), 1) * stride + 1, most)
            raise Refusal(
                f"video.num_frames={frames}: {model} takes {stride}k + 1 frames, from {stride + 1} to {most}. "
                f"The nearest is {nearest}."
            )


def read_bucket(typed: Any, video: Geometry) -> Geometry:
    """WIDTHxHEIGHT, with xFRAMES or without; or a map of `video`'s keys. What it leaves out is `video`'s."""
    sizes = typed
    if match := re.fullmatch(r"(\d{1,5})[x×](\d{1,5})(?:[x×](\d{1,5}))?", str(typed).casefold()):
        sizes = {key: int(n) for key, n in zip(("width", "height", "num_frames"), match.groups(), strict=True) if n}
    if isinstance(sizes, dict) and sizes.get("fps", video.fps) == video.fps:
        sizes = {key: value for key, value in sizes.items() if key != "fps"}
        if sizes.keys() <= {"height", "width", "num_frames"} and all(type(n) is int and n > 0 for n in sizes.values()):
            return replace(video, **sizes)
    raise Refusal(
        f"data.buckets holds {typed!r}. Write each as WIDTHxHEIGHTxFRAMES, as in "
        "data.buckets=[768x512x121,512x768x61]. All have the rate video.fps."
    )
