"""LongRoPE and YaRN against transformers. `pytest -s` prints each maximum error."""

import copy
import subprocess
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import gguf
import pytest
import torch
import transformers as tf
from conftest import create_random_model, decode_without_cache, load_copy, run_sample, train_with
from test_conversion import convert_checkpoint, convert_model, repeat_kv_heads
from test_formats import (
    LLAMA,
    needs_llama_cpp,
    save_hf_model,
    save_random_checkpoint,
)
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from nanogqa import load
from nanogqa.commands import export
from nanogqa.formats import families
from nanogqa.formats.architecture import Probe, compute_stock_signature, is_close
from nanogqa.formats.checkpoint import save_checkpoint
from nanogqa.formats.sources import build_model, load_checkpoint
from nanogqa.inference.cpu.lookup import Drafter
from nanogqa.model import GPT, GPTConfig, Sampler, build_rope_table

ORIGINAL = "original_max_position_embeddings"
ORIGINAL_CONTEXT = 16
SHAPE = LLAMA | {"pad_token_id": None, "eos_token_id": 2}
FACTORS = {"short_factor": [1.0, 1.1, 1.4, 2.0], "long_factor": [1.2, 2.5, 7.0, 30.0]}
LONGROPE = {"rope_type": "longrope", ORIGINAL: ORIGINAL_CONTEXT, **FACTORS}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: ORIGINAL_CONTEXT}
CUSTOM_RAMP = {"beta_fast": 2.0, "beta_slow": 0.1, "truncate": False}
# As GPTConfig stores them.
LONGROPE_SCALING = LONGROPE | {"attention_factor": 1.2}
YARN_SCALING = YARN | {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": 1.3}
HF_CONFIGS = {
    "phi3-longrope": tf.Phi3Config(
        **SHAPE, original_max_position_embeddings=16, rope_parameters=dict(LONGROPE)
    ),
    "qwen2-yarn": tf.Qwen2Config(**SHAPE, num_key_value_heads=6, rope_parameters=dict(YARN)),
    "llama-yarn": tf.LlamaConfig(**SHAPE, rope_parameters=YARN | CUSTOM_RAMP),
}
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
ENGINES = [None, "torch", "numba", pytest.param("triton", marks=[needs_triton, pytest.mark.slow])]


def assert_logits_match(actual, expected, label):
    print(f"\nmax error, {label}: {(actual - expected).abs().max():.1e}")
    assert_close(actual, expected, atol=1e-4, rtol=0)


@torch.no_grad()
def assert_matches_transformers(source, directory):
    model = build_model(load_checkpoint(source)).eval()
    reference = tf.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    assert model.config.block_size == 64
    for length in (5, ORIGINAL_CONTEXT, ORIGINAL_CONTEXT + 1, 64):
        idx = torch.randint(model.config.vocab_size, (2, length))
        assert_logits_match(model(idx), reference(idx).logits, f"{source} as {directory}")


@pytest.mark.parametrize("name", HF_CONFIGS)
def test_import_pooling_and_export_give_transformers_logits(name):
    save_hf_model(HF_CONFIGS[name])
    assert_matches_transformers("source", "source")
    export.main({"init_from": "source", "out_dir": "exported"})
    assert_matches_transformers("source", "exported")
    pooled = convert_checkpoint(load_checkpoint("source"), 2, step_count=1, length=16)
    save_checkpoint(pooled, Path("pooled.pt"))
    export.main({"init_from": "pooled.pt", "out_dir": "pooled"})
    assert_matches_transformers("pooled.pt", "pooled")
    assert load_checkpoint("pooled").config == replace(
        load_checkpoint("source").config, n_kv_head=2
    )


@pytest.mark.parametrize("scaling", [LONGROPE_SCALING, YARN_SCALING], ids=["longrope", "yarn"])
def test_a_model_that_was_not_imported_exports_its_rope_scaling(scaling):
    save_random_checkpoint(block_size=64, rope_scaling=scaling)
    export.main({"init_from": "model.pt", "out_dir": "exported"})
    assert_matches_transformers("model.pt", "exported")


# ---- The parameters of config.json

FULL_FACTORS = {
    "short_factor": [1 + index / 30 for index in range(48)],
    "long_factor": [1.08**index for index in range(1, 49)],
}
FULL_YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 32768}
PHI35 = {"model_type": "phi3", ORIGINAL: 4096, "sliding_window": 262144}
PHI35 |= {"rope_scaling": {"type": "longrope", **FULL_FACTORS}}
FULL_SHAPE = {"model_type": "llama", "hidden_size": 3072, "max_position_embeddings": 131072}


