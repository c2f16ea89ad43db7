"""The size and the frame rate that each published model was trained at, where its recipe's may be another."""

from workflows.core.geometry import Geometry

_WAN = Geometry(height=480, width=832, num_frames=81, fps=16)
VIDEOS = {
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers": _WAN,
    "Wan-AI/Wan2.1-T2V-14B-Diffusers": _WAN,
    "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers": _WAN,
    "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers": Geometry(height=720, width=1280, num_frames=81, fps=16),
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers": Geometry(height=704, width=1280, num_frames=121, fps=24),
}
# The other scales have small sizes of their own.
SCALES = ("nightly", "full")


def video_of(name: str | None, scale: str) -> Geometry | None:
    """`name` may end in @REVISION."""
    return VIDEOS.get(name.partition("@")[0]) if name and scale in SCALES else None
