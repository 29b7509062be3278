"""Faster implementations of PyTorch's attention and dropout, for training on a CPU.

Each replaces one PyTorch function, with the same arguments and semantics, so it is correct for any
edit of model.py. Calls that it does not support go to PyTorch.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

QUERY_CHUNK_SIZE = 128  # each chunk skips the keys after its last query
MAX_SAVED_SCORES_LENGTH = 1024  # tokens. For longer sequences, the backward pass recomputes scores


def apply_dropout(
    x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """PyTorch draws a float64 per element on one thread. This draws 16 bits with NumPy."""
    if not (training and 2**-8 < p < 1) or inplace or torch.compiler.is_compiling():
        return F.dropout(x, p, training, inplace)
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(x.numel() // 4 + 1)
    samples = torch.from_numpy(words.view(np.int16))[: x.numel()].view(x.shape)
    # The mask, 1 / (1 - p) or 0, is built with integer arithmetic as the bit pattern of x's dtype.
    threshold = round(p * 2**16) - 2**15
    integer_dtype = getattr(torch, f"int{8 * x.itemsize}")
    scale_bits = torch.tensor(1 / (1 - p), dtype=x.dtype).view(integer_dtype)
    is_kept = samples.clamp_(threshold - 1, threshold).sub_(threshold - 1)
    return x * is_kept.to(integer_dtype).mul_(scale_bits).view(x.dtype)


def attend_chunk(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> Tensor:
    """Causal attention of the last T queries over all S keys, with one matmul per K/V head."""
    B, h, T, d = q.shape
    _, g, S, _ = k.shape
    scores = q.reshape(B, g, -1, d) @ k.mT
    causal_bias = q.new_full((T, T), -math.inf).triu_(1)
    scores.detach().view(B, h, T, S)[..., S - T :] += causal_bias  # a constant needs no gradient
    return (apply_dropout(scores.softmax(-1), dropout_p) @ v).view(B, h, T, -1)


def compute_causal_attention(q: Tensor, k: Tensor, v: Tensor, p: float, scale: float) -> Tensor:
    """Plain matmuls, with dropout probability `p`. In bfloat16 they train several times faster than
    PyTorch's fused CPU kernel, which also lacks dropout."""
    attend: Callable[..., Tensor] = attend_chunk
    if q.size(2) > MAX_SAVED_SCORES_LENGTH:
        attend = partial(checkpoint, attend_chunk, use_reentrant=False)
    query_chunks = (q * scale).split(QUERY_CHUNK_SIZE, dim=2)
    outputs: list[Tensor] = []
    # The chunk with the most keys runs first, so that the others fit in the memory that it frees.
    for index in reversed(range(len(query_chunks))):
        key_count = (index + 1) * QUERY_CHUNK_SIZE
        outputs.insert(0, attend(query_chunks[index], k[:, :, :key_count], v[:, :, :key_count], p))
    return torch.cat(outputs, dim=2) if len(outputs) > 1 else outputs[0]


def try_fast_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """scaled_dot_product_attention, or None if this call is unsupported or would be no faster."""
    T = query.size(-2)
    is_batched = query.dim() == 4 and len(query) == len(key) and key.shape[:3] == value.shape[:3]
    is_supported = is_batched and is_causal and attn_mask is None and key.size(2) == T
    is_faster = dropout_p or (query.dtype == torch.bfloat16 and T <= MAX_SAVED_SCORES_LENGTH)
    if not (is_supported and is_faster and query.dtype == key.dtype == value.dtype):
        return None
    scale = query.size(-1) ** -0.5 if scale is None else scale
    return compute_causal_attention(query, key, value, dropout_p, scale)


class CPUKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., object], types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if func is F.dropout:
            return apply_dropout(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            output = try_fast_attention(*args, **kwargs)
            if output is not None:
                return output
        return func(*args, **kwargs)


def use_cpu_training_kernels(device: torch.device) -> AbstractContextManager[object]:
    """The context for a forward pass. It does nothing on other devices."""
    return CPUKernels() if device.type == "cpu" else nullcontext()