@pytest.mark.parametrize(
    "settings",
    [
        PHI35,
        {"model_type": "phi3", "rope_scaling": {"type": "su", ORIGINAL: 2048, **FULL_FACTORS}},
        {"model_type": "phi3", "rope_scaling": {"type": "yarn", "factor": 8.0, **FULL_FACTORS}},
        {"rope_scaling": LONGROPE | FULL_FACTORS | {"attention_factor": 1.5}},
        {"rope_scaling": FULL_YARN, "model_type": "qwen2", "max_position_embeddings": 32768},
        {"rope_scaling": FULL_YARN | {"factor": None}, "rope_theta": 1e6},
        {"rope_scaling": {"type": "yarn", "factor": 2.0}, "max_position_embeddings": 65536},
        {"rope_scaling": FULL_YARN, ORIGINAL: 8192},
        {"rope_scaling": FULL_YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False}},
        {"rope_scaling": FULL_YARN | {"beta_fast": 4, "beta_slow": 4, "truncate": None}},
        {"rope_scaling": FULL_YARN | {"beta_fast": 1e5, "beta_slow": 1e-6}},
        {"rope_scaling": FULL_YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}},
        {"rope_scaling": FULL_YARN | {"mscale": 2.0, "mscale_all_dim": 0, "beta_fast": None}},
        {"rope_scaling": FULL_YARN | {"attention_factor": 0.9, "mscale": 2, "mscale_all_dim": 1}},
    ],
    ids=range(14),
)
def test_rope_table_equals_transformers_over_128k_positions(settings):
    hf_config = FULL_SHAPE | settings
    config = families.from_hf_config("source", hf_config)
    assert config.block_size == 131072
    reference = LlamaRotaryEmbedding(tf.AutoConfig.for_model(**copy.deepcopy(hf_config)))
    table = build_rope_table(config, is_long=True)
    short_table = build_rope_table(replace(config, block_size=min(config.short_context, 4096)))
    for rows in (table, short_table):
        pos = torch.linspace(0, len(rows) - 1, 200).long()
        cos, sin = reference(torch.zeros(1), pos[None])
        assert_close(rows[pos, :96], cos[0], atol=1e-6, rtol=0)
        assert_close(rows[pos, 144:], sin[0, :, 48:], atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("rope", "message"),
    [
        (LONGROPE | {"long_factor": [1.0, 2.0]}, "long_factor needs head_dim / 2 = 4 values"),
        (LONGROPE | {"short_factor": None}, "rope_type=longrope without its short_factor"),
        (LONGROPE | {"short_factor": [1, 1, 0, 1]}, "not a list of positive numbers"),
        (LONGROPE | {"long_factor": 2.0}, "long_factor=2.0, which is not a list"),
        (LONGROPE | {ORIGINAL: 1}, f"{ORIGINAL}=1, which is not a number above 1"),
        (LONGROPE | {"partial_rotary_factor": 0.75}, "partial_rotary_factor=0.75"),
        (YARN | {"factor": "4"}, "factor='4', which is not a positive number"),
    ],
    ids=range(7),
)
def test_invalid_rope_parameters_are_refused_by_name(rope, message):
    with pytest.raises(ValueError, match=message):
        families.from_hf_config("source", LLAMA | {"model_type": "llama", "rope_scaling": rope})


def test_gpt_config_names_a_missing_rope_scaling_key():
    with pytest.raises(ValueError, match="rope_type=yarn but no attention_factor"):
        GPTConfig(rope_scaling=YARN)


@pytest.mark.parametrize("settings", [PHI35, {"rope_scaling": FULL_YARN}], ids=["longrope", "yarn"])
def test_architecture_check_passes_at_128k_positions(settings):
    config = families.from_hf_config("source", FULL_SHAPE | settings | {"num_hidden_layers": 2})
    probe = Probe(config)
    assert probe.is_stock and probe.has_uniform_stock_attention
    assert is_close(probe.signature, compute_stock_signature(config))


@pytest.mark.parametrize("block_size", [3, 5, 6, 80])
def test_architecture_check_detects_an_edit_to_the_choice_of_factors(block_size, monkeypatch):
    config = create_random_model(block_size=block_size, rope_scaling=LONGROPE_SCALING).config
    assert Probe(config).is_stock
    monkeypatch.setattr(GPT, "get_rope_table", lambda self, token_count: self.rope)
    assert Probe(config).is_stock == (block_size == 3)


# ---- Decoding


def load_engine(engine, **options):
    """None is the plain GPT. Small chunks make a prefill take several."""
    if engine is None:
        return build_model(load_checkpoint("source")).eval()
    model, _ = load("source", "cpu", "float32", engine=engine, **options)
    model.get_engine().prefill_chunk_size = 24 if engine == "triton" else 7
    model.get_engine().min_shared_length = 1
    return model


