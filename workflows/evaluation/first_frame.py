"""Does a video start at its image, and then move? Both are read from thumbnails, so that grain counts for neither."""

import numpy as np

from oracle.judge.result import Check
from oracle.measure import looks

MEANINGS = {
    "starts_at_image": "The largest jump between the image and the first frames, as a share of the image's contrast.",
    "moves": "How far the liveliest part of the video gets from its start, in grey levels.",
}
SIDE, PATCHES = 32, 4
# The image, and the frames of the first latent after it. Most pipelines paste the image into frame 0, so a model that
# ignores it shows a cut here.
OPENING = 5
# In levels. A nearly plain image would otherwise make any difference a large share of its contrast.
LEAST_CONTRAST = 8.0
# docs/results.md has the clips that these two lie between.
FURTHEST_JUMP, LEAST_DEPARTURE = 0.6, 3.0


def describe(video: np.ndarray, image: np.ndarray) -> dict[str, float]:
    """The figures that a student is compared with its teacher on."""
    frames, contrast = _opening(video, image)
    distance = float(np.abs(frames - frames[0]).mean((1, 2, 3)).max()) / contrast
    return {"image_distance": distance, "departure": departure(video)}


def departure(video: np.ndarray) -> float:
    """In levels, how far the liveliest patch gets from frame 1, on average. A change of brightness does not count.

    A VAE treats frame 0 apart, so even a still differs from that one.
    """
    frames = _small(video)[1:]
    change = frames[1:] - frames[0]
    change = np.abs(change - np.median(change, (1, 2), keepdims=True)).mean((0, 3))
    patches = [patch for band in np.array_split(change, PATCHES) for patch in np.array_split(band, PATCHES, axis=1)]
    return float(max(patch.mean() for patch in patches))


def checks(video: np.ndarray, image: np.ndarray) -> list[Check]:
    frames, contrast = _opening(video, image)
    jumps = np.abs(np.diff(frames, axis=0)).mean((1, 2, 3)) / contrast
    frame, jump = int(jumps.argmax()), float(jumps.max())
    if jump <= FURTHEST_JUMP:
        astray = ""
    elif frame == 0:
        astray = "its first frame is not the image"
    else:
        astray = f"it cuts away from its image at frame {frame}"
    moved = departure(video)
    still = "" if moved >= LEAST_DEPARTURE else "it is a copy of one frame"
    return [
        Check("starts_at_image", not astray, jump, FURTHEST_JUMP, frame, detail=astray),
        Check("moves", not still, moved, LEAST_DEPARTURE, detail=still, is_floor=True),
    ]


def _small(video: np.ndarray) -> np.ndarray:
    return looks.glance(video, len(video), SIDE).astype(np.float32)


def _opening(video: np.ndarray, image: np.ndarray) -> tuple[np.ndarray, float]:
    """The image and then the first frames, and the image's contrast."""
    frames = _small(np.concatenate([image[None], video[:OPENING]]))
    return frames, max(float(np.abs(frames[0] - frames[0].mean((0, 1))).mean()), LEAST_CONTRAST)
