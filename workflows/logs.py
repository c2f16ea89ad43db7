"""Progress goes to standard output, and trouble to standard error."""

import logging
import os
import sys
import warnings

from workflows.errors import Refusal, suggest

LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")
VARIABLE = "DISTILLGATE_LOGGING_LEVEL"
# These warn at import about packages that merely happen to be installed.
NOISY = ("torch.utils._pytree", "diffusers.quantizers.torchao.torchao_quantizer", "torchao")


def set_up() -> None:
    level = os.environ.get(VARIABLE, "").upper() or "INFO"
    if level not in LEVELS:
        raise Refusal(f"{VARIABLE}={os.environ[VARIABLE]} is not a level. {suggest(level, LEVELS)}")
    progress, trouble = logging.StreamHandler(sys.stdout), logging.StreamHandler(sys.stderr)
    progress.addFilter(lambda record: record.levelno < logging.WARNING)
    trouble.setLevel(logging.WARNING)
    trouble.setFormatter(logging.Formatter("%(levelname)s: %(message)s"))
    ours = logging.getLogger("workflows")
    ours.handlers, ours.propagate = [progress, trouble], False
    ours.setLevel(level if os.environ.get("RANK", "0") == "0" or level == "DEBUG" else "ERROR")
    if level != "DEBUG":
        for name in NOISY:
            logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)


def quieten_libraries() -> None:
    """Each load of a component would draw a progress bar of its own."""
    import diffusers
    import transformers

    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    # The stock model's own RMSNorm says this in every bfloat16 run.
    warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")
    # Its output is a view, and nothing here changes it in place.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module.*returned a view")
