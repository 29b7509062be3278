"""Loading weights in fewer bits: accuracy, size, and modules that must not be replaced."""

import pytest
import torch
from conftest import create_random_model, load_copy
from torch import nn
from torch.testing import assert_close

from nanogqa.inference.quantization import QuantizedLinear, dequantize_rows
from nanogqa.model import GPT


def test_int8_cache_is_accurate_in_quarter_of_bytes():
    reference = create_random_model(n_kv_head=2, head_dim=64)
    idx = torch.randint(50, (2, 60))
    model = load_copy(reference, cache="int8")
    cache = model.new_cache(2, 60)
    assert cache.nbytes == reference.new_cache(2, 60).nbytes // 256 * 68
    with torch.no_grad():
        assert 0 < (model(idx, cache=cache) - reference(idx)).norm() < 0.03 * reference(idx).norm()


def test_int4_quantization_error_is_below_q4_0_round_to_nearest():
    weight = torch.randn(64, 512)
    layer = QuantizedLinear(64, 512, None, 4)
    groups = weight.view(-1, 32)
    layer.quantize_weight(weight, torch.ones(512))
    scale = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8  # as in Q4_0
    q4_0_error = ((groups / scale).round().clamp(-8, 7) * scale - groups).norm()
    assert (
        dequantize_rows(layer.codes, layer.scales) * layer.column_scales - weight
    ).norm() < 0.97 * q4_0_error
    assert 8 * (layer.codes.nbytes + layer.scales.nbytes) == 4.5 * weight.numel()


@pytest.mark.parametrize("factor", [300, 1 / 300])
def test_int8_is_accurate_with_outlier_columns(factor):
    layer = torch.nn.Linear(256, 96)
    (calibration_x, x) = torch.randn(58, 256).split([8, 50])
    with torch.no_grad():
        layer.weight[:, 3] *= factor
        calibration_x[:, 3] /= factor
        x[:, 3] /= factor
        layer.weight[7] = 0
        quantized = QuantizedLinear(96, 256, layer.bias, 8)
        assert_close(quantized.quantize_weight(layer.weight, calibration_x), layer(calibration_x))
        assert (quantized(x) - layer(x)).norm() < 0.03 * layer(x).norm()


@pytest.mark.parametrize("options", [{"weights": "int8"}, {"dtype": "bfloat16"}])
def test_rounded_head_is_accurate_with_large_logit_offset(options):
    """GPT-2 has one, from a few huge activations times nearly constant columns of its head."""
    model = create_random_model(arch="gpt2", vocab_size=64, tie_embeddings=False)
    idx = torch.randint(64, (4, 30))
    with torch.no_grad():
        model.ln_f.bias[0] = 300
        model.lm_head.weight[:, 0] = 1 + 0.001 * torch.randn(64)
        expected = model(idx).log_softmax(-1)
        offset = model(idx).mean()
        model = load_copy(model, **options)
        assert_close(model(idx).mean(), offset, atol=0.5, rtol=0)
        assert (model(idx).log_softmax(-1) - expected).abs().mean() < 0.08


class NegatedLinear(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


def build_subclassed_head(*shape):
    return NegatedLinear(*shape, bias=False)


def build_hooked_head(*shape):
    head = nn.Linear(*shape, bias=False)
    head.register_forward_hook(lambda module, args, output: -output)
    return head


def build_biased_head(*shape):
    head = nn.Linear(*shape)
    nn.init.normal_(head.bias, std=3)
    return head


def extend_gpt_init(monkeypatch, edit):
    """Run `edit(model)` as the last line of GPT.__init__."""
    stock_init = GPT.__init__

    def edited_init(model, config):
        stock_init(model, config)
        edit(model)

    monkeypatch.setattr(GPT, "__init__", edited_init)


def assert_loaded_logits_match(model, options):
    idx = torch.randint(50, (2, 20))
    expected = model(idx)
    loaded_model = load_copy(model if options else model.bfloat16(), **options)
    assert (loaded_model(idx) - expected).norm() < 0.06 * expected.norm()
    assert (loaded_model.score_tokens(idx[0]) - expected[0]).norm() < 0.06 * expected[0].norm()


LOAD_OPTIONS = [{"dtype": "bfloat16"}, {"weights": "int8"}, {}]  # {} is for 16-bit weights


@pytest.mark.parametrize("options", LOAD_OPTIONS, ids=str)
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(
    "build_head", [build_subclassed_head, build_biased_head, build_hooked_head]
)
def test_custom_lm_head_is_kept(build_head, is_tied, options, monkeypatch):
    def replace_head(model):
        model.lm_head = build_head(model.config.n_embd, model.config.padded_vocab_size)
        if is_tied:
            model.lm_head.weight = model.wte.weight

    extend_gpt_init(monkeypatch, replace_head)
    assert_loaded_logits_match(create_random_model(tie_embeddings=is_tied), options)


@pytest.mark.parametrize("options", LOAD_OPTIONS, ids=str)
@pytest.mark.parametrize("name", ["mlp", "mlp.c_fc"])
def test_module_shared_between_blocks_loads(name, options, monkeypatch):
    def share_module(model):
        model.h[1].set_submodule(name, model.h[0].get_submodule(name))

    extend_gpt_init(monkeypatch, share_module)
    assert_loaded_logits_match(create_random_model(), options)
