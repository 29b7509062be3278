"""Calibration data, with or without a dataset.

A fit loses any behavior that its data does not exercise. So the data covers many genres, the chat
template, the whole vocabulary, and copying over long distances.
"""

import random
from typing import NamedTuple

import torch
from torch import Tensor

from nanogqa.conversion.budget import FitBudget
from nanogqa.conversion.source_text import SourceText
from nanogqa.corpus.batches import Split
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.tokenizer import Tokenizer

MAX_NOISE_FRACTION = 0.3
NOISE_PHRASE_LENGTH = 4
TOKENS_PER_COPY_SPAN = 256
RANDOM_SPAN_PROBABILITY = 0.75  # of a span of random tokens, which only copying can predict
SINGLE_TOKEN_SEQUENCE_COUNT = 512


class CalibrationData(NamedTuple):
    """Disjoint sequences of tokens, each set as (sequence count, length)."""

    layerwise: Tensor
    distillation: Tensor


def insert_unseen_tokens(
    tokens: Tensor, vocab_size: int, special_ids: list[int], max_fraction: float
) -> Tensor:
    """Overwrite part of `tokens` (B, T) with random phrases of the ids that it lacks.

    That part is `max_fraction` times the unseen fraction of the vocabulary. Some phrases recur in
    a sequence, as names do. Special ids are excluded, because they can act as attention sinks.
    """
    B, T = tokens.shape
    is_unseen = tokens.flatten().bincount(minlength=vocab_size) == 0
    is_unseen[special_ids] = False
    slot_count = T // NOISE_PHRASE_LENGTH + 1
    phrase_count = T // (2 * NOISE_PHRASE_LENGTH) + 1
    zipf_weights = is_unseen / torch.arange(1, vocab_size + 1)  # BPE ids are in frequency order
    sample_count = B * phrase_count * NOISE_PHRASE_LENGTH
    phrases = torch.multinomial(zipf_weights + 1e-30, sample_count, replacement=True)
    phrases = phrases.view(B, phrase_count, NOISE_PHRASE_LENGTH)
    noise = phrases.take_along_dim(torch.randint(phrase_count, (B, slot_count, 1)), dim=1)
    noise[torch.rand(B, slot_count) >= max_fraction * is_unseen.float().mean()] = -1
    noise = noise.flatten(1)[:, :T]
    return noise.where(noise >= 0, tokens)


def insert_copy_spans(tokens: Tensor, vocab_size: int) -> None:
    """In place, repeat spans of text or of random tokens later in their sequence."""
    T = tokens.size(1)
    for sequence in tokens:
        for _ in range(T // TOKENS_PER_COPY_SPAN):
            length = random.randint(6, 24)
            start = random.randint(0, T - 2 * length)
            copy_start = random.randint(start + length, T - length)
            if random.random() < RANDOM_SPAN_PROBABILITY:
                sequence[start : start + length] = torch.randint(vocab_size, (length,))
            sequence[copy_start : copy_start + length] = sequence[start : start + length]


def select_single_token_sequences(tokens: Tensor) -> Tensor:
    """Evenly spaced tokens, as sequences of length 1.

    Position 0 is an attention sink, on which all later positions depend. Long sequences alone have
    too few tokens at position 0 for the fit to preserve it.
    """
    indices = torch.linspace(0, tokens.numel() - 1, SINGLE_TOKEN_SEQUENCE_COUNT).long()
    return tokens.flatten()[indices, None]


def shuffle_and_augment(tokens: Tensor, tokenizer: Tokenizer, layerwise_count: int = 0) -> Tensor:
    """Add random phrases and copy spans. Sequences after `layerwise_count` get twice the spans."""
    tokens = tokens[torch.randperm(len(tokens))]
    tokens = insert_unseen_tokens(
        tokens, tokenizer.vocab_size, tokenizer.added_ids, MAX_NOISE_FRACTION
    )
    if tokenizer.kind != "char":
        insert_copy_spans(tokens, tokenizer.vocab_size)
        insert_copy_spans(tokens[layerwise_count:], tokenizer.vocab_size)
    return tokens


def build_calibration_data(
    source: Checkpoint, dataset: Split | None, budget: FitBudget, device: torch.device
) -> CalibrationData:
    """Up to the budget's sequences. Uses the global generators of `random` and of torch.

    `dataset` supplies half of them, or all for a character model, which knows no other text.
    """
    tokenizer = source.tokenizer
    layerwise_count = budget.layerwise_sequence_count
    sequence_count = layerwise_count + budget.distillation_sequence_count
    is_char_model = tokenizer.kind == "char"
    parts = []
    if dataset:
        window_count = sequence_count if is_char_model else sequence_count // 2
        parts.append(dataset.get_unpadded_windows(window_count)[:, :-1])
    if not (dataset and is_char_model):
        remaining_count = sequence_count - sum(map(len, parts))
        text = SourceText(source, remaining_count * budget.length, device)
        parts.append(text.build_sequences(remaining_count, budget.length))
    tokens = torch.cat(parts)
    # A small dataset gives fewer than sequence_count sequences.
    split_index = max(1, len(tokens) * layerwise_count // sequence_count)
    tokens = shuffle_and_augment(tokens, tokenizer, split_index)
    return CalibrationData(tokens[:split_index], tokens[split_index:])
