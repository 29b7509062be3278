"""The engine that runs the model's own modules, and so follows any edit to model.py."""

from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from nanogqa.formats.architecture import Probe
from nanogqa.inference.attention_backend import (
    AttentionBackend,
    attend_shared_prompt,
    copy_with_submodules,
    replace_attention_backend,
)
from nanogqa.inference.cache import BatchCache
from nanogqa.inference.cuda import graph
from nanogqa.inference.engine import (
    DecodeState,
    Segment,
    get_hook_reason,
    get_module_identity,
    get_swapped_attention_reason,
)
from nanogqa.model import GPT
from nanogqa.utils.compiler import compile_module
from nanogqa.utils.console import log_message

MIN_LAYER_STEPS_TO_COMPILE = 400_000  # decode steps x layers, which then take minutes


def get_length_bucket(length: int) -> int:
    """Round up to one of four lengths an octave, so steps of fixed shape read little padding."""
    step = max(128, 2 ** (length.bit_length() - 3))
    return -(-length // step) * step


def group_segments(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Segments of adjacent rows that cover the same positions form one batch."""
    batches: list[list[Segment]] = []
    next_key = None
    for segment in segments:
        if (segment.row, segment.start, len(segment.tokens)) != next_key:
            batches.append([])
        batches[-1].append(segment)
        next_key = segment.row + 1, segment.start, len(segment.tokens)
    return batches


class EagerEngine:
    """Calls the model and nothing else. It runs any model, with its hooks."""

    name = "torch"
    prefill_chunk_size = 2048
    max_step_count = 1
    min_shared_length = 1
    has_fixed_batch = False

    def __init__(self, model: GPT) -> None:
        self.model = model

    def get_unsupported_reason(self, model: GPT) -> str | None:
        return None

    def prepare(self, state: DecodeState, step_count: int) -> None:
        """There is nothing to compile."""

    def run_model(self, idx: Tensor, pos: Tensor, cache: BatchCache, last_only: bool) -> Tensor:
        return self.model(idx, cache=cache, pos=pos, last_only=last_only)

    def prefill(self, segments: Sequence[Segment], cache: BatchCache, last_only: bool) -> Tensor:
        logits = []
        for batch in group_segments(segments):
            start = batch[0].start
            length = len(batch[0].tokens)
            idx = torch.stack([segment.tokens for segment in batch])
            pos = torch.arange(start, start + length, device=idx.device).expand_as(idx)
            rows = slice(batch[0].row, batch[-1].row + 1)
            logits.append(self.run_model(idx, pos, cache.view(rows, start + length), last_only))
        return torch.cat([part.flatten(0, 1) for part in logits])

    def compute_step_logits(self, state: DecodeState) -> Tensor:
        cache = state.cache.view(slice(None), state.max_position + 1)
        return self.model(state.tokens, cache=cache, pos=state.positions, last_only=True)[:, 0]

    def decode_step(self, state: DecodeState, uniform: Tensor) -> Tensor:
        return state.sampler(self.compute_step_logits(state), uniform.T).T


class FixedShapeStep:
    """A decode step on input buffers of its own, with one CUDA graph for each length bucket."""

    def __init__(self, model: GPT, state: DecodeState) -> None:
        self.model = model
        self.tokens = state.tokens.clone()
        self.positions = state.positions.clone()
        self.capturer = graph.GraphCapturer()
        self.graphs: dict[int, Callable[[], Tensor]] = {}

    def run(self, cache: BatchCache, length: int) -> Tensor:
        cache = cache.view(slice(None), length)
        return self.model(self.tokens, cache=cache, pos=self.positions, last_only=True)[:, 0]


class TorchEngine(EagerEngine):
    """Adds to decode steps an attention backend, torch.compile for each block, and CUDA graphs."""

    def __init__(
        self, model: GPT, probe: Probe, use_compile: bool | None, use_triton_attention: bool
    ) -> None:
        """If `use_compile` is None, the first request decides, by its length."""
        super().__init__(model)
        self.probe = probe
        self.use_compile = use_compile
        self.use_triton_attention = use_triton_attention
        self.use_graphs = model.device.type == "cuda"
        self.steps: WeakKeyDictionary[DecodeState, FixedShapeStep] = WeakKeyDictionary()
        self.captured_step: tuple[object, FixedShapeStep] | None = None  # with its memory layout

    def get_unsupported_reason(self, model: GPT) -> str | None:
        return get_hook_reason(model) or get_swapped_attention_reason(model, self.probe)

    def select_backend(self, state: DecodeState) -> AttentionBackend | None:
        if self.use_triton_attention:
            from nanogqa.inference.cuda.attention import create_attention_backend

            return create_attention_backend(self.model, state.cache)
        if state.cache.shared_length and self.probe.has_stock_attention:
            return attend_shared_prompt
        return None

    def build_step(self, state: DecodeState) -> FixedShapeStep:
        backend = self.select_backend(state)
        model = replace_attention_backend(self.model, backend) if backend else self.model
        if self.use_compile:  # all blocks share one compiled graph
            model = copy_with_submodules(model, h=nn.ModuleList(map(compile_module, model.h)))
        return FixedShapeStep(model, state)

    def get_captured_step(self, state: DecodeState) -> FixedShapeStep:
        """The previous request's step if its CUDA graphs address the same memory, or a new one."""
        tensors = [x for layer in state.cache.allocated_layers for x in (layer.data, layer.shared)]
        cache_layout = [(x.data_ptr(), x.shape, x.stride(), x.dtype) for x in tensors]
        layout = get_module_identity(self.model), cache_layout
        if self.captured_step is None or self.captured_step[0] != layout:
            self.captured_step = layout, self.build_step(state)
        return self.captured_step[1]

    def prepare(self, state: DecodeState, step_count: int) -> None:
        if self.use_compile is None:
            self.use_compile = step_count * len(self.model.h) > MIN_LAYER_STEPS_TO_COMPILE
        self.has_fixed_batch = self.use_compile or self.use_graphs
        step = self.get_captured_step(state) if self.use_graphs else self.build_step(state)
        self.steps[state] = step
        if self.has_fixed_batch:
            longest = max(map(len, state.prompts))
            capacity = state.cache.capacity
            lengths = range(min(longest + 1, capacity), min(longest + step_count, capacity) + 1)
            for length in sorted({get_length_bucket(length) for length in lengths}):
                self.run_step(step, state, length)

    def compute_step_logits(self, state: DecodeState) -> Tensor:
        length = state.max_position + 1
        if self.has_fixed_batch:
            length = get_length_bucket(length)
        return self.run_step(self.steps[state], state, length)

    def run_step(self, step: FixedShapeStep, state: DecodeState, length: int) -> Tensor:
        step.tokens.copy_(state.tokens)
        step.positions.copy_(state.positions)
        if self.use_graphs and length not in step.graphs:
            try:
                with torch.cuda.device_of(step.tokens):
                    run = partial(step.run, state.cache, length)
                    step.graphs[length] = step.capturer.capture(run)
            except RuntimeError as error:  # for example, an edit reads a tensor on the host
                self.use_graphs = False
                log_message(f"Decoding without CUDA graphs: {str(error).splitlines()[0]}")
        return step.graphs[length]() if self.use_graphs else step.run(state.cache, length)
