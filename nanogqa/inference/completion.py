"""Continues a batch of prompts as text, and times it."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from nanogqa.inference.cache import BatchCache, get_slot_size
from nanogqa.inference.detokenizer import IncrementalDetokenizer
from nanogqa.inference.fast_model import FastGPT
from nanogqa.inference.generator import are_all_equal
from nanogqa.model import GPTConfig, Sampler
from nanogqa.tokenizer import Tokenizer
from nanogqa.utils import hardware
from nanogqa.utils.console import log_message
from nanogqa.utils.sizes import count_cache_bytes, count_mha_cache_vectors, count_parameters


@dataclass
class Report:
    """What `sample.py --json` prints. docs/decoding.md explains each key."""

    samples: list[str]
    tokens: list[list[int]]
    engine: str
    prompt_tokens: int
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    decode_bytes_per_s: float
    warmup_s: float
    kv_cache_bytes: int
    kv_bytes_per_token: int
    mha_kv_cache_bytes: int
    n_head: int
    n_kv_head: int
    bandwidth_share: float | None = None  # sample.py measures the bandwidth of a CUDA device


def check_generation_memory(
    config: GPTConfig, batch_size: int, cached_tokens: int, new_tokens: int, device: torch.device
) -> None:
    """A lower bound, for `cached_tokens` over the whole batch and `new_tokens` in each sequence."""
    hardware.require_memory(
        device,
        "Lower num_samples, max_new_tokens or the prompts' length.",
        weights=count_parameters(config) * 2,
        cache=count_cache_bytes(config, cached_tokens, 2),
        output=8 * batch_size * (new_tokens + config.vocab_size),
    )


def count_streamed_weight_bytes(model: FastGPT) -> int:
    """What a decode step reads: all but the tables of which it needs one row."""
    is_tied = id(model.wte.weight) in map(id, model.lm_head.parameters())
    tables: list[torch.Tensor | None] = [] if is_tied else [model.wte.weight]
    tables += [model.rope, model.long_rope] if model.wpe is None else [model.wpe.weight]
    return model.nbytes - sum(table.nbytes for table in tables if table is not None)


class Completion:
    def __init__(
        self,
        model: FastGPT,
        tokenizer: Tokenizer,
        prompts: list[list[int]],
        max_new_tokens: int,
        sampler: Sampler,
        stops: Sequence[str],
        eos_ids: Sequence[int],
    ) -> None:
        """Allocate the cache and warm up."""
        start_time = hardware.get_synchronized_time(model.device)
        self.model = model
        self.prompts = prompts
        cache_arguments = model.cache_shape(prompts, max_new_tokens)
        block_size = model.config.block_size
        longest = max(map(len, prompts))
        if longest > block_size:
            log_message(
                f"A prompt of {longest} tokens is cropped to its last {block_size} (block_size)."
            )
        distinct_prompts = prompts[:1] if are_all_equal(prompts) else prompts
        self.prompt_tokens = sum(min(len(prompt), block_size) for prompt in distinct_prompts)
        self.sequences = [IncrementalDetokenizer(tokenizer, p, stops, eos_ids) for p in prompts]
        self.cache = model.new_cache(*cache_arguments)
        self.finished_rows: set[int] = set()
        self.step_counts = [0] * len(prompts)  # of each sequence, with the prefill
        self.stream = model.stream(
            prompts, max_new_tokens, sampler, self.cache, self.finished_rows, eos_ids
        )
        self.engine_name = model.last_engine_name
        self.warmup_seconds = hardware.get_synchronized_time(model.device) - start_time
        self.prefill_seconds = 0.0
        self.decode_seconds = 0.0

    def iterate_steps(self) -> Iterator[None]:
        """Decode, and yield after each step."""
        start_time = time.perf_counter()
        for step, tokens in enumerate(self.stream):
            if step == 0:
                self.prefill_seconds = time.perf_counter() - start_time
            for row, token in enumerate(tokens.tolist()):
                sequence = self.sequences[row]
                if not sequence.is_finished:
                    sequence.add(token)
                    self.step_counts[row] += 1
                    if sequence.is_finished:
                        self.finished_rows.add(row)
            yield
            if len(self.finished_rows) == len(self.sequences):
                break
        self.decode_seconds = time.perf_counter() - start_time - self.prefill_seconds

    def finish_decoding(self) -> list[str]:
        """Decode until every sequence has finished, and return their texts."""
        for _ in self.iterate_steps():
            pass
        return [sequence.read(final=True) for sequence in self.sequences]

    def count_read_cache_tokens(self, shared_length: int) -> int:
        """The cached tokens that the decode steps read. A shared prompt counts once a step."""
        block_size = self.model.config.block_size
        total = shared_length * (max(self.step_counts) - 1)
        for prompt, step_count in zip(self.prompts, self.step_counts, strict=True):
            length = min(len(prompt), block_size)
            for _ in range(step_count - 1):
                length = (block_size // 2 if length == block_size else length) + 1
                total += length - shared_length
        return total

    def build_report(self) -> Report:
        config = self.model.config
        layers = [layer.data for layer in self.cache.layers if layer]
        bytes_per_token = sum(data[:, 0, :, 0].nbytes for data in layers)
        dtype = layers[0].dtype
        mha_slot_count = count_mha_cache_vectors(config)
        mha_bytes_per_token = (
            mha_slot_count * get_slot_size(config.head_dim, dtype) * dtype.itemsize
        )
        shared_length = self.cache.shared_length if isinstance(self.cache, BatchCache) else 0
        cache_tokens = shared_length + max(data.size(1) * data.size(3) for data in layers)
        decoded_tokens = sum(self.step_counts) - len(self.prompts)  # the prefill gives the first
        read_bytes = (max(self.step_counts) - 1) * count_streamed_weight_bytes(self.model)
        read_bytes += bytes_per_token * self.count_read_cache_tokens(shared_length)
        return Report(
            samples=[sequence.text for sequence in self.sequences],
            tokens=[sequence.tokens for sequence in self.sequences],
            engine=self.engine_name,
            prompt_tokens=self.prompt_tokens,
            prefill_tokens_per_s=self.prompt_tokens / self.prefill_seconds,
            decode_tokens_per_s=decoded_tokens / self.decode_seconds,
            decode_bytes_per_s=read_bytes / self.decode_seconds,
            warmup_s=self.warmup_seconds,
            kv_cache_bytes=self.cache.nbytes,
            kv_bytes_per_token=bytes_per_token,
            mha_kv_cache_bytes=mha_bytes_per_token * cache_tokens,
            n_head=config.n_head,
            n_kv_head=config.n_kv_head,
        )
