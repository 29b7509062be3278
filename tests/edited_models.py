"""Edits of model.py, applied by patching. As a script: edited_models.py EDIT [train.py's flags]"""

import sys
from dataclasses import replace

import pytest
from torch import nn

from nanogqa import configurator, train
from nanogqa import model as model_module
from nanogqa.model import GPT, Block, CausalSelfAttention, attend, rotate

LATENT_SIZE = 6


def split_heads(x, config):
    return x.unflatten(-1, (-1, config.head_dim)).transpose(1, 2)


def attend_and_project(attn, q, k, v, pos, cache):
    mask = None if cache is None else pos.new_tensor(range(k.size(2))) <= pos[:, :, None]
    return attn.c_proj(attend(q, k, v, mask).transpose(1, 2).flatten(2))


class PerLayerAttention(CausalSelfAttention):
    """Odd layers have one K/V head."""

    def __init__(self, config, layer_index):
        super().__init__(replace(config, n_kv_head=1) if layer_index % 2 else config, layer_index)


class LatentAttention(CausalSelfAttention):
    """MLA without RoPE: it caches one latent vector per token, and has no c_attn."""

    cache_entry_shape = (1, 1, LATENT_SIZE)

    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        del self.c_attn
        width = config.n_head * config.head_dim
        self.c_query = nn.Linear(config.n_embd, width, bias=False)
        self.c_down = nn.Linear(config.n_embd, LATENT_SIZE, bias=False)
        self.c_up = nn.Linear(LATENT_SIZE, 2 * width, bias=False)

    def forward(self, x, rope, pos, cache):
        latent = self.c_down(x)[:, None]
        if cache is not None:
            (latent,) = cache.append([latent], pos)
        k, v = split_heads(self.c_up(latent[:, 0]), self.config).chunk(2, dim=1)
        return attend_and_project(self, split_heads(self.c_query(x), self.config), k, v, pos, cache)


class SharedKVAttention(CausalSelfAttention):
    """Odd layers project only Q, and read the K/V of the layer below."""

    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        if layer_index % 2:
            self.c_attn = nn.Linear(config.n_embd, config.qkv_sizes[0], bias=False)

    @property
    def cache_entry_shape(self):
        return None if self.layer_index % 2 else super().cache_entry_shape

    def forward(self, x, rope, pos, cache, kv):
        heads = split_heads(self.c_attn(x), self.config)
        q = rotate(heads[:, : self.config.n_head], rope)
        if self.layer_index % 2 == 0:
            k, v = heads[:, self.config.n_head :].chunk(2, dim=1)
            kv = [rotate(k, rope), v]
            kv = kv if cache is None else cache.append(kv, pos)
        is_decoding = kv[0].size(2) > x.size(1)
        return attend_and_project(self, q, *kv, pos, is_decoding or None), kv


class SharedKVBlock(Block):
    def forward(self, x, rope, pos, cache, kv):
        y, kv = self.attn(self.ln_1(x), rope, pos, cache, kv)
        x = x + y
        return x + self.mlp(self.ln_2(x)), kv


def forward_with_shared_kv(self, idx, targets=None, cache=None, pos=None, last_only=False):
    pos = idx.new_tensor(range(idx.size(1)))[None] if pos is None else pos
    x, rope = self.embed(idx, pos)
    kv = None
    for index, block in enumerate(self.h):
        x, kv = block(x, rope, pos, cache and cache.layers[index], kv=kv)
    logits = self.compute_logits(x[:, -1:] if last_only else x)
    if targets is None:
        return logits
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


class ParallelBlock(Block):
    def forward(self, x, rope, pos, cache):
        return x + self.attn(self.ln_1(x), rope, pos, cache) + self.mlp(self.ln_2(x))


class InPlaceBlock(Block):
    def forward(self, x, rope, pos, cache):
        x += self.attn(self.ln_1(x), rope, pos, cache)
        x += self.mlp(self.ln_2(x))
        return x


class GlobalStateBlock(Block):
    """Reads the previous block's input from an attribute that every block overwrites."""

    def forward(self, x, *args):
        previous_input = GlobalStateBlock.last_input if self.layer_index else x.detach()
        GlobalStateBlock.last_input = x.detach()
        return super().forward(x + previous_input, *args)


EDITS = {
    "per-layer-heads": [(model_module, "CausalSelfAttention", PerLayerAttention)],
    "mla": [(model_module, "CausalSelfAttention", LatentAttention)],
    "shared-kv": [
        (model_module, "CausalSelfAttention", SharedKVAttention),
        (model_module, "Block", SharedKVBlock),
        (GPT, "forward", forward_with_shared_kv),
    ],
    "block-subclass": [(model_module, "Block", ParallelBlock)],
    "global-state": [(model_module, "Block", GlobalStateBlock)],
    "in-place": [(model_module, "Block", InPlaceBlock)],
}


def apply_edit(monkeypatch, name):
    for target, attribute, value in EDITS[name]:
        monkeypatch.setattr(target, attribute, value)


if __name__ == "__main__":
    apply_edit(pytest.MonkeyPatch(), sys.argv.pop(1))
    configurator.run_command(train.main, *train.SETTINGS)
