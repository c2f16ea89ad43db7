"""Questions to the Hugging Face hub that must not hold up the start of a run."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# For each question. The hub's client would retry for minutes.
SECONDS = 10.0


def is_folder(source: str) -> bool:
    return Path(source).exists() or not NAME.fullmatch(source)


def cached(source: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(source, name)
    return Path(found) if isinstance(found, str) else None


def download_small(source: str, name: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(promptly(lambda: hf_hub_download(source, name)))


def promptly(ask: Callable[[], T]) -> T:
    answer: Future[T] = Future()

    def work() -> None:
        try:
            answer.set_result(ask())
        except Exception as error:
            answer.set_exception(error)

    # A daemon, unlike a pool's thread, does not keep a refused run from ending.
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(SECONDS)
    if not answer.done():
        raise TimeoutError(f"no answer in {SECONDS:g} s")
    return answer.result()
