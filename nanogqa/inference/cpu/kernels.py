"""CPU kernels for every operation in the forward pass, and the loop that replays a trace of them.

An instruction is a row of integers: its opcode, then its kernel's arguments. Tensors are addresses,
and `ld` is a matrix's row stride, in elements. A kernel computes part `part` of `part_count`.
Numba compiles all this once for a machine, for any model and any shape, and caches it on disk.
"""

import math
from collections.abc import Callable
from contextlib import suppress

from numba import carray, float32, njit, prange, types
from numba.extending import register_jitable

from nanogqa.inference.cpu import quantized_gemm
from nanogqa.inference.cpu.compile_cache import DIGEST
from nanogqa.inference.cpu.quantized_gemm import (
    BLOCK_BYTES,
    COLUMNS,
    USES_SIGN_MASKS,
    matmul_quantized,
)
from nanogqa.inference.cpu.simd import (
    LANES,
    Vector,
    atomic_add,
    atomic_load,
    bf16,
    compare_and_swap,
    concat_vectors,
    exp,
    f16,
    f32,
    fill_vector,
    fma,
    get_itemsize,
    i8,
    i32,
    i64,
    load,
    load_four,
    maximum,
    offset_pointer,
    prefetch,
    reduce_four_sums,
    reduce_max,
    reduce_sum,
    rint,
    store,
    store_columns,
)
from nanogqa.inference.quantization import GROUP_SIZE, TILE_ROWS

GATHER, NORM, LINEAR, QUANTIZE, QUANTIZED_LINEAR, STORE, ATTEND, MERGE = range(8)
ADD, SUB, MUL, DIV, MAX, TANH, SIGMOID, SILU, GELU_TANH, GELU = range(8, 18)
FLOAT32, FLOAT16, BFLOAT16, INT8 = range(4)  # the dtype codes of weights and caches
ITEMSIZES = (4, 2, 2, 1)  # by dtype code
INSTRUCTION_WORDS = 24
TILE_WIDTH = 4 * LANES
ROWS = 3 if LANES == 8 else 4  # of a tile, so that its sums stay in registers
BAND_ROWS = 32  # rows of x that a linear layer processes at a time
PANEL_ROWS = 16  # rows of the weight that it processes at a time
SPLIT_LENGTH = 256  # the most keys in one attention task
MAX_TASK_QUERIES = 96
MIN_QUERIES_TO_TRANSPOSE = 16  # with this many queries, transposing their keys saves time
SCORE_STRIDE = SPLIT_LENGTH + 16  # of a task's scratch rows, padded to avoid cache conflicts
SCORE_BYTES = 4 * MAX_TASK_QUERIES * SCORE_STRIDE  # keys or their scales follow the scores

type Pointer = types.CPointer
type Words = types.Array  # of int64
type Task = types.Tuple  # arguments that are passed on together
type Quad[Item] = tuple[Item, Item, Item, Item]
type Tile = Quad[Quad[Vector]]

JIT_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
kernel = njit(**JIT_OPTIONS)
inline = njit(**JIT_OPTIONS, forceinline=True)


@inline
def view_words(address: int) -> Words:
    return carray(i64(address), INSTRUCTION_WORDS)


@inline
def get_row_offsets(j: int, N: int, ld: int) -> tuple[int, int, int, int]:
    """The offsets of rows j to j + 3, clamped to row N - 1."""
    last = (N - 1) * ld
    return j * ld, min((j + 1) * ld, last), min((j + 2) * ld, last), min((j + 3) * ld, last)


@inline
def load_rows(x: Pointer, row_offsets: Quad[int], k: int, n: int) -> Quad[Vector]:
    row = offset_pointer(x, k)
    return (
        load(row, row_offsets[0], n),
        load(row, row_offsets[1], n),
        load(row, row_offsets[2], n),
        load(row, row_offsets[3], n),
    )


@inline
def create_zero_tile() -> Tile:
    """Sums that stay in registers: four columns, each with a vector for each of up to four rows."""
    column = fill_vector(0.0), fill_vector(0.0), fill_vector(0.0), fill_vector(0.0)
    return column, column, column, column


