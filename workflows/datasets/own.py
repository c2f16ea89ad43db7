"""What a small model is built from where `data.sample=own`: the user's clips, and the words of their captions."""

import random
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.core.geometry import Geometry
from workflows.datasets.clips import UnusableClip, load_clip
from workflows.datasets.manifests import Dataset, Skipped, nothing_usable, read_dataset
from workflows.datasets.sample import OWN
from workflows.datasets.windows import Cutting

# More pixels do not change a fit of so few weights.
FITTED_PIXELS = 2**22
MOST_WORDS = 1000
FEWEST_CLIPS = 8


def require_clips(config: Config) -> Path:
    if not config.data.raw_dir:
        raise Refusal(f"data.sample={OWN} builds the model for your clips. Name their folder with data.raw_dir.")
    return Path(config.data.raw_dir)


def dataset_of(config: Config) -> Dataset:
    return read_dataset(require_clips(config), config.data.encoding, bool(config.buckets))


def footage(dataset: Dataset, video: Geometry) -> np.ndarray:
    """The starts of some of the clips, to fit a VAE to: uint8 [B, T, H, W, 3]."""
    wanted = max(FITTED_PIXELS // (video.num_frames * video.height * video.width), 1)
    clips, skipped = [], []
    for entry in random.Random(0).sample(dataset.entries, len(dataset.entries)):
        try:
            clips.append(load_clip(entry.path, video))
        except UnusableClip as error:  # Preprocessing reports each of these.
            skipped.append(Skipped(entry.id, str(error)))
        if len(clips) == wanted:
            break
    if not clips:
        raise nothing_usable(dataset.root, skipped, Cutting(video).way_out)
    return np.stack(clips)


def words(captions: Iterable[str]) -> list[str]:
    """The commonest first."""
    counts = Counter(word for caption in captions for word in re.findall(r"\w+", caption))
    return [word for word, _ in counts.most_common(MOST_WORDS)]


def limits(captions: Sequence[str]) -> list[str]:
    """What a model of these clips cannot show. There is a caption for each clip."""
    counts = Counter(captions)
    notes = []
    if len(counts) == 1:
        notes.append("The clips have only one caption, so this run cannot show that the student follows its prompt.")
    if max(counts.values()) < FEWEST_CLIPS:
        notes.append(
            f"No caption has {FEWEST_CLIPS} clips. The teacher may learn so few by heart, and then this run cannot "
            "show that the student keeps a teacher's variety. Give many clips the same caption."
        )
    return notes
