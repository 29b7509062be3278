"""Linear layers for decoding: a GEMV kernel for one token, and a matmul kernel for a small batch.

Both read float weights or the packed words of an Int8Linear, and share `store_outputs`, which
holds every epilogue.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from nanogqa.inference.cuda import tiles
from nanogqa.inference.cuda.norm import Norm, load_or_default, normalize
from nanogqa.inference.cuda.pdl import (
    get_pdl_options,
    signal_next_kernel,
    wait_for_previous_kernel,
)
from nanogqa.inference.quantization import Int8Linear

Linear = nn.Linear | Int8Linear


@triton.jit
def activate(x: tl.tensor, up: tl.tensor, EPILOGUE: tl.constexpr) -> tl.tensor:
    if EPILOGUE == "swiglu":
        x = x * tl.sigmoid(x) * up
    elif EPILOGUE == "gelu_none":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif EPILOGUE == "gelu_tanh":  # 0.5 (1 + tanh(z)) = sigmoid(2 z)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return x


@triton.jit
def get_weight_rows(N: tl.constexpr, ROWS: tl.constexpr, EPILOGUE: tl.constexpr) -> tl.tensor:
    """This program's rows, clamped to the matrix. For SwiGLU, gate and up rows alternate."""
    indices = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if EPILOGUE == "swiglu":
        rows = tl.minimum(indices // 2, N // 2 - 1) + indices % 2 * (N // 2)
    else:
        rows = tl.minimum(indices, N - 1)
    return rows


@triton.jit
def store_outputs(
    y: tl.tensor,
    row_ptrs: tl.tensor,
    token_mask: tl.tensor,
    N: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    """Apply the epilogue to y (tokens, weight rows), and write it at row_ptrs (tokens, 1)."""
    up = y
    if EPILOGUE == "swiglu":
        y, up = tl.split(tl.reshape(y, [y.shape[0], y.shape[1] // 2, 2]))
    features = tl.program_id(0) * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    mask = token_mask & (features < (N // 2 if EPILOGUE == "swiglu" else N))
    if EPILOGUE == "residual":  # one addition for each element, so the result is deterministic
        tl.atomic_add(row_ptrs + features, y, mask, sem="relaxed")
    else:
        tl.store(row_ptrs + features, activate(y, up, EPILOGUE), mask)


@triton.jit
def extract_bytes(words: tl.tensor, plane: tl.tensor) -> tl.tuple:
    """Byte `plane` of each word as a float32 value and a factor: value * factor = byte / 2^49.

    The bit pattern of an integer below 2^24 is the float32 number integer / 2^149. So one AND or
    one shift replaces the conversion instruction, which is four times slower.
    """
    bits = (words >> (plane // 3 * 24)) & (255 << (plane % 3 * 8))
    factor = tl.where(plane == 1, 2.0**92, tl.where(plane == 2, 2.0**84, 2.0**100))
    return bits.to(tl.float32, bitcast=True), factor


@triton.jit
def gemv_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_weight_ptr: tl.tensor,
    norm_bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    N: tl.constexpr,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    WORDS_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    CENTER: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program holds ROWS whole weight rows in registers, and loads them before it waits."""
    signal_next_kernel(PDL)
    PLANES: tl.constexpr = 1 if scale_ptr is None else 4
    rows = get_weight_rows(N, ROWS, EPILOGUE)
    words = tl.arange(0, WORDS_PAD)[None, None, :]
    plane = tl.arange(0, PLANES)[None, :, None]
    columns = plane * WORDS + words
    if PLANES > 1:  # 4 columns a thread, as the words have, or Triton would move the weights
        columns = tl.max_contiguous(columns, [1, 1, 4])
    mask = (words < WORDS) & (columns < K)
    weight_ptrs = weight_ptr + rows[:, None, None].to(tl.int64) * WORDS + words
    weight = tl.load(weight_ptrs, words < WORDS, other=0, eviction_policy="evict_first")
    scale = load_or_default(scale_ptr, rows, rows < N, 1.0)
    bias = load_or_default(bias_ptr, rows, rows < N, 0.0)
    norm_weight = load_or_default(norm_weight_ptr, columns, mask, 1.0)
    norm_bias = load_or_default(norm_bias_ptr, columns, mask, 0.0)
    wait_for_previous_kernel(PDL)

    x = tl.load(x_ptr + columns, mask, other=0.0).to(tl.float32)
    if norm_weight_ptr is not None:
        x = normalize(x, mask, eps, K, CENTER) * norm_weight + norm_bias
    if scale_ptr is None:
        y = tl.sum(tl.sum(weight.to(tl.float32) * x, 1), 1)
    else:
        values, factor = extract_bytes(weight, plane)
        y = tl.sum(tl.sum(values * (x * factor), 1), 1) * 2.0**49 - 128 * tl.sum(x)
    store_outputs((y * scale + bias)[None, :], out_ptr, True, N, EPILOGUE)


@triton.jit
def multiply_tile(
    y: tl.tensor,
    weight: tl.tensor,
    words: tl.tensor,
    x_ptrs: tl.tensor,
    token_mask: tl.tensor,
    K: tl.constexpr,
    WORDS: tl.constexpr,
) -> tl.tensor:
    """y + weight @ x, for the columns `words` of the weight. x_ptrs (1, tokens) start x's rows."""
    PLANES: tl.constexpr = 4 if weight.dtype == tl.int32 else 1
    for plane in tl.static_range(PLANES):
        columns = plane * WORDS + words
        column_mask = (words < WORDS) & (columns < K)
        x = tl.load(x_ptrs + columns[:, None], column_mask[:, None] & token_mask, other=0.0)
        if PLANES == 1:
            operand = weight
        else:
            values, factor = extract_bytes(weight, plane)
            operand = (values * factor * 2.0**49 - 128).to(x.dtype)
        y = tl.dot(operand, x, y, input_precision="ieee")
    return y


@triton.jit(do_not_specialize=["token_count"])
def matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    token_count: int,
    N: tl.constexpr,
    K: tl.constexpr,
    WORDS: tl.constexpr,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLITS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program multiplies TOKENS tokens by one of SPLITS column ranges of ROWS weight rows.

    It takes DEPTH words of each row at a time, and loads the first of those tiles before it waits.
    """
    signal_next_kernel(PDL)
    SPLIT_WORDS: tl.constexpr = (WORDS + SPLITS * DEPTH - 1) // (SPLITS * DEPTH) * DEPTH
    split = tl.program_id(1)
    tokens = tl.program_id(2) * TOKENS + tl.arange(0, TOKENS)
    rows = get_weight_rows(N, ROWS, EPILOGUE)
    scale = load_or_default(scale_ptr, rows, rows < N, 1.0)
    bias = load_or_default(bias_ptr, rows, rows < tl.where(split == 0, N, 0), 0.0)
    weight_ptrs = weight_ptr + rows[:, None].to(tl.int64) * WORDS
    first_words = split * SPLIT_WORDS + tl.arange(0, DEPTH)
    first_weight = tl.load(
        weight_ptrs + first_words[None, :], first_words[None, :] < WORDS, other=0
    )
    wait_for_previous_kernel(PDL)

    x_ptrs = x_ptr + tokens[None, :] * K
    token_mask = tokens[None, :] < token_count
    y = tl.zeros([ROWS, TOKENS], tl.float32)
    y = multiply_tile(y, first_weight, first_words, x_ptrs, token_mask, K, WORDS)
    for start in range(DEPTH, SPLIT_WORDS, DEPTH):
        words = first_words + start
        weight = tl.load(weight_ptrs + words[None, :], words[None, :] < WORDS, other=0)
        y = multiply_tile(y, weight, words, x_ptrs, token_mask, K, WORDS)
    y = tl.trans(y * scale[:, None] + bias[:, None])
    OUT_WIDTH: tl.constexpr = N // 2 if EPILOGUE == "swiglu" else N
    row_ptrs = out_ptr + (tokens[:, None].to(tl.int64) * SPLITS + split) * OUT_WIDTH
    store_outputs(y, row_ptrs, tokens[:, None] < token_count, N, EPILOGUE)


@triton.jit
def activation_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    EPILOGUE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < WIDTH
    PARTS: tl.constexpr = 2 if EPILOGUE == "swiglu" else 1
    x_ptrs = x_ptr + token * PARTS * WIDTH + columns
    x = tl.load(x_ptrs, mask).to(tl.float32)
    up = tl.load(x_ptrs + WIDTH, mask).to(tl.float32) if PARTS == 2 else x
    tl.store(out_ptr + token * WIDTH + columns, activate(x, up, EPILOGUE), mask)


def get_operands(linear: Linear) -> tuple[Tensor, Tensor | None]:
    """The weight matrix as it is stored, and its row scales if it is quantized."""
    if isinstance(linear, Int8Linear):
        return linear.words, linear.scales
    return linear.weight, None


def get_output_width(linear: Linear, epilogue: str) -> int:
    return linear.out_features // 2 if epilogue == "swiglu" else linear.out_features


def launch_gemv(
    x: Tensor, norm: Norm | None, linear: Linear, epilogue: str, out: Tensor, pdl: bool
) -> None:
    """out = epilogue(linear(norm(x))) for one token. The epilogue "residual" adds to `out`."""
    weight, scales = get_operands(linear)
    tile = tiles.get_gemv_tile(weight, epilogue)
    gemv_kernel[(triton.cdiv(len(weight), tile.rows),)](
        x,
        weight,
        scales,
        linear.bias,
        getattr(norm, "weight", None),
        getattr(norm, "bias", None),
        out,
        getattr(norm, "eps", 0.0),
        N=linear.out_features,
        K=linear.in_features,
        WORDS=weight.size(1),
        WORDS_PAD=triton.next_power_of_2(weight.size(1)),
        ROWS=tile.rows,
        CENTER=isinstance(norm, nn.LayerNorm),
        EPILOGUE=epilogue,
        num_warps=tile.warps,
        **get_pdl_options(pdl),
    )


def launch_matmul(
    x: Tensor, linear: Linear, epilogue: str, dtype: torch.dtype, pdl: bool
) -> Tensor:
    """epilogue(linear(x)) as (tokens, splits, width). Only the epilogue "partial" is split."""
    weight, scales = get_operands(linear)
    tile = tiles.get_matmul_tile(x, weight, epilogue)
    out = x.new_empty(len(x), tile.splits, get_output_width(linear, epilogue), dtype=dtype)
    grid = triton.cdiv(len(weight), tile.rows), tile.splits, triton.cdiv(len(x), tile.tokens)
    matmul_kernel[grid](
        x,
        weight,
        scales,
        linear.bias,
        out,
        len(x),
        N=linear.out_features,
        K=linear.in_features,
        WORDS=weight.size(1),
        TOKENS=tile.tokens,
        ROWS=tile.rows,
        DEPTH=tile.depth,
        SPLITS=tile.splits,
        EPILOGUE=epilogue,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **get_pdl_options(pdl),
    )
    return out


def apply_cublas(x: Tensor, linear: Linear, epilogue: str) -> Tensor:
    """The same result as `launch_matmul`, through the module's own forward pass."""
    y = linear(x)[:, None]
    if epilogue in ("none", "partial"):
        return y
    width = get_output_width(linear, epilogue)
    out = y.new_empty(len(x), 1, width)
    block = min(2048, triton.next_power_of_2(width))
    activation_kernel[len(x), triton.cdiv(width, block)](y, out, width, block, epilogue)
    return out
