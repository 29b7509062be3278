"""Attention over the KV cache, with QK-norm, RoPE and the cache write fused in.

A program reads each key once for a whole group of query heads. Long sequences are split across
programs and combined by log-sum-exp (Flash-Decoding, Dao et al. 2023). The kernels find the cache
through a table on the device, so a CUDA graph does not depend on the cache's address or size.
"""

import triton
import triton.language as tl

from nanogqa.inference.cuda.norm import load_or_default
from nanogqa.inference.cuda.pdl import signal_next_kernel, wait_for_previous_kernel

MASKED_SCORE = tl.constexpr(-1e30)  # finite, so that a split without keys gives no NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def locate_head(
    layout_ptr: tl.tensor, row: tl.tensor, kv_head: tl.tensor, D: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tuple:
    """Pointers to a head's first key and first value. `describe_cache` writes the layout."""
    key_address = tl.load(layout_ptr)
    key_address += row * tl.load(layout_ptr + 2) + kv_head * tl.load(layout_ptr + 3)
    value_address = key_address + tl.load(layout_ptr + 1)
    SLOT_BYTES: tl.constexpr = D + 4 if tl.int8 == DTYPE else D * DTYPE.primitive_bitwidth // 8
    ALIGNMENT: tl.constexpr = SLOT_BYTES & (0 - SLOT_BYTES) if SLOT_BYTES % 16 else 16
    key_ptr = tl.multiple_of(key_address.to(tl.pointer_type(DTYPE)), ALIGNMENT)
    value_ptr = tl.multiple_of(value_address.to(tl.pointer_type(DTYPE)), ALIGNMENT)
    return key_ptr, value_ptr


@triton.jit
def load_slots(
    head_ptr: tl.tensor, slots: tl.tensor, mask: tl.tensor, D: tl.constexpr, D_PAD: tl.constexpr
) -> tl.tuple:
    """Keys or values (slots, D_PAD) as they are stored, and their scales (slots,)."""
    dims = tl.arange(0, D_PAD)[None, :]
    if head_ptr.dtype.element_ty == tl.int8:
        slot_ptrs = head_ptr + slots * (D + 4)
        scales = tl.load((slot_ptrs + D).to(tl.pointer_type(tl.float32)), mask, other=0.0)
    else:
        slot_ptrs = head_ptr + slots * D
        scales = tl.full(slots.shape, 1.0, tl.float32)
    return tl.load(slot_ptrs[:, None] + dims, mask[:, None] & (dims < D), other=0.0), scales


@triton.jit
def store_slots(
    head_ptr: tl.tensor, slots: tl.tensor, mask: tl.tensor, x: tl.tensor, D: tl.constexpr
) -> tl.tuple:
    """Write x (slots, D_PAD), and return what `load_slots` will read."""
    dims = tl.arange(0, x.shape[1])[None, :]
    if head_ptr.dtype.element_ty == tl.int8:
        slot_ptrs = head_ptr + slots * (D + 4)
        scales = tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / 127
        tl.store((slot_ptrs + D).to(tl.pointer_type(tl.float32)), scales, mask)
        x = tl.floor(x / scales[:, None] + 0.5)
    else:
        slot_ptrs = head_ptr + slots * D
        scales = tl.full(slots.shape, 1.0, tl.float32)
    stored = x.to(head_ptr.dtype.element_ty)
    tl.store(slot_ptrs[:, None] + dims, stored, mask[:, None] & (dims < D))
    return stored, scales


