"""The Triton engine: fused kernels for the stock architectures, and one CUDA graph for a step."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from nanogqa.formats.architecture import Probe
from nanogqa.inference.cache import BatchCache, allocate_cache
from nanogqa.inference.cuda import graph, sampling, tiles
from nanogqa.inference.cuda.attention import DecodeAttention, Positions, PrefillAttention
from nanogqa.inference.cuda.forward import run_blocks
from nanogqa.inference.cuda.linear import Linear
from nanogqa.inference.cuda.pdl import supports_pdl
from nanogqa.inference.cuda.step_buffers import StepBuffers
from nanogqa.inference.engine import (
    DecodeState,
    EngineError,
    Segment,
    get_hook_reason,
    get_module_identity,
    verify_logits,
)
from nanogqa.inference.generator import create_decode_state, prefill_sequences
from nanogqa.inference.quantization import Int8Linear
from nanogqa.inference.sampler import is_stock_sampler
from nanogqa.inference.weights import MeanCenteredLMHead
from nanogqa.model import GPT, Sampler

MAX_STEP_COUNT = 16
MAX_GRAPHS = 8  # the least recently used one is dropped
VERIFICATION_LENGTH = 5  # tokens
FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def prefill_segments(
    model: GPT, segments: Sequence[Segment], cache: BatchCache, last_only: bool
) -> Tensor:
    attention = PrefillAttention(model, cache, segments)
    tokens = torch.cat([segment.tokens for segment in segments])
    stream = run_blocks(model, tokens, attention.positions.values, attention, "cublas", pdl=False)
    hidden = stream.normalize(model.ln_f)
    if last_only:
        last_indices = torch.tensor([len(segment.tokens) for segment in segments]).cumsum(0) - 1
        hidden = hidden[last_indices.to(model.device, non_blocking=True)]
    return model.lm_head(hidden)[:, : model.config.vocab_size]


class DecodeGraph:
    """One decode step from tokens to tokens, on buffers of its own, for any cache of its plan."""

    def __init__(self, model: GPT, state: DecodeState, plan: tiles.DecodePlan, pdl: bool) -> None:
        batch_size = len(state.tokens)
        self.model = model
        self.pdl = pdl and plan.gains_from_pdl
        self.sampler = state.sampler
        self.is_stock_sampler = is_stock_sampler(state.sampler)
        self.attention = DecodeAttention(model, batch_size, plan, self.pdl)
        self.buffers = StepBuffers(batch_size, MAX_STEP_COUNT, state.eos_ids, model.device)
        self.backend = tiles.select_backend(model, batch_size)
        self.bound_state: Callable[[], DecodeState | None] = lambda: None
        self.finished_count = 0
        self.replay: Callable[[], Tensor] | None = None

    def compute_logits(self) -> Tensor:
        """Logits (B, vocab_size). A mean-centered head's offset is left out: no sample needs it."""
        model = self.model
        positions = self.buffers.positions
        attend = partial(self.attention, positions=Positions(positions, model.rope, positions))
        stream = run_blocks(model, self.buffers.tokens, positions, attend, self.backend, self.pdl)
        head = model.lm_head
        linear = cast(Linear, head.centered) if isinstance(head, MeanCenteredLMHead) else head
        return stream.project(model.ln_f, linear, "none", torch.float32)[
            :, : model.config.vocab_size
        ]

    def sample_and_advance(self, logits: Tensor) -> None:
        uniform = self.buffers.uniform[0]
        if self.is_stock_sampler and sampling.can_fuse_sampler(self.sampler, logits.size(1)):
            tokens = sampling.sample_tokens(logits, self.sampler, uniform, self.pdl)
        else:
            tokens = self.sampler(logits, uniform[:, None]).to(torch.long).contiguous()
        self.buffers.advance(tokens, self.attention.layouts, self.pdl)

    def run_captured_part(self) -> Tensor:
        """A user's own sampler may keep Python state, so it stays outside the graph."""
        logits = self.compute_logits()
        if self.is_stock_sampler:
            self.sample_and_advance(logits)
        return logits

    def load_state(self, state: DecodeState) -> None:
        buffers = self.buffers
        if self.bound_state() is not state:
            self.bound_state = weakref.ref(state)
            self.attention.bind_cache(state.cache)
            buffers.finished.zero_()
            self.finished_count = 0
        if len(state.finished_rows) > self.finished_count:
            self.finished_count = len(state.finished_rows)
            rows = torch.tensor(list(state.finished_rows))
            buffers.finished.index_fill_(0, rows.to(self.model.device, non_blocking=True), True)
        buffers.tokens.copy_(state.tokens[:, 0])
        buffers.positions.copy_(state.positions[:, 0])
        buffers.step.zero_()

    def capture(self, state: DecodeState) -> Tensor:
        """Capture the graph, and return the logits of its first replay, for `state`."""

        def run() -> Tensor:
            if not (self.buffers.tokens.is_cuda and torch.cuda.is_current_stream_capturing()):
                self.load_state(state)  # so that each pass before the capture is the same step
            return self.run_captured_part()

        if self.model.device.type != "cuda":  # Triton's interpreter
            return run()
        self.replay = graph.GraphCapturer().capture(run)
        self.load_state(state)
        return self.replay()

    def run(self, state: DecodeState, uniform: Tensor) -> Tensor:
        self.load_state(state)
        self.buffers.uniform[: len(uniform)] = uniform
        for _ in range(len(uniform)):
            logits = self.replay() if self.replay else self.run_captured_part()
            if not self.is_stock_sampler:
                self.sampler = state.sampler
                self.sample_and_advance(logits)
        return self.buffers.output[: len(uniform)].clone()


