"""Edits of CausalSelfAttention that change its weights, its KV cache or its function."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import torch
from conftest import create_random_model, to_checkpoint
from torch import nn

from nanogqa.formats.checkpoint import save_checkpoint
from nanogqa.model import CausalSelfAttention, attend, rotate

LATENT_SIZE = 12


def split_heads(tensors, config):
    return [tensor.unflatten(-1, (-1, config.head_dim)).transpose(1, 2) for tensor in tensors]


def build_mask(k, pos):
    return torch.arange(k.size(2)) <= pos[:, :, None]


class PerLayerHeadsAttention(CausalSelfAttention):
    """For exactly two layers. The second has one K/V head."""

    def __init__(self, config, layer_index):
        n_kv_head = (config.n_kv_head, 1)[layer_index]
        super().__init__(replace(config, n_kv_head=n_kv_head), layer_index)


class SharedKVAttention(CausalSelfAttention):
    """Each odd layer attends to the keys and values of the layer before it."""

    shared: ClassVar[dict] = {}  # written by each even layer

    @property
    def cache_entry_shape(self):
        return None if self.layer_index % 2 else super().cache_entry_shape

    def forward(self, x, rope, pos, cache):
        q, k, v = split_heads(self.c_attn(x).split(self.config.qkv_sizes, dim=-1), self.config)
        if self.layer_index % 2 == 0:
            k = rotate(k, rope)
            self.shared["kv"] = (k, v) if cache is None else cache.append([k, v], pos)
            self.shared["is_cached"] = cache is not None
        k, v = self.shared["kv"]
        mask = build_mask(k, pos) if self.shared["is_cached"] else None
        return self.c_proj(attend(rotate(q, rope), k, v, mask).transpose(1, 2).flatten(2))


class LatentAttention(CausalSelfAttention):
    """MLA without RoPE: the cache holds one latent vector per token."""

    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        self.c_attn = nn.Linear(config.n_embd, config.qkv_sizes[0] + LATENT_SIZE, bias=False)
        self.kv_up = nn.Linear(LATENT_SIZE, 2 * config.qkv_sizes[0], bias=False)

    @property
    def cache_entry_shape(self):
        return 1, 1, LATENT_SIZE

    def forward(self, x, rope, pos, cache):
        q, latent = self.c_attn(x).split([self.config.qkv_sizes[0], LATENT_SIZE], dim=-1)
        if cache is not None:
            latent = cache.append([latent[:, None]], pos)[0][:, 0]
        q, k, v = split_heads([q, *self.kv_up(latent).chunk(2, dim=-1)], self.config)
        mask = None if cache is None else build_mask(k, pos)
        return self.c_proj(attend(q, k, v, mask).transpose(1, 2).flatten(2))


class GatedAttention(CausalSelfAttention):
    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        self.gate = nn.Linear(config.n_embd, 1, bias=False)

    def forward(self, x, rope, pos, cache):
        return self.gate(x).sigmoid() * super().forward(x, rope, pos, cache)


class NoRoPEAttention(CausalSelfAttention):
    def forward(self, x, rope, pos, cache):
        return super().forward(x, None, pos, cache)


EDITS = {
    "per_layer_heads": PerLayerHeadsAttention,
    "shared_kv": SharedKVAttention,
    "mla": LatentAttention,
    "output_gate": GatedAttention,
    "no_rope": NoRoPEAttention,
}
# Per token, for n_layer=2, n_kv_head=2 and head_dim=8.
CACHED_ELEMENTS = {
    "per_layer_heads": 2 * (2 + 1) * 8,
    "shared_kv": 2 * 2 * 8,
    "mla": 2 * LATENT_SIZE,
}


def save_edited_checkpoint(edit, monkeypatch):
    """Apply `edit` to model.py's attention, and save a random model to model.pt."""
    monkeypatch.setattr("nanogqa.model.CausalSelfAttention", EDITS[edit])
    model = create_random_model(n_kv_head=2)
    save_checkpoint(to_checkpoint(model), Path("model.pt"))
    return model
