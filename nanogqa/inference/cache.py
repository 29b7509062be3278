"""A KV cache that may hold int8, and that stores a prompt once when all sequences continue it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nanogqa.inference.quantization import quantize_int8
from nanogqa.model import GPT, KVCache, LayerCache
from nanogqa.utils import hardware

SCALE_BYTES = 4


def get_slot_size(head_dim: int, dtype: torch.dtype) -> int:
    """The elements that one key or value takes in the cache."""
    return head_dim + SCALE_BYTES if dtype == torch.int8 else head_dim


def quantize_kv(x: Tensor) -> Tensor:
    """Each key or value as its int8 levels, followed by the bytes of its float32 scale."""
    levels, scales = quantize_int8(x.float())
    scale_bytes = scales.flatten().view(torch.int8).view(*x.shape[:-1], SCALE_BYTES)
    return torch.cat([levels.to(torch.int8), scale_bytes], dim=-1)


def dequantize_kv(slots: Tensor, dtype: torch.dtype) -> Tensor:
    if slots.dtype == torch.int8:
        scale_bytes = slots[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
        slots = slots[..., :-SCALE_BYTES] * scale_bytes.view(torch.float32)
    return slots.to(dtype)


@dataclass
class BatchLayerCache(LayerCache):
    """`data` holds each sequence's own tokens, which come after the shared ones."""

    shared: Tensor  # (2, 1, g, shared_length, d). Often shared_length = 0

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.shared.nbytes

    @property
    def shared_length(self) -> int:
        return self.shared.size(3)

    def view(self, rows: slice, length: int) -> "BatchLayerCache":
        return replace(self, data=self.data[:, rows, :, : length - self.shared_length])

    def append_unshared(self, tensors: Sequence[Tensor], pos: Tensor) -> Sequence[Tensor]:
        """As `append`, but the result leaves out the shared tokens."""
        dtype = tensors[0].dtype
        if self.data.dtype == torch.int8:
            tensors = [quantize_kv(tensor) for tensor in tensors]
        stored = LayerCache(self.data).append(tensors, pos - self.shared_length)
        return [dequantize_kv(slots, dtype) for slots in stored]

    def append(self, tensors: Sequence[Tensor], pos: Tensor) -> Sequence[Tensor]:
        """What a plain cache returns, so that any attention works. Kernels avoid the copy."""
        unshared = self.append_unshared(tensors, pos)
        if not self.shared_length:
            return unshared
        shared = dequantize_kv(self.shared, tensors[0].dtype).expand(
            -1, len(unshared[0]), -1, -1, -1
        )
        return [torch.cat(parts, dim=2) for parts in zip(shared, unshared, strict=True)]


@dataclass
class BatchCache(KVCache):
    layers: Sequence[BatchLayerCache | None]

    @classmethod
    def wrap(cls, tensors: Sequence[Tensor | None]) -> "BatchCache":
        """A cache on these layers' memory, with no shared tokens."""
        return cls([None if x is None else BatchLayerCache(x, x[:, :1, :, :0]) for x in tensors])

    @property
    def allocated_layers(self) -> list[BatchLayerCache]:
        return [layer for layer in self.layers if layer]

    @property
    def dtype(self) -> torch.dtype:
        return self.allocated_layers[0].data.dtype

    @property
    def shared_length(self) -> int:
        return self.allocated_layers[0].shared_length

    @property
    def capacity(self) -> int:
        """The tokens that one sequence can hold, with the shared ones."""
        return self.shared_length + self.allocated_layers[0].data.size(3)

    def view(self, rows: slice, length: int) -> "BatchCache":
        return BatchCache([layer and layer.view(rows, length) for layer in self.layers])

    def view_shared(self) -> "BatchCache":
        """The shared tokens, as the cache of one sequence."""
        return BatchCache.wrap([layer.shared if layer else None for layer in self.layers])


def get_stored_shapes(
    model: GPT, batch_size: int, length: int, dtype: torch.dtype
) -> list[tuple[int, ...] | None]:
    shapes = model.get_layer_cache_shapes(batch_size, length)
    return [shape and (*shape[:-1], get_slot_size(shape[-1], dtype)) for shape in shapes]


def allocate_cache(
    model: GPT, batch_size: int, length: int, shared_length: int, dtype: torch.dtype
) -> BatchCache:
    """For `batch_size` sequences of `length` tokens, of which the first are stored once."""
    own_shapes = get_stored_shapes(model, batch_size, length - shared_length, dtype)
    shared_shapes = get_stored_shapes(model, 1, shared_length, dtype)
    hardware.require_memory(
        model.device,
        "Use fewer sequences or fewer tokens.",
        weights=sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())),
        cache=dtype.itemsize * sum(math.prod(s) for s in own_shapes + shared_shapes if s),
    )

    def allocate_zeros(shape: tuple[int, ...]) -> Tensor:
        if model.device.type == "cpu":
            return hardware.allocate_huge_pages(shape, dtype)
        return torch.zeros(shape, dtype=dtype, device=model.device)

    return BatchCache(
        [
            BatchLayerCache(allocate_zeros(own), allocate_zeros(shared)) if own and shared else None
            for own, shared in zip(own_shapes, shared_shapes, strict=True)
        ]
    )
