"""Log-probabilities of continuations, in batches, through an engine's prefill.

A batch takes two passes. The first prefills each distinct context once, up to the length of the
shortest and without logits. The second runs the remaining tokens, padded on the right, on copies of
their contexts' keys and values.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import cast

import torch
from torch import Tensor
from tqdm import tqdm

from nanogqa.corpus.batches import IGNORED_TARGET
from nanogqa.inference.cache import BatchCache
from nanogqa.inference.engine import Engine, Segment
from nanogqa.inference.fast_model import FastGPT
from nanogqa.inference.generator import pack_segments, prefill_sequences
from nanogqa.model import KVCache
from nanogqa.utils.console import log_message

MAX_CACHE_TOKENS = 4096  # of one batch, unless a single sequence is longer
MAX_EXCESS_TOKENS = 128  # context tokens in a batch's second pass; about the cost of another batch

type TokenPair = tuple[list[int], list[int]]  # a context of at least one id, and its continuation


@dataclass
class ContinuationScore:
    log_prob: float = 0.0  # in nats, summed over the tokens
    is_greedy: bool = True  # whether each token is the most probable one


@dataclass
class Window:
    """The inputs of one forward pass, whose last positions predict `targets`."""

    inputs: tuple[int, ...]
    targets: list[int]
    score: ContinuationScore  # shared by all windows of a pair

    @property
    def context_length(self) -> int:
        """The inputs before the first scored position."""
        return len(self.inputs) - len(self.targets)


type Row = list[Window]  # windows with equal inputs, such as one-token answers to one question


def split_into_windows(
    pair: TokenPair, score: ContinuationScore, block_size: int
) -> Iterator[Window]:
    """Each window scores up to block_size tokens, after as many earlier tokens as fit."""
    context, continuation = pair
    ids = context + continuation
    for start in range(len(context), len(ids), block_size):
        end = min(start + block_size, len(ids))
        yield Window(tuple(ids[max(0, end - 1 - block_size) : end - 1]), ids[start:end], score)


def group_into_batches(windows: list[Window], short_context: int) -> Iterator[list[Row]]:
    """Contexts of similar lengths form a batch, and equal contexts are adjacent.

    A row past `short_context` has LongRoPE's long factors at every position, so it is alone.
    """
    rows: defaultdict[tuple[int, tuple[int, ...]], Row] = defaultdict(list)
    for window in windows:
        rows[window.context_length, window.inputs].append(window)
    batch: list[Row] = []
    max_length = 0
    context_tokens = 0
    for context_length, inputs in sorted(rows, reverse=True):
        cache_tokens = (len(batch) + 1) * max(max_length, len(inputs))
        excess_tokens = context_tokens - len(batch) * context_length
        is_full = cache_tokens > MAX_CACHE_TOKENS or excess_tokens > MAX_EXCESS_TOKENS
        if batch and (is_full or max(max_length, len(inputs)) > short_context):
            yield batch
            batch = []
            max_length = 0
            context_tokens = 0
        batch.append(rows[context_length, inputs])
        max_length = max(max_length, len(inputs))
        context_tokens += context_length
    if batch:
        yield batch


def prefill_contexts(
    engine: Engine, cache: BatchCache, rows: list[Row], length: int, device: torch.device
) -> None:
    """Fill the first `length` positions of each row. Equal prefixes are computed once."""
    prefixes = [row[0].inputs[:length] for row in rows]
    prefix_indices = {prefix: index for index, prefix in enumerate(dict.fromkeys(prefixes))}
    ids = torch.tensor(list(prefix_indices), device=device)
    prefill_sequences(engine, dict(enumerate(ids)), cache)
    source_rows = torch.tensor([prefix_indices[prefix] for prefix in prefixes], device=device)
    for layer in cache.view(slice(None), length).allocated_layers:
        layer.data.copy_(layer.data[:, source_rows])


def pad_rows(rows: list[Row], length: int) -> tuple[Tensor, Tensor]:
    """The inputs (rows, length) and the targets (windows, length), padded on the right."""
    inputs = []
    targets = []
    for row in rows:
        padding_length = length - len(row[0].inputs)
        inputs.append([*row[0].inputs, *[0] * padding_length])
        for window in row:
            context_targets = [IGNORED_TARGET] * window.context_length
            targets.append(context_targets + window.targets + [IGNORED_TARGET] * padding_length)
    return torch.tensor(inputs), torch.tensor(targets)


def score_rows(
    model: FastGPT, engine: Engine, cache: KVCache, rows: list[Row], first_row: int, start: int
) -> None:
    """Run the rows from position `start`, and add to their windows' scores.

    `rows[0]` is the longest, and its index in the cache is `first_row`.
    """
    length = len(rows[0][0].inputs)
    inputs, targets = (tensor.to(model.device) for tensor in pad_rows(rows, length))
    row_indices = inputs.new_tensor([[index] for index, row in enumerate(rows) for _ in row])
    log_probs = torch.zeros_like(targets, dtype=torch.float32)  # (windows, length)
    top_tokens = torch.zeros_like(targets)
    chunk_size = model.get_scoring_chunk_size(engine)
    for (chunk,) in pack_segments({0: inputs[0, start:]}, chunk_size, model.config.short_context):
        position = start + chunk.start
        columns = slice(position, position + len(chunk.tokens))
        segments = [
            Segment(first_row + index, position, tokens)
            for index, tokens in enumerate(inputs[:, columns])
        ]
        logits = engine.prefill(segments, cast(BatchCache, cache), last_only=False)
        distributions = logits.float().log_softmax(-1).unflatten(0, (len(rows), -1))
        offsets = torch.arange(distributions.size(1), device=model.device)
        log_probs[:, columns] = distributions[row_indices, offsets, targets[:, columns]]
        top_tokens[:, columns] = distributions.max(-1).indices[row_indices, offsets]
    is_ignored = targets == IGNORED_TARGET
    sums = log_probs.masked_fill(is_ignored, 0).cpu().double().sum(-1).tolist()
    are_greedy = (is_ignored | (top_tokens == targets)).all(-1).tolist()
    windows = chain.from_iterable(rows)
    for window, log_prob, is_greedy in zip(windows, sums, are_greedy, strict=True):
        window.score.log_prob += log_prob
        window.score.is_greedy &= is_greedy


def score_batch(model: FastGPT, engine: Engine, batch: list[Row]) -> None:
    rows = sorted(batch, key=lambda row: len(row[0].inputs), reverse=True)  # for less padding
    cache = model.new_cache(len(rows), len(rows[0][0].inputs))
    start = 0
    if isinstance(cache, BatchCache):  # the rows of an edited cache may not be safe to copy
        start = min(row[0].context_length for row in rows)
        if start <= model.config.short_context < cache.capacity:  # see GPT.get_rope_table
            start = 0
        if start:
            prefill_contexts(engine, cache, rows, start, model.device)
    first_row = 0
    while first_row < len(rows):
        token_count = len(rows[first_row][0].inputs) - start
        row_count = max(1, model.get_scoring_chunk_size(engine) // token_count)
        score_rows(model, engine, cache, rows[first_row : first_row + row_count], first_row, start)
        first_row += row_count


@torch.no_grad()
def score_token_pairs(model: FastGPT, pairs: Sequence[TokenPair]) -> list[ContinuationScore]:
    """A pair that exceeds block_size loses the start of its context, with one warning."""
    block_size = model.config.block_size
    cropped_count = sum(
        len(context) > 1 and len(context) + len(continuation) > block_size + 1
        for context, continuation in pairs
    )
    if cropped_count:
        log_message(
            f"{cropped_count} of {len(pairs)} contexts are cropped on the left, "
            f"to fit block_size={block_size}."
        )
    scores = [ContinuationScore() for _ in pairs]
    windows = [
        window
        for pair, score in zip(pairs, scores, strict=True)
        for window in split_into_windows(pair, score, block_size)
    ]
    engine = model.prepare_scoring_engine(model.new_cache(1, 1))
    batches = list(group_into_batches(windows, model.config.short_context))
    for batch in tqdm(batches, "scoring", leave=False, delay=1):
        score_batch(model, engine, batch)
    return scores
