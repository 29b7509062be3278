"""Changes to classes and to loaded models: each engine runs them, falls back or raises."""

import pytest
import torch
from conftest import create_random_model, decode_without_cache, load_copy
from torch import nn
from torch.nn import functional as F

from nanogqa import model as model_py
from nanogqa.inference.cpu import kernels, tracer
from nanogqa.model import GPT, MLP, Sampler


def count_fallback_warnings(model, capsys):
    """Decode twice, and compare the tokens with those of the uncached loop."""
    prompts = [[1, 2, 3], [4] * 9]
    for _ in range(2):
        expected = [decode_without_cache(model, prompt, 12) for prompt in prompts]
        assert model.generate(prompts, 12, temperature=0) == expected
    return capsys.readouterr().err.count("Falling back")


def scale_and_shift_in_place(x):
    x *= 2
    x[..., :8] -= 0.5
    return x


ACTIVATIONS = [  # each with whether the numba engine supports it
    (lambda x: F.relu(x) ** 2, True),
    (lambda x: x * torch.sigmoid(1.7 * x) / 2 - x.tanh(), True),
    (lambda x: x.clone().mul_(x).sub_(x[..., :1]).relu_(), True),
    (lambda x: F.silu(x, inplace=True), True),
    (lambda x: F.layer_norm(x, x.shape[-1:]), True),
    (lambda x: F.rms_norm(x, x.shape[-1:]), True),
    (scale_and_shift_in_place, False),
    (lambda x: x.clamp_(-0.3, 0.3), False),
    (lambda x: torch.add(x, x, alpha=-3), False),
    (lambda x: x.div(0.5, rounding_mode="floor"), False),
    (lambda x: x.bfloat16().float(), False),
    (lambda x: x.to(torch.int8).to(x.dtype), False),
    (lambda x: x if x.isfinite().all() else -x, False),
    (lambda x: x**3, False),
]


@pytest.mark.parametrize(("activation", "is_supported"), ACTIVATIONS)
def test_operation_is_traced_or_falls_back(activation, is_supported, monkeypatch, capsys):
    monkeypatch.setattr(MLP, "forward", lambda mlp, x: mlp.c_proj(activation(mlp.c_fc(x))))
    model = load_copy(create_random_model(arch="gpt2"))
    assert count_fallback_warnings(model, capsys) == (not is_supported)
    assert model.last_engine_name == ("numba" if is_supported else "torch")


class ScaledAttention(model_py.CausalSelfAttention):
    def forward(self, *args):
        return 0.1 * super().forward(*args)


def negate_output(module, args, output):
    return -output


