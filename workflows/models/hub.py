"""The Hugging Face hub, asked so that its silence does not hold up the start of a run."""

import logging
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub

from workflows.core.errors import first_line

log = logging.getLogger(__name__)

T = TypeVar("T")
# For each question. The hub's client would retry for minutes.
SECONDS = 10.0


def is_folder(source: str) -> bool:
    return Path(source).exists() or not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\w[\w./-]*)?", source)


def split(source: str) -> tuple[str, str | None]:
    """NAME or NAME@REVISION."""
    name, _, revision = source.partition("@")
    return name, revision or None


def download(source: str, patterns: Sequence[str], **options: Any) -> Any:
    name, revision = split(source)
    return huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=list(patterns), **options)


def reach(source: str, patterns: Sequence[str]) -> tuple[Path, Exception | None]:
    """A folder with the small files that match: the hub's, or else the cache's, with the reason."""
    return _from_hub_or_cache(source, patterns[0], lambda: Path(download(source, patterns)))


def name_to_load(name: str) -> str:
    """For `from_pretrained`, which would wait for a silent hub for ever: `name`, or the folder of its cached copy.

    One file is asked for by its name, as a mirror may serve files and no listing.
    """
    if is_folder(name):
        return name
    file = "config.json"
    folder, failure = _from_hub_or_cache(name, file, lambda: Path(huggingface_hub.hf_hub_download(name, file)).parent)
    return str(folder) if failure else name


def _from_hub_or_cache(source: str, file: str, ask: Callable[[], Path]) -> tuple[Path, Exception | None]:
    had_bars = not huggingface_hub.utils.are_progress_bars_disabled()
    if had_bars:
        huggingface_hub.utils.disable_progress_bars()
    try:
        return promptly(ask), None
    except Exception as error:  # The client raises its own, httpx's and the system's.
        name, revision = split(source)
        cached = huggingface_hub.try_to_load_from_cache(name, file, revision=revision)
        if not isinstance(cached, str):
            raise
        log.warning("The hub does not serve %s (%s), so its cached copy is used.", source, first_line(error))
        return Path(cached).parent, error
    finally:
        if had_bars:
            huggingface_hub.utils.enable_progress_bars()


def promptly(ask: Callable[[], T]) -> T:
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    # A daemon, unlike a pool's thread, does not keep a refused run from ending.
    threading.Thread(target=work, daemon=True).start()
    if not wait([answer], SECONDS).done:
        raise TimeoutError(f"no answer in {SECONDS:g} s")
    return answer.result()
