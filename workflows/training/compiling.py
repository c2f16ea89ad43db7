"""Compiles a transformer's blocks. All blocks of a class share their graphs, whatever role they are in."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import nn

log = logging.getLogger(__name__)

# Each size of video has graphs of its own. They would pass torch's limit of 8, after which it stops compiling.
MOST_GRAPHS = 64
BACKEND = "inductor"


@dataclass(eq=False)
class Compiler:
    """torch's own, which also counts."""

    block: str
    graphs: int = 0

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        self.graphs += 1
        if self.graphs == MOST_GRAPHS:
            log.warning(
                "%s has been compiled %d times, which is the limit. A call that fits none of those graphs now runs "
                "uncompiled: slower, and with more memory. TORCH_LOGS=recompiles names what differed each time.",
                self.block,
                self.graphs,
            )
        return torch._dynamo.lookup_backend(BACKEND)(graph, inputs)


@cache
def compiler_of(block: str) -> Compiler:
    return Compiler(block)


def compile_block(block: nn.Module) -> None:
    block.register_forward_pre_hook(_with_tokens_of_their_own)
    block.forward = _compiled(block.forward, compiler_of(type(block).__name__))  # type: ignore[method-assign]


def _with_tokens_of_their_own(_: nn.Module, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """The first block is given a view, which would get graphs of its own."""
    if given and isinstance(given[0], torch.Tensor) and given[0]._is_view():
        return given[0].clone(), *given[1:]
    return given


def _compiled(forward: Callable[..., Any], compiler: Compiler) -> Callable[..., Any]:
    if torch.__version__ >= "2.12":
        return torch.compile(forward, backend=compiler, recompile_limit=MOST_GRAPHS)  # type: ignore[call-overload]
    compiled_forward = torch.compile(forward, backend=compiler)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Before torch 2.12 the limit is a setting of the whole process, so it is raised only during the call.
        with torch._dynamo.config.patch(recompile_limit=MOST_GRAPHS):
            return compiled_forward(*args, **kwargs)

    return call
