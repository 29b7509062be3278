"""CUDA graphs, which replay a sequence of kernels without the host's cost for each launch."""

import warnings
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor


def run_without_synchronization(function: Callable[[], Tensor]) -> None:
    """Raise RuntimeError if `function` waits for the device, as `tensor.item()` does.

    A capture would raise too, but with an obscure message, and without freeing its memory.
    """
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # PyTorch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            function()
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)


class GraphCapturer:
    """Its graphs share their scratch memory, so read one's output before replaying another."""

    @cached_property
    def stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()  # graphs share a memory pool only if they share a stream

    @cached_property
    def pool(self) -> torch.cuda._POOL_HANDLE:
        return torch.cuda.graph_pool_handle()

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Run `function` twice, and return a function that replays it on the same memory."""
        graph = torch.cuda.CUDAGraph()
        generator = torch.cuda.default_generators[self.stream.device.index]
        generator_state = generator.clone_state()
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                function()  # libraries initialize themselves on a stream's first use
                run_without_synchronization(function)
                # So that cuBLAS takes a workspace from this pool, which no other graph can free.
                torch._C._cuda_clearCublasWorkspaces()
                with torch.cuda.graph(graph, self.pool, self.stream):
                    output = function()
                torch._C._cuda_clearCublasWorkspaces()
        except RuntimeError:
            generator.graphsafe_set_state(generator_state)  # the old state may stay in capture mode
            raise
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
