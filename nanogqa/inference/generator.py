"""The generate loop for a batch: prompts of any lengths, a shared prompt, and early stops."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from nanogqa.inference.cache import BatchCache
from nanogqa.inference.engine import DecodeState, Engine, Segment
from nanogqa.model import GPT, Sampler

HOST_BLOCK_STEPS = 16  # steps whose tokens the host reads from an accelerator at once
COMPACTION_THRESHOLD = 0.75  # finished sequences leave the batch once this share or less is active


def are_all_equal(prompts: Sequence[list[int]]) -> bool:
    return all(prompt == prompts[0] for prompt in prompts)


def pack_segments(
    sequences: dict[int, Tensor], chunk_size: int, short_context: int
) -> Iterator[list[Segment]]:
    """Split each cache row's tokens into segments, in chunks of at most `chunk_size` tokens.

    The exception is the first chunk of a sequence past `short_context`: see GPT.get_rope_table.
    """
    chunk: list[Segment] = []
    token_count = 0
    for row, tokens in sequences.items():
        first_length = short_context + 1 if len(tokens) > short_context else 0
        if first_length:
            yield [Segment(row, 0, tokens[:first_length])]
        for start in range(first_length, len(tokens), chunk_size):
            segment = Segment(row, start, tokens[start : start + chunk_size])
            if token_count + len(segment.tokens) > chunk_size:
                yield chunk
                chunk = []
                token_count = 0
            chunk.append(segment)
            token_count += len(segment.tokens)
    if chunk:
        yield chunk


def prefill_sequences(engine: Engine, sequences: dict[int, Tensor], cache: BatchCache) -> Tensor:
    """Write each sequence from position 0 of its row, and return the logits after each."""
    last_logits: dict[int, Tensor] = {}
    short_context = engine.model.config.short_context
    for segments in pack_segments(sequences, engine.prefill_chunk_size, short_context):
        logits = engine.prefill(segments, cache, last_only=True)
        last_logits.update(zip([segment.row for segment in segments], logits, strict=True))
    return torch.stack([last_logits[row] for row in sequences])


def create_decode_state(
    model: GPT,
    prompts: Sequence[list[int]],
    cache: BatchCache,
    sampler: Sampler,
    eos_ids: Sequence[int] = (),
    finished_rows: Set[int] = frozenset(),
) -> DecodeState:
    """Until the prefill, each sequence has an arbitrary token at its first unshared position."""
    tokens = torch.arange(len(prompts), device=model.device)[:, None] % model.config.vocab_size
    position = cache.shared_length
    positions = torch.full_like(tokens, position)
    return DecodeState(prompts, cache, tokens, positions, position, sampler, eos_ids, finished_rows)


def read_ahead(blocks: Iterator[Tensor]) -> Iterator[Tensor]:
    """Each step's tokens on the CPU. While they are read, the device has the next steps queued."""
    first_block = next(blocks)
    yield from first_block.cpu()
    if first_block.is_cpu:
        yield from chain.from_iterable(blocks)
        return
    copies: list[tuple[Tensor, torch.Event]] = []
    while True:
        group: list[Tensor] = []
        for block in blocks:
            group.append(block)
            if sum(map(len, group)) >= HOST_BLOCK_STEPS:
                break
        if group:
            tokens = torch.cat(group).to("cpu", non_blocking=True)
            copied = torch.Event(first_block.device)
            copied.record(torch.accelerator.current_stream(first_block.device))
            copies.append((tokens, copied))
        if not copies:
            return
        if len(copies) > 1 or not group:
            tokens, copied = copies.pop(0)
            copied.synchronize()
            yield from tokens.clone()  # so that the pinned memory is reused


