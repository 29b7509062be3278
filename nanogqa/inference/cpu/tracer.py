"""The CPU's counterpart of a CUDA graph: trace the forward pass once, then replay it.

While an OpTrace is active, the operations that model.py calls are not run. Each one gets memory for
its result and becomes an instruction for kernels.py. A replay is then one call, on all cores,
with no Python between the layers. Any operation that is not listed here raises an error.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode, handle_torch_function

from nanogqa.inference.attention_backend import split_heads
from nanogqa.inference.cache import BatchLayerCache, get_slot_size
from nanogqa.inference.cpu import kernels, quantized_gemm
from nanogqa.inference.quantization import GROUP_SIZE, TILE_ROWS, apply_quantized_linear
from nanogqa.inference.weights import apply_upcast_linear
from nanogqa.model import CausalSelfAttention

MIN_PARALLEL_ELEMENTS = 8192  # a smaller instruction runs on one thread
DTYPE_CODES = {
    torch.float32: kernels.FLOAT32,
    torch.float16: kernels.FLOAT16,
    torch.bfloat16: kernels.BFLOAT16,
    torch.int8: kernels.INT8,
}
type Argument = Tensor | int | None


def trace_attention(
    attn: CausalSelfAttention, qkv: Tensor, rope: Tensor | None, pos: Tensor, cache: BatchLayerCache
) -> Tensor:
    """An AttentionBackend in which an OpTrace sees rotate, append and attend as one operation."""
    q, k, v = split_heads(attn, qkv)
    return dispatch_attention(q, k, v, rope, pos, cache)


def dispatch_attention(*args: object) -> Tensor:
    return handle_torch_function(dispatch_attention, args[:1], *args)


def require_support(condition: object, feature: str) -> None:
    if not condition:
        raise NotImplementedError(f"unsupported: {feature}")


def get_matrix_arguments(x: Tensor) -> tuple[Tensor, int]:
    """x, and its row stride."""
    if x.is_contiguous() and x.dtype == torch.float32:  # the common case, without a view
        return x, x.size(-1)
    rows = x.view(-1, x.size(-1))
    is_dense = rows.stride(1) == 1 or rows.size(1) == 1
    require_support(x.dtype == torch.float32 and is_dense, "strided or non-float32 tensor")
    return x, rows.stride(0)


def get_weight_arguments(weight: Tensor) -> tuple[Tensor, int]:
    """A weight matrix, and its dtype code."""
    is_float = weight.is_floating_point() and weight.dtype in DTYPE_CODES
    require_support(is_float and weight.is_contiguous(), "strided or non-float weight")
    return weight, DTYPE_CODES[weight.dtype]


def get_storage_address(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def contains_tensor(item: object) -> bool:
    if isinstance(item, slice):
        item = item.start, item.stop, item.step
    if isinstance(item, tuple | list):
        return any(map(contains_tensor, item))
    return torch.is_tensor(item)


def get_cache_arguments(kv: Tensor) -> tuple[Argument, ...]:
    """Keys, values, the bytes between sequences and between heads, and the dtype code."""
    require_support(kv.dtype in (torch.float32, torch.float16, torch.int8), "this cache dtype")
    require_support(kv[0, 0, 0].is_contiguous(), "cache with strided slots")
    row_bytes = kv.stride(1) * kv.itemsize
    head_bytes = kv.stride(2) * kv.itemsize
    return kv[0], kv[1], row_bytes, head_bytes, DTYPE_CODES[kv.dtype]


class OpTrace(TorchFunctionMode):
    def __init__(self, index_bounds: dict[Tensor, int]) -> None:
        """`index_bounds` maps each tensor that may index a table to a bound on its values."""
        super().__init__()
        self.index_bounds = index_bounds
        self.thread_count = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        self.instructions: list[list[int]] = []
        # Each job is (first instruction, last instruction, part, part_count, dependency_count).
        self.jobs: list[list[int]] = []
        self.retained_storages: dict[int, object] = {}  # by address; instructions point into them
        self.free_arrays: dict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by size
        self.scratch_addresses: dict[tuple[str, int], int] = {}
        self.counters = torch.zeros(2, dtype=torch.long)  # of claimed jobs, and of finished jobs

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in RECORDERS:
            return RECORDERS[func](self, *args, **kwargs or {})
        name = getattr(func, "__name__", str(func))
        require_support(name in VIEW_OPERATIONS, name)
        require_support(
            name in ("to", "type_as") or not contains_tensor(args[1:]), f"{name} by a tensor"
        )
        result = func(*args, **kwargs or {})
        if isinstance(result, Tensor) and isinstance(args[0], Tensor):
            is_view = get_storage_address(result) == get_storage_address(args[0])
            require_support(is_view, f"copy ({name})")
        return result

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self.tables = [np.array(rows, np.int64) for rows in (self.instructions, self.jobs)]
        addresses = (table.ctypes.data for table in self.tables)
        self.arguments = *addresses, len(self.jobs), self.counters.data_ptr(), self.thread_count
        # Traces with the same opcodes differ only in their sizes and addresses.
        self.opcode_hash = hash(
            tuple(row[0] for row in self.instructions if row[0] != kernels.ATTEND)
        )

    def replay(self) -> None:
        kernels.replay(*self.arguments)

    def allocate_output(self, *shape: int) -> Tensor:
        """Memory that later instructions reuse, once the forward pass has released it."""
        size = math.prod(shape)
        free = self.free_arrays[size]
        if not free:
            block = torch.zeros(size, dtype=torch.float32)
            self.retain_address(block)
            free.append(block.numpy())
        memory = free.pop()
        array = memory.reshape(shape)  # lives exactly as long as the result or any view of it
        weakref.finalize(array, free.append, memory)
        return torch.from_numpy(array)

    def get_scratch(self, purpose: str, size: int) -> int:
        """The address of `size` temporary floats, which the next operation may reuse."""
        if (purpose, size) not in self.scratch_addresses:
            self.scratch_addresses[purpose, size] = self.retain_address(
                torch.zeros(size, dtype=torch.float32)
            )
        return self.scratch_addresses[purpose, size]

    def retain_address(self, x: Tensor) -> int:
        memory = x.untyped_storage()
        self.retained_storages.setdefault(memory.data_ptr(), memory)
        return x.data_ptr()

    def emit_instruction(self, opcode: int, rows: int, element_count: int, *args: Argument) -> None:
        """Add an instruction. `rows` counts a row-wise kernel's rows, and is otherwise 0."""
        words = [opcode, rows] + [
            self.retain_address(a) if isinstance(a, Tensor) else a or 0 for a in args
        ]
        index = len(self.instructions)
        part_count = 1 if element_count < MIN_PARALLEL_ELEMENTS or rows == 1 else self.thread_count
        self.instructions.append(words + [0] * (kernels.INSTRUCTION_WORDS - len(words)))
        if part_count == 1 and self.jobs and self.jobs[-1][3] == 1:
            self.jobs[-1][1] = index + 1  # consecutive small instructions form one job
        else:
            dependency_count = len(self.jobs)
            self.jobs += [
                [index, index + 1, part, part_count, dependency_count] for part in range(part_count)
            ]

    def emit_rowwise(self, opcode: int, shape: tuple[int, ...], *args: Argument) -> Tensor:
        out = self.allocate_output(*shape)
        self.emit_instruction(opcode, math.prod(shape[:-1]), out.numel(), out, *args)
        return out

    def record_embedding(
        self, idx: Tensor, table: Tensor, max_norm: float | None = None, **unused: object
    ) -> Tensor:
        require_support(
            self.index_bounds.get(idx, math.inf) <= len(table), "embedding of a computed index"
        )
        require_support(max_norm is None, "embedding with max_norm")
        C = table.size(1)
        return self.emit_rowwise(
            kernels.GATHER, (*idx.shape, C), *get_weight_arguments(table), idx, C
        )

    def record_norm(
        self,
        x: Tensor,
        normalized_shape: tuple[int, ...],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float | None = None,
        center: bool = False,
    ) -> Tensor:
        C = x.size(-1)
        if x.dim() == 4:  # the heads of Q or K, which are strided, so copy them
            x = self.record_elementwise(x.view(*x.shape[:2], -1), opcode=kernels.ADD).view(x.shape)
        for vector in (weight, bias):
            require_support(
                vector is None or get_matrix_arguments(vector)[0].shape == (C,),
                "norm over several axes",
            )
        require_support(tuple(normalized_shape) == (C,), "norm over several axes")
        epsilon = torch.tensor(torch.finfo(x.dtype).eps if eps is None else eps, dtype=x.dtype)
        return self.emit_rowwise(
            kernels.NORM, x.shape, *get_matrix_arguments(x), C, weight, bias, center, epsilon
        )

    def get_operand_arguments(self, x: Tensor | float, shape: torch.Size) -> tuple[Argument, ...]:
        """x broadcast to `shape`: its memory, and the strides of its rows and columns."""
        x = x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float32)
        if x.shape == shape and x.is_contiguous():
            return *get_matrix_arguments(x), 1
        rows = x.expand(shape).view(-1, shape[-1])
        require_support(
            x.dtype == torch.float32 and rows.stride(1) < 2,
            "strided or non-float32 operand",
        )
        return x, *rows.stride()

    def record_elementwise(
        self, x: Tensor | float, y: Tensor | float = 0.0, *, opcode: int, inplace: bool = False
    ) -> Tensor:
        shape = torch.Size(np.broadcast_shapes(*(getattr(t, "shape", ()) for t in (x, y))))
        out = x if inplace and isinstance(x, Tensor) else self.allocate_output(*shape)
        require_support(out.shape == shape, "broadcast in place")
        operands = *self.get_operand_arguments(x, shape), *self.get_operand_arguments(y, shape)
        self.emit_instruction(
            opcode,
            math.prod(shape[:-1]),
            out.numel(),
            *get_matrix_arguments(out),
            *operands,
            shape[-1],
        )
        return out

    def record_power(self, x: Tensor, exponent: float = 2, *, inplace: bool = False) -> Tensor:
        require_support(exponent == 2, f"pow with exponent {exponent}")
        return self.record_elementwise(x, x, opcode=kernels.MUL, inplace=inplace)

    def record_gelu(self, x: Tensor, approximate: str = "none") -> Tensor:
        return self.record_elementwise(
            x, opcode={"none": kernels.GELU, "tanh": kernels.GELU_TANH}[approximate]
        )

    def record_dropout(self, x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
        require_support(not (p and training), "dropout")
        return x

    def record_linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        (N, K) = weight.shape
        out = self.allocate_output(*x.shape[:-1], len(weight))
        M = out.numel() // N
        require_support(x.size(-1) == K, "linear with mismatched in_features")
        depth = 192 * 4 // weight.itemsize if M > kernels.ROWS else K  # as measured
        scratch = self.get_scratch("band", self.thread_count * kernels.BAND_ROWS * K)
        operands = *get_matrix_arguments(x), M, *get_weight_arguments(weight), N, K
        self.emit_instruction(kernels.LINEAR, 0, M * N * K // 16, out, *operands, depth, scratch)
        return out if bias is None else self.record_elementwise(out, bias, opcode=kernels.ADD)

    def record_quantized_linear(
        self, x: Tensor, codes: Tensor, scales: Tensor, column_scales: Tensor, N: int
    ) -> Tensor:
        (_, group_count, bits) = codes.shape[:3]
        K = len(column_scales)
        require_support(
            x.size(-1) == K and scales.dtype == torch.bfloat16,
            "mismatched in_features or scale dtype",
        )
        M = x.numel() // K
        out = self.allocate_output(*x.shape[:-1], N)
        size = M * group_count * quantized_gemm.BLOCK_BYTES // 4
        blocks = self.get_scratch("blocks", size)
        scaled = self.get_scratch("scaled", M * GROUP_SIZE)
        self.emit_instruction(
            kernels.QUANTIZE,
            M,
            size,
            blocks,
            *get_matrix_arguments(x),
            K,
            get_matrix_arguments(column_scales)[0],
            bits,
            scaled,
        )
        scratch = self.get_scratch("sums", self.thread_count * quantized_gemm.ROWS * TILE_ROWS)
        weight = codes, scales, bits, N, group_count
        self.emit_instruction(
            kernels.QUANTIZED_LINEAR, 0, M * N * K // 16, out, blocks, M, *weight, scratch
        )
        return out

    def record_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        rope: Tensor | None,
        pos: Tensor,
        cache: BatchLayerCache,
    ) -> Tensor:
        (B, h, T, d) = q.shape
        g = k.size(1)
        P = cache.shared_length
        S = cache.data.size(-2)
        require_support(
            cache.data.shape == (2, B, g, S, get_slot_size(d, cache.data.dtype)),
            "cache that is not (2, B, g, S, d)",
        )
        require_support(
            pos in self.index_bounds and pos.shape == (B, T), "attention at computed positions"
        )
        is_rope_supported = rope is None or (
            rope.shape == (B, T, 2 * d) and get_matrix_arguments(rope)[0].is_contiguous()
        )
        require_support(is_rope_supported, "rope that is not contiguous (B, T, 2d)")
        M = B * T
        group = h // g
        shared_splits = math.ceil(P / kernels.SPLIT_LENGTH)
        split_count = shared_splits + math.ceil(S / kernels.SPLIT_LENGTH)
        queries = self.get_scratch("queries", M * h * d)
        lengths = self.get_scratch("lengths", 2 * M * group)  # which are int64
        partial_outputs = self.get_scratch("splits", M * h * split_count * (d + 2))
        scratch = self.get_scratch("scores", self.thread_count * kernels.get_scratch_length(d))
        own_layout = get_cache_arguments(cache.data)
        qkv = [
            word for x in (q, k, v) for word in get_matrix_arguments(x.transpose(1, 2).view(M, -1))
        ]
        sizes = P, M, T, g, group, d
        self.emit_instruction(
            kernels.STORE, M, q.numel(), queries, lengths, *qkv, rope, pos, *sizes, *own_layout
        )
        if P:  # all sequences attend to the shared prompt as one row of queries
            outputs = partial_outputs, split_count, scratch
            inputs = queries, torch.full((M * group,), P), 1, M * group, g, d
            layout = get_cache_arguments(cache.shared)
            self.emit_instruction(kernels.ATTEND, 0, q.numel() * P // 8, *outputs, *inputs, *layout)
        outputs = partial_outputs + 4 * shared_splits * (d + 2), split_count, scratch
        own_inputs = queries, lengths, B, T * group, g, d, *own_layout
        self.emit_instruction(kernels.ATTEND, 0, q.numel() * S // 8, *outputs, *own_inputs)
        splits = partial_outputs, split_count, shared_splits
        return self.emit_rowwise(kernels.MERGE, (B, T, h * d), *splits, lengths, M, g, group, d)


# These run eagerly. They return metadata or a view, and are rejected if they copy.
VIEW_OPERATIONS = {
    "__get__", "__len__", "size", "dim", "numel", "__getitem__", "view", "reshape", "flatten",
    "unflatten", "split", "chunk", "unbind", "narrow", "transpose", "permute", "squeeze",
    "unsqueeze", "expand", "detach", "contiguous", "to", "type_as", "float",
}  # fmt: skip
ELEMENTWISE_OPCODES = {
    "add": kernels.ADD,
    "clone": kernels.ADD,
    "sub": kernels.SUB,
    "mul": kernels.MUL,
    "div": kernels.DIV,
    "relu": kernels.MAX,
    "tanh": kernels.TANH,
    "sigmoid": kernels.SIGMOID,
    "silu": kernels.SILU,
}
ARITHMETIC_RECORDERS: dict[str, Callable[..., Tensor]] = {
    "pow": OpTrace.record_power,
    "square": OpTrace.record_power,
    **{
        name: partial(OpTrace.record_elementwise, opcode=opcode)
        for name, opcode in ELEMENTWISE_OPCODES.items()
    },
}
RECORDERS: dict[object, Callable[..., Tensor]] = {
    F.embedding: OpTrace.record_embedding,
    F.linear: OpTrace.record_linear,
    apply_upcast_linear: OpTrace.record_linear,
    apply_quantized_linear: OpTrace.record_quantized_linear,
    F.rms_norm: OpTrace.record_norm,
    F.layer_norm: partial(OpTrace.record_norm, center=True),
    F.gelu: OpTrace.record_gelu,
    F.dropout: OpTrace.record_dropout,
    Tensor.__pow__: OpTrace.record_power,
    dispatch_attention: OpTrace.record_attention,
}
RECORDERS |= {
    getattr(owner, name + suffix): partial(recorder, inplace=True) if suffix else recorder
    for name, recorder in ARITHMETIC_RECORDERS.items()
    for owner in (torch, F, Tensor)
    for suffix in ("", "_")
    if hasattr(owner, name + suffix)
}