@torch.no_grad()
def assert_steps_match_transformers(model, reference, prompts, step_count, label):
    """Each greedy step has the logits of transformers' pass over that sequence alone."""
    recorded = []

    class RecordingSampler(Sampler):
        def __call__(self, logits, uniform):
            recorded.append(logits.clone())
            return super().__call__(logits, uniform)

    cache = model.new_cache(*model.cache_shape(prompts, step_count))
    stream = model.stream(prompts, step_count, RecordingSampler(0), cache)
    tokens = torch.stack(list(stream), dim=1).tolist()
    expected = [
        reference(torch.tensor([prompt + row[:step]])).logits[0, -1]
        for step in range(step_count)
        for prompt, row in zip(prompts, tokens, strict=True)
    ]
    assert_logits_match(torch.cat(recorded), torch.stack(expected), label)


def generate_prompts(*lengths):
    return [torch.randint(3, 50, (length,)).tolist() for length in lengths]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("name", ["phi3-longrope", "llama-yarn"])
def test_each_engine_gives_transformers_logits_across_the_original_context(name, engine):
    config = copy.deepcopy(HF_CONFIGS[name])
    config.num_key_value_heads = 1
    reference = save_hf_model(config)
    model = load_engine(engine)
    label = f"{name} in {engine}"
    assert_steps_match_transformers(model, reference, generate_prompts(3, 15, 36, 16), 3, label)
    if name == "phi3-longrope":
        for length in (16, 17):  # a prompt is stored once only if no restart follows
            assert_steps_match_transformers(
                model, reference, generate_prompts(length) * 2, 2, label
            )
    if engine:
        for ids in map(torch.tensor, generate_prompts(16, 27)):
            assert_logits_match(model.score_tokens(ids), reference(ids[None]).logits[0], label)
        assert model.has_batch_generator and model.last_engine_name == engine


@needs_triton
def test_triton_engine_switches_longrope_factors():
    """A quick case for Triton's interpreter. Row 0 has the long factors, and row 1 switches."""
    config = copy.deepcopy(HF_CONFIGS["phi3-longrope"])
    config.num_key_value_heads = 1
    reference = save_hf_model(config)
    model = load_engine("triton")
    assert_steps_match_transformers(model, reference, generate_prompts(18, 16), 2, "triton")


def test_longrope_generation_equals_transformers_generate():
    reference = save_hf_model(HF_CONFIGS["phi3-longrope"])
    idx = torch.tensor(generate_prompts(10))
    expected = reference.generate(idx, max_new_tokens=20, do_sample=False, eos_token_id=None)
    assert torch.equal(load_engine("torch").generate(idx, 20, temperature=0), expected)


@pytest.mark.parametrize("block_size", [17, 20, 32, 40])
def test_longrope_restarts_combine_with_block_size_restarts_and_early_stops(block_size):
    model = create_random_model(block_size=block_size, rope_scaling=LONGROPE_SCALING)
    prompts = generate_prompts(2, 15, 16, 30)
    expected = [decode_without_cache(model, prompt, 40) for prompt in prompts]
    assert model.generate(prompts, 40, temperature=0) == expected
    eos = expected[1][16]
    for prompt, row in zip(prompts, expected, strict=True):
        if eos in row[len(prompt) :]:
            del row[row.index(eos, len(prompt)) + 1 :]
    fast_model = load_copy(model, engine="torch")
    assert fast_model.has_batch_generator
    assert fast_model.generate(prompts, 40, temperature=0, eos=eos) == expected


def test_prompt_lookup_uses_no_draft_from_before_the_longrope_restart(monkeypatch):
    reference = save_hf_model(HF_CONFIGS["phi3-longrope"])
    prompts = generate_prompts(12)
    (tokens,) = load_engine(None).generate(prompts, 20, temperature=0)
    monkeypatch.setattr(Drafter, "draft_tokens", lambda self: tokens[len(self.text) :][:7])
    model = load_engine("numba", lookup=True)
    assert_steps_match_transformers(model, reference, prompts, 20, "lookup")


# ---- Conversion


