"""The embedded datasets: camera moves over photographs that ship inside scikit-image, and the toy world's clips."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from oracle.files import write_text
from oracle.video import write_video
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal, require_choice
from workflows.core.geometry import Geometry
from workflows.toy import changing, checker, dataset, dots

OWN = "own"
View = tuple[float, float, float]


@dataclass(frozen=True)
class Shot:
    """A view is (centre x, centre y, size), each a share of what the photograph has room for."""

    name: str
    photograph: str
    start: View
    end: View
    caption: str


_EITHER = "The camera glides over a cup of coffee, or over a rocket at dusk."

# The first caption is the golden's, so it has one right answer. The last has two, so there is a distribution to match.
SHOTS = (
    Shot(
        "astronaut.mp4", "astronaut", (0.33, 0.05, 0.42), (0.43, 0.05, 0.42), "A slow pan across a smiling astronaut."
    ),
    Shot("cat.mp4", "chelsea", (0.5, 0.5, 1.0), (0.5, 0.5, 0.8), "A zoom towards the face of a tabby cat."),
    Shot("coffee.mp4", "coffee", (0.45, 0.05, 0.65), (0.45, 0.28, 0.65), _EITHER),
    Shot("rocket.mp4", "rocket", (0.55, 0.9, 0.75), (0.43, 0.9, 0.75), _EITHER),
)


def film(photograph: str, start: View, end: View, geometry: Geometry) -> np.ndarray:
    """Move a camera in a straight line between two views. Returns uint8 [T, H, W, 3]."""
    from skimage import data

    image = Image.fromarray(getattr(data, photograph)()).convert("RGB")
    widest = min(image.width / geometry.width, image.height / geometry.height)
    frames = []
    for x, y, size in np.linspace(start, end, geometry.num_frames):
        width, height = geometry.width * widest * size, geometry.height * widest * size
        left, top = max(x * (image.width - width), 0), max(y * (image.height - height), 0)
        box = (left, top, min(left + width, image.width), min(top + height, image.height))
        frames.append(np.asarray(image.resize((geometry.width, geometry.height), Image.Resampling.BICUBIC, box)))
    return np.stack(frames)


def stock_footage() -> np.ndarray:
    """Short, random camera moves for fitting the mini VAE, whatever the run's dataset. uint8 [B, T, H, W, 3]."""
    random = np.random.default_rng(0)
    clips = []
    # The photographs are mostly warm; a third are shown with red and blue swapped.
    for channels in ([0, 1, 2], [0, 1, 2], [2, 1, 0]):
        for photograph in ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry"):
            start = np.array([*random.uniform(0.15, 0.85, 2), random.uniform(0.25, 0.55)])
            end = start + random.uniform(-1, 1, 3) * [0.04, 0.04, 0.02]
            clips.append(film(photograph, tuple(start), tuple(end), Geometry(96, 96, 9, 12))[..., channels])
    return np.stack(clips)


@dataclass(frozen=True)
class Embedded:
    captions: dict[str, str]
    """By file name. The first is the golden's."""
    definition: object
    """All that its clips are made from, as JSON."""
    clips: Callable[[Geometry], Iterator[np.ndarray]]
    footage: Callable[[Geometry], np.ndarray]
    """What a small VAE is fitted to."""
    words: Sequence[str] = ()
    """All the words of its captions, if they are few."""
    about: str = ""
    """The task, in words for a newcomer."""
    held_out: Sequence[str] = ()
    """Captions that no clip has, if it has its own."""
    as_understood: Callable[[str], str] = str.strip
    """From a user's prompt to the text that the model is given."""
    first_frame: Callable[[str], np.ndarray] | None = None
    """Draws an image for any prompt to start from."""
    check_video: Callable[[np.ndarray, str, np.ndarray | None], checker.Reading] | None = None
    """Its checker. It takes a video, its prompt, and the image that it started from."""
    check_config: Callable[[Config], None] | None = None
    crf: int = 10

    def fingerprint(self) -> str:
        """Of its definition: the bytes of its files differ between builds of the H.264 encoder."""
        return hashlib.sha256(json.dumps(self.definition).encode()).hexdigest()

    def write(self, folder: Path, geometry: Geometry) -> None:
        """As `videos/` beside `videos2caption.json`."""
        (folder / "videos").mkdir(parents=True, exist_ok=True)
        for name, clip in zip(self.captions, self.clips(geometry), strict=True):
            write_video(folder / "videos" / name, clip, geometry.fps, crf=self.crf)
        rows = [{"path": name, "cap": [caption]} for name, caption in self.captions.items()]
        write_text(folder / "videos2caption.json", json.dumps(rows, indent=2))


def _filmed(geometry: Geometry) -> Iterator[np.ndarray]:
    return (film(shot.photograph, shot.start, shot.end, geometry) for shot in SHOTS)


SAMPLES = {
    "photos": Embedded(
        captions={shot.name: shot.caption for shot in SHOTS},
        definition=[asdict(shot) for shot in SHOTS],
        clips=_filmed,
        footage=lambda _: stock_footage(),
    ),
    "dots": Embedded(
        captions=dataset.CAPTIONS,
        definition=dataset.DEFINITION,
        clips=dataset.clips,
        footage=lambda _: dataset.vae_footage(),
        words=dots.WORDS,
        about=dataset.ABOUT,
        held_out=dataset.HELD_OUT,
        as_understood=dataset.as_understood,
        first_frame=dataset.first_frame,
        check_video=checker.check,
        check_config=dataset.check_config,
    ),
}
SAMPLES["changing_dots"] = replace(
    SAMPLES["dots"],
    definition=changing.DEFINITION,
    clips=changing.clips,
    footage=changing.vae_footage,
    about=changing.ABOUT,
    first_frame=changing.first_frame,
    check_video=changing.check,
    crf=changing.CRF,
)
# It embeds no clips: the module `own` reads the user's.
SAMPLES[OWN] = Embedded(captions={}, definition=None, clips=lambda _: iter(()), footage=lambda _: stock_footage())


def sample_of(config: Config) -> Embedded:
    require_choice("data.sample", config.data.sample, SAMPLES)
    return SAMPLES[config.data.sample]


def check(config: Config) -> None:
    sample = sample_of(config)
    if config.evaluation.checker and not sample.check_video:
        raise Refusal(
            "evaluation.checker reads only the toy world, data.sample=dots or changing_dots. Set it to false."
        )
    if sample.check_config:
        sample.check_config(config)