class BatchGenerator:
    """As in GPT.decode_tokens, a sequence that fills block_size restarts from its newest half.

    With LongRoPE, a sequence that fills short_context restarts too, from all of its tokens.
    """

    def __init__(self, engine: Engine, state: DecodeState, block_size: int) -> None:
        self.engine = engine
        self.state = state
        short_context = min(engine.model.config.short_context, block_size)
        # A length at which a sequence restarts -> the tokens that it keeps.
        self.kept_lengths = {short_context: short_context} | {block_size: block_size // 2}
        self.finished_rows = state.finished_rows
        self.batch_size = len(state.prompts)
        self.active_rows = list(range(self.batch_size))  # the request's row for each of the state's
        self.lengths = [len(prompt) for prompt in state.prompts]  # `state.positions`, on the host

    def upload_positions(self) -> None:
        self.state.positions.copy_(torch.tensor(self.lengths)[:, None], non_blocking=True)

    def prefill_prompts(self) -> Tensor:
        """Prefill, only once if all prompts are equal, and return each sequence's logits."""
        cache = self.state.cache
        prompts = (
            self.state.prompts[:1] if are_all_equal(self.state.prompts) else self.state.prompts
        )
        ids = torch.from_numpy(np.fromiter(chain.from_iterable(prompts), np.int64))
        sequences = ids.to(self.state.tokens.device).split([len(prompt) for prompt in prompts])
        target = cache.view_shared() if cache.shared_length else cache
        logits = prefill_sequences(self.engine, dict(enumerate(sequences)), target)
        if len(prompts) < self.batch_size and not cache.shared_length:
            for layer in cache.view(slice(None), len(ids)).allocated_layers:
                layer.data[:, 1:] = layer.data[:, :1]
        self.upload_positions()
        return logits.expand(self.batch_size, -1)

    def create_history(self, step_count: int) -> Tensor | None:
        """A ring buffer of the tokens that a restart needs, if a sequence can restart.

        Step i writes row i modulo its length. It is preallocated, because a tensor for each step
        would fragment the heap.
        """
        final_length = max(self.lengths) + step_count - 1
        sizes = [kept + 1 for limit, kept in self.kept_lengths.items() if limit < final_length]
        if not sizes:
            return None
        size = max(sizes)
        tails = [[0] * (size - len(prompt)) + prompt[-size:] for prompt in self.state.prompts]
        return self.state.tokens.new_tensor(tails).T.contiguous()

    def restart_full_sequences(self, history: Tensor, step: int) -> None:
        """The prefill includes the next input, which counts toward LongRoPE's choice of factors."""
        window = history.roll(-step, dims=0).T.contiguous()
        sequences = {}
        for index, length in enumerate(self.lengths):
            if length in self.kept_lengths:
                self.lengths[index] = self.kept_lengths[length]
                sequences[index] = window[self.active_rows[index], -self.lengths[index] - 1 :]
        prefill_sequences(self.engine, sequences, self.state.cache)
        self.upload_positions()

    def compact_batch(self, step_count: int) -> None:
        """Continue with only the unfinished sequences, moved to the front of the cache."""
        state = self.state
        kept = [
            index for index, row in enumerate(self.active_rows) if row not in self.finished_rows
        ]
        for layer in state.cache.view(slice(None), max(self.lengths)).allocated_layers:
            for new_index, old_index in enumerate(kept):
                if new_index != old_index:
                    layer.data[:, new_index] = layer.data[:, old_index]
        self.active_rows = [self.active_rows[index] for index in kept]
        self.lengths = [self.lengths[index] for index in kept]
        self.state = replace(
            state,
            prompts=[state.prompts[index] for index in kept],
            cache=state.cache.view(slice(len(kept)), state.cache.capacity),
            tokens=state.tokens[kept],
            positions=state.positions[kept],
            max_position=max(self.lengths),
            finished_rows=frozenset(),
        )
        self.engine.prepare(self.state, step_count)

    def decode_block(self, step_count: int) -> Tensor:
        """The next tokens (step_count, B) of the whole request."""
        state = self.state
        state.max_position = max(self.lengths)
        # A sequence draws the same numbers whichever others have left the batch.
        uniform = torch.rand(step_count, self.batch_size, device=state.tokens.device)
        is_compacted = len(self.active_rows) < self.batch_size
        block = self.engine.decode_step(
            state, uniform[:, self.active_rows] if is_compacted else uniform
        )
        state.tokens.copy_(block[-1:].T)
        state.positions += step_count
        self.lengths = [length + step_count for length in self.lengths]
        if not is_compacted:
            return block
        full_block = block.new_zeros(step_count, self.batch_size)
        full_block[:, self.active_rows] = block
        return full_block

    @torch.no_grad()
    def generate_blocks(self, step_count: int) -> Iterator[Tensor]:
        """Blocks of tokens (steps, B) on the device, until all sequences have finished."""
        history = self.create_history(step_count)
        logits = self.prefill_prompts()
        block = self.state.sampler(logits, torch.rand(self.batch_size, 1, device=logits.device)).T
        self.state.tokens.copy_(block.T)
        step = 0
        while True:
            if history is not None:
                history[step % len(history) :][: len(block)] = block
            step += len(block)
            yield block
            active_count = self.batch_size - len(self.finished_rows)
            if step == step_count or not active_count:
                return
            count = min(self.engine.max_step_count, step_count - step)
            if history is not None:
                if self.kept_lengths.keys() & self.lengths:
                    self.restart_full_sequences(history, step)
                gaps = (limit - length for limit in self.kept_lengths for length in self.lengths)
                count = min(count, *(gap for gap in gaps if gap > 0))
                count = min(count, len(history) - step % len(history))
            is_sparse = active_count <= COMPACTION_THRESHOLD * len(self.active_rows)
            if is_sparse and not self.engine.has_fixed_batch:
                self.compact_batch(step_count - step)
            block = self.decode_block(count)
