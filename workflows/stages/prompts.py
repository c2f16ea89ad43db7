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
from workflows.datasets.prompts import Request, read_prompts, read_requests
from workflows.datasets.shards import content_key
from workflows.toy import dots

T = TypeVar("T")


def takes_images(config: Config) -> bool:
    return bool(models.outline(config.model.family).image_keys)


def read(config: Config, key: str) -> list[Request] | None:
    """From the file that `key` names, if it names one."""
    if not (file := settings_of(config)[key]):
        return None
    if takes_images(config):
        return _naming(key, lambda: read_requests(Path(file), config.data.encoding))
    return [*map(Request, _naming(key, lambda: read_prompts(Path(file), config.data.encoding)))]


def to_generate(config: Config) -> list[Request]:
    """`generation.image` goes with each prompt that has none. With no prompt given, that is empty."""
    requests, image = (
        read(config, "generation.prompt_file") or [Request(config.generation.prompt or "")],
        config.generation.image,
    )
    if not image:
        return requests
    if not takes_images(config):
        raise Refusal(f"generation.image is set, and {config.model.family} takes no image. Use an I2V recipe.")
    if requests[0].image:
        raise Refusal("generation.image is set, and generation.prompt_file names images too. Keep one.")
    _naming("generation.image", lambda: images.aspect(str(Path(image).expanduser())))
    return [Request(request.prompt, str(Path(image).expanduser().absolute())) for request in requests]


def as_understood(config: Config, request: Request) -> Request:
    """The toy model knows one way to say each thing."""
    return request._replace(
        prompt=dots.read(request.prompt).caption if config.data.sample == "dots" else request.prompt.strip()
    )


def for_training(config: Config) -> list[Request]:
    requests = [as_understood(config, request) for request in read(config, "data.prompts") or ()]
    if requests and takes_images(config) and not requests[0].image:
        raise Refusal(f"data.prompts gives no images, and {config.model.family} starts from one. Add a column, image.")
    return requests


def require_images(config: Config, requests: Iterable[Request], captions: Collection[str], way_out: str) -> None:
    """Each needs a file that decodes, or one of the clips' `captions`. The toy world draws its own."""
    if not takes_images(config):
        return
    for request in {request.image or request: request for request in requests}.values():
        if request.image:
            images.aspect(request.image)
        elif config.data.sample != "dots" and request.prompt not in captions:
            raise Refusal(
                f"The image for the prompt {request.prompt[:80]!r} is missing: {config.model.family} starts from one, and "
                f"no training clip has that caption. {way_out}"
            )


def fingerprint(requests: Sequence[Request]) -> str:
    """Of the images' bytes, wherever they lie."""
    return content_key(
        [(request.prompt, images.digest(request.image)) if request.image else request.prompt for request in requests]
    )


def labelled(requests: Iterable[Request]) -> dict[str, Request]:
    """By its prompt; or, where several images share that, with the image's number among them."""
    requests = list(dict.fromkeys(requests))
    counts, seen, found = Counter(request.prompt for request in requests), Counter[str](), {}
    for request in requests:
        label = request.prompt
        while counts[request.prompt] > 1 and label in counts:
            seen[request.prompt] += 1
            label = f"{request.prompt} (image {seen[request.prompt]})"
        found[label] = request
    return found


def _naming(key: str, work: Callable[[], T]) -> T:
    try:
        return work()
    except Refusal as error:
        raise Refusal(f"{key}: {error}") from None
