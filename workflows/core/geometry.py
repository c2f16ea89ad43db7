"""The size, length and rate of the videos in a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Geometry:
    height: int
    width: int
    num_frames: int
    fps: float

    def __str__(self) -> str:
        return f"{self.num_frames} frames of {self.width}x{self.height} at {self.fps:g} fps"
