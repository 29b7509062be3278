"""Runs the model's own modules with another implementation between attention's two projections."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from nanogqa.inference.cache import BatchLayerCache, dequantize_kv
from nanogqa.model import GPT, Block, CausalSelfAttention, rotate

# (attn, qkv, rope, pos, cache) -> (B, T, h * d): QK-norm, rotate, append and attend in one call.
AttentionBackend = Callable[
    [CausalSelfAttention, Tensor, Tensor | None, Tensor, BatchLayerCache], Tensor
]


class BackendAttention(nn.Module):
    def __init__(self, attn: CausalSelfAttention, backend: AttentionBackend) -> None:
        super().__init__()
        self.attn = attn
        self.backend = backend

    def forward(
        self, x: Tensor, rope: Tensor | None, pos: Tensor, cache: BatchLayerCache
    ) -> Tensor:
        return self.attn.c_proj(self.backend(self.attn, self.attn.c_attn(x), rope, pos, cache))


def copy_with_submodules[Module: nn.Module](module: Module, **submodules: nn.Module) -> Module:
    """A shallow copy of the module, which shares everything but these submodules."""
    result = copy.copy(module)
    result._modules = module._modules | submodules
    return result


def replace_attention_backend(model: GPT, backend: AttentionBackend) -> GPT:
    """A shallow copy of the model that attends through `backend`. The model is left unchanged."""
    blocks = [
        copy_with_submodules(block, attn=BackendAttention(block.attn, backend))
        for block in cast(Sequence[Block], model.h)
    ]
    return copy_with_submodules(model, h=nn.ModuleList(blocks))


def split_heads(attn: CausalSelfAttention, qkv: Tensor) -> list[Tensor]:
    """q (B, h, T, d), and k and v (B, g, T, d), after QK-norm."""
    config = attn.config
    parts = qkv.split(config.qkv_sizes, dim=-1)
    q, k, v = (part.view(*qkv.shape[:2], -1, config.head_dim) for part in parts)
    if config.qk_norm:
        q = attn.q_norm(q).type_as(v)
        k = attn.k_norm(k).type_as(v)
    return [heads.transpose(1, 2) for heads in (q, k, v)]


def attend_shared_prompt(
    attn: CausalSelfAttention, qkv: Tensor, rope: Tensor | None, pos: Tensor, cache: BatchLayerCache
) -> Tensor:
    """All sequences attend to the shared prompt in one product (Hydragen, arXiv 2402.05099)."""
    q, k, v = split_heads(attn, qkv)
    B, h, T, d = q.shape
    g = k.size(1)
    k, v = cache.append_unshared([rotate(k, rope), v], pos)
    shared_k, shared_v = dequantize_kv(cache.shared[:, 0], q.dtype)
    q = rotate(q, rope).reshape(B, g, h // g * T, d) * d**-0.5
    query_slots = (pos - cache.shared_length).repeat(1, h // g)[:, None, :, None]
    is_masked = torch.arange(k.size(2), device=q.device) > query_slots
    own_scores = (q @ k.mT).masked_fill(is_masked, -math.inf)
    scores = torch.cat([torch.einsum("bgqd,gpd->bgqp", q, shared_k), own_scores], dim=-1)
    shared_probs, own_probs = scores.softmax(-1).split([cache.shared_length, k.size(2)], dim=-1)
    y = torch.einsum("bgqp,gpd->bgqd", shared_probs, shared_v) + own_probs @ v
    return y.reshape(B, h, T, d).transpose(1, 2).flatten(2)
