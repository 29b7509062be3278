"""With an edited model.py, each --pool method either converts or is refused before any work."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import create_random_model, to_checkpoint
from test_conversion import CPU, compute_kl, convert_checkpoint, convert_model
from torch import nn
from torch.testing import assert_close

from nanogqa import model as model_module
from nanogqa.conversion import source_text
from nanogqa.conversion.layerwise import LayerwiseRunner
from nanogqa.conversion.pooling import Pooling
from nanogqa.model import GPT, MLP, Block, CausalSelfAttention, attend, rotate

METHODS = ["fit", "mean", "first", "random"]


def split_heads(x, head_dim):
    return x.unflatten(-1, (-1, head_dim)).transpose(1, 2)


def attend_and_project(attn, q, k, v, pos, is_cached):
    mask = torch.arange(k.size(2)) <= pos[:, :, None] if is_cached else None
    return attn.c_proj(attend(q, k, v, mask).transpose(1, 2).flatten(2))


class PerLayerHeadsAttention(CausalSelfAttention):
    """Layer 0 is always MHA, and layer 1 has at least 3 K/V heads."""

    def __init__(self, config, layer_index):
        min_count = {0: config.n_head, 1: min(3, config.n_head)}.get(layer_index, 1)
        super().__init__(replace(config, n_kv_head=max(min_count, config.n_kv_head)), layer_index)


class FixedHeadsAttention(CausalSelfAttention):
    def __init__(self, config, layer_index):
        super().__init__(replace(config, n_kv_head=config.n_head), layer_index)


class SharedKVAttention(CausalSelfAttention):
    """Odd layers project only Q, and use the K and V of the previous layer."""

    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        if layer_index % 2:
            self.c_attn = nn.Linear(config.n_embd, config.qkv_sizes[0], bias=False)

    @property
    def cache_entry_shape(self):
        return None if self.layer_index % 2 else super().cache_entry_shape

    def forward(self, x, rope, pos, cache, shared=None):
        heads = split_heads(self.c_attn(x), self.config.head_dim)
        q = rotate(heads[:, : self.config.n_head], rope)
        if self.layer_index % 2 == 0:
            k, v = heads[:, self.config.n_head :].chunk(2, dim=1)
            kv = [rotate(k, rope), v]
            shared = (kv if cache is None else cache.append(kv, pos), cache is not None)
        (k, v), is_cached = shared
        return attend_and_project(self, q, k, v, pos, is_cached), shared


class SharedKVBlock(Block):
    def forward(self, x, rope, pos, cache, shared=None):
        y, shared = self.attn(self.ln_1(x), rope, pos, cache, shared)
        x = x + y
        return x + self.mlp(self.ln_2(x)), shared


def forward_with_shared_kv(model, idx, targets=None, cache=None, pos=None, last_only=False):
    pos = torch.arange(idx.size(1))[None] if pos is None else pos
    x, rope = model.embed(idx, pos)
    shared = None
    for index, block in enumerate(model.h):
        x, shared = block(x, rope, pos, cache and cache.layers[index], shared)
    return model.compute_logits(x[:, -1:] if last_only else x)


class LatentAttention(CausalSelfAttention):
    """MLA: K and V are expanded from one cached latent vector."""

    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        del self.c_attn
        self.c_q = nn.Linear(config.n_embd, config.qkv_sizes[0], bias=False)
        self.c_down = nn.Linear(config.n_embd, 16, bias=False)
        self.c_up = nn.Linear(16, 2 * config.qkv_sizes[0], bias=False)

    @property
    def cache_entry_shape(self):
        return 1, 1, 16

    def forward(self, x, rope, pos, cache):
        latent = self.c_down(x)[:, None]
        if cache is not None:
            (latent,) = cache.append([latent], pos)
        q = split_heads(self.c_q(x), self.config.head_dim)
        k, v = split_heads(self.c_up(latent[:, 0]), self.config.head_dim).chunk(2, dim=1)
        return attend_and_project(self, q, k, v, pos, cache is not None)


class PerHeadGainAttention(CausalSelfAttention):
    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        self.kv_gain = nn.Parameter(torch.ones(config.n_kv_head))


class MHAOnlyAttention(CausalSelfAttention):
    def forward(self, x, rope, pos, cache):
        shape = (3, self.config.n_head, self.config.head_dim)
        q, k, v = self.c_attn(x).unflatten(-1, shape).permute(2, 0, 3, 1, 4)
        return attend_and_project(self, q, k, v, pos, is_cached=False)


class InputGatedAttention(CausalSelfAttention):
    def forward(self, x, *args):
        return super().forward(x, *args) * x[..., :1].sigmoid()


class OutputTanhAttention(CausalSelfAttention):
    def forward(self, *args):
        return super().forward(*args).tanh()


class InputTanhAttention(CausalSelfAttention):
    def forward(self, x, *args):
        return super().forward(x.tanh(), *args)


class ParallelBlock(Block):
    def forward(self, x, rope, pos, cache):
        return x + self.attn(self.ln_1(x), rope, pos, cache) + self.mlp(self.ln_2(x))


class ScaledResidualBlock(Block):
    def __init__(self, config, layer_index):
        super().__init__(config, layer_index)
        self.gain = nn.Parameter(torch.full((config.n_embd,), 0.5))

    def forward(self, x, rope, pos, cache):
        x = x + self.gain * self.attn(self.ln_1(x), rope, pos, cache)
        return x + self.gain * self.mlp(self.ln_2(x))


class PostNormBlock(Block):
    def forward(self, x, rope, pos, cache):
        x = self.ln_1(x + self.attn(x, rope, pos, cache))
        return self.ln_2(x + self.mlp(x))


class InPlaceBlock(Block):
    def forward(self, x, rope, pos, cache):
        x += self.attn(self.ln_1(x), rope, pos, cache)
        x += self.mlp(self.ln_2(x))
        return x


class TwoExpertMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.experts = nn.ModuleList([MLP(config), MLP(config)])

    def forward(self, x):
        return sum(expert(x) for expert in self.experts) / 2


class NegatedLinear(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def replace_class(name, replacement):
    return lambda monkeypatch: monkeypatch.setattr(model_module, name, replacement)


def replace_head(head_type, bias):
    init_weights = GPT.init_weights

    def replace_head_and_init_weights(model):
        model.lm_head = head_type(model.config.n_embd, model.config.padded_vocab_size, bias)
        init_weights(model)
        if bias:
            nn.init.normal_(model.lm_head.bias, std=2)

    return lambda patch: patch.setattr(GPT, "init_weights", replace_head_and_init_weights)


def share_kv(monkeypatch):
    monkeypatch.setattr(model_module, "CausalSelfAttention", SharedKVAttention)
    monkeypatch.setattr(model_module, "Block", SharedKVBlock)
    monkeypatch.setattr(GPT, "forward", forward_with_shared_kv)


def share_mlp(monkeypatch):
    init_weights = GPT.init_weights

    def share_mlp_and_init_weights(model):
        model.h[1].mlp = model.h[0].mlp
        init_weights(model)

    monkeypatch.setattr(GPT, "init_weights", share_mlp_and_init_weights)


def edit_generate_loop(monkeypatch):
    decode_tokens = GPT.decode_tokens
    monkeypatch.setattr(
        GPT, "decode_tokens", lambda *args: (token.clamp(min=40) for token in decode_tokens(*args))
    )


SUPPORTED_EDITS = {
    "per-layer heads": replace_class("CausalSelfAttention", PerLayerHeadsAttention),
    "input gate": replace_class("CausalSelfAttention", InputGatedAttention),
    "parallel block": replace_class("Block", ParallelBlock),
    "scaled residuals": replace_class("Block", ScaledResidualBlock),
    "post-norm": replace_class("Block", PostNormBlock),
    "in-place residuals": replace_class("Block", InPlaceBlock),
    "two experts": replace_class("MLP", TwoExpertMLP),
    "biased head": replace_head(nn.Linear, bias=True),
    "subclassed head": replace_head(NegatedLinear, bias=False),
}
EDITS_WITHOUT_FIT = {  # each with the reason in the error message
    "shared K/V": (share_kv, r"GPT\.forward is not embed"),
    "shared MLP": (share_mlp, "the blocks share parameters"),
    "output tanh": (replace_class("CausalSelfAttention", OutputTanhAttention), "output of its"),
    "input tanh": (replace_class("CausalSelfAttention", InputTanhAttention), "not applied once"),
}
UNSUPPORTED_EDITS = {
    "MLA": (LatentAttention, "no attention layer has a c_attn that depends on n_kv_head"),
    "fixed heads": (FixedHeadsAttention, "no attention layer has a c_attn that depends on"),
    "MHA only": (MHAOnlyAttention, "forward pass fails with n_kv_head=2"),
    "per-head gain": (PerHeadGainAttention, r"n_kv_head changes h\.0\.attn\.kv_gain"),
}


def assert_refused_on_construction(model, n_kv_head, method, message):
    with pytest.raises(ValueError, match=message):
        Pooling(to_checkpoint(model), n_kv_head, method, 3, 0, 80, None, CPU, torch.float32, Path())
    assert not list(Path().iterdir())


def assert_pools_only_c_attn(model, method):
    converted = convert_model(model, 2, method)
    assert converted.new_cache(1, 1).nbytes < model.new_cache(1, 1).nbytes
    assert converted(torch.randint(50, (2, 30))).isfinite().all()
    for name, weight in converted.state_dict().items():
        row_count = 48 if "c_attn" in name else None  # Q's rows
        assert_close(weight[:row_count], model.state_dict()[name][:row_count])


@pytest.mark.parametrize("method", ["mean", "first", "random"])
@pytest.mark.parametrize("name", [*SUPPORTED_EDITS, *EDITS_WITHOUT_FIT])
def test_edited_model_pools_without_data(name, method, monkeypatch):
    apply_edit = SUPPORTED_EDITS.get(name) or EDITS_WITHOUT_FIT[name][0]
    apply_edit(monkeypatch)
    assert_pools_only_c_attn(create_random_model(n_layer=3), method)


@pytest.mark.parametrize("name", SUPPORTED_EDITS)
def test_fit_of_edited_model_has_lower_kl_than_mean(name, monkeypatch):
    SUPPORTED_EDITS[name](monkeypatch)
    model = create_random_model(n_layer=3)
    idx = torch.randint(50, (8, 80))
    fit_kl = compute_kl(model, convert_model(model, 2, step_count=9), idx)
    assert fit_kl < 0.9 * compute_kl(model, convert_model(model, 2, "mean"), idx)


def test_in_place_residuals_do_not_change_the_fit(monkeypatch):
    source = to_checkpoint(create_random_model())
    expected = convert_checkpoint(source, 2).weights
    SUPPORTED_EDITS["in-place residuals"](monkeypatch)
    assert_close(convert_checkpoint(source, 2).weights, expected)


@pytest.mark.parametrize("method", METHODS)
def test_each_layer_is_pooled_to_its_own_head_count(method, monkeypatch):
    SUPPORTED_EDITS["per-layer heads"](monkeypatch)
    converted = convert_model(create_random_model(n_layer=3), 1, method)
    assert [layer.data.size(2) for layer in converted.new_cache(1, 1).layers] == [6, 3, 1]


def test_layer_head_count_must_divide_its_source_count(monkeypatch):
    class HalvedAttention(CausalSelfAttention):
        def __init__(self, config, layer_index):
            super().__init__(replace(config, n_kv_head={6: 3, 3: 2}[config.n_kv_head]), layer_index)

    monkeypatch.setattr(model_module, "CausalSelfAttention", HalvedAttention)
    assert_refused_on_construction(
        create_random_model(), 3, "mean", r"h\.0\.attn would go from 3 to 2"
    )


@pytest.mark.parametrize("name", ["biased head", "subclassed head"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layerwise_logits_use_the_edited_head(name, dtype, monkeypatch):
    SUPPORTED_EDITS[name](monkeypatch)
    model = create_random_model()
    x = torch.randn(2, 5, 48)
    assert_close(LayerwiseRunner(model, CPU, dtype).compute_logits(x), model.compute_logits(x))


def test_fit_generates_calibration_data_with_an_edited_generate_loop(monkeypatch):
    edit_generate_loop(monkeypatch)
    prompts = [[1], [2, 3], [4, 5, 6]]
    monkeypatch.setattr(source_text, "load_seed_prompts", lambda tokenizer: prompts)
    monkeypatch.setattr(source_text, "MIN_INT8_JOB_SIZE", 0)
    assert convert_model(create_random_model(), 2, step_count=1).config.n_kv_head == 2


@pytest.mark.parametrize("name", EDITS_WITHOUT_FIT)
def test_fit_is_refused_with_its_reason(name, monkeypatch):
    apply_edit, reason = EDITS_WITHOUT_FIT[name]
    apply_edit(monkeypatch)
    assert_refused_on_construction(
        create_random_model(), 2, "fit", f"pool=fit .*{reason}.*--pool=mean"
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", UNSUPPORTED_EDITS)
def test_every_method_is_refused_with_its_reason(name, method, monkeypatch):
    attention_type, reason = UNSUPPORTED_EDITS[name]
    monkeypatch.setattr(model_module, "CausalSelfAttention", attention_type)
    assert_refused_on_construction(create_random_model(), 2, method, reason)
