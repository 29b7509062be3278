"""Float32 vectors for Numba. LLVM maps them onto the processor's registers: AVX-512, AVX2, NEON.

Arithmetic takes any mix of vectors and numbers, and broadcasts the narrower operand.
"""

import operator
from collections.abc import Callable

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model

HOST_FEATURES = binding.get_host_cpu_features().flatten()
FEATURES = (HOST_FEATURES if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4
NO_FLOAT16 = binding.get_process_triple().startswith("x86") and "+f16c" not in FEATURES
F32 = ir.FloatType()
I32 = ir.IntType(32)

type Definition = tuple[Signature, Callable[..., ir.Value]]  # what an @intrinsic returns
type Intrinsic = Callable[..., types.Type]
type Conversion = Callable[[ir.IRBuilder, ir.Value], ir.Value]


class Vector(types.Type):
    def __init__(self, width: int) -> None:
        self.width = width
        super().__init__(f"Vector{width}")


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.width))


def define_intrinsic(
    result: types.Type, args: tuple[types.Type, ...], body: Callable[..., ir.Value]
) -> Definition:
    """An intrinsic's signature and code: `body(builder, *values)`, with floats made float32."""
    widened_types = {types.Float: types.float32, types.Integer: types.int64}
    args = tuple(next((v for k, v in widened_types.items() if isinstance(t, k)), t) for t in args)
    return result(*args), lambda context, builder, signature, values: body(builder, *values)


def call_llvm(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    llvm_type = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, llvm_type, f"llvm.{name}"), args
    )


def shuffle_lanes(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, lanes: list[int]) -> ir.Value:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast_value(builder: ir.IRBuilder, value: ir.Value, width: int) -> ir.Value:
    if not isinstance(value.type, ir.VectorType):
        value = builder.insert_element(ir.VectorType(value.type, 1)(None), value, I32(0))
    return shuffle_lanes(builder, value, value, [i % value.type.count for i in range(width)])


def apply_lanewise(args: tuple[types.Type, ...], body: Callable[..., ir.Value]) -> Definition:
    width = max(t.width for t in args if isinstance(t, Vector))
    return define_intrinsic(
        Vector(width), args, lambda b, *xs: body(b, *(broadcast_value(b, x, width) for x in xs))
    )


def define_operator(python_operator: Callable[..., object], instruction: str) -> None:
    @intrinsic
    def apply(
        _: object, x: types.Type, y: types.Type
    ) -> Definition:  # "contract" lets a * b + c be one instruction
        return apply_lanewise(
            (x, y), lambda b, x, y: getattr(b, instruction)(x, y, flags=["contract"])
        )

    @overload(python_operator, strict=False)
    def select_overload(x: types.Type, y: types.Type) -> Callable[..., Vector] | None:
        if isinstance(x, Vector) or isinstance(y, Vector):
            return lambda x, y: apply(x, y)
        return None


define_operator(operator.add, "fadd")
define_operator(operator.sub, "fsub")
define_operator(operator.mul, "fmul")
define_operator(operator.truediv, "fdiv")


@intrinsic
def fma(_: object, x: types.Type, y: types.Type, z: types.Type) -> Definition:
    """x * y + z."""
    return apply_lanewise(
        (x, y, z), lambda b, *v: call_llvm(b, f"fmuladd.v{v[0].type.count}f32", v[0].type, *v)
    )


@intrinsic
def maximum(_: object, x: types.Type, y: types.Type) -> Definition:
    return apply_lanewise((x, y), lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), x, y))


@intrinsic
def fill_vector(_: object, value: types.Type) -> Definition:
    return define_intrinsic(
        Vector(LANES), (value,), lambda b, value: broadcast_value(b, value, LANES)
    )