@triton.jit
def load_rotation(
    rope_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    rope_rows: tl.tensor,
    D: tl.constexpr,
    D_PAD: tl.constexpr,
) -> tl.tuple:
    """The coefficients of each element and of its rotary partner, times QK-norm's weight."""
    dims = tl.arange(0, D_PAD)[None, :]
    offsets = rope_rows * 2 * D + dims
    cos = load_or_default(rope_ptr, offsets, dims < D, 1.0)
    sin = load_or_default(rope_ptr, offsets + D, dims < D, 0.0)
    weight = load_or_default(norm_weight_ptr, dims, dims < D, 1.0)
    partner_weight = load_or_default(norm_weight_ptr, (dims + D // 2) % D, dims < D, 1.0)
    return cos * weight, sin * partner_weight


@triton.jit
def load_heads(
    head_ptrs: tl.tensor, mask: tl.tensor, D: tl.constexpr, D_PAD: tl.constexpr
) -> tl.tuple:
    """Heads of the QKV projection at head_ptrs (heads, 1), and each element's rotary partner."""
    dims = tl.arange(0, D_PAD)[None, :]
    x = tl.load(head_ptrs + dims, (dims < D) & mask, other=0.0)
    partners = tl.load(head_ptrs + (dims + D // 2) % D, (dims < D) & mask, other=0.0)
    return x.to(tl.float32), partners.to(tl.float32)


@triton.jit
def rotate_heads(
    heads: tl.tuple, rotation: tl.tuple, eps: float, QK_NORM: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    """Apply QK-norm and RoPE to the result of `load_heads`."""
    x, partners = heads
    rotated = x * rotation[0] + partners * rotation[1]
    if QK_NORM:
        rotated *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / D + eps)
    return rotated


@triton.jit
def create_softmax_state(ROWS: tl.constexpr, D_PAD: tl.constexpr) -> tl.tuple:
    """The online softmax's running maximum, running sum and weighted sum of values."""
    running_max = tl.full([ROWS], MASKED_SCORE, tl.float32)
    return running_max, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, D_PAD], tl.float32)


@triton.jit
def attend_tile(
    state: tl.tuple,
    q: tl.tensor,
    keys: tl.tuple,
    values: tl.tuple,
    visible: tl.tensor,
    D: tl.constexpr,
) -> tl.tuple:
    """Update the online softmax with one tile of slots. Scores are in base 2."""
    running_max, running_sum, accumulator = state
    scores = tl.dot(q, tl.trans(keys[0].to(q.dtype)), input_precision="ieee")
    scores = tl.where(visible, scores * (keys[1][None, :] * (LOG2_E * D**-0.5)), MASKED_SCORE)
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    rescale_factor = tl.exp2(running_max - new_max)
    weights = tl.exp2(scores - new_max[:, None])
    accumulator = tl.dot(
        (weights * values[1][None, :]).to(q.dtype),
        values[0].to(q.dtype),
        accumulator * rescale_factor[:, None],
        input_precision="ieee",
    )
    return new_max, running_sum * rescale_factor + tl.sum(weights, 1), accumulator


@triton.jit
def store_attention(
    state: tl.tuple,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
    D: tl.constexpr,
) -> None:
    """Write each query's output, and its log-sum-exp if splits remain to be combined."""
    running_max, running_sum, accumulator = state
    dims = tl.arange(0, accumulator.shape[1])[None, :]
    running_sum = tl.maximum(running_sum, 1e-30)
    y = accumulator * (1 / running_sum)[:, None]
    tl.store(out_ptr + indices[:, None] * D + dims, y, mask[:, None] & (dims < D))
    if lse_ptr is not None:
        tl.store(lse_ptr + indices, running_max + tl.log2(running_sum), mask)


@triton.jit(do_not_specialize=["total_splits"])
def decode_attention_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    rope_rows_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    eps: float,
    total_splits: int,
    N_HEAD: tl.constexpr,
    N_KV_HEAD: tl.constexpr,
    D: tl.constexpr,
    D_PAD: tl.constexpr,
    CACHE_DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Append one token to one KV head of one sequence, and attend to one split of that head.

    Tiles of KEYS slots are assigned to the splits in turn, from the last one. Each split loads its
    last tile before it waits. Split 0's has the new slot, which is filled in from registers.
    """
    signal_next_kernel(PDL)
    GROUP: tl.constexpr = N_HEAD // N_KV_HEAD
    QK_NORM: tl.constexpr = q_norm_ptr is not None
    row = tl.program_id(0) // N_KV_HEAD
    kv_head = tl.program_id(0) % N_KV_HEAD
    split = tl.program_id(1)
    position = tl.load(positions_ptr + row).to(tl.int32)
    new_slot = position - tl.load(layout_ptr + 4).to(tl.int32)
    key_ptr, value_ptr = locate_head(layout_ptr, row, kv_head, D, CACHE_DTYPE)
    last_start = (new_slot // KEYS - split) * KEYS
    last_slots = last_start + tl.arange(0, KEYS)
    is_old = (last_slots >= 0) & (last_slots < new_slot)
    old_keys = load_slots(key_ptr, last_slots, is_old, D, D_PAD)
    old_values = load_slots(value_ptr, last_slots, is_old, D, D_PAD)
    rope_row = tl.load(rope_rows_ptr + row)
    q_rotation = load_rotation(rope_ptr, q_norm_ptr, rope_row, D, D_PAD)
    k_rotation = load_rotation(rope_ptr, k_norm_ptr, rope_row, D, D_PAD)
    wait_for_previous_kernel(PDL)

    members = tl.arange(0, ROWS)
    heads = kv_head * GROUP + members
    token_ptr = qkv_ptr + row * (N_HEAD + 2 * N_KV_HEAD) * D
    k_heads = load_heads(token_ptr + (N_HEAD + kv_head) * D, True, D, D_PAD)
    v, _ = load_heads(token_ptr + (N_HEAD + N_KV_HEAD + kv_head) * D, True, D, D_PAD)
    q_heads = load_heads(token_ptr + heads[:, None] * D, members[:, None] < GROUP, D, D_PAD)
    q = rotate_heads(q_heads, q_rotation, eps, QK_NORM, D).to(qkv_ptr.dtype.element_ty)
    k = rotate_heads(k_heads, k_rotation, eps, QK_NORM, D)
    new_slots = tl.full([1], new_slot, tl.int32)
    is_writer = tl.full([1], split, tl.int32) == 0
    is_new = last_slots == new_slot
    keys = insert_slot(old_keys, store_slots(key_ptr, new_slots, is_writer, k, D), is_new)
    values = insert_slot(old_values, store_slots(value_ptr, new_slots, is_writer, v, D), is_new)
    state = create_softmax_state(ROWS, D_PAD)
    state = attend_tile(state, q, keys, values, (is_old | is_new)[None, :], D)

    stride = tl.num_programs(1) * KEYS
    for start in range(tl.maximum(last_start, 0) % stride, last_start, stride):
        slots = tl.multiple_of(start, KEYS) + tl.arange(0, KEYS)
        is_filled = tl.full([KEYS], True, tl.int1)
        tile_keys = load_slots(key_ptr, slots, is_filled, D, D_PAD)
        tile_values = load_slots(value_ptr, slots, is_filled, D, D_PAD)
        state = attend_tile(state, q, tile_keys, tile_values, is_filled[None, :], D)
    indices = (row * N_HEAD + heads) * total_splits + split
    store_attention(state, out_ptr, lse_ptr, indices, members < GROUP, D)


@triton.jit
def insert_slot(tile: tl.tuple, slot: tl.tuple, is_new: tl.tensor) -> tl.tuple:
    return tl.where(is_new[:, None], slot[0], tile[0]), tl.where(is_new, slot[1], tile[1])


@triton.jit
def load_query_tile(tiles_ptr: tl.tensor, tile: tl.tensor) -> tl.tuple:
    """The first token, the token count, the cache row and the key count of a query tile."""
    entry_ptr = tiles_ptr + 4 * tile
    return (
        tl.load(entry_ptr),
        tl.load(entry_ptr + 1),
        tl.load(entry_ptr + 2),
        tl.load(entry_ptr + 3).to(tl.int32),
    )


@triton.jit
def append_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    eps: float,
    N_HEAD: tl.constexpr,
    N_KV_HEAD: tl.constexpr,
    D: tl.constexpr,
    D_PAD: tl.constexpr,
    CACHE_DTYPE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """Write one KV head's keys and values for the tokens of one query tile of a prefill."""
    kv_head = tl.program_id(0) % N_KV_HEAD
    first_token, token_count, row, _ = load_query_tile(tiles_ptr, tl.program_id(0) // N_KV_HEAD)
    key_ptr, value_ptr = locate_head(layout_ptr, row, kv_head, D, CACHE_DTYPE)
    for start in range(0, token_count, TOKENS):
        tokens = first_token + start + tl.arange(0, TOKENS)
        mask = tokens < first_token + token_count
        positions = tl.load(positions_ptr + tokens, mask, other=0)
        rotation = load_rotation(rope_ptr, k_norm_ptr, positions[:, None], D, D_PAD)
        k_ptrs = qkv_ptr + (tokens[:, None] * (N_HEAD + 2 * N_KV_HEAD) + N_HEAD + kv_head) * D
        k_heads = load_heads(k_ptrs, mask[:, None], D, D_PAD)
        v, _partners = load_heads(k_ptrs + N_KV_HEAD * D, mask[:, None], D, D_PAD)
        k = rotate_heads(k_heads, rotation, eps, k_norm_ptr is not None, D)
        store_slots(key_ptr, positions, mask, k, D)
        store_slots(value_ptr, positions, mask, v, D)


@triton.jit(do_not_specialize=["first_split", "total_splits"])
def causal_attention_kernel(
    qkv_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    tiles_ptr: tl.tensor,
    layout_ptr: tl.tensor,
    rope_ptr: tl.tensor,
    rope_rows_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    eps: float,
    first_split: int,
    total_splits: int,
    N_HEAD: tl.constexpr,
    N_KV_HEAD: tl.constexpr,
    D: tl.constexpr,
    D_PAD: tl.constexpr,
    CACHE_DTYPE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Several tokens attend to one row of the cache, each up to its own position.

    The tokens are a part of one prompt in a prefill, or one token of each sequence for a shared
    prompt (Hydragen, arXiv 2402.05099).
    """
    signal_next_kernel(PDL)
    GROUP: tl.constexpr = N_HEAD // N_KV_HEAD
    kv_head = tl.program_id(0) % N_KV_HEAD
    split = tl.program_id(1)
    tile = tl.program_id(0) // N_KV_HEAD
    first_token, token_count, row, key_count = load_query_tile(tiles_ptr, tile)
    key_ptr, value_ptr = locate_head(layout_ptr, row, kv_head, D, CACHE_DTYPE)
    queries = tl.arange(0, ROWS)
    tokens = first_token + queries // GROUP
    heads = kv_head * GROUP + queries % GROUP
    mask = queries // GROUP < token_count
    positions = tl.load(positions_ptr + tokens, mask, other=0).to(tl.int32)[:, None]
    rope_rows = tl.load(rope_rows_ptr + tokens, mask, other=0)[:, None]
    rotation = load_rotation(rope_ptr, q_norm_ptr, rope_rows, D, D_PAD)
    wait_for_previous_kernel(PDL)

    q_ptrs = qkv_ptr + (tokens * (N_HEAD + 2 * N_KV_HEAD) + heads)[:, None] * D
    q_heads = load_heads(q_ptrs, mask[:, None], D, D_PAD)
    q = rotate_heads(q_heads, rotation, eps, q_norm_ptr is not None, D).to(qkv_ptr.dtype.element_ty)
    last_visible = tl.minimum(positions, key_count - 1)
    state = create_softmax_state(ROWS, D_PAD)
    for start in range(split * KEYS, key_count, tl.num_programs(1) * KEYS):
        slots = start + tl.arange(0, KEYS)
        keys = load_slots(key_ptr, slots, slots < key_count, D, D_PAD)
        values = load_slots(value_ptr, slots, slots < key_count, D, D_PAD)
        state = attend_tile(state, q, keys, values, slots[None, :] <= last_visible, D)
    indices = (tokens * N_HEAD + heads) * total_splits + first_split + split
    store_attention(state, out_ptr, lse_ptr, indices, mask, D)


@triton.jit(do_not_specialize=["total_splits"])
def combine_kernel(
    partial_ptr: tl.tensor,
    lse_ptr: tl.tensor,
    out_ptr: tl.tensor,
    total_splits: int,
    SPLITS_PAD: tl.constexpr,
    D: tl.constexpr,
    D_PAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One head's output: the mean of its splits, weighted by their softmax denominators."""
    signal_next_kernel(PDL)
    head = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, SPLITS_PAD)
    dims = tl.arange(0, D_PAD)
    indices = head * total_splits + splits
    mask = (splits[:, None] < total_splits) & (dims[None, :] < D)
    wait_for_previous_kernel(PDL)
    partial = tl.load(partial_ptr + indices[:, None] * D + dims[None, :], mask, other=0.0)
    lse = tl.load(lse_ptr + indices, splits < total_splits, other=MASKED_SCORE)
    weights = tl.exp2(lse - tl.max(lse))
    y = tl.sum(partial * weights[:, None], 0) / tl.sum(weights)
    tl.store(out_ptr + head * D + dims, y, dims < D)
