"""A torch.compile backend that warns once and runs uncompiled if compilation fails.

PyTorch's own fallback, `suppress_errors`, logs a traceback for every frame that it skips.
"""

from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from nanogqa.utils.console import log_message


class InductorWithFallback:
    """Inductor, until its first failure, for example on a machine without a C++ compiler."""

    def __init__(self) -> None:
        self.has_failed = False

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> object:
        from torch._inductor.compile_fx import compile_fx

        if not self.has_failed:
            try:
                return compile_fx(graph, inputs)
            except Exception as error:  # whatever the cause, the graph itself still runs
                self.has_failed = True
                log_message(f"Running uncompiled: {str(error).splitlines()[0][:200]}")
        return graph.forward


BACKEND: Callable[..., object] = InductorWithFallback()


def get_compile_backend() -> Callable[..., object]:
    """Also raises the recompile limit: each model shape in a process takes one or two compiles."""
    torch._dynamo.config.recompile_limit = 64
    return BACKEND


def compile_module(module: nn.Module) -> nn.Module:
    """A compiled wrapper. `module` is unchanged, and modules of one class share compiled code."""
    return cast(nn.Module, torch.compile(module, backend=get_compile_backend()))
