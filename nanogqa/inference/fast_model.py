"""FastGPT: the model with a `stream` that decodes a whole batch through an engine."""

import weakref
from collections.abc import Iterator, Sequence, Set
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor

from nanogqa.formats.architecture import Probe
from nanogqa.inference.cache import BatchCache, allocate_cache, get_stored_shapes
from nanogqa.inference.engine import DecodeState, Engine, EngineError
from nanogqa.inference.generator import (
    BatchGenerator,
    are_all_equal,
    create_decode_state,
    pack_segments,
    read_ahead,
)
from nanogqa.inference.sampler import select_sampler
from nanogqa.inference.selection import (
    EngineConfig,
    has_stock_generate_loop,
    select_engine,
    select_fallback,
)
from nanogqa.inference.torch_engine import EagerEngine
from nanogqa.model import GPT, GPTConfig, KVCache, Sampler
from nanogqa.utils.console import log_message
from nanogqa.utils.hardware import avoid_cudnn_attention

MAX_LOGITS = 2**24  # elements that scoring holds at once


class FastGPT(GPT):
    """Its forward pass is GPT's. The engine is chosen on first use, and then kept."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config)
        self.engine_config = EngineConfig()
        self.last_engine_name = "torch"  # of the engine that ran the latest request
        self.selected_engine: tuple[object, Engine] | None = None  # with its device and dtype
        self.reported_reasons: set[str] = set()

    def __getstate__(self) -> dict[str, object]:
        """A copy selects its own engine: graphs and traces address the original's weights."""
        return dict(super().__getstate__()) | {"selected_engine": None}  # type: ignore[no-untyped-call]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:  # an edit may change the parameters
        with nullcontext() if torch.compiler.is_compiling() else avoid_cudnn_attention():
            return super().forward(*args, **kwargs)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))

    @cached_property
    def probe(self) -> Probe:
        return Probe(self.config)

    @cached_property
    def has_batch_generator(self) -> bool:
        """If model.py's cache or generate loop is edited, only that loop runs."""
        if has_stock_generate_loop(self.probe):
            return True
        reason = "model.py's KV cache or generate loop differs from the stock one"
        config = self.engine_config
        config.require_fallback_allowed(reason)
        if config.cache_dtype or config.attention == "triton":
            raise ValueError(f"{reason}, so it needs cache=float and attention=sdpa")
        log_message(f"Decoding with model.py's own loop, because {reason}.")
        return False

    def get_weak_proxy(self) -> GPT:
        """For the engine. With a reference cycle, `del model` would not free the weights."""
        return cast(GPT, weakref.proxy(self))

    def get_engine(self) -> Engine:
        placement = self.device, self.activation_dtype
        if self.selected_engine is None or self.selected_engine[0] != placement:
            engine = select_engine(self.get_weak_proxy(), self.probe, self.engine_config)
            self.selected_engine = placement, engine
        return self.selected_engine[1]

    def prepare_engine(self, state: DecodeState, step_count: int) -> Engine:
        """The model's engine, or eager PyTorch while it has a hook or a swapped module."""
        engine = self.get_engine()
        reason = engine.get_unsupported_reason(self)
        if reason:
            self.engine_config.require_fallback_allowed(reason)
            if reason not in self.reported_reasons:
                self.reported_reasons.add(reason)
                log_message(f"Falling back to eager PyTorch, because {reason}.")
            engine = EagerEngine(self)
        try:
            engine.prepare(state, step_count)
        except EngineError as error:
            config = self.engine_config
            if engine.name == "triton":  # the torch engine must not use the kernel that failed
                config = replace(config, attention="sdpa")
            engine = select_fallback(
                engine.name, str(error), self.get_weak_proxy(), self.probe, config
            )
            self.selected_engine = (self.device, self.activation_dtype), engine
            engine.prepare(state, step_count)
        self.last_engine_name = engine.name
        return engine

    def new_cache(self, batch_size: int, length: int, shared_length: int = 0) -> KVCache:
        """The first `shared_length` tokens are stored once for all sequences."""
        if not self.has_batch_generator:
            return super().new_cache(batch_size, length)
        dtype = self.engine_config.cache_dtype or self.activation_dtype
        return allocate_cache(self, batch_size, length, shared_length, dtype)

    def cache_shape(self, prompts: list[list[int]], max_new_tokens: int) -> tuple[int, ...]:
        batch_size, length = super().cache_shape(prompts, max_new_tokens)
        prompt_length = len(prompts[0])
        is_shared = (
            batch_size > 1
            and are_all_equal(prompts)
            and length == prompt_length + max_new_tokens  # no sequence restarts
            and not prompt_length <= self.config.short_context < length - 1  # nor for LongRoPE
            and self.has_batch_generator
            and prompt_length >= self.get_engine().min_shared_length
        )
        return batch_size, length, prompt_length if is_shared else 0

    def prepare_scoring_engine(self, cache: KVCache) -> Engine:
        """The engine for prefills. It may overwrite position 0 of `cache`, which has one row."""
        self.eval()
        if not isinstance(cache, BatchCache):
            return EagerEngine(self)
        return self.prepare_engine(create_decode_state(self, [[0]], cache, Sampler(0)), 0)

    def get_scoring_chunk_size(self, engine: Engine) -> int:
        """The most tokens in a prefill that returns the logits of every token."""
        return min(max(1, MAX_LOGITS // self.config.vocab_size), engine.prefill_chunk_size)

    @torch.no_grad()
    def iterate_logits(self, ids: Tensor) -> Iterator[Tensor]:
        """The float32 logits after each token of `ids` (T,), from a prefill, in bounded chunks."""
        cache = self.new_cache(1, len(ids))
        engine = self.prepare_scoring_engine(cache)
        sequences = {0: ids.to(self.device)}
        chunk_size = self.get_scoring_chunk_size(engine)
        for segments in pack_segments(sequences, chunk_size, self.config.short_context):
            yield engine.prefill(segments, cast(BatchCache, cache), last_only=False).float()

    def score_tokens(self, ids: Tensor) -> Tensor:
        """All of `iterate_logits`, as one tensor (T, vocab_size)."""
        return torch.cat(list(self.iterate_logits(ids)))

    def stream(
        self,
        prompts: list[list[int]],
        max_new_tokens: int,
        sampler: Sampler,
        cache: KVCache,
        finished_rows: Set[int] = frozenset(),
        eos_ids: Sequence[int] = (),
    ) -> Iterator[Tensor]:
        """Compile and capture now. The iterator then prefills, and yields each step's tokens (B,).

        A row's tokens are unspecified once it is in `finished_rows` or has sampled an `eos_id`.
        """
        if not self.has_batch_generator:
            return super().stream(prompts, max_new_tokens, sampler, cache, finished_rows, eos_ids)
        if not isinstance(cache, BatchCache):
            cache = BatchCache.wrap([layer.data if layer else None for layer in cache.layers])
        batch_size, length, shared_length = self.cache_shape(prompts, max_new_tokens)
        shapes = [layer and layer.data.shape for layer in cache.view(slice(None), length).layers]
        expected = get_stored_shapes(self, batch_size, length - cache.shared_length, cache.dtype)
        if shapes != expected or cache.shared_length not in (0, shared_length):
            arguments = batch_size, length, shared_length
            raise ValueError(f"these prompts need this model's new_cache{arguments}")
        self.eval()
        block_size = self.config.block_size
        prompts = [prompt[-block_size:] for prompt in prompts]
        sampler = select_sampler(sampler, self.device)
        state = create_decode_state(self, prompts, cache, sampler, eos_ids, finished_rows)
        with torch.no_grad():
            engine = self.prepare_engine(state, max_new_tokens)
        return self.iterate_tokens(engine, state, max_new_tokens)

    def iterate_tokens(
        self, engine: Engine, state: DecodeState, step_count: int
    ) -> Iterator[Tensor]:
        """Being a method, this generator keeps the model alive for its engine."""
        generator = BatchGenerator(engine, state, self.config.block_size)
        yield from read_ahead(generator.generate_blocks(step_count))
