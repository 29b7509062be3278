import json
from pathlib import Path

import pytest
import transformers as tf
from conftest import run_python, run_sample, run_train
from edited_attention import CACHED_ELEMENTS, EDITS, save_edited_checkpoint

from nanogqa.commands import compare, kv
from nanogqa.commands.kv import KVConfig, build_report
from nanogqa.commands.kv_shapes import PUBLISHED
from nanogqa.model import GPTConfig

LAYER = {"n_layer": 1, "n_head": 32, "n_embd": 4096, "context": 8192}
LARGE = {"model": "llama-3-70b", "context": 32768}
MIB = 2**20


@pytest.mark.parametrize(
    ("settings", "key", "value"),
    [
        (LAYER, "attention_parameters_per_layer", 67_108_864),
        (LAYER | {"n_kv_head": 1}, "attention_parameters_per_layer", 34_603_008),
        (LAYER | {"n_kv_head": 1}, "projection_flops_per_token_per_layer", 2 * 34_603_008),
        (LAYER, "kv_cache_bytes", 128 * MIB),
        (LAYER | {"n_kv_head": 8}, "kv_cache_bytes", 32 * MIB),
        (LAYER | {"n_kv_head": 1}, "kv_cache_bytes", 4 * MIB),
        (LAYER, "cache_read_s", pytest.approx(67e-6, rel=0.01)),
        (LAYER | {"n_kv_head": 1}, "cache_read_s", pytest.approx(2.1e-6, rel=0.01)),
        ({"model": "gemma-2-9b"}, "attention_parameters_per_layer", 44_040_192),
        ({"model": "llama-2-7b", "context": 128_000}, "kv_cache_bytes", 67_108_864_000),
        ({"model": "Llama-3-70B", "context": 32768}, "kv_cache_bytes", 10_737_418_240),
        ({"model": "llama-3-70b", "context": 32768}, "mha_kv_cache_bytes", 85_899_345_920),
        (
            {"model": "llama-3-70b", "context": 131072, "batch": 4},
            "kv_cache_bytes",
            171_798_691_840,
        ),
        (
            {"model": "llama-3-70b", "context": 131072, "batch": 4},
            "mha_kv_cache_bytes",
            8 * 171_798_691_840,
        ),
        ({"model": "falcon-7b"}, "kv_bytes_per_token", 32 * 256),
        ({"model": "falcon-7b", "n_kv_head": 71}, "kv_bytes_per_token", 32 * 18_176),
        ({"model": "palm-540b", "context": 2048}, "kv_cache_bytes", 118 * 2 * MIB),
        ({"model": "palm-540b", "context": 2048}, "mha_kv_cache_bytes", 118 * 96 * MIB),
        ({"model": "llama-2-7b"}, "sequences_that_fit", (80e9 - 14e9) // 2**31),
        ({"model": "llama-3-70b"}, "sequences_that_fit", 0),
        (LARGE | {"gpus": 4}, "sequences_that_fit", (80e9 - 35e9) // (10 * 2**28)),
        (LARGE | {"gpus": 8}, "kv_cache_bytes_per_gpu", 10 * 2**27),
        (LARGE | {"gpus": 16}, "kv_cache_bytes_per_gpu", 10 * 2**27),  # 2 GPUs per head
        (LARGE | {"gpus": 8, "n_kv_head": 1}, "kv_cache_bytes_per_gpu", 10 * 2**27),
        (LARGE | {"cache": "float32"}, "kv_cache_bytes", 20 * 2**30),
        (LARGE | {"cache": "float32"}, "approximate_weight_bytes", 140e9),
        (LARGE | {"weights": "int4"}, "approximate_weight_bytes", 70e9 * 4.5 / 8),
        ({"model": "llama-3-8b", "n_layer": 32}, "approximate_weight_bytes", 16e9),
        ({"model": "llama-3-8b", "n_hidden": 14336}, "approximate_weight_bytes", 16e9),
        (
            {"model": "llama-2-7b", "n_kv_head": 8},
            "speedup_ceiling",
            pytest.approx((14e9 + 2**31) / (14e9 - 2 * 32 * 2 * 4096 * 3072 + 2**29)),
        ),
    ],
)
def test_reference_values(settings, key, value):
    assert build_report(KVConfig(**settings))[key] == value


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_published_model_has_a_row_for_each_divisor(name):
    result = build_report(KVConfig(name))
    n_head = PUBLISHED[name][1]
    assert [row["n_kv_head"] for row in result["rows"]] == [
        n_kv_head for n_kv_head in range(n_head, 0, -1) if n_head % n_kv_head == 0
    ]


@pytest.mark.parametrize(
    ("config", "n_kv_head", "head_dim"),
    [
        (tf.LlamaConfig(), 32, 128),
        (tf.MistralConfig(), 8, 128),
        (tf.Qwen2Config(num_key_value_heads=4), 4, 128),
        (tf.Gemma2Config(), 4, 256),
        (tf.FalconConfig(), 1, 64),
        (tf.FalconConfig(multi_query=False), 71, 64),
        (
            tf.FalconConfig(
                hidden_size=8192,
                num_attention_heads=128,
                num_kv_heads=8,
                new_decoder_architecture=True,
            ),
            8,
            64,
        ),
        (tf.GPTBigCodeConfig(), 1, 64),
        (tf.Starcoder2Config(), 2, 128),
        (tf.GPT2Config(), 12, 64),
    ],
)
def test_head_counts_are_read_from_each_familys_config_keys(config, n_kv_head, head_dim):
    config.save_pretrained("m")
    result = build_report(KVConfig("m"))
    assert (result["n_kv_head"], result["head_dim"], result["n_layer"]) == (
        n_kv_head,
        head_dim,
        config.num_hidden_layers,
    )


@pytest.mark.parametrize("cache", [None, "float16", "int8"])
def test_the_calculator_agrees_with_a_real_cache(text, cache):
    run_train(dataset=text, n_kv_head=2)
    sample_report = run_sample(
        out_dir="run", context=10, max_new_tokens=4, num_samples=3, cache=cache
    )
    result = build_report(KVConfig("run", context=14, batch=3, dtype="float32", cache=cache))
    for key in ("kv_cache_bytes", "kv_bytes_per_token", "mha_kv_cache_bytes"):
        assert result[key] == sample_report[key]


@pytest.mark.parametrize("edit", CACHED_ELEMENTS)
def test_kv_and_compare_report_the_allocation_of_an_edited_model(edit, monkeypatch, capsys):
    model = save_edited_checkpoint(edit, monkeypatch)
    report = build_report(KVConfig("model.pt", context=10, batch=3, dtype="float32"))
    assert report["kv_bytes_per_token"] == 4 * CACHED_ELEMENTS[edit]
    assert report["kv_cache_bytes"] == model.new_cache(3, 10).nbytes
    assert report["mha_kv_cache_bytes"] == 4 * 30 * 2 * 2 * 48  # 2 layers, K and V, n_embd=48
    matrices = [parameter for parameter in model.parameters() if parameter.dim() == 2]
    assert report["approximate_weight_bytes"] == sum(matrix.nbytes for matrix in matrices)
    compare.main({"init_from": "model.pt", "cache": "float16", "windows": 1, "json": True})
    comparison = json.loads(capsys.readouterr().out)
    assert comparison["kv_bytes_per_token"] == 2 * CACHED_ELEMENTS[edit]
    assert comparison["source_kv_bytes_per_token"] == 4 * CACHED_ELEMENTS[edit]


def test_a_head_count_that_an_edited_model_rejects_has_no_row(monkeypatch):
    def build_attention(config, layer_index):
        if config.n_kv_head == 3:
            raise ValueError("n_kv_head=3 is not supported")
        return EDITS["per_layer_heads"](config, layer_index)

    save_edited_checkpoint("per_layer_heads", monkeypatch)
    monkeypatch.setattr("nanogqa.model.CausalSelfAttention", build_attention)
    assert [row["n_kv_head"] for row in build_report(KVConfig("model.pt"))["rows"]] == [6, 2, 1]


def test_mha_size_has_n_head_heads_when_an_edited_config_limits_n_kv_head(monkeypatch, capsys):
    stock_post_init = GPTConfig.__post_init__

    def limit_kv_heads(config):
        stock_post_init(config)
        config.n_kv_head = min(config.n_kv_head, 2)

    monkeypatch.setattr(GPTConfig, "__post_init__", limit_kv_heads)
    save_edited_checkpoint("per_layer_heads", monkeypatch)
    settings = {"model": "model.pt", "context": 1, "dtype": "float32"}
    report = build_report(KVConfig(**settings))
    assert report["mha_kv_cache_bytes"] == 4 * 2 * 2 * 48  # 2 layers, K and V, n_embd=48
    assert [row["n_kv_head"] for row in report["rows"]] == [2, 1]
    kv.main(settings)
    assert "MHA's cache would be 768 B" in capsys.readouterr().out


def test_the_command_prints_a_table_or_json():
    arguments = ["-m", "nanogqa", "kv", "--model=llama-3-70b", "--context=32k"]
    assert json.loads(run_python(*arguments, "--json").stdout)["kv_cache_bytes"] == 10 * 2**30
    stdout = run_python(*arguments).stdout
    (marked,) = (row for row in stdout.splitlines() if "> 8" in row)
    assert " 10 GiB" in marked and "weights take 140.0 GB" in stdout and "--gpus=2" in stdout


def test_unknown_models_are_refused():
    with pytest.raises(ValueError, match="Did you mean llama-3-70b"):
        build_report(KVConfig("llama3-70b"))
    with pytest.raises(ValueError, match="at most 65,536"):
        KVConfig(n_head=10**9)
    Path("config.json").write_text("{}")
    with pytest.raises(ValueError, match="not a decoder"):
        build_report(KVConfig("."))
