"""Tile sizes and split counts for the Triton kernels, as functions of the shapes.

The sizes are the fastest of those timed on an H200, with a prototype of these kernels at
Llama-3.2-1B's shape. Other shapes get tiles of about the same bytes.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from nanogqa.inference.cache import BatchCache
from nanogqa.inference.quantization import Int8Linear
from nanogqa.model import GPT, GPTConfig

Backend = Literal["gemv", "matmul", "cublas"]
MAX_MATMUL_BATCH_SIZE = 64
MAX_GEMV_WIDTH = 32768  # a wider row does not fit in one program's registers
MIN_DOT_SIZE = 16


@dataclass(frozen=True)
class GemvTile:
    rows: int  # of the weight
    warps: int


@dataclass(frozen=True)
class MatmulTile:
    tokens: int
    rows: int  # of the weight
    depth: int  # words of each weight row in one iteration
    splits: int  # column ranges of the weight, whose partial sums the next norm adds
    warps: int
    stages: int  # iterations whose loads are in flight


@dataclass(frozen=True)
class AttentionTile:
    rows: int  # queries
    keys: int  # cache slots in one iteration
    warps: int
    stages: int


@dataclass(frozen=True)
class DecodePlan:
    """What a decode step's kernels depend on, of the KV cache. Caches of one plan share a graph."""

    cache_dtype: torch.dtype
    tile: AttentionTile
    splits: int  # programs for each K/V head of a sequence
    shared_splits: int  # programs for each K/V head of a shared prompt
    gains_from_pdl: bool


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def get_shared_memory(device: torch.device) -> int:
    """The bytes that one program may use. Without a GPU, the least of any supported one."""
    if device.type != "cuda":
        return 99 * 1024
    return torch.cuda.get_device_properties(device).shared_memory_per_multiprocessor - 1024


def get_head_pad(config: GPTConfig) -> int:
    return max(MIN_DOT_SIZE, next_power_of_2(config.head_dim))


def select_backend(model: GPT, batch_size: int) -> Backend:
    if batch_size == 1 and max(model.config.n_embd, model.config.n_hidden) <= MAX_GEMV_WIDTH:
        return "gemv"
    is_quantized = any(isinstance(module, Int8Linear) for module in model.modules())
    return "matmul" if batch_size <= MAX_MATMUL_BATCH_SIZE or is_quantized else "cublas"


def get_gemv_tile(weight: Tensor, epilogue: str) -> GemvTile:
    """A warp loads 512 bytes of a row at a time, and each thread holds 128 bytes in all."""
    row_bytes = next_power_of_2(weight.size(1)) * weight.itemsize
    rows = clamp(16384 // row_bytes, 2 if epilogue == "swiglu" else 1, 8)
    warps = clamp(min(row_bytes // 512, rows * row_bytes // 4096), 1, 16)
    return GemvTile(rows, warps)


def get_matmul_tile(x: Tensor, weight: Tensor, epilogue: str) -> MatmulTile:
    row_count, word_count = weight.shape
    tokens = clamp(next_power_of_2(len(x)), MIN_DOT_SIZE, 64)
    rows = 64 if row_count >= 4096 or epilogue == "partial" else 32
    x_bytes = x.itemsize * cdiv(x.size(1), word_count)  # for each word of a weight row
    stage_bytes = rows * weight.itemsize + tokens * x_bytes
    depth = clamp(
        next_power_of_2(word_count), MIN_DOT_SIZE, 32 if x.itemsize == 4 else 512 // x_bytes
    )
    depth = min(depth, max(32, math.gcd(word_count, depth)))  # a masked last tile takes registers
    stages = 3
    while (stages + 1) * depth * stage_bytes > get_shared_memory(x.device):  # + the first tile
        depth //= 2
    splits = clamp(word_count // depth, 1, 4) if epilogue == "partial" else 1
    return MatmulTile(tokens, rows, depth, splits, warps=4, stages=stages)


def get_causal_tile(model: GPT, cache_dtype: torch.dtype) -> AttentionTile:
    config = model.config
    itemsize = model.wte.weight.itemsize
    head_pad = get_head_pad(config)
    group_pad = next_power_of_2(config.n_head // config.n_kv_head)
    rows = max(64 if itemsize == 2 else MIN_DOT_SIZE, group_pad)
    keys = clamp(8192 // (head_pad * itemsize), MIN_DOT_SIZE, 64)
    needs_more_registers = head_pad * (2 if cache_dtype == torch.int8 else 1) > 128
    return AttentionTile(rows, keys, warps=8 if needs_more_registers else 4, stages=2)


def get_decode_plan(model: GPT, cache: BatchCache) -> DecodePlan:
    config = model.config
    _, batch_size, _, length, _ = cache.allocated_layers[0].data.shape
    head_count = batch_size * config.n_kv_head
    slot_bytes = get_head_pad(config) * model.wte.weight.itemsize
    rows = max(MIN_DOT_SIZE, next_power_of_2(config.n_head // config.n_kv_head))
    is_large_batch = head_count >= 128  # enough programs for every multiprocessor, without splits
    tile_bytes = 16384 if is_large_batch else 4096 if length <= 256 else 8192
    if cache.dtype == torch.int8 or slot_bytes > 128:  # either takes more registers
        tile_bytes = min(tile_bytes, 8192)
    keys = clamp(tile_bytes // slot_bytes, MIN_DOT_SIZE, 128)
    return DecodePlan(
        cache_dtype=cache.dtype,
        tile=AttentionTile(rows, keys, warps=4, stages=3 if is_large_batch else 2),
        splits=min(next_power_of_2(cdiv(length, keys)), 64, cdiv(512, head_count)),
        shared_splits=min(16, next_power_of_2(cdiv(cache.shared_length, 128))),
        # PDL gains 12% for one sequence, and costs 12% for a large batch with a long cache.
        gains_from_pdl=not (is_large_batch and length > 1024),
    )