@intrinsic
def exp(_: object, x: types.Type) -> Definition:
    """To float32's precision between -60 and 60, and clamped outside."""

    def body(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        llvm_type = x.type
        ints = ir.VectorType(I32, x.type.count)
        for test, bound in (("<", -60.0), (">", 60.0)):
            x = b.select(b.fcmp_ordered(test, x, llvm_type(bound)), llvm_type(bound), x)
        n = call_llvm(
            b, f"rint.v{llvm_type.count}f32", llvm_type, b.fmul(x, llvm_type(1.4426950408889634))
        )
        for part_of_ln2 in (0.693359375, -2.12194440e-4):  # x = n ln 2 + a small remainder
            x = call_llvm(
                b, f"fmuladd.v{llvm_type.count}f32", llvm_type, n, llvm_type(-part_of_ln2), x
            )
        y = llvm_type(1 / 720)
        for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
            y = call_llvm(
                b, f"fmuladd.v{llvm_type.count}f32", llvm_type, y, x, llvm_type(coefficient)
            )
        return b.fmul(y, b.bitcast(b.shl(b.add(b.fptosi(n, ints), ints(127)), ints(23)), llvm_type))

    return apply_lanewise((x,), body)


@intrinsic
def rint(_: object, x: types.Type) -> Definition:
    return apply_lanewise((x,), lambda b, x: call_llvm(b, f"rint.v{x.type.count}f32", x.type, x))


def define_reduction(name: str, *start: ir.Value) -> Intrinsic:
    @intrinsic
    def reduce(_: object, x: types.Type) -> Definition:
        def body(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
            value = call_llvm(b, f"vector.reduce.{name}.v{x.type.count}f32", F32, *start, x)
            value.fastmath.update(["reassoc", "nnan"])
            return value

        return define_intrinsic(types.float32, (x,), body)

    return reduce


reduce_sum = define_reduction("fadd", F32(0.0))
reduce_max = define_reduction("fmax")


@intrinsic
def concat_vectors(
    _: object, p: types.Type, q: types.Type, r: types.Type, s: types.Type
) -> Definition:
    """Concatenate four vectors."""

    def body(b: ir.IRBuilder, p: ir.Value, q: ir.Value, r: ir.Value, s: ir.Value) -> ir.Value:
        halves = (shuffle_lanes(b, x, y, list(range(2 * LANES))) for x, y in ((p, q), (r, s)))
        return shuffle_lanes(b, next(halves), next(halves), list(range(4 * LANES)))

    return define_intrinsic(Vector(4 * LANES), (p, q, r, s), body)


@intrinsic
def reduce_four_sums(_: object, x: types.Type) -> Definition:
    """The sum of each of the four vectors that are concatenated in x."""

    def body(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
        def add_shuffled(x: ir.Value, y: ir.Value, pattern: tuple[int, ...], step: int) -> ir.Value:
            # Shuffles that stay within each group of four lanes are the cheap ones.
            lanes = [
                index + i % 4 + i // 4 * LANES for index in range(0, LANES, 4) for i in pattern
            ]
            return b.fadd(
                shuffle_lanes(b, x, y, lanes), shuffle_lanes(b, x, y, [i + step for i in lanes])
            )

        p, q, r, s = (
            shuffle_lanes(b, x, x, list(range(i * LANES, (i + 1) * LANES))) for i in range(4)
        )
        x = add_shuffled(
            add_shuffled(p, q, (0, 4, 1, 5), 2),
            add_shuffled(r, s, (0, 4, 1, 5), 2),
            (0, 1, 4, 5),
            2,
        )
        while x.type.count >= 8:
            half = x.type.count // 2
            x = b.fadd(
                shuffle_lanes(b, x, x, list(range(half))),
                shuffle_lanes(b, x, x, list(range(half, 2 * half))),
            )
        return x

    return define_intrinsic(Vector(4), (x,), body)


def get_vector_access(
    b: ir.IRBuilder, pointer: ir.Value, i: ir.Value, n: ir.Value, element: ir.Type, width: int
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """The address of a vector at pointer[i], whether n covers it all, and which lanes it covers."""
    address = b.bitcast(
        b.gep(pointer, [i], source_etype=element), ir.VectorType(element, width).as_pointer()
    )
    lanes = ir.Constant(ir.VectorType(I32, width), list(range(width)))
    mask = b.icmp_signed("<", lanes, broadcast_value(b, b.trunc(n, I32), width))
    return address, b.icmp_signed(">=", n, n.type(width)), mask


def get_vector_type(x: ir.Value, element: ir.Type) -> ir.VectorType:
    return ir.VectorType(element, x.type.count)


def from_bfloat16(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    ints = get_vector_type(x, I32)
    return b.bitcast(b.shl(b.zext(x, ints), ints(16)), get_vector_type(x, F32))


def from_float16(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    ints = get_vector_type(x, I32)
    floats = get_vector_type(x, F32)
    if not NO_FLOAT16:
        return b.fpext(b.bitcast(x, get_vector_type(x, ir.HalfType())), floats)
    bits = b.and_(b.shl(b.sext(x, ints), ints(13)), ints(0x8FFFE000))  # align the bit fields
    return b.fmul(b.bitcast(bits, floats), floats(2.0**112))  # the exponents' biases differ


def to_float16(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    ints = get_vector_type(x, I32)
    shorts = get_vector_type(x, ir.IntType(16))
    if not NO_FLOAT16:
        return b.bitcast(b.fptrunc(x, get_vector_type(x, ir.HalfType())), shorts)
    bits = b.add(b.bitcast(b.fmul(x, x.type(2.0**-112)), ints), ints(0x1000))  # rounded
    sign = b.and_(b.lshr(bits, ints(16)), ints(0x8000))
    rest = b.lshr(bits, ints(13))
    return b.trunc(b.or_(sign, b.and_(rest, ints(0x7FFF))), shorts)


def reject_store(b: ir.IRBuilder, x: ir.Value) -> ir.Value:
    raise TypeError("the kernels only read bfloat16")


# Each element's type, LLVM's name for it, and its conversions from and to float32. Numba has no
# 16-bit floats, so uint16 stands for float16, and int16 for bfloat16.
ELEMENT_TYPES: dict[types.Type, tuple[ir.Type, str, Conversion, Conversion]] = {
    types.float32: (F32, "f32", lambda b, x: x, lambda b, x: x),
    types.uint16: (ir.IntType(16), "i16", from_float16, to_float16),
    types.int16: (ir.IntType(16), "i16", from_bfloat16, reject_store),
    types.int8: (
        ir.IntType(8),
        "i8",
        lambda b, x: b.sitofp(x, get_vector_type(x, F32)),
        lambda b, x: b.trunc(
            b.fptosi(x, get_vector_type(x, I32)), get_vector_type(x, ir.IntType(8))
        ),
    ),
}


def define_load(width: int) -> Intrinsic:
    @intrinsic
    def load(_: object, pointer: types.Type, i: types.Type, n: types.Type) -> Definition:
        """pointer[i : i + n] as float32, truncated or zero-padded to the vector's width."""
        element, type_suffix, to_float32, _ = ELEMENT_TYPES[pointer.dtype]

        def body(b: ir.IRBuilder, pointer: ir.Value, i: ir.Value, n: ir.Value) -> ir.Value:
            address, is_full, mask = get_vector_access(b, pointer, i, n, element, width)
            llvm_type = ir.VectorType(element, width)
            slot = cgutils.alloca_once(b, llvm_type)
            with b.if_else(is_full, likely=True) as (plain, masked):
                with plain:
                    b.store(b.load(address, align=1, typ=llvm_type), slot)
                with masked:
                    name = f"masked.load.v{width}{type_suffix}.p0"
                    b.store(
                        call_llvm(b, name, llvm_type, address, I32(1), mask, llvm_type(None)), slot
                    )
            return to_float32(b, b.load(slot))

        return define_intrinsic(Vector(width), (pointer, i, n), body)

    return load


load = define_load(LANES)
load_four = define_load(4)


@intrinsic
def store(
    _: object, pointer: types.Type, i: types.Type, n: types.Type, x: types.Type
) -> Definition:
    """pointer[i : i + n] = x, for at most the vector's width."""
    (element, type_suffix, _, from_float32) = ELEMENT_TYPES[pointer.dtype]
    width = x.width

    def body(b: ir.IRBuilder, pointer: ir.Value, i: ir.Value, n: ir.Value, x: ir.Value) -> None:
        address, is_full, mask = get_vector_access(b, pointer, i, n, element, width)
        x = from_float32(b, x)
        with b.if_else(is_full, likely=True) as (plain, masked):
            with plain:
                b.store(x, address, align=1)
            with masked:
                call_llvm(
                    b,
                    f"masked.store.v{width}{type_suffix}.p0",
                    ir.VoidType(),
                    x,
                    address,
                    I32(1),
                    mask,
                )

    return define_intrinsic(types.void, (pointer, i, n, x), body)


@intrinsic
def store_columns(
    _: object, pointer: types.Type, i: types.Type, ld: types.Type, x: types.Type
) -> Definition:
    """Each lane of the four vectors in x, as four adjacent floats, at stride `ld`."""

    def body(b: ir.IRBuilder, pointer: ir.Value, i: ir.Value, ld: ir.Value, x: ir.Value) -> None:
        for lane in range(LANES):
            column = shuffle_lanes(b, x, x, list(range(lane, 4 * LANES, LANES)))
            address = b.gep(pointer, [b.add(i, b.mul(ld, ld.type(lane)))], source_etype=F32)
            b.store(column, b.bitcast(address, column.type.as_pointer()), align=1)

    return define_intrinsic(types.void, (pointer, i, ld, x), body)


@intrinsic
def offset_pointer(_: object, pointer: types.Type, i: types.Type) -> Definition:
    """A pointer to pointer[i]."""
    element = ELEMENT_TYPES[pointer.dtype][0]
    return define_intrinsic(
        pointer, (pointer, i), lambda b, p, i: b.gep(p, [i], source_etype=element)
    )


def define_pointer_cast(dtype: types.Type) -> Intrinsic:
    @intrinsic
    def cast(_: object, address: types.Type) -> Definition:
        pointee = ELEMENT_TYPES[dtype][0] if dtype in ELEMENT_TYPES else ir.IntType(dtype.bitwidth)
        return define_intrinsic(
            types.CPointer(dtype), (address,), lambda b, x: b.inttoptr(x, pointee.as_pointer())
        )

    return cast


f32, f16, bf16 = map(define_pointer_cast, (types.float32, types.uint16, types.int16))
i8, i32, i64 = map(define_pointer_cast, (types.int8, types.int32, types.int64))


@intrinsic
def get_itemsize(_: object, pointer: types.Type) -> Definition:
    size = pointer.dtype.bitwidth // 8
    return define_intrinsic(types.int64, (pointer,), lambda b, _: ir.IntType(64)(size))


@intrinsic
def prefetch(_: object, address: types.Type) -> Definition:
    def body(b: ir.IRBuilder, address: ir.Value) -> None:
        pointer = b.inttoptr(address, ir.IntType(8).as_pointer())
        call_llvm(b, "prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

    return define_intrinsic(types.void, (address,), body)


@intrinsic
def atomic_add(_: object, pointer: types.Type, amount: types.Type) -> Definition:
    """Add `amount`, and return the previous value."""
    return define_intrinsic(
        types.int64, (pointer, amount), lambda b, p, n: b.atomic_rmw("add", p, n, "acq_rel")
    )


@intrinsic
def atomic_load(_: object, pointer: types.Type) -> Definition:
    return define_intrinsic(
        types.int64, (pointer,), lambda b, p: b.load_atomic(p, "acquire", 8, typ=ir.IntType(64))
    )


@intrinsic
def compare_and_swap(
    _: object, pointer: types.Type, old: types.Type, new: types.Type
) -> Definition:
    """Store `new` if the value equals `old`, and return whether it did."""

    def body(b: ir.IRBuilder, pointer: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
        return b.extract_value(b.cmpxchg(pointer, old, new, "acq_rel", "acquire"), 1)

    return define_intrinsic(types.boolean, (pointer, old, new), body)
