"""Gives a caller of the Python API its process back as it was.

Signal handlers, threads and torch's numerical flags are restored where they are set, in `runtime.process`.
"""

import logging
import os
import random
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from workflows.core import logs


@contextmanager
def kept() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(_environment())
        stack.enter_context(warnings.catch_warnings())
        for name in ("workflows", *logs.NOISY, *logs.AGENT_LOGGERS):
            stack.enter_context(_logger(logging.getLogger(name)))
        logs.set_up()  # Before the libraries are imported, as some of them warn then.
        stack.enter_context(_progress_bars())
        stack.enter_context(_random_state())
        stack.enter_context(_torch_defaults())
        yield


@contextmanager
def _environment() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def _logger(logger: logging.Logger) -> Iterator[None]:
    handlers = list(logger.handlers)
    filters = list(logger.filters)
    level = logger.level
    propagate = logger.propagate
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.filters = filters
        logger.setLevel(level)
        logger.propagate = propagate


@contextmanager
def _progress_bars() -> Iterator[None]:
    import diffusers
    import huggingface_hub.utils as hub
    import transformers

    shown = [each.utils.logging for each in (diffusers, transformers) if each.utils.logging.is_progress_bar_enabled()]
    hub_hid_them = hub.are_progress_bars_disabled()
    try:
        yield
    finally:
        for library in shown:
            library.enable_progress_bar()
        if hub_hid_them:  # transformers switches the hub's bars with its own.
            hub.disable_progress_bars()


@contextmanager
def _random_state() -> Iterator[None]:
    import numpy as np
    import torch

    of_python = random.getstate()
    of_numpy = np.random.get_state()
    # Reading a GPU's generator would start CUDA, which a caller that has not used it may not want.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextmanager
def _torch_defaults() -> Iterator[None]:
    """A notebook may have turned gradients off, or changed the default dtype. A run needs torch's own defaults."""
    import torch

    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        torch.set_default_dtype(dtype)
