"""Temperature, top-k and top-p sampling in two kernels.

The k largest logits lie in the k blocks of the vocabulary that have the largest maxima. So one
kernel takes each block's maximum, and one program for each sequence samples from only those blocks.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from nanogqa.inference.cuda.pdl import (
    get_pdl_options,
    signal_next_kernel,
    wait_for_previous_kernel,
)
from nanogqa.model import Sampler

MAX_CANDIDATES = 16384  # logits that one program holds in registers
NEGATIVE_INFINITY = tl.constexpr(float("-inf"))


@triton.jit
def load_blocks(
    row_ptr: tl.tensor, blocks: tl.tensor, VOCAB_SIZE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    """The logits (blocks, BLOCK) and their token ids. Ids past the vocabulary get -inf."""
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    logits = tl.load(row_ptr + ids, ids < VOCAB_SIZE, other=NEGATIVE_INFINITY)
    return logits.to(tl.float32), ids


@triton.jit
def block_max_kernel(
    logits_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    row_stride: int,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    signal_next_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * TILE + tl.arange(0, TILE)
    wait_for_previous_kernel(PDL)
    logits, _ = load_blocks(logits_ptr + row * row_stride, blocks, VOCAB_SIZE, BLOCK)
    tl.store(maxima_ptr + row * BLOCK_COUNT + blocks, tl.max(logits, 1))


@triton.jit
def find_threshold(values: tl.tensor, weights: tl.tensor, target: tl.tensor) -> tl.tuple:
    """Bisect for the fewest largest values whose weights sum to at least `target`.

    Returns a threshold that they reach and no other value does, and their sum.
    """
    low = tl.min(tl.where(weights > 0, values, -NEGATIVE_INFINITY))
    high = tl.max(values)
    high += tl.abs(high) * 1e-6 + 1e-30
    total = tl.sum(weights)
    middle = 0.5 * (low + high)
    while (total > target) & (low < middle) & (middle < high):
        subtotal = tl.sum(tl.where(values >= middle, weights, 0))
        is_enough = subtotal >= target
        low = tl.where(is_enough, middle, low)
        high = tl.where(is_enough, high, middle)
        total = tl.where(is_enough, subtotal, total)
        middle = 0.5 * (low + high)
    return low, total


@triton.jit
def select_largest(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    """A mask of the `count` largest finite values. Among equal ones, the first are taken."""
    threshold, total = find_threshold(values, (values > NEGATIVE_INFINITY).to(tl.int32), count)
    selected = values >= threshold
    if total > count:
        is_tied = (values == threshold).to(tl.int32)
        is_excess = is_tied * tl.cumsum(is_tied, 0) > tl.sum(is_tied) - (total - count)
        selected &= ~is_excess
    return selected


@triton.jit(do_not_specialize=["top_k"])
def sample_kernel(
    logits_ptr: tl.tensor,
    maxima_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    uniform_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    row_stride: int,
    temperature: float,
    top_k: int,
    top_p: float,
    VOCAB_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    KEPT_BLOCKS: tl.constexpr,
    GREEDY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    signal_next_kernel(PDL)
    row = tl.program_id(0).to(tl.int64)
    all_blocks = tl.arange(0, BLOCK_COUNT)
    wait_for_previous_kernel(PDL)
    uniform = tl.load(uniform_ptr + row)
    if KEPT_BLOCKS == BLOCK_COUNT:
        blocks = all_blocks
    elif GREEDY:
        blocks = tl.argmax(tl.load(maxima_ptr + row * BLOCK_COUNT + all_blocks), 0, keep_dims=True)
    else:  # compact the indices of the selected blocks through memory
        selected = select_largest(tl.load(maxima_ptr + row * BLOCK_COUNT + all_blocks), top_k)
        ranks = tl.cumsum(selected.to(tl.int32), 0)
        is_kept = selected & (ranks <= KEPT_BLOCKS)
        tl.store(blocks_ptr + row * KEPT_BLOCKS + ranks - 1, all_blocks, is_kept)
        tl.debug_barrier()
        indices = tl.arange(0, KEPT_BLOCKS)
        is_written = indices < tl.max(ranks)
        blocks = tl.load(blocks_ptr + row * KEPT_BLOCKS + indices, is_written, other=BLOCK_COUNT)
    logits, ids = load_blocks(logits_ptr + row * row_stride, blocks, VOCAB_SIZE, BLOCK)
    logits = tl.reshape(logits, [KEPT_BLOCKS * BLOCK])
    ids = tl.reshape(ids, [KEPT_BLOCKS * BLOCK])

    if GREEDY:
        is_chosen = logits == tl.max(logits)
    else:
        weights = tl.exp((logits - tl.max(logits)) / temperature)
        weights = tl.where(select_largest(logits, top_k), weights, 0.0)
        if top_p < 1:
            threshold, _ = find_threshold(logits, weights, tl.maximum(top_p * tl.sum(weights), 1))
            weights = tl.where(logits >= threshold, weights, 0.0)
        cdf = tl.where(weights > 0, tl.cumsum(weights, 0), 0.0)
        is_chosen = cdf >= (1 - uniform) * tl.max(cdf)
    tl.store(tokens_ptr + row, tl.min(tl.where(is_chosen, ids, VOCAB_SIZE - 1)))


def plan_blocks(sampler: Sampler, vocab_size: int) -> tuple[int, int, int]:
    """The block size, the padded block count and the count of blocks that can hold the token."""
    vocab_pad = triton.next_power_of_2(vocab_size)
    top_k = 1 if sampler.is_greedy else sampler.top_k or vocab_size
    kept_blocks = triton.next_power_of_2(top_k)
    if vocab_pad <= 2048 or kept_blocks >= vocab_pad:
        return vocab_pad, 1, 1
    block = triton.next_power_of_2(math.isqrt(vocab_pad // kept_blocks))
    return block, vocab_pad // block, kept_blocks


def can_fuse_sampler(sampler: Sampler, vocab_size: int) -> bool:
    block, _, kept_blocks = plan_blocks(sampler, vocab_size)
    return block * kept_blocks <= MAX_CANDIDATES


def sample_tokens(logits: Tensor, sampler: Sampler, uniform: Tensor, pdl: bool) -> Tensor:
    """Tokens (B,) from the distribution of `sampler(logits, uniform)`."""
    batch_size, vocab_size = logits.shape
    block, block_count, kept_blocks = plan_blocks(sampler, vocab_size)
    maxima = logits.new_empty(batch_size, block_count, dtype=torch.float32)
    constants = {"VOCAB_SIZE": vocab_size, "BLOCK": block, "BLOCK_COUNT": block_count}
    if kept_blocks < block_count:
        tile = min(block_count, triton.cdiv(2048, block))
        block_max_kernel[batch_size, block_count // tile](
            logits, maxima, logits.stride(0), TILE=tile, **constants, **get_pdl_options(pdl)
        )
    tokens = logits.new_empty(batch_size, dtype=torch.long)
    sample_kernel[(batch_size,)](
        logits,
        maxima,
        logits.new_empty(batch_size, kept_blocks, dtype=torch.int32),
        uniform,
        tokens,
        logits.stride(0),
        float(sampler.temperature),
        min(sampler.top_k or vocab_size, vocab_size),
        float(sampler.top_p),
        KEPT_BLOCKS=kept_blocks,
        GREEDY=sampler.is_greedy,
        num_warps=min(16, triton.cdiv(block * kept_blocks, 512)),
        **constants,
        **get_pdl_options(pdl),
    )
    return tokens
