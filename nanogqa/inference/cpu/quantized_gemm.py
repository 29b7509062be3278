"""The inner loop of a quantized linear layer: byte products, summed in 32 bits.

It is written once, as LLVM instructions, for any number of rows and for both widths of weight.
quantization.py defines the weights' layout. An input row is a series of blocks, one for each group:
its 32 bytes, its float32 scale, and the int32 initial value of its sums.

The byte multiplies of x86 take one unsigned operand. That is the code, whose offset the initial
value cancels. But without VNNI, pairs of products are summed in 16 bits, which 8-bit codes would
overflow. There the block holds |x|, and then 32 masks that give each code the sign of its x.
"""

from functools import reduce
from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nanogqa.inference.cpu.simd import (
    F32,
    FEATURES,
    I32,
    LANES,
    Definition,
    broadcast_value,
    call_llvm,
    define_intrinsic,
    from_bfloat16,
    shuffle_lanes,
)
from nanogqa.inference.quantization import GROUP_SIZE, TILE_ROWS

ROWS = 6 if LANES == 16 else 4
COLUMNS = 2 * LANES  # of the sums that stay in registers
HAS_VNNI = "+avx512vnni" in FEATURES if LANES == 16 else "+avxvnni" in FEATURES
HAS_MADD = "+avx512bw" in FEATURES if LANES == 16 else "+avx2" in FEATURES
USES_SIGN_MASKS = HAS_MADD and not HAS_VNNI
BLOCK_BYTES = GROUP_SIZE + 8 + GROUP_SIZE * USES_SIGN_MASKS  # bytes
I8 = ir.IntType(8)
I16 = ir.IntType(16)
BYTES = ir.VectorType(I8, 4 * LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
INTS = ir.VectorType(I32, LANES)
FLOATS = ir.VectorType(F32, LANES)


def multiply_add_bytes(b: ir.IRBuilder, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """Products of bytes, summed in twos to 16 bits."""
    name = "avx512.pmaddubs.w.512" if LANES == 16 else "avx2.pmadd.ub.sw"
    return call_llvm(b, f"x86.{name}", SHORTS, unsigned, signed)


def sum_short_pairs(b: ir.IRBuilder, shorts: ir.Value) -> ir.Value:
    name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
    return call_llvm(b, f"x86.{name}", INTS, shorts, SHORTS([1] * 2 * LANES))


def prevent_reassociation(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """Pass x through empty assembly, or LLVM would reassociate the sums and spill registers."""
    return b.asm(ir.FunctionType(x.type, [x.type]), "", "=v,0", [x], side_effect=True)


def add_products(
    b: ir.IRBuilder, sums: ir.Value, codes: ir.Value, x: ir.Value, masks: ir.Value
) -> ir.Value:
    """Each lane of `sums` adds four products of a code and a byte of x, or two if it is 16-bit."""
    if HAS_VNNI:
        name = f"x86.avx512.vpdpbusd.{32 * LANES}"
        return call_llvm(b, name, INTS, sums, b.bitcast(codes, INTS), b.bitcast(x, INTS))
    if masks:
        return prevent_reassociation(
            b, b.add(sums, sum_short_pairs(b, multiply_add_bytes(b, x, b.xor(codes, masks))))
        )
    if HAS_MADD:
        return prevent_reassociation(b, b.add(sums, multiply_add_bytes(b, codes, x)))
    wide_type = ir.VectorType(I32, 4 * LANES)
    products = b.mul(b.zext(codes, wide_type), b.sext(x, wide_type))
    for i in range(4):
        sums = b.add(sums, shuffle_lanes(b, products, products, list(range(i, 4 * LANES, 4))))
    return sums


def make_pointer(b: ir.IRBuilder, address: ir.Value, offset: int, llvm_type: ir.Type) -> ir.Value:
    return b.inttoptr(b.add(address, address.type(offset)), llvm_type.as_pointer())


def load_value(b: ir.IRBuilder, address: ir.Value, offset: int, llvm_type: ir.Type) -> ir.Value:
    return b.load(make_pointer(b, address, offset, llvm_type), align=1, typ=llvm_type)


def advance_address(b: ir.IRBuilder, address: ir.Value, count: ir.Value, step: int) -> ir.Value:
    return b.add(address, b.mul(count, count.type(step)))


def load_broadcast(b: ir.IRBuilder, address: ir.Value, offset: int, llvm_type: ir.Type) -> ir.Value:
    """Broadcast four bytes to every lane."""
    return b.bitcast(broadcast_value(b, load_value(b, address, offset, I32), LANES), llvm_type)


def emit_group_products(
    b: ir.IRBuilder, bits: int, w: ir.Value, blocks: list[ir.Value], vector_count: int
) -> dict[tuple[int, int], ir.Value]:
    """One group's integer sums, for each row of x and each vector of columns."""
    has_16_bit_sums = (
        USES_SIGN_MASKS and bits == 4
    )  # 16 products of at most 15 * 127 fit in 16 bits
    initial_sums = [load_broadcast(b, block, GROUP_SIZE + 4, INTS) for block in blocks]
    indices = list(product(range(len(blocks)), range(vector_count)))
    sums = {(row, i): SHORTS(None) if has_16_bit_sums else initial_sums[row] for row, i in indices}
    for quad in range(GROUP_SIZE // 4):
        columns = [
            load_value(b, w, (quad % bits * TILE_ROWS + i * LANES) * 4, BYTES)
            for i in range(vector_count)
        ]
        if bits == 4:  # the first four quads are the low halves of the bytes
            columns = [b.and_(b.lshr(codes, BYTES(quad // 4 * 4)), BYTES(15)) for codes in columns]
        for row, block in enumerate(blocks):
            x = load_broadcast(b, block, 4 * quad, BYTES)
            masks = (
                USES_SIGN_MASKS
                and bits == 8
                and load_broadcast(b, block, GROUP_SIZE + 8 + 4 * quad, BYTES)
            )
            for i, codes in enumerate(columns):
                sums[row, i] = add_products(b, sums[row, i], codes, x, masks)
    if has_16_bit_sums:
        return {
            (row, i): b.add(initial_sums[row], sum_short_pairs(b, sums[row, i]))
            for row, i in indices
        }
    return sums


def emit_tile_loop(b: ir.IRBuilder, rows: int, columns: int, bits: int, *args: ir.Value) -> None:
    """The loop over the groups: scale each one's sums, and accumulate them in float32."""
    out, x, w, scales, group_count, prefetch_address, prefetch_stride = args
    indices = list(product(range(rows), range(columns // LANES)))
    accumulators = {index: cgutils.alloca_once_value(b, FLOATS(None)) for index in indices}
    cache_line_count = bits * columns * 4 // 64  # of codes, in a group
    with cgutils.for_range(b, group_count) as loop:
        first = advance_address(
            b, prefetch_address, b.mul(loop.index, prefetch_stride), cache_line_count
        )
        for line in range(cache_line_count):
            address = make_pointer(b, advance_address(b, first, prefetch_stride, line), 0, I8)
            call_llvm(b, "prefetch.p0", ir.VoidType(), address, I32(0), I32(2), I32(1))
        block = advance_address(b, x, loop.index, BLOCK_BYTES)
        blocks = [advance_address(b, block, group_count, row * BLOCK_BYTES) for row in range(rows)]
        codes = advance_address(b, w, loop.index, bits * TILE_ROWS * 4)
        sums = emit_group_products(b, bits, codes, blocks, columns // LANES)
        group_scales = advance_address(b, scales, loop.index, TILE_ROWS * 2)
        for row, i in indices:
            weight_scales = load_value(b, group_scales, 2 * i * LANES, ir.VectorType(I16, LANES))
            input_scale = broadcast_value(b, load_value(b, blocks[row], GROUP_SIZE, F32), LANES)
            terms = (
                b.sitofp(sums[row, i], FLOATS),
                b.fmul(from_bfloat16(b, weight_scales), input_scale),
            )
            accumulated = call_llvm(
                b, f"fmuladd.v{LANES}f32", FLOATS, *terms, b.load(accumulators[row, i])
            )
            b.store(accumulated, accumulators[row, i])
    for row, i in indices:
        address = make_pointer(b, out, 4 * (row * columns + i * LANES), FLOATS)
        b.store(b.load(accumulators[row, i]), address, align=1)


@intrinsic
def matmul_quantized(
    _: object,
    rows: types.Type,
    columns: types.Type,
    bits: types.Type,
    out: types.Type,
    x: types.Type,
    w: types.Type,
    scales: types.Type,
    group_count: types.Type,
    prefetch_address: types.Type,
    prefetch_stride: types.Type,
) -> Definition:
    """out (rows, columns) = `rows` rows of x, times those rows of a tile that start at w.

    `columns` is COLUMNS, or for one row, TILE_ROWS. For each 64 bytes of codes that it reads,
    it prefetches `prefetch_address`, and advances that by `prefetch_stride`.
    """
    shapes = sorted({(n, COLUMNS) for n in range(1, ROWS + 1)} | {(1, TILE_ROWS)})

    def body(b: ir.IRBuilder, *args: ir.Value) -> None:
        for shape, width in product(shapes, (4, 8)):  # each case gets a loop of its own
            case = *shape, width
            matches = (b.icmp_signed("==", v, v.type(c)) for v, c in zip(args, case, strict=False))
            with b.if_then(reduce(b.and_, matches)):
                emit_tile_loop(b, *case, *args[3:])

    return define_intrinsic(
        types.void,
        (rows, columns, bits, out, x, w, scales, group_count, prefetch_address, prefetch_stride),
        body,
    )
