"""The prompts that a run's keys name, and for a model that starts from an image, their images."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from workflows import models
from workflows.core import kept_inputs
from workflows.core.config.compose import settings_of
from workflows.core.config.schema import Config
from workflows.core.errors import Refusal
from workflows.datasets import images
from workflows.datasets.prompts import Request, read_prompts, read_requests
from workflows.datasets.sample import sample_of
from workflows.datasets.shards import content_key


def takes_images(config: Config) -> bool:
    return bool(models.outline(config.model.family).image_keys)


def read(config: Config, key: str) -> list[Request] | None:
    """From the file that `key` names, if it names one."""
    file = settings_of(config)[key]
    if not file:
        return None
    # The copy that a run keeps is in UTF-8, whatever the user's files are in.
    encoding = None if Path(file).match(f"{kept_inputs.FOLDER}/{key}.json") else config.data.encoding
    with _blaming(key):
        if takes_images(config):
            return read_requests(Path(file), encoding)
        return [Request(prompt) for prompt in read_prompts(Path(file), encoding)]


def to_generate(config: Config) -> list[Request]:
    """`generation.image` goes with each prompt that has none. With no prompt given, that is empty."""
    requests = read(config, "generation.prompt_file") or [Request(config.generation.prompt or "")]
    if not config.generation.image:
        return requests
    if not takes_images(config):
        raise Refusal(f"generation.image is set, and {config.model.family} takes no image. Use an I2V recipe.")
    if requests[0].image:
        raise Refusal("generation.image is set, and generation.prompt_file names images too. Keep one.")
    image = Path(config.generation.image).expanduser()
    with _blaming("generation.image"):
        images.aspect(str(image))
    return [Request(request.prompt, str(image.absolute())) for request in requests]


def first_of(config: Config, requests: list[Request]) -> list[Request]:
    """As many as `generation.prompt_count` says."""
    count = config.generation.prompt_count
    if len(requests) < count:
        found = len(requests) if config.generation.prompt_file else 0
        raise Refusal(f"generation.prompt_count={count} needs as many prompts in generation.prompt_file, not {found}.")
    return requests[:count]


def as_understood(config: Config, request: Request) -> Request:
    return request._replace(prompt=sample_of(config).as_understood(request.prompt))


def for_training(config: Config) -> list[Request]:
    requests = [as_understood(config, request) for request in read(config, "data.prompts") or ()]
    if requests and takes_images(config) and not requests[0].image:
        raise Refusal(f"data.prompts gives no images, and {config.model.family} starts from one. Add a column, image.")
    return requests


def require_images(config: Config, requests: Iterable[Request], captions: Collection[str], way_out: str) -> None:
    """Each needs a file that decodes, or one of the clips' `captions`. The toy world draws its own."""
    if not takes_images(config):
        return
    decoded = set()
    for request in requests:
        if request.image and request.image not in decoded:
            images.aspect(request.image)
            decoded.add(request.image)
        if not request.image and not sample_of(config).first_frame and request.prompt not in captions:
            raise Refusal(
                f"The image for the prompt {request.prompt[:80]!r} is missing: {config.model.family} starts from one, "
                f"and no training clip has that caption. {way_out}"
            )


def fingerprint(requests: Sequence[Request]) -> str:
    """Of the images' bytes, wherever they lie."""
    return content_key([(prompt, images.digest(image)) if image else prompt for prompt, image in requests])


def labelled(requests: Iterable[Request]) -> dict[str, Request]:
    """By its prompt; or, where several images share that, with the image's number among them."""
    requests = list(dict.fromkeys(requests))
    counts = Counter(request.prompt for request in requests)
    seen: Counter[str] = Counter()
    found = {}
    for request in requests:
        label = request.prompt
        while counts[request.prompt] > 1 and label in counts:
            seen[request.prompt] += 1
            label = f"{request.prompt} (image {seen[request.prompt]})"
        found[label] = request
    return found


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except Refusal as error:
        raise Refusal(f"{key}: {error}") from None


def sample_in_words(prompt: str, seeds: Sequence[int]) -> str:
    """For a message. The seeds follow each other."""
    which = f"seed {seeds[0]}" if len(seeds) == 1 else f"seeds {seeds[0]} to {seeds[-1]}"
    return f"the sample of {prompt[:80]!r} with {which}"
