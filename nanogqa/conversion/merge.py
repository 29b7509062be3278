"""Pooling of adjacent K/V heads without data: Ainslie et al.'s mean, and their two ablations."""

from collections.abc import Mapping

import torch
from torch import Tensor

from nanogqa.model import GPTConfig


def merge_kv_heads(
    weights: Mapping[str, Tensor], config: GPTConfig, n_kv_head: int, method: str
) -> dict[str, Tensor]:
    """`weights`, with each c_attn pooled from `config` to `n_kv_head` by mean, first or random."""
    merged_weights = dict(weights)
    for name in weights:
        if name.split(".")[-2:-1] != ["c_attn"]:
            continue
        q, k, v = merged_weights[name].split(config.qkv_sizes)
        groups = torch.cat([k, v]).unflatten(0, (2 * n_kv_head, -1, config.head_dim))
        kv = (groups.mean(1) if method == "mean" else groups[:, 0]).flatten(0, 1)
        if method == "random":  # as in GPT.init_weights, where biases are zero
            kv = torch.randn_like(kv) / config.n_embd**0.5 * name.endswith("weight")
        merged_weights[name] = torch.cat([q, kv])
    return merged_weights
