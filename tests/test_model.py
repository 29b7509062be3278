import math
import random

import pytest
import torch
from conftest import create_random_model, create_random_shape, decode_without_cache, load_copy
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from nanogqa.model import GPTConfig, Sampler, attend, rotate
from nanogqa.utils.cpu_training import CPUKernels, compute_causal_attention
from nanogqa.utils.sizes import count_cache_bytes, count_parameters

ARCHS = ["llama", "gpt2"]


def attend_per_head(q, k, v):
    h, T, d = q.shape[1:]
    heads = []
    for i in range(h):
        kv_head = i // (h // k.size(1))
        scores = q[:, i] @ k[:, kv_head].mT / math.sqrt(d)
        scores = scores.masked_fill(torch.ones(T, T).triu(1).bool(), -math.inf)
        heads.append(scores.softmax(-1) @ v[:, kv_head])
    return torch.stack(heads, dim=1)


def attend_with_cpu_kernels(q, k, v):
    with CPUKernels():
        return attend(q, k, v, None)


KERNELS = {
    "causal": lambda q, k, v: attend(q, k, v, None),
    "masked": lambda q, k, v: attend(q, k, v, torch.ones(1, 150, 150).tril().bool()),
    "banded": lambda q, k, v: compute_causal_attention(q, k, v, 0.0, 8**-0.5),
    "dispatched": attend_with_cpu_kernels,
}


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("g", [1, 2, 3, 6])
@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-9), (torch.bfloat16, 0.08)])
def test_attention_and_its_gradients_match_a_loop_over_heads(kernel, g, dtype, atol):
    """bfloat16 is the case that passes grouped heads to `enable_gqa`."""
    qkv = [torch.randn(2, n, 150, 8).to(dtype).double().requires_grad_() for n in (6, g, g)]
    actual = KERNELS[kernel](*(x.to(dtype) for x in qkv)).double()
    expected = attend_per_head(*qkv)
    upstream = torch.randn_like(actual)
    assert_close(actual, expected, atol=atol, rtol=atol)
    gradients = (torch.autograd.grad(y, qkv, upstream) for y in (actual, expected))
    assert_close(*gradients, atol=atol, rtol=atol)


@pytest.mark.parametrize("options", [{"scale": 0.05}, {"is_causal": False}])
def test_cpu_training_attention_honors_scale_and_is_causal(options):
    qkv = torch.randn(3, 2, 4, 9, 8).bfloat16()
    options = {"is_causal": True} | options
    with CPUKernels():
        actual = F.scaled_dot_product_attention(*qkv, **options)
    assert_close(actual, F.scaled_dot_product_attention(*qkv, **options), atol=0.03, rtol=0.03)


