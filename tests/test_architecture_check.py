"""The architecture check detects edits that change what model.py computes."""

import pytest
import torch
from conftest import ROOT, create_random_model, decode_without_cache, load_copy, run_train

from nanogqa import load
from nanogqa import model as model_py
from nanogqa.commands import export
from nanogqa.formats.architecture import Probe, compute_stock_signature, is_close
from nanogqa.formats.sources import load_checkpoint
from nanogqa.model import GPTConfig


def patch_model_py(monkeypatch, name, old_text, new_text):
    """Replace the function `name`, such as "MLP.forward", by its version in an edited model.py."""
    source = (ROOT / "model.py").read_text()
    assert source.count(old_text) == 1
    namespace = {"__name__": model_py.__name__}
    exec(source.replace(old_text, new_text), namespace)
    class_name, _, function_name = name.rpartition(".")
    if class_name:
        function = vars(namespace[class_name])[function_name]
        monkeypatch.setattr(getattr(model_py, class_name), function_name, function)
    else:
        monkeypatch.setattr(model_py, name, namespace[name])


PARTIAL_ROPE = (
    "rotate",
    "    return torch.addcmul(",
    "    sin = sin * (torch.arange(x.size(-1)) < 8)\n    return torch.addcmul(",
)
EDITS = {
    "helper function": ("rotate", "dims=-1), sin)", "dims=-1), -sin)"),
    "constant in a helper": ("make_norm", "n_embd, config.norm_eps)", "n_embd, 1e-3)"),
    "constant in a method": ("MLP.forward", "F.silu(gate) * up", "F.silu(1.1 * gate) * up"),
    "last layer only": ("Block.forward", "x + self.mlp", "x + (self.layer_index < 1) * self.mlp"),
    "beyond 8 head dimensions": PARTIAL_ROPE,
}


def save_random_model():
    load_copy(create_random_model(n_kv_head=2, head_dim=16)).save("model.pt")


@pytest.mark.parametrize("name", EDITS)
def test_stock_checkpoint_under_edit_warns_and_does_not_export(name, monkeypatch, capsys):
    save_random_model()
    patch_model_py(monkeypatch, *EDITS[name])
    load("model.pt", "cpu")
    assert capsys.readouterr().err.count("model.py computes another function") == 1
    with pytest.raises(ValueError, match=r"model\.py"):
        export.main({"init_from": "model.pt", "out_dir": "exported"})


@pytest.mark.parametrize("name", EDITS)
def test_edited_checkpoint_needs_its_edit_unless_fine_tuned(name, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch_model_py(patch, *EDITS[name])
        save_random_model()
        load("model.pt", "cpu")
        assert "another function" not in capsys.readouterr().err
    with pytest.raises(ValueError, match="another function"):
        load("model.pt", "cpu")
    load_checkpoint("model.pt", is_fine_tune=True)
    assert "another function" in capsys.readouterr().err


def test_post_init_that_changes_saved_value_is_rejected(monkeypatch):
    save_random_model()
    line = "        self.n_kv_head = self.n_kv_head or self.n_head\n"
    new_lines = line + "        self.rope_theta = 500.0\n"
    patch_model_py(monkeypatch, "GPTConfig.__post_init__", line, new_lines)
    with pytest.raises(ValueError, match=r"rope_theta from 10000\.0 to 500\.0"):
        load("model.pt", "cpu")


def test_attention_edit_beyond_8_head_dimensions_falls_back(monkeypatch):
    patch_model_py(monkeypatch, *PARTIAL_ROPE)
    model = load_copy(create_random_model(head_dim=16))
    assert model.generate([[1, 2]], 30, 0) == [decode_without_cache(model, [1, 2], 30)]
    assert model.last_engine_name == "torch"


CACHE_BUGS = {
    "odd layers use the previous layer's cache": (
        "GPT.forward",
        "cache.layers[index]",
        "cache.layers[index - index % 2]",
    ),
    "odd layers cache keys without RoPE": (
        "CausalSelfAttention.forward",
        "        q, k = rotate(q, rope), rotate(k, rope)\n",
        "        q = rotate(q, rope)\n"
        "        k = k if cache and self.layer_index % 2 else rotate(k, rope)\n",
    ),
    "odd layers do not store a decode step": (
        "CausalSelfAttention.forward",
        "            k, v = cache.append(",
        "            if self.layer_index % 2 and T == 1:\n"
        "                cache = LayerCache(cache.data.clone())\n"
        "            k, v = cache.append(",
    ),
}


@pytest.mark.parametrize("name", CACHE_BUGS)
def test_cache_bug_on_odd_layers_is_detected(name, monkeypatch):
    config = GPTConfig(n_layer=4, n_head=4, n_kv_head=2, n_embd=32, block_size=256)
    assert Probe(config).is_cache_consistent()
    patch_model_py(monkeypatch, *CACHE_BUGS[name])
    assert not Probe(config).is_cache_consistent()
    assert not Probe(config).is_stock


def test_training_warns_when_edit_acts_only_with_cache(text, monkeypatch, capsys):
    attend = model_py.attend

    def attend_with_window_if_cached(q, k, v, mask, dropout):
        window = None if mask is None else mask & (mask.flip(-1).cumsum(-1).flip(-1) <= 14)
        return attend(q, k, v, window, dropout)

    for edit, warning_count in (
        (lambda *args: attend(*args), 0),
        (attend_with_window_if_cached, 1),
    ):
        monkeypatch.setattr(model_py, "attend", edit)
        run_train(dataset=text)
        assert capsys.readouterr().err.count("other logits with a cache") == warning_count


LLAMA3_SCALING = {
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"n_layer": 1, "n_head": 1, "block_size": 1},
        {"block_size": 2, "qkv_bias": True, "tie_embeddings": False},
        {"n_layer": 48, "n_head": 25, "n_embd": 1600, "arch": "gpt2", "bias": True, "gelu": "tanh"},
        {"n_layer": 36, "n_kv_head": 4, "head_dim": 128, "qk_norm": True, "norm_eps": 1e-6},
        {"n_layer": 16, "block_size": 131072, "rope_theta": 5e5, "rope_scaling": LLAMA3_SCALING},
    ],
    ids=range(5),
)
def test_stock_model_passes_every_check_without_changing_random_state(settings):
    config = GPTConfig(**settings)
    random_state = torch.get_rng_state()
    probe = Probe(config)
    assert probe.is_stock
    assert probe.has_uniform_stock_attention
    assert is_close(probe.signature, compute_stock_signature(config))
    assert torch.equal(torch.get_rng_state(), random_state)