@inline
def get_tile_row(sums: Tile, r: int) -> Vector:
    return concat_vectors(sums[0][r], sums[1][r], sums[2][r], sums[3][r])


@inline
def accumulate_column(sums: Quad[Vector], rows: int, x: Quad[Vector], w: Vector) -> Quad[Vector]:
    return (
        fma(x[0], w, sums[0]),
        fma(x[1], w, sums[1]) if rows > 1 else sums[1],
        fma(x[2], w, sums[2]) if rows > 2 else sums[2],
        fma(x[3], w, sums[3]) if rows > 3 else sums[3],
    )


@inline
def accumulate_tile(
    sums: Tile, rows: int, x: Quad[Vector], w: Pointer, offsets: Quad[int], n: Quad[int]
) -> Tile:
    """Add each row's x times each column's n values of w at its offset.

    One column at a time needs one register for w, and AVX2 has only one free.
    """
    return (
        accumulate_column(sums[0], rows, x, load(w, offsets[0], n[0])),
        accumulate_column(sums[1], rows, x, load(w, offsets[1], n[1])),
        accumulate_column(sums[2], rows, x, load(w, offsets[2], n[2])),
        accumulate_column(sums[3], rows, x, load(w, offsets[3], n[3])),
    )


@inline
def accumulate_dots(
    sums: Tile, rows: int, x: Pointer, ldx: int, w: Pointer, row_offsets: Quad[int], k: int, n: int
) -> Tile:
    xs = load_rows(x, get_row_offsets(0, rows, ldx), k, n)
    return accumulate_tile(sums, rows, xs, offset_pointer(w, k), row_offsets, (n, n, n, n))


@inline
def store_or_add(out: Pointer, i: int, n: int, x: Vector, add: bool) -> None:
    store(out, i, n, x + load_four(out, i, n) if add else x)


