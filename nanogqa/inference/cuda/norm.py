"""The two kernels that write the float32 residual stream: the embedding, and add + norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from nanogqa.inference.cuda.pdl import (
    get_pdl_options,
    signal_next_kernel,
    wait_for_previous_kernel,
)
from nanogqa.model import GPT

Norm = nn.RMSNorm | nn.LayerNorm


@triton.jit
def load_or_default(
    pointer: tl.tensor, indices: tl.tensor, mask: tl.tensor, DEFAULT: tl.constexpr
) -> tl.tensor:
    """Elements of an optional parameter, in the dtype in which they are stored."""
    if pointer is None:
        values = tl.full(indices.shape, DEFAULT, tl.float32)
    else:
        values = tl.load(pointer + indices, mask, other=0.0)
    return values


@triton.jit
def normalize(
    x: tl.tensor, mask: tl.tensor, eps: float, WIDTH: tl.constexpr, CENTER: tl.constexpr
) -> tl.tensor:
    """RMSNorm, or LayerNorm if CENTER, over all elements of x, without the weight and bias."""
    if CENTER:
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)


@triton.jit
def add_norm_kernel(
    residual_ptr: tl.tensor,
    update_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    WIDTH_PAD: tl.constexpr,
    SPLITS: tl.constexpr,
    CENTER: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    signal_next_kernel(PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH_PAD)
    mask = columns < WIDTH
    weight = tl.load(weight_ptr + columns, mask, other=0.0)
    bias = load_or_default(bias_ptr, columns, mask, 0.0)
    wait_for_previous_kernel(PDL)
    x = tl.load(residual_ptr + token * WIDTH + columns, mask, other=0.0)
    for split in tl.static_range(SPLITS):
        x += tl.load(update_ptr + (token * SPLITS + split) * WIDTH + columns, mask, other=0.0)
    tl.store(residual_ptr + token * WIDTH + columns, x, mask)
    y = normalize(x, mask, eps, WIDTH, CENTER) * weight + bias
    tl.store(out_ptr + token * WIDTH + columns, y, mask)


def add_and_normalize(residual: Tensor, update: Tensor | None, norm: Norm, pdl: bool) -> Tensor:
    """Add `update` (tokens, splits, C) to `residual` (tokens, C) in place, and return its norm."""
    token_count, width = residual.shape
    width_pad = triton.next_power_of_2(width)
    out = torch.empty_like(residual, dtype=norm.weight.dtype)
    add_norm_kernel[(token_count,)](
        residual,
        update,
        norm.weight,
        getattr(norm, "bias", None),
        out,
        norm.eps,
        WIDTH=width,
        WIDTH_PAD=width_pad,
        SPLITS=0 if update is None else update.size(1),
        CENTER=isinstance(norm, nn.LayerNorm),
        num_warps=min(16, triton.cdiv(width_pad, 256)),
        **get_pdl_options(pdl),
    )
    return out


@triton.jit
def embedding_kernel(
    tokens_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    wte_ptr: tl.tensor,
    wpe_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_PAD: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    signal_next_kernel(PDL)
    index = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, WIDTH_PAD)
    mask = columns < WIDTH
    x = tl.load(wte_ptr + tl.load(tokens_ptr + index) * WIDTH + columns, mask).to(tl.float32)
    if wpe_ptr is not None:
        x += tl.load(wpe_ptr + tl.load(positions_ptr + index) * WIDTH + columns, mask)
    tl.store(out_ptr + index * WIDTH + columns, x, mask)


def embed_tokens(model: GPT, tokens: Tensor, positions: Tensor, pdl: bool) -> Tensor:
    """The residual stream (tokens, C).

    The launch has no PDL attribute, so all earlier work is complete before a step's first kernel.
    """
    width = model.config.n_embd
    out = tokens.new_empty(len(tokens), width, dtype=torch.float32)
    embedding_kernel[(len(tokens),)](
        tokens,
        positions,
        model.wte.weight,
        None if model.wpe is None else model.wpe.weight,
        out,
        WIDTH=width,
        WIDTH_PAD=triton.next_power_of_2(width),
        PDL=pdl,
    )
    return out
