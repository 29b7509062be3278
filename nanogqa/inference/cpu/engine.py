"""The Numba engine: it traces the model's forward pass, and replays the trace in CPU kernels."""

from collections.abc import Callable
from weakref import WeakKeyDictionary

import numba
import torch
from torch import Tensor

from nanogqa.formats.architecture import Probe
from nanogqa.inference.attention_backend import replace_attention_backend
from nanogqa.inference.cache import BatchCache
from nanogqa.inference.cpu import compile_cache, kernels, simd
from nanogqa.inference.cpu.tracer import OpTrace, trace_attention
from nanogqa.inference.engine import (
    DecodeState,
    EngineError,
    get_hook_reason,
    get_swapped_attention_reason,
    verify_logits,
)
from nanogqa.inference.torch_engine import EagerEngine
from nanogqa.model import GPT
from nanogqa.utils.console import log_message

type Replay = Callable[[], Tensor]  # runs a trace, and returns the tensor that holds its logits


def load_kernels() -> None:
    if not compile_cache.has_marker(compile_cache.BUILT):
        log_message("Building the CPU kernels, once for this machine.")
    thread_count = torch.get_num_threads()
    numba.set_num_threads(min(thread_count, numba.config.NUMBA_NUM_THREADS))
    kernels.replay(0, 0, 0, 0, 0)
    torch.set_num_threads(thread_count)  # Numba's start-up resets the OpenMP that the two share
    compile_cache.set_marker(compile_cache.BUILT)


class NumbaEngine(EagerEngine):
    name = "numba"
    prefill_chunk_size = 512

    def __init__(self, model: GPT, probe: Probe) -> None:
        if model.device.type != "cpu" or model.activation_dtype != torch.float32:
            raise EngineError("its kernels need device=cpu and dtype=float32")
        if not probe.has_stock_attention:
            raise EngineError("model.py's attention differs from the stock one")
        super().__init__(model)
        self.probe = probe
        self.steps: WeakKeyDictionary[DecodeState, Replay] = WeakKeyDictionary()

    def get_unsupported_reason(self, model: GPT) -> str | None:
        return get_hook_reason(model) or get_swapped_attention_reason(model, self.probe)

    def prepare(self, state: DecodeState, step_count: int) -> None:
        load_kernels()
        self.steps[state] = self.trace_forward(
            state.tokens, state.positions, state.cache, last_only=True
        )

    def trace_forward(self, idx: Tensor, pos: Tensor, cache: BatchCache, last_only: bool) -> Replay:
        """The first trace of each sequence of operations is compared with the model itself."""
        config = self.model.config
        traced_model = replace_attention_backend(self.model, trace_attention)
        trace = OpTrace({idx: config.vocab_size, pos: config.block_size})
        try:
            with trace:
                logits = traced_model(idx, cache=cache, pos=pos, last_only=last_only)
        except Exception as error:  # the model's own error is raised again without a trace
            raise EngineError(f"tracing failed ({error})") from error

        def replay() -> Tensor:
            trace.replay()
            return logits

        verification = f"verified {config} {cache.dtype} {simd.FEATURES} {trace.opcode_hash}"
        if not compile_cache.has_marker(verification):
            # Both passes write the same slots of the cache.
            filled = cache.view(slice(None), int(pos.max()) + 1)
            expected = super().run_model(idx, pos, filled, last_only=True)
            is_quantized = any(
                instruction[0] == kernels.QUANTIZE for instruction in trace.instructions
            )
            verify_logits(replay()[:, -1:], expected, is_quantized or cache.dtype.itemsize < 4)
            compile_cache.set_marker(verification)
        return replay

    def run_model(self, idx: Tensor, pos: Tensor, cache: BatchCache, last_only: bool) -> Tensor:
        try:
            return self.trace_forward(
                idx.contiguous(), pos.contiguous(), cache, last_only
            )().clone()
        except EngineError:  # an edit may use an operation only for several tokens
            return super().run_model(idx, pos, cache, last_only)

    def compute_step_logits(self, state: DecodeState) -> Tensor:
        return self.steps[state]()[:, 0]