@pytest.mark.parametrize("seed", range(16))
def test_chunked_prefill_matches_full_pass(seed):
    model = create_random_model(**create_random_shape(seed))
    idx = torch.randint(model.config.vocab_size, (3, 11))
    cache = model.new_cache(3, (33, 65)[seed // 2 % 2])
    for layer in cache.layers:
        layer.data.fill_(1e4)  # unused slots must not matter
    pos = torch.arange(11).expand(3, -1)
    chunks = [4, 1, 6]
    with torch.no_grad():
        parts = zip(idx.split(chunks, 1), pos.split(chunks, 1), strict=True)
        cached = torch.cat([model(x, cache=cache, pos=chunk_pos) for x, chunk_pos in parts], dim=1)
        assert_close(cached, model(idx), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("g", [1, 2, 3, 6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cache_storage_bytes_match_formula(g, dtype):
    model = create_random_model(n_kv_head=g).to(dtype)
    cache = model.new_cache(5, 33)
    storage_bytes = sum(layer.data.untyped_storage().nbytes() for layer in cache.layers)
    assert storage_bytes == cache.nbytes == 2 * dtype.itemsize * 2 * g * 8 * 33 * 5
    assert storage_bytes == count_cache_bytes(model.config, 5 * 33, dtype.itemsize)


def test_shared_prompt_is_stored_once():
    model = load_copy(create_random_model(n_kv_head=2))
    cache = model.new_cache(*model.cache_shape([[1] * 40] * 8, 5))
    assert cache.nbytes == count_cache_bytes(model.config, 40 + 8 * 5, 4)


class LargestTensorRecorder(TorchDispatchMode):
    """Below autograd and scaled_dot_product_attention, so it also sees their intermediates."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple) else [result]:
            if torch.is_tensor(tensor) and not func.is_view and not func._schema.is_mutable:
                self.elements = max(self.elements, tensor.numel())
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_decode_step_never_copies_cache(dtype):
    model = create_random_model(n_kv_head=2, block_size=500).to(dtype)
    steps = model.stream([[1] * 490], 2, Sampler(), model.new_cache(1, 492))
    next(steps)
    with LargestTensorRecorder() as largest:
        next(steps)
    assert 0 < largest.elements < 2 * 490 * 8  # less than one copy of one layer's keys


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("g", [1, 2, 6])
def test_training_allocates_no_tensor_quadratic_in_context(dtype, g):
    model = create_random_model(n_kv_head=g, block_size=1100).train()
    idx = torch.randint(50, (1, 1100))
    with LargestTensorRecorder() as largest:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32), CPUKernels():
            loss = model(idx, idx)
        loss.backward()
    assert largest.elements == 1100 * 2 * model.config.n_hidden


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("block_size", [1, 2, 16])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_generation_continues_past_block_size(arch, block_size, is_loaded, caplog):
    model = create_random_model(arch=arch, n_kv_head=3, block_size=block_size)
    model = load_copy(model, compile=False) if is_loaded else model
    prompts = [random.Random(n).choices(range(50), k=n) for n in (1, 15, 16, 17, 40)]
    expected = [decode_without_cache(model, prompt, 50) for prompt in prompts]
    assert model.generate(prompts, 50, temperature=0) == expected
    assert "cropped" in caplog.text
    for prompt, row in zip(prompts, expected, strict=True):
        assert model.generate([prompt] * 2, 50, temperature=0) == [row] * 2


def test_generation_past_block_size_computes_at_most_two_positions_per_token():
    model = create_random_model(block_size=16)
    token_counts = []
    model.wte.register_forward_hook(lambda module, args, out: token_counts.append(args[0].numel()))
    model.generate([[1]], 400)
    assert sum(token_counts) <= 2 * 400


def test_bfloat16_rope_distinguishes_positions_256_and_257():
    model = create_random_model(block_size=300).to(torch.bfloat16)
    x = torch.ones(1, 1, 2, 8, dtype=torch.bfloat16)
    rotated = rotate(x, model.rope[None, 256:258])[0, 0, :, 0]
    expected = torch.tensor([math.cos(p) - math.sin(p) for p in (256, 257)])
    assert_close(rotated.float(), expected, atol=0.02, rtol=0)


def test_dropout_is_active_only_in_training():
    model = create_random_model(dropout=0.5, n_kv_head=2)
    idx = torch.randint(50, (2, 9))
    assert torch.equal(model(idx), model(idx))
    model.train()
    assert not torch.equal(model(idx), model(idx))
    assert torch.equal(model.generate(idx, 9, 0), model.generate(idx, 9, 0))
    assert model.training


@pytest.mark.parametrize("ignored", [-1, -100])
def test_negative_targets_are_ignored(ignored):
    model = create_random_model()
    (idx, targets) = torch.randint(50, (2, 3, 10))
    expected = F.cross_entropy(model(idx)[:, :5].flatten(0, 1), targets[:, :5].flatten())
    targets[:, 5:] = ignored
    assert_close(model(idx, targets), expected)


def test_cache_with_wrong_shape_is_rejected():
    for model in (
        create_random_model(n_kv_head=2),
        load_copy(create_random_model(n_kv_head=2), compile=True),
    ):
        with pytest.raises(ValueError, match="new_cache"):
            model.stream([[1]], 3, Sampler(), create_random_model(n_kv_head=3).new_cache(1, 4))


@pytest.mark.parametrize("seed", range(6))
def test_count_parameters_matches_model(seed):
    model = create_random_model(**create_random_shape(seed))
    matrices = sum(p.numel() for p in model.parameters() if p.dim() == 2)
    assert count_parameters(model.config) == matrices


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_head": 12, "n_kv_head": 8}, "1, 2, 3, 4, 6, 12"),
        ({"n_head": 7}, "must divide n_embd"),
        ({"n_embd": 36}, "even head size"),
        ({"n_layer": 0}, "n_layer must be at least 1"),
        ({"bias": True}, "no biases"),
    ],
)
def test_invalid_config_is_rejected(settings, message):
    with pytest.raises(ValueError, match=message):
        GPTConfig(**settings)


@pytest.mark.parametrize("prompts", [[], [[]], [[50]], [[-1]], [1, 2]])
def test_invalid_prompts_are_rejected(prompts):
    with pytest.raises(ValueError, match="prompt"):
        create_random_model().generate(prompts, 3)
