"""The stock model's forward pass as a sequence of Triton kernels.

For one token a layer is five kernels: norm + QKV; attention; output projection + residual; norm +
MLP input + activation; MLP output + residual. A sixth combines attention's splits. A batch adds
two add + norm kernels, and takes its products from the matmul kernel or from cuBLAS.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from nanogqa.inference.cuda.linear import (
    Linear,
    apply_cublas,
    get_output_width,
    launch_gemv,
    launch_matmul,
)
from nanogqa.inference.cuda.norm import Norm, add_and_normalize, embed_tokens
from nanogqa.inference.cuda.tiles import Backend
from nanogqa.model import GPT, Block, CausalSelfAttention

Attention = Callable[[CausalSelfAttention, Tensor], Tensor]


@dataclass
class ResidualStream:
    """The float32 hidden states (tokens, C), and the linear layers that read and write them."""

    hidden: Tensor
    backend: Backend
    pdl: bool
    pending_update: Tensor | None = None  # (tokens, splits, C), which the next norm adds

    def normalize(self, norm: Norm) -> Tensor:
        x = add_and_normalize(self.hidden, self.pending_update, norm, self.pdl)
        self.pending_update = None
        return x

    def multiply(self, x: Tensor, linear: Linear, epilogue: str, dtype: torch.dtype) -> Tensor:
        if self.backend == "cublas":
            return apply_cublas(x, linear, epilogue)
        return launch_matmul(x, linear, epilogue, dtype, self.pdl)

    def project(self, norm: Norm, linear: Linear, epilogue: str, dtype: torch.dtype) -> Tensor:
        """epilogue(linear(norm(hidden))), as (tokens, width)."""
        if self.backend != "gemv":
            return self.multiply(self.normalize(norm), linear, epilogue, dtype)[:, 0]
        out = self.hidden.new_empty(1, get_output_width(linear, epilogue), dtype=dtype)
        launch_gemv(self.hidden, norm, linear, epilogue, out, self.pdl)
        return out

    def accumulate(self, x: Tensor, linear: Linear) -> None:
        """hidden += linear(x)"""
        if self.backend == "gemv":
            launch_gemv(x, None, linear, "residual", self.hidden, self.pdl)
        else:
            self.pending_update = self.multiply(x, linear, "partial", torch.float32)


def run_blocks(
    model: GPT, tokens: Tensor, positions: Tensor, attend: Attention, backend: Backend, pdl: bool
) -> ResidualStream:
    """The embedding and all blocks, for `tokens` and `positions` of shape (tokens,)."""
    dtype = model.wte.weight.dtype
    activation = "swiglu" if model.config.arch == "llama" else f"gelu_{model.config.gelu}"
    stream = ResidualStream(embed_tokens(model, tokens, positions, pdl), backend, pdl)
    for block in cast(Sequence[Block], model.h):
        qkv = stream.project(block.ln_1, block.attn.c_attn, "none", dtype)
        stream.accumulate(attend(block.attn, qkv), block.attn.c_proj)
        hidden = stream.project(block.ln_2, block.mlp.c_fc, activation, dtype)
        stream.accumulate(hidden, block.mlp.c_proj)
    return stream