MUTATIONS = {  # each with whether the numba engine supports it
    "weight in place": (lambda m: m.h[0].mlp.c_fc.weight.data.neg_(), True),
    "new data": (lambda m: setattr(m.ln_f.weight, "data", -m.ln_f.weight.data), True),
    "new weight": (lambda m: setattr(m.ln_f, "weight", nn.Parameter(-m.ln_f.weight)), True),
    "norm without a gain": (
        lambda m: setattr(m, "ln_f", nn.LayerNorm(48, elementwise_affine=False)),
        True,
    ),
    "replaced MLP": (lambda m: setattr(m.h[1], "mlp", nn.Softplus()), False),
    "replaced attention": (
        lambda m: setattr(m.h[1], "attn", ScaledAttention(m.config, 1).eval()),
        False,
    ),
    "hook on a block": (lambda m: m.h[0].register_forward_hook(negate_output), False),
    "hook on the model": (lambda m: m.register_forward_hook(negate_output), False),
    "patched forward": (lambda m: setattr(m.h[0].attn, "forward", lambda x, *rest: x), False),
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_between_requests_is_traced_or_falls_back(name, capsys):
    model = load_copy(create_random_model(n_kv_head=2))
    mutate, is_supported = MUTATIONS[name]
    assert count_fallback_warnings(model, capsys) == 0
    mutate(model)
    assert count_fallback_warnings(model, capsys) == (not is_supported)


@pytest.mark.parametrize("name", MUTATIONS)
def test_torch_engine_sees_mutation_with_shared_prompt(name):
    model = load_copy(create_random_model(n_kv_head=2), engine="torch")
    model.generate([[1, 2, 3]] * 2, 6, temperature=0)
    MUTATIONS[name][0](model)
    expected = decode_without_cache(model, [1, 2, 3], 6)
    assert model.generate([[1, 2, 3]] * 2, 6, temperature=0) == [expected] * 2


@pytest.mark.parametrize("name", ["replaced MLP", "replaced attention", "hook on a block"])
@pytest.mark.parametrize(("key", "value"), [("engine", "numba"), ("lookup", True)])
def test_requested_engine_or_lookup_raises_instead_of_falling_back(name, key, value):
    model = load_copy(create_random_model(), **{key: value})
    MUTATIONS[name][0](model)
    with pytest.raises(ValueError, match=f"{key}={value} cannot run this model"):
        model.generate([[1]], 2)


def test_engine_resumes_after_hook_is_removed():
    model = load_copy(create_random_model())
    with model.h[0].register_forward_hook(negate_output):
        model.generate([[1]], 2)
        assert model.last_engine_name == "torch"
    model.generate([[1]], 2)
    assert model.last_engine_name == "numba"


def test_edited_sampler_runs_in_engine(monkeypatch):
    model = load_copy(create_random_model(), engine="numba")
    monkeypatch.setattr(Sampler, "apply_top_p", lambda self, p: p * (torch.arange(p.size(1)) == 7))
    assert model.generate([[1]], 3, top_p=0.5) == [[1, 7, 7, 7]]


@pytest.mark.parametrize("method", ["decode_tokens", "stream"])
def test_edited_generate_loop_runs_instead_of_engine(method, monkeypatch, capsys):
    source = create_random_model()
    expected = [1] + [token + 1 for token in decode_without_cache(source, [1], 3)[1:]]
    stock_method = getattr(GPT, method)
    monkeypatch.setattr(GPT, method, lambda *args: (token + 1 for token in stock_method(*args)))
    assert load_copy(source).generate([[1]], 3, temperature=0) == [expected]
    assert "model.py's own loop" in capsys.readouterr().err
    for options in ({"cache": "int8"}, {"engine": "numba"}, {"lookup": True}):
        with pytest.raises(ValueError, match="generate loop differs"):
            load_copy(source, **options).generate([[1]], 3)


def test_edited_stream_receives_eos_ids(monkeypatch):
    def stream_eos(model, prompts, count, sampler, cache, finished_rows=(), eos_ids=()):
        yield torch.tensor(eos_ids or [0])

    monkeypatch.setattr(GPT, "stream", stream_eos)
    assert load_copy(create_random_model()).generate([[1]], 3, eos=9) == [[1, 9]]


def test_edited_cache_allocation_in_later_layer_is_used(monkeypatch):
    new_cache = GPT.new_cache

    def allocate_float16_last_layer(model, batch_size, length):
        cache = new_cache(model, batch_size, length)
        for layer in cache.layers[1:]:
            layer.data = layer.data.half()
        return cache

    monkeypatch.setattr(GPT, "new_cache", allocate_float16_last_layer)
    assert load_copy(create_random_model()).new_cache(1, 8).layers[1].data.dtype == torch.float16


def test_wrong_trace_fails_verification(monkeypatch, capsys):
    def record_tanh(trace, x, inplace):
        return trace.record_elementwise(x, opcode=kernels.TANH)

    monkeypatch.setitem(tracer.RECORDERS, F.silu, record_tanh)
    assert count_fallback_warnings(load_copy(create_random_model()), capsys) == 1


def test_float64_default_dtype_changes_nothing(capsys):
    source = create_random_model(n_kv_head=2)
    torch.set_default_dtype(torch.float64)
    try:
        model = load_copy(source, compile=True)
        assert count_fallback_warnings(model, capsys) == 0
        assert model.last_engine_name == "numba"
        assert len(model.generate([[1]], 5, top_p=0.9)[0]) == 6
        model = load_copy(source)
        assert count_fallback_warnings(model, capsys) == 0
        assert count_fallback_warnings(model.double(), capsys) == 0
    finally:
        torch.set_default_dtype(torch.float32)
