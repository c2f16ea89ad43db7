"""The prompts that a run's keys name, and for a model that starts from an image, their images."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from workflows import models
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.datasets import images
from workflows.datasets.prompts import Cue, read_cues, read_prompts
from workflows.datasets.shards import content_key
from workflows.toy import dots

T = TypeVar("T")


def takes_images(config: Config) -> bool:
    return bool(models.outline(config.model.family).image_keys)


def read(config: Config, key: str) -> list[Cue] | None:
    """From the file that `key` names, if it names one."""
    if not (file := settings_of(config)[key]):
        return None
    if takes_images(config):
        return _naming(key, lambda: read_cues(Path(file), config.data.encoding))
    return [*map(Cue, _naming(key, lambda: read_prompts(Path(file), config.data.encoding)))]


def to_generate(config: Config) -> list[Cue]:
    """`generation.image` goes with each prompt that has none. With no prompt given, that is empty."""
    cues, image = (
        read(config, "generation.prompt_file") or [Cue(config.generation.prompt or "")],
        config.generation.image,
    )
    if not image:
        return cues
    if not takes_images(config):
        raise Refusal(f"generation.image is set, and {config.model.family} takes no image. Use an I2V recipe.")
    if cues[0].image:
        raise Refusal("generation.image is set, and generation.prompt_file names images too. Keep one.")
    _naming("generation.image", lambda: images.aspect(str(Path(image).expanduser())))
    return [Cue(cue.prompt, str(Path(image).expanduser().absolute())) for cue in cues]


def as_understood(config: Config, cue: Cue) -> Cue:
    """The toy model knows one way to say each thing."""
    return cue._replace(prompt=dots.read(cue.prompt).caption if config.data.sample == "dots" else cue.prompt.strip())


def for_training(config: Config) -> list[Cue]:
    cues = [as_understood(config, cue) for cue in read(config, "data.prompts") or ()]
    if cues and takes_images(config) and not cues[0].image:
        raise Refusal(f"data.prompts gives no images, and {config.model.family} starts from one. Add a column, image.")
    return cues


def require_images(config: Config, cues: Iterable[Cue], captions: Collection[str], way_out: str) -> None:
    """Each needs a file that decodes, or one of the clips' `captions`. The toy world draws its own."""
    for cue in {cue.image or cue: cue for cue in cues}.values() if takes_images(config) else ():
        if cue.image:
            images.aspect(cue.image)
        elif config.data.sample != "dots" and cue.prompt not in captions:
            raise Refusal(
                f"The image for the prompt {cue.prompt[:80]!r} is missing: {config.model.family} starts from one, and "
                f"no training clip has that caption. {way_out}"
            )


def fingerprint(cues: Sequence[Cue]) -> str:
    """Of the images' bytes, wherever they lie."""
    return content_key([(cue.prompt, images.digest(cue.image)) if cue.image else cue.prompt for cue in cues])


def labelled(cues: Iterable[Cue]) -> dict[str, Cue]:
    """By its prompt; or, where several images share that, with the image's number among them."""
    cues = list(dict.fromkeys(cues))
    counts, seen, found = Counter(cue.prompt for cue in cues), Counter[str](), {}
    for cue in cues:
        label = cue.prompt
        while counts[cue.prompt] > 1 and label in counts:
            seen[cue.prompt] += 1
            label = f"{cue.prompt} (image {seen[cue.prompt]})"
        found[label] = cue
    return found


def _naming(key: str, work: Callable[[], T]) -> T:
    try:
        return work()
    except Refusal as error:
        raise Refusal(f"{key}: {error}") from None