class TritonEngine:
    name = "triton"
    prefill_chunk_size = 8192
    max_step_count = MAX_STEP_COUNT
    min_shared_length = 256  # a shorter one saves less time than its extra kernels take
    has_fixed_batch = True

    def __init__(self, model: GPT, probe: Probe) -> None:
        if not probe.is_stock:
            raise EngineError("model.py differs from the stock architectures")
        if model.activation_dtype not in FLOAT_DTYPES:
            raise EngineError(f"it has no kernels for {model.activation_dtype}")
        self.model = model
        self.config = replace(model.config)
        self.module_types = {name: type(module) for name, module in probe.model.named_modules()}
        self.pdl = supports_pdl(model.device)
        self.identity: object = None
        self.graphs: dict[object, DecodeGraph] = {}
        self.graph_of_state: weakref.WeakKeyDictionary[DecodeState, DecodeGraph]
        self.graph_of_state = weakref.WeakKeyDictionary()

    def get_unsupported_reason(self, model: GPT) -> str | None:
        if model.config != self.config:
            return "its config was changed after loading"
        modules = dict(model.named_modules())
        if type(modules["lm_head"]) is MeanCenteredLMHead:
            modules["lm_head"] = modules.pop("lm_head.centered")
        for name in sorted((modules.keys() | self.module_types.keys()) - {""}):
            module = modules.get(name)
            module_type = nn.Linear if type(module) is Int8Linear else type(module)
            if module is None or module_type is not self.module_types.get(name):
                return f"{name} was replaced"
            if not self.has_kernel(module):
                return f"the Triton kernels cannot run {name}: {module}"
        return get_hook_reason(model)

    def has_kernel(self, module: nn.Module) -> bool:
        parameters = list(module.parameters(recurse=False))
        if type(module) in (nn.RMSNorm, nn.LayerNorm):
            if module.weight is None or module.eps != self.config.norm_eps:
                return False
        elif parameters and type(module) not in (nn.Linear, Int8Linear, nn.Embedding):
            return False
        dtype = self.model.wte.weight.dtype
        return all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in parameters)

    def use_device(self) -> torch.cuda.device_of:
        """Triton launches on the current device, which another model may have changed."""
        return torch.cuda.device_of(self.model.wte.weight)

    def prepare(self, state: DecodeState, step_count: int) -> None:
        identity = get_module_identity(self.model)
        if identity != self.identity:
            self.identity = identity
            self.graphs.clear()
        plan = tiles.get_decode_plan(self.model, state.cache)
        sampler_key = state.sampler if is_stock_sampler(state.sampler) else None
        key = len(state.tokens), plan, sampler_key, tuple(state.eos_ids)
        with self.use_device():
            decode_graph = self.graphs.pop(key, None) or self.build_graph(state, plan)
        self.graphs[key] = decode_graph
        if len(self.graphs) > MAX_GRAPHS:
            del self.graphs[next(iter(self.graphs))]
        self.graph_of_state[state] = decode_graph

    def build_graph(self, state: DecodeState, plan: tiles.DecodePlan) -> DecodeGraph:
        """Capture on a small scratch cache, and compare a prefill and a step with the model."""
        model = self.model
        batch_size = len(state.tokens)
        position = min(VERIFICATION_LENGTH, model.config.block_size) - 1
        shared_length = position if plan.shared_splits else 0
        generator = torch.Generator().manual_seed(0)
        idx = torch.randint(
            model.config.vocab_size, (batch_size, position + 1), generator=generator
        )
        idx[:, :shared_length] = idx[0, :shared_length].clone()
        idx = idx.to(model.device)
        cache = allocate_cache(model, batch_size, position + 1, shared_length, plan.cache_dtype)
        trial = create_decode_state(model, state.prompts, cache, Sampler())
        trial.tokens.copy_(idx[:, -1:])
        trial.positions.fill_(position)
        try:
            if shared_length:
                prefill_sequences(self, {0: idx[0, :-1]}, cache.view_shared())
            elif position:
                prefill_sequences(self, dict(enumerate(idx[:, :-1])), cache)
            decode_graph = DecodeGraph(model, state, plan, self.pdl)
            logits = decode_graph.capture(trial)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton's compiler, ptxas and the driver share no base class
            cause = str(error).strip().splitlines()[-1:] or [type(error).__name__]
            raise EngineError(f"its kernels failed to compile or launch ({cause[0]})") from error
        is_rounded = min(model.activation_dtype.itemsize, plan.cache_dtype.itemsize) < 4
        verify_logits(logits, model(idx, last_only=True)[:, 0], is_rounded)
        return decode_graph

    def prefill(self, segments: Sequence[Segment], cache: BatchCache, last_only: bool) -> Tensor:
        with self.use_device():
            return prefill_segments(self.model, segments, cache, last_only)

    def decode_step(self, state: DecodeState, uniform: Tensor) -> Tensor:
        with self.use_device():
            return self.graph_of_state[state].run(state, uniform)
