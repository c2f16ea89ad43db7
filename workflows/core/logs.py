"""Progress goes to standard output, and trouble to standard error."""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from oracle.files import say
from workflows.core.errors import Refusal, suggest

log = logging.getLogger(__name__)

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
VARIABLE = "DISTILLGATE_LOGGING_LEVEL"
# These warn at import about packages that merely happen to be installed.
NOISY = ("torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer", "torchao")
# These would report each rank's failure with a traceback.
AGENT_LOGGERS = ("torch.distributed.elastic", "torch.distributed.elastic.multiprocessing.api")
LINE_SECONDS = 30.0
LINE = "{desc} {n}/{total}, {elapsed} elapsed, {remaining} left{postfix}"


def plain(text: object, keep: str = "") -> str:
    """With control characters escaped, so that a name or a caption can neither forge a line nor steer a terminal."""
    controls = r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]"
    return re.sub(controls, lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], str(text))


def counted(number: int, noun: str) -> str:
    """As in `1 prompt` and `2 prompts`."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


class _AboveTheBar(logging.Handler):
    def format(self, record: logging.LogRecord) -> str:
        """A message may have several lines. What is put into it may not."""
        if isinstance(record.args, tuple):
            record.args = tuple(plain(x) if isinstance(x, str | os.PathLike) else x for x in record.args)
        return plain(super().format(record), keep="\n")

    def emit(self, record: logging.LogRecord) -> None:
        with tqdm.external_write_mode(sys.stderr):
            if record.levelno < logging.WARNING:
                say(self.format(record))
            else:
                say(f"{record.levelname}: {self.format(record)}", sys.stderr)


class _Lines(tqdm):
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n > self.initial:
            log.info(str(self))


def progress(label: str, total: int, start: int = 0, enabled: bool = True) -> tqdm:
    """A bar on a terminal. In a log, or in CI, a plain line now and then."""
    options = {"desc": label, "total": total, "initial": start, "disable": not enabled or start >= total}
    in_ci = os.environ.get("CI", "").casefold() not in ("", "0", "false")
    if sys.stderr and sys.stderr.isatty() and not in_ci and os.environ.get("TERM") != "dumb":
        return tqdm(dynamic_ncols=True, smoothing=0.05, **options)
    return _Lines(file=io.StringIO(), mininterval=LINE_SECONDS, miniters=1, smoothing=0, bar_format=LINE, **options)


def set_up() -> None:
    level = os.environ.get(VARIABLE, "").upper() or "INFO"
    if level not in LEVELS:
        raise Refusal(f"{VARIABLE}={os.environ[VARIABLE]} is not a level. {suggest(level, LEVELS)}")
    ours = logging.getLogger("workflows")
    ours.handlers = [_AboveTheBar()]
    ours.propagate = False
    is_main_rank = os.environ.get("RANK", "0") == "0"
    ours.setLevel(level if is_main_rank or level == "DEBUG" else "ERROR")
    if level != "DEBUG":
        for name in NOISY:
            logging.getLogger(name).addFilter(_is_error)


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


def quieten_libraries() -> None:
    """Each load of a component would draw a progress bar of its own."""
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    # diffusers' own RMSNorm says this in every bfloat16 run.
    warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")
    # Its output is a view, and nothing here changes it in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module.*returned a view")


@contextmanager
def silenced() -> Iterator[None]:
    """For work that is done a second time, and has said what it had to."""
    logger = logging.getLogger("workflows")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