@pytest.mark.parametrize("scaling", [LONGROPE_SCALING, YARN_SCALING], ids=["longrope", "yarn"])
@torch.no_grad()
def test_fit_is_lossless_for_heads_equal_up_to_a_complex_scalar_per_pair(scaling):
    """The fit sees only sequences within the original context, and must hold beyond it too."""
    model = repeat_kv_heads(create_random_model(n_kv_head=2, rope_scaling=scaling), 6)
    for block in model.h:
        scalars = torch.polar(torch.rand(6, 4, 1) + 0.5, 6 * torch.rand(6, 4, 1))
        q, k, _ = block.attn.c_attn.weight.view(3, 6, 8, 48)
        for heads, multiplier in ((q, 1 / scalars.conj()), (k, scalars)):
            pairs = torch.complex(*heads.chunk(2, dim=1)) * multiplier
            heads.copy_(torch.cat([pairs.real, pairs.imag], dim=1))
    fitted = convert_model(model, 2, length=ORIGINAL_CONTEXT)
    for length in (ORIGINAL_CONTEXT, 80):
        idx = torch.randint(50, (2, length))
        assert_logits_match(fitted(idx), model(idx), "the fit")
    assert (convert_model(model, 2, "mean")(idx) - model(idx)).abs().max() > 0.5


@pytest.mark.slow
def test_default_conversion_and_sampling_keep_a_128k_context():
    config = copy.deepcopy(HF_CONFIGS["phi3-longrope"])
    config.max_position_embeddings = 131072
    save_hf_model(config)
    train_with(init_from="source", n_kv_head=2, fit_iters=2, out_dir="run")
    assert load_checkpoint("run").config.block_size == 131072
    report = run_sample(out_dir="run", start="Ann", max_new_tokens=30, ignore_eos=True)
    assert len(report["tokens"][0]) == 30
    assert report["kv_cache_bytes"] < 100 * len(report["tokens"]) * report["kv_bytes_per_token"]


# ---- GGUF


def export_gguf(**settings):
    save_random_checkpoint(**settings)
    export.main({"init_from": "model.pt", "out_dir": "gguf", "format": "gguf"})
    reader = gguf.GGUFReader("gguf/model.gguf")
    fields = {key.partition(".")[2]: field.contents() for key, field in reader.fields.items()}
    return fields, {t.name: t.data.tolist() for t in reader.tensors if "rope" in t.name}


def test_gguf_stores_both_longrope_factors():
    fields, tensors = export_gguf(rope_scaling=LONGROPE_SCALING)
    assert fields["rope.scaling.type"] == "longrope"
    assert fields["rope.scaling.original_context_length"] == ORIGINAL_CONTEXT
    assert fields["rope.scaling.attn_factor"] == pytest.approx(1.2)
    assert tensors["rope_factors_short.weight"] == pytest.approx(FACTORS["short_factor"])
    assert tensors["rope_factors_long.weight"] == pytest.approx(FACTORS["long_factor"])


def test_gguf_stores_yarn_as_metadata_without_the_scale_that_llama_cpp_applies():
    fields, tensors = export_gguf(rope_scaling=YARN_SCALING, qk_norm=True)
    assert (fields["rope.scaling.type"], fields["rope.scaling.factor"], tensors) == ("yarn", 4, {})
    assert fields["rope.scaling.attn_factor"] == pytest.approx(1.3 / 1.1386294)


def run_llama_cpp(prompt, context_size, step_count):
    flags = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "--temp", "0", "-t", "1", "--no-warmup"]
    flags += ["-c", str(context_size), "-n", str(step_count), "-no-cnv", "--no-display-prompt"]
    command = ["llama-completion", "-m", "gguf/model.gguf", "-p", prompt, *flags]
    return subprocess.run(
        command, capture_output=True, check=True, stdin=subprocess.DEVNULL, text=True
    ).stdout.strip()


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    ("scaling", "settings"),
    [
        (LONGROPE_SCALING, {}),
        (YARN_SCALING, {}),
        (YARN_SCALING, {"qkv_bias": True}),
        (YARN_SCALING, {"qk_norm": True}),
        (YARN_SCALING | CUSTOM_RAMP, {}),
    ],
    ids=["longrope", "llama-yarn", "qwen2-yarn", "qwen3-yarn", "custom-yarn"],
)
def test_llama_cpp_generates_the_same_text_below_and_above_the_original_context(scaling, settings):
    """llama.cpp rounds its context size up to a multiple of 256."""
    export_gguf(block_size=1024, rope_scaling=scaling | {ORIGINAL: 256}, **settings)
    model, tokenizer = load("model.pt", "cpu", engine="torch")
    for context_size, ids in zip((256, 512), generate_prompts(100, 300), strict=True):
        prompt = tokenizer.decode(ids).replace("\\", "A")
        expected = model.complete(prompt, max_new_tokens=140, temperature=0)
        actual = run_llama_cpp(prompt, context_size, 140)  # its logger may drop the end at exit
        assert len(actual) >= 30 and actual == expected[: len(actual)]