@inline
def compute_nt_tile(
    rows: int,
    out: Pointer,
    ldo: int,
    x: Pointer,
    w: Pointer,
    row_offsets: Quad[int],
    n: int,
    task: Task,
) -> None:
    """`rows` rows of x times the four rows of w at `row_offsets`, of which n exist."""
    K, add, prefetch_address, prefetch_stride = task
    sums = create_zero_tile()
    k = 0
    while k + LANES <= K:
        for _ in range(max(1, TILE_WIDTH * get_itemsize(w) // 64)):
            prefetch(prefetch_address)
            prefetch_address += prefetch_stride
        sums = accumulate_dots(sums, rows, x, K, w, row_offsets, k, LANES)
        k += LANES
    if k < K:
        sums = accumulate_dots(sums, rows, x, K, w, row_offsets, k, K - k)
    for r in range(4):
        if r < rows:
            store_or_add(out, r * ldo, n, reduce_four_sums(get_tile_row(sums, r)), add)


@kernel
def matmul_nt(
    out: int,
    ldo: int,
    x: int,
    M: int,
    w: Pointer,
    ldw: int,
    N: int,
    K: int,
    add: bool,
    prefetch_address: int,
) -> None:
    """out (M, N) = x (M, K) @ w (N, K)', or +=. It prefetches as many bytes as w has."""
    tile_count = -(-M // ROWS)
    prefetch_bytes = 4 * K * get_itemsize(w) // tile_count
    prefetch_stride = min(64, TILE_WIDTH * get_itemsize(w)) // tile_count
    for j in range(0, N, 4):
        n = N - j
        row_offsets = get_row_offsets(j, N, ldw)
        for m in range(0, M, ROWS):
            o = f32(out + 4 * (m * ldo + j))
            p = f32(x + 4 * m * K)
            task = (K, add, prefetch_address, prefetch_stride)
            if M - m >= ROWS:  # a constant number of rows gives each case its own loop
                compute_nt_tile(ROWS, o, ldo, p, w, row_offsets, n, task)
            elif M - m == 3:
                compute_nt_tile(3, o, ldo, p, w, row_offsets, n, task)
            elif M - m == 2:
                compute_nt_tile(2, o, ldo, p, w, row_offsets, n, task)
            else:
                compute_nt_tile(1, o, ldo, p, w, row_offsets, n, task)
            prefetch_address += prefetch_bytes


@inline
def compute_nn_tile(
    rows: int, out: Pointer, ldo: int, p: Pointer, ldp: int, v: Pointer, n: int, task: Task
) -> None:
    """`rows` rows of p, times the first n columns of v, up to TILE_WIDTH."""
    ldv, S, cache_line_count, prefetch_address, prefetch_stride = task
    sums = create_zero_tile()
    row = get_row_offsets(0, rows, ldp)
    offsets = (0, LANES, 2 * LANES, 3 * LANES)
    remaining = (n, n - LANES, n - 2 * LANES, n - 3 * LANES)
    for s in range(S):
        for _ in range(cache_line_count):
            prefetch(prefetch_address)
            prefetch_address += prefetch_stride
        weights = p[row[0] + s], p[row[1] + s], p[row[2] + s], p[row[3] + s]
        sums = accumulate_tile(sums, rows, weights, offset_pointer(v, s * ldv), offsets, remaining)
    for r in range(4):
        if r < rows:
            store(out, r * ldo, n, get_tile_row(sums, r))


@kernel
def matmul_nn(
    out: int,
    ldo: int,
    p: int,
    ldp: int,
    M: int,
    v: Pointer,
    ldv: int,
    S: int,
    d: int,
    prefetch_address: int,
) -> None:
    """out (M, d) = p (M, S) @ v (S, d). For a small M, it prefetches as `matmul_nt` does."""
    cache_line_count = max(1, TILE_WIDTH * get_itemsize(v) // 64)
    prefetch_stride = (
        ldv * get_itemsize(v) // (-(-M // ROWS) * -(-d // TILE_WIDTH) * cache_line_count)
    )
    for j in range(0, d, TILE_WIDTH):
        for m in range(0, M, ROWS):
            o = f32(out + 4 * (m * ldo + j))
            w = f32(p + 4 * m * ldp)
            columns = offset_pointer(v, j)
            rows = min(ROWS, M - m)
            task = (ldv, S, cache_line_count, prefetch_address, prefetch_stride)
            if j + TILE_WIDTH > d:
                compute_nn_tile(rows, o, ldo, w, ldp, columns, d - j, task)
            elif rows == ROWS and M >= MIN_QUERIES_TO_TRANSPOSE:  # constants specialize the loop
                compute_nn_tile(ROWS, o, ldo, w, ldp, columns, TILE_WIDTH, (ldv, S, 0, 0, 0))
            elif rows == ROWS:
                compute_nn_tile(ROWS, o, ldo, w, ldp, columns, TILE_WIDTH, task)
            elif rows == 3:
                compute_nn_tile(3, o, ldo, w, ldp, columns, TILE_WIDTH, task)
            elif rows == 2:
                compute_nn_tile(2, o, ldo, w, ldp, columns, TILE_WIDTH, task)
            else:
                compute_nn_tile(1, o, ldo, w, ldp, columns, TILE_WIDTH, task)
            prefetch_address += S * cache_line_count * prefetch_stride


@kernel
def run_linear(args: Words, part: int, part_count: int) -> None:
    """Blocks of `depth` columns keep x in the L1 cache while the weights stream through it."""
    out, x, ldx, M, w, dtype_code, N, K, depth, scratch = args[:10]
    element_bytes = ITEMSIZES[dtype_code]
    panel_count = -(-N // PANEL_ROWS)
    packed = scratch + 4 * part * BAND_ROWS * K
    for m in range(0, M, BAND_ROWS):
        rows = min(BAND_ROWS, M - m)
        for k in range(0, K, depth):
            n = min(depth, K - k)
            for r in range(rows):
                copy_with_rope(
                    packed + 4 * (k * rows + r * n), FLOAT32, x + 4 * ((m + r) * ldx + k), n, 0, 1.0
                )
        for panel in range(
            panel_count * part // part_count, panel_count * (part + 1) // part_count
        ):
            j = panel * PANEL_ROWS
            o = out + 4 * (m * N + j)
            panel_rows = min(PANEL_ROWS, N - j)
            prefetch_distance = (
                PANEL_ROWS * K * element_bytes if depth < K else 4 * K * element_bytes + 4096
            )
            for k in range(0, K, depth):
                p = packed + 4 * k * rows
                address = w + (j * K + k) * element_bytes
                n = min(depth, K - k)
                prefetch_address = w + (j * K + PANEL_ROWS * k) * element_bytes + prefetch_distance
                if dtype_code == FLOAT32:  # `matmul_nt` is compiled for each dtype
                    matmul_nt(
                        o, N, p, rows, f32(address), K, panel_rows, n, k > 0, prefetch_address
                    )
                elif dtype_code == FLOAT16:
                    matmul_nt(
                        o, N, p, rows, f16(address), K, panel_rows, n, k > 0, prefetch_address
                    )
                else:
                    matmul_nt(
                        o, N, p, rows, bf16(address), K, panel_rows, n, k > 0, prefetch_address
                    )


@kernel
def quantize_row(out: int, x: Pointer, n: int) -> tuple[float, float]:
    """Write x[:n] as int8 levels from -127 to 127, and return their scale and their sum."""
    max_value = fill_vector(1e-30)
    sums = fill_vector(0.0)
    for j in range(0, n, LANES):
        max_value = maximum(max_value, maximum(load(x, j, n - j), load(x, j, n - j) * -1.0))
    scale = reduce_max(max_value) / float32(127)
    for j in range(0, n, LANES):
        levels = rint(load(x, j, n - j) / scale)
        store(i8(out), j, n - j, levels)
        sums = sums + levels
    return scale, reduce_sum(sums)


@inline
def extract_sign_masks(x: Pointer) -> int:
    """Make a block's bytes positive, write their masks, and return their sum.

    A mask turns a code into its weight w or, if x < 0, into -w - 1, which lowers the sum by |x|.
    """
    magnitude_sum = 0
    for j in range(GROUP_SIZE):
        x[GROUP_SIZE + 8 + j] = 127 if x[j] < 0 else -128
        x[j] = abs(x[j])
        magnitude_sum += x[j]
    return magnitude_sum


@kernel
def quantize_input(args: Words, m: int) -> None:
    """Row m of x, times the columns' scales, as the blocks that `matmul_quantized` reads."""
    out, x, ldx, K, columns, bits, scratch = args[:7]
    group_count = -(-K // GROUP_SIZE)
    scaled = f32(scratch + 4 * m * GROUP_SIZE)
    for group in range(group_count):
        block = out + (m * group_count + group) * BLOCK_BYTES
        for j in range(group * GROUP_SIZE, (group + 1) * GROUP_SIZE, LANES):
            n = max(0, K - j)
            store(
                scaled,
                j % GROUP_SIZE,
                LANES,
                load(f32(x), m * ldx + j, n) * load(f32(columns), j, n),
            )
        scale, level_sum = quantize_row(block, scaled, GROUP_SIZE)
        initial_sum = -level_sum * (1 << bits - 1)
        if USES_SIGN_MASKS and bits == 8:
            initial_sum = (extract_sign_masks(i8(block)) - level_sum) / 2
        f32(block + GROUP_SIZE)[0] = scale
        i32(block + GROUP_SIZE)[1] = initial_sum


@kernel
def run_quantized_linear(args: Words, part: int, part_count: int) -> None:
    """A band of x stays in the L2 cache across all weight tiles. Each tile prefetches the next."""
    out, x, M, codes, scales, bits, N, group_count, scratch = args[:9]
    tile_count = -(-N // TILE_ROWS)
    tile_bytes = group_count * bits * TILE_ROWS * 4
    band = quantized_gemm.ROWS * max(1, 2**19 // (quantized_gemm.ROWS * group_count * BLOCK_BYTES))
    sums = scratch + 4 * part * quantized_gemm.ROWS * TILE_ROWS
    width = TILE_ROWS if M == 1 else COLUMNS  # one row is memory-bound: read sequentially
    for first in range(0, M, band):
        last = min(M, first + band)
        pass_count = -(-(last - first) // quantized_gemm.ROWS) * (TILE_ROWS // width)
        prefetch_stride = 64 * (TILE_ROWS // width) // pass_count
        for tile in range(tile_count * part // part_count, tile_count * (part + 1) // part_count):
            prefetch_address = (
                codes + tile * tile_bytes + (256 * LANES if pass_count == 1 else tile_bytes)
            )
            for j in range(0, min(TILE_ROWS, N - tile * TILE_ROWS), width):
                w = codes + tile * tile_bytes + 4 * j
                s = scales + 2 * (tile * group_count * TILE_ROWS + j)
                for m in range(first, last, quantized_gemm.ROWS):
                    rows = min(quantized_gemm.ROWS, last - m)
                    column = tile * TILE_ROWS + j
                    blocks = x + m * group_count * BLOCK_BYTES
                    matmul_quantized(
                        rows,
                        width,
                        bits,
                        sums,
                        blocks,
                        w,
                        s,
                        group_count,
                        prefetch_address,
                        prefetch_stride,
                    )
                    prefetch_address += tile_bytes // pass_count
                    for r in range(rows):
                        destination = out + 4 * ((m + r) * N + column)
                        n = min(width, N - column)
                        copy_with_rope(destination, FLOAT32, sums + 4 * r * width, n, 0, 1.0)


@kernel
def gather_row(args: Words, m: int) -> None:
    out, table, dtype_code, idx, C = args[:5]
    for j in range(0, C, LANES):
        index = i64(idx)[m] * C + j
        n = C - j
        if dtype_code == FLOAT32:
            x = load(f32(table), index, n)
        else:
            x = load(f16(table), index, n) if dtype_code == FLOAT16 else load(bf16(table), index, n)
        store(f32(out), m * C + j, n, x)


@kernel
def normalize_row(args: Words, m: int) -> None:
    out, x, ldx, C, gain, bias, center, eps = args[:8]
    row = f32(x + 4 * m * ldx)
    mean = float32(0)
    sums = fill_vector(0.0)
    if center:
        for j in range(0, C, LANES):
            sums = sums + load(row, j, C - j)
        mean = reduce_sum(sums) / float32(C)
        sums = fill_vector(0.0)
    y = f32(out + 4 * m * C)
    for j in range(0, C, LANES):
        store(y, j, C - j, load(row, j, C - j) - mean)
        sums = fma(load(y, j, C - j), load(y, j, C - j), sums)
    scale = 1 / math.sqrt(reduce_sum(sums) / C + f32(eps)[0])
    for j in range(0, C, LANES):
        shift = load(f32(bias), j, C - j) if bias else fill_vector(0.0)
        factor = load(f32(gain), j, C - j) if gain else fill_vector(1.0)
        store(y, j, C - j, fma(load(y, j, C - j) * scale, factor, shift))


@kernel
def run_elementwise(opcode: int, args: Words, m: int) -> None:
    """An operand with a column stride of 0 is broadcast along the row."""
    out, ldo, a, lda, step_a, b, ldb, step_b, C = args[:9]
    for j in range(0, C, LANES):
        x = load(f32(a), m * lda + j, C - j) if step_a else fill_vector(f32(a)[m * lda])
        y = load(f32(b), m * ldb + j, C - j) if step_b else fill_vector(f32(b)[m * ldb])
        if opcode == ADD:
            x = x + y
        elif opcode == SUB:
            x = x - y
        elif opcode == MUL:
            x = x * y
        elif opcode == DIV:
            x = x / y
        elif opcode == MAX:
            x = maximum(y, x)
        elif opcode == TANH:
            x = 1.0 - 2.0 / (exp(x * 2.0) + 1.0)
        elif opcode == SIGMOID:
            x = 1.0 / (exp(x * -1.0) + 1.0)
        elif opcode == SILU:
            x = x / (exp(x * -1.0) + 1.0)
        elif opcode == GELU_TANH:
            x = x / (exp(x * fma(x * x, -0.0713548163, -1.5957691216)) + 1.0)
        else:  # erfc by Abramowitz and Stegun's 7.1.26
            magnitude = maximum(x, x * -1.0)
            t = 1.0 / fma(magnitude, 0.2316418883, 1.0)
            tail = fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741)
            tail = fma(fma(tail, t, -0.284496736), t, 0.254829592) * t * exp(x * x * -0.5)
            x = fma(magnitude * -0.5, tail, maximum(x, 0.0))
        store(f32(out), m * ldo + j, C - j, x)


@kernel
def copy_with_rope(out: int, dtype_code: int, x: int, d: int, rope: int, scale: float) -> None:
    """Copy one head, scaled, and rotated if there is a `rope`, to float32 or float16."""
    width = d // 2 if rope else d
    for start in range(0, d, width):
        for j in range(start, start + width, LANES):
            n = start + width - j
            y = load(f32(x), j, n)
            if rope:
                partner = load(f32(x), j - width if start else j + width, n)
                y = fma(y, load(f32(rope), j, n), partner * load(f32(rope), d + j, n))
            if dtype_code == FLOAT16:
                store(f16(out), j, n, y * scale)
            else:
                store(f32(out), j, n, y * scale)


@inline
def get_slot_size(dtype_code: int, d: int) -> int:
    """In elements. An 8-bit key or value is followed by its float32 scale."""
    return d + 4 if dtype_code == INT8 else d


@kernel
def write_cache_slot(out: int, dtype_code: int, x: int, d: int, rope: int, scratch: int) -> None:
    if dtype_code == INT8:
        copy_with_rope(scratch, FLOAT32, x, d, rope, 1.0)
        f32(out + d)[0] = quantize_row(out, f32(scratch), d)[0]
    else:
        copy_with_rope(out, dtype_code, x, d, rope, 1.0)


@kernel
def store_token(args: Words, m: int) -> None:
    """Write token m's K and V in the cache, and its queries (g, M, group, d) with their lengths."""
    queries, lengths, q, ldq, k, ldk, v, ldv, rope, pos, shared_length, M, T, g, group, d = args[
        :16
    ]
    keys, values, row_bytes, head_bytes, dtype_code = args[16:21]
    slot = i64(pos)[m] - shared_length
    rope = rope + 8 * m * d if rope else 0
    for head in range(g):
        byte_offset = (
            m // T * row_bytes
            + head * head_bytes
            + slot * get_slot_size(dtype_code, d) * ITEMSIZES[dtype_code]
        )
        scratch = queries + 4 * (head * M + m) * group * d  # overwritten by the queries below
        write_cache_slot(
            keys + byte_offset, dtype_code, k + 4 * (m * ldk + head * d), d, rope, scratch
        )
        write_cache_slot(
            values + byte_offset, dtype_code, v + 4 * (m * ldv + head * d), d, 0, scratch
        )
        for i in range(group):
            query = queries + 4 * ((head * M + m) * group + i) * d
            copy_with_rope(
                query, FLOAT32, q + 4 * (m * ldq + (head * group + i) * d), d, rope, d**-0.5
            )
            i64(lengths)[m * group + i] = slot + 1


@kernel
def compute_partial_softmax(scores: Pointer, n: int, S: int, out: Pointer) -> None:
    """exp(score - max) for the first n of S scores and 0 for the rest; out = (max, their sum)."""
    end = -(-n // LANES) * LANES
    store(scores, n, end - n, fill_vector(-1e30))
    max_value = fill_vector(-1e30)
    sums = fill_vector(0.0)
    for j in range(0, end, LANES):
        max_value = maximum(max_value, load(scores, j, LANES))
    out[0] = max_score = reduce_max(max_value)
    for j in range(0, end, LANES):
        weights = exp(load(scores, j, LANES) - max_score)
        store(scores, j, LANES, weights)
        sums = sums + weights
    out[1] = reduce_sum(sums)
    for j in range(n, S, LANES):
        store(scores, j, S - j, fill_vector(0.0))


@register_jitable
def get_scratch_length(d: int) -> int:
    """The floats that each thread's attention needs. OpTrace calls this too."""
    return (MAX_TASK_QUERIES + d + LANES) * SCORE_STRIDE


@kernel
def apply_kv_scales(scores: int, M: int, slots: int, S: int, d: int) -> None:
    """Multiply each column of the scores by the scale of its 8-bit key or value."""
    scales = f32(scores + SCORE_BYTES)
    for s in range(S):
        scales[s] = f32(slots + s * (d + 4) + d)[0]
    for m in range(M):
        row = f32(scores + 4 * m * SCORE_STRIDE)
        for s in range(0, S, LANES):
            store(row, s, S - s, load(row, s, S - s) * load(scales, s, S - s))


@kernel
def transpose_keys(out: Pointer, keys: Pointer, ld: int, S: int, d: int) -> None:
    """out (d, S) = keys (S, d)', in float32. It writes some padding too."""
    for s in range(0, S, 4):
        row_offsets = get_row_offsets(s, S, ld)
        for j in range(0, d, LANES):
            store_columns(
                out,
                j * SCORE_STRIDE + s,
                SCORE_STRIDE,
                concat_vectors(*load_rows(keys, row_offsets, j, d - j)),
            )


@kernel
def attend_split(keys: Pointer, values: Pointer, dtype_code: int, task: Task) -> None:
    """M queries over the S keys from `start`. It is compiled for each dtype of cache."""
    out, ldo, scores, q, lengths, M, k, v, start, S, d, next_k = task
    ld = get_slot_size(dtype_code, d)
    transposed = f32(scores + SCORE_BYTES)
    if M >= MIN_QUERIES_TO_TRANSPOSE:  # avoids a horizontal sum for each score
        transpose_keys(transposed, keys, ld, S, d)
        matmul_nn(scores, SCORE_STRIDE, q, d, M, transposed, SCORE_STRIDE, d, S, v)
    else:
        matmul_nt(scores, SCORE_STRIDE, q, M, keys, ld, S, d, False, v)
    if dtype_code == INT8:
        apply_kv_scales(scores, M, k, S, d)
    for m in range(M):
        n = max(0, min(S, i64(lengths)[m] - start))
        compute_partial_softmax(
            f32(scores + 4 * m * SCORE_STRIDE), n, S, f32(out + 4 * (m * ldo + d))
        )
    if dtype_code == INT8:
        apply_kv_scales(scores, M, v, S, d)
    matmul_nn(out, ldo, scores, SCORE_STRIDE, M, values, ld, S, d, next_k)


@kernel
def run_attention(args: Words, part: int, part_count: int) -> None:
    """Each query's unnormalized attention to each split of the keys: (d sums, max, denominator).

    A task reads its keys and values once for all the queries that share them, and no task reads
    past the length of its row.
    """
    out, split_count, scratch, queries, lengths, rows, queries_per_row, g, d = args[:9]
    keys, values, row_bytes, head_bytes, dtype_code = args[9:14]
    slot_bytes = get_slot_size(dtype_code, d) * ITEMSIZES[dtype_code]
    scores = scratch + 4 * part * get_scratch_length(d)
    ldo = split_count * (d + 2)
    first_key = last_key = 0
    for _ in range(2):  # count the keys, then run this part's share of the tasks
        key_count = 0
        for row_head in range(rows * g):
            row, head = divmod(row_head, g)
            for first in range(
                row * queries_per_row, (row + 1) * queries_per_row, MAX_TASK_QUERIES
            ):
                M = min(MAX_TASK_QUERIES, (row + 1) * queries_per_row - first)
                length = i64(lengths)[first + M - 1]
                query = head * rows * queries_per_row + first
                for start in range(0, length, SPLIT_LENGTH):
                    S = min(SPLIT_LENGTH, length - start)
                    key_count += S
                    if not first_key <= key_count - (S + 1) // 2 < last_key:
                        continue
                    byte_offset = row * row_bytes + head * head_bytes + start * slot_bytes
                    k = keys + byte_offset
                    v = values + byte_offset
                    q = queries + 4 * query * d
                    o = out + 4 * (query * ldo + start // SPLIT_LENGTH * (d + 2))
                    next_head = k - start * slot_bytes + head_bytes
                    next_k = k + S * slot_bytes if start + S < length else next_head
                    task = o, ldo, scores, q, lengths + 8 * first, M, k, v, start, S, d, next_k
                    if dtype_code == INT8:
                        attend_split(i8(k), i8(v), dtype_code, task)
                    elif dtype_code == FLOAT16:
                        attend_split(f16(k), f16(v), dtype_code, task)
                    else:
                        attend_split(f32(k), f32(v), dtype_code, task)
        first_key = key_count * part // part_count
        last_key = key_count * (part + 1) // part_count


@kernel
def merge_splits(args: Words, m: int) -> None:
    """Merge the splits of token m, the shared prompt's and its own, by log-sum-exp."""
    out, partial, split_count, shared_splits, lengths, M, g, group, d = args[:9]
    used_splits = shared_splits + -(-i64(lengths)[m * group] // SPLIT_LENGTH)
    for head in range(g * group):
        query = (head // group * M + m) * group + head % group
        p = f32(partial + 4 * query * split_count * (d + 2))
        max_value = float32(-1e30)
        for split in range(used_splits):
            max_value = max(max_value, p[split * (d + 2) + d])
        denominator = float32(0)
        for index in range(d, used_splits * (d + 2), d + 2):
            p[index] = math.exp(p[index] - max_value)
            denominator += p[index] * p[index + 1]
        for j in range(0, d, LANES):
            y = fill_vector(0.0)
            for index in range(0, used_splits * (d + 2), d + 2):
                y = fma(p[index + d], load(p, index + j, d - j), y)
            store(f32(out), (m * g * group + head) * d + j, d - j, y * (1 / denominator))


@kernel
def run_worker_loop(instructions: int, jobs: int, job_count: int, counters: int) -> None:
    """Spin until the next job's dependencies have finished, claim it, run it, and repeat.

    A waiting thread holds no job, so the others progress if it is preempted or never starts.
    """
    next_job = i64(counters)
    finished_jobs = i64(counters + 8)
    while True:
        job = atomic_load(next_job)
        if job >= job_count:
            return
        first, last, part, part_count, dependency_count = view_words(jobs + 40 * job)[:5]
        if atomic_load(finished_jobs) < dependency_count or not compare_and_swap(
            next_job, job, job + 1
        ):
            continue
        for i in range(first, last):
            address = instructions + 8 * INSTRUCTION_WORDS * i
            opcode = i64(address)[0]
            rows = i64(address)[1]
            args = view_words(address + 16)
            if opcode == LINEAR:
                run_linear(args, part, part_count)
            elif opcode == QUANTIZED_LINEAR:
                run_quantized_linear(args, part, part_count)
            elif opcode == ATTEND:
                run_attention(args, part, part_count)
            for m in range(rows * part // part_count, rows * (part + 1) // part_count):
                if opcode == GATHER:
                    gather_row(args, m)
                elif opcode == QUANTIZE:
                    quantize_input(args, m)
                elif opcode == NORM:
                    normalize_row(args, m)
                elif opcode == STORE:
                    store_token(args, m)
                elif opcode == MERGE:
                    merge_splits(args, m)
                else:
                    run_elementwise(opcode, args, m)
        atomic_add(finished_jobs, 1)


def define_replay(digest: str) -> Callable[[int, int, int, int, int], int]:
    """Numba's disk cache is keyed on this file and the closure. `digest` adds the other files."""

    @njit(parallel=True, nogil=True)
    def replay(
        instructions: int, jobs: int, job_count: int, counters: int, thread_count: int
    ) -> int:
        if job_count:
            i64(counters)[0] = i64(counters)[1] = 0
            for _ in prange(thread_count):
                run_worker_loop(instructions, jobs, job_count, counters)
        return len(digest)

    with suppress(RuntimeError):  # with no writable directory, each process builds its own
        replay.enable_caching()
    return replay


replay = define_replay(DIGEST)
