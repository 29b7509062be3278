"""Import and export, against transformers itself."""

import json
import os
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers as tf
from conftest import (
    create_random_model,
    generate_text,
    load_file,
    run_sample,
    run_train,
    to_checkpoint,
    train_with,
)
from edited_attention import EDITS, save_edited_checkpoint
from tokenizers import (
    Tokenizer,
    decoders,
    models,
    pre_tokenizers,
    processors,
    trainers,
)
from torch.testing import assert_close

from nanogqa import load
from nanogqa.commands import export
from nanogqa.corpus.prepare import prepare_corpus
from nanogqa.formats import checkpoint, families
from nanogqa.formats.sources import load_checkpoint
from nanogqa.inference.detokenizer import IncrementalDetokenizer
from nanogqa.tokenizer import parse_tokenizer_json

LLAMA = {
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
}
LLAMA |= {"vocab_size": 70, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 32}
GPT2 = {"n_embd": 48, "n_layer": 2, "n_head": 6, "n_positions": 64, "vocab_size": 70}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
GROUPED = LLAMA | {"num_key_value_heads": 2, "pad_token_id": None, "eos_token_id": 2}
LINEAR = {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0}
CONFIGS = [
    tf.LlamaConfig(**LLAMA),
    tf.LlamaConfig(**LLAMA, num_key_value_heads=2, tie_word_embeddings=True, head_dim=20),
    tf.LlamaConfig(**LLAMA, num_key_value_heads=3, rope_parameters=LLAMA3, rms_norm_eps=0.01),
    tf.LlamaConfig(**GROUPED, rope_parameters=LINEAR),
    tf.MistralConfig(**GROUPED, head_dim=10, sliding_window=40),
    tf.MistralConfig(**GROUPED, sliding_window=None),
    tf.Qwen2Config(**GROUPED, tie_word_embeddings=True),
    tf.Qwen2Config(**GROUPED, use_sliding_window=True, sliding_window=30, max_window_layers=1),
    tf.Qwen3Config(**GROUPED, head_dim=12),
    tf.Phi3Config(**GROUPED, sliding_window=50),
    tf.GPT2Config(**GPT2),
    tf.GPT2Config(**GPT2, n_inner=20, activation_function="gelu", tie_word_embeddings=False),
]


def save_hf_model(config, directory="source"):
    model = tf.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.15)
    model.save_pretrained(directory, max_shard_size="40KB")
    backend = Tokenizer(models.BPE(unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=60, special_tokens=["<unk>", "<s>", "</s>"])
    backend.train_from_iterator([generate_text(50)], trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    wrapped = tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>"
    )
    wrapped.save_pretrained(directory)
    return model


@torch.no_grad()
def assert_matches_transformers(source, directory, text, atol=1e-4):
    """nanogqa's logits and ids for `source` equal those of transformers for `directory`."""
    model, tokenizer = load(source, "cpu", compile=True)
    reference, report = tf.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    hf_tokenizer = tf.AutoTokenizer.from_pretrained(directory)
    ids = tokenizer.encode(text)
    assert hf_tokenizer.encode(text) == ids
    assert hf_tokenizer.decode(ids) == tokenizer.decode(ids)
    idx = torch.tensor([ids[: model.config.block_size - 5]])
    assert_close(model(idx), reference(idx).logits, atol=atol, rtol=1e-4)
    expected = reference.generate(
        idx, attention_mask=torch.ones_like(idx), max_new_tokens=5, do_sample=False
    )
    assert torch.equal(model.generate(idx, 5, 0)[:, : expected.size(1)], expected)
    return reference


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: config.model_type)
def test_import_and_export_give_transformers_logits(config, capsys):
    save_hf_model(config)
    assert Path("source/model.safetensors.index.json").exists()
    assert_matches_transformers("source", "source", generate_text(5))
    export.main({"init_from": "source", "out_dir": "exported"})
    assert (
        assert_matches_transformers("source", "exported", generate_text(5)).config.model_type
        == config.model_type
    )
    if config.model_type != "gpt2":
        train_with(init_from="source", n_kv_head=1, fit_iters=2, out_dir="run")
        export.main({"init_from": "run", "out_dir": "pooled"})
        pooled = assert_matches_transformers("run", "pooled", generate_text(5)).config
        assert (pooled.model_type, pooled.num_key_value_heads) == (config.model_type, 1)
        assert pooled.max_position_embeddings == 64
        with pytest.raises(ValueError, match="give --dataset"):
            train_with(init_from="resume", out_dir="run", max_iters=5)
    assert "Falling back" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"n_kv_head": 2},
        {"tokenizer": "gpt2", "n_kv_head": 1},
        {"qkv_bias": True, "n_kv_head": 2},
        {"arch": "gpt2"},
        {"arch": "gpt2", "tokenizer": "gpt2", "bias": True},
    ],
)
def test_trained_run_round_trips_through_transformers(settings):
    Path("docs").mkdir()
    for i in range(2):
        Path(f"docs/{i}.txt").write_text(generate_text(60, i) + " 你 .🙂")
    run_train(dataset="docs", **settings)
    export.main({"init_from": "run", "out_dir": "hf"})
    reference = assert_matches_transformers("run", "hf", "Ann  sees 你 .🙂\n\nBob")
    assert type(reference).__name__ == (
        "GPT2LMHeadModel" if "arch" in settings else "LlamaForCausalLM"
    )
    assert getattr(reference.config, "num_key_value_heads", None) == settings.get("n_kv_head")
    assert_matches_transformers("hf", "hf", "Ann sees")
    with pytest.raises(ValueError, match="not empty"):
        export.main({"init_from": "run", "out_dir": "hf"})


def test_grouped_gpt2_does_not_export(text):
    run_train(dataset=text, arch="gpt2", n_kv_head=2)
    with pytest.raises(ValueError, match="no grouped heads"):
        export.main({"init_from": "run", "out_dir": "hf"})
    assert not Path("hf").exists()


def test_a_hub_model_converts_and_samples_with_its_own_tokenizer(text):
    save_hf_model(CONFIGS[1])
    train_with(
        init_from="source", dataset=text, n_kv_head=1, max_iters=2, fit_iters=2, out_dir="run"
    )
    result = run_sample(
        out_dir="run", start="Ann", num_samples=1, max_new_tokens=20, ignore_eos=True
    )
    reference = tf.AutoTokenizer.from_pretrained("source")
    assert "<s> Ann" + result["samples"][0] == reference.decode(
        reference.encode("Ann") + result["tokens"][0]
    )
    assert result["n_kv_head"] == 1


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"model_type": "gemma"}, "model_type=gemma"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type=dynamic"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_type=yarn without its factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_hidden_layers": 1}, "tensor layers.1"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"intermediate_size": 41}, "do not match"),
    ],
)
def test_unsupported_features_are_refused_by_name(change, name):
    save_hf_model(CONFIGS[0])
    path = Path("source/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=name):
        load("source")


def test_a_nanogpt_checkpoint_opens_with_its_datasets_vocabulary():
    """nanoGPT's layout is transformers' GPT-2, transposed and with exact GELU."""
    reference = save_hf_model(tf.GPT2Config(**GPT2, activation_function="gelu"))
    state = {
        f"_orig_mod.{k}": v.t() if ".c_" in k else v for k, v in reference.state_dict().items()
    }
    state["_orig_mod.transformer.h.0.attn.bias"] = torch.ones(1, 1, 64, 64)
    args = {
        "n_layer": 2,
        "n_head": 6,
        "n_embd": 48,
        "block_size": 64,
        "bias": True,
        "vocab_size": 70,
    }
    for directory in ("nano/out-char", "nano/data/chars"):
        Path(directory).mkdir(parents=True)
    saved = {"model": state, "model_args": args, "iter_num": 40, "config": {"dataset": "chars"}}
    torch.save(saved, "nano/out-char/ckpt.pt")
    with pytest.raises(ValueError, match=r"Copy its data/chars/meta\.pkl"):
        load("nano/out-char")
    Path("nano/data/chars/meta.pkl").write_bytes(
        pickle.dumps({"itos": {i: chr(48 + i) for i in range(70)}})
    )
    model, tokenizer = load("nano/out-char", "cpu")
    idx = torch.tensor([tokenizer.encode("Hello")])
    assert_close(model(idx), reference(idx).logits, atol=1e-4, rtol=0)
    Path("a.txt").write_text("Hello" * 200)
    train_with(init_from="nano/out-char", dataset="a.txt", n_kv_head=3, pool="mean", out_dir="run")
    assert load_file("run/ckpt.pt")["iter"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_pretrained_models_give_transformers_logits(name):
    export.main({"init_from": name, "out_dir": "exported"})
    for directory in (name, "exported"):
        # Here transformers' own float32 GPT-2 is 0.007 from its float64 logits.
        assert_matches_transformers(name, directory, generate_text(30) + "naïve 你好 🙂", atol=0.01)


def test_tokenizers_1_is_refused_with_the_install_command(monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(ValueError, match="pip install 'tokenizers<1'"):
        parse_tokenizer_json("{}")


def update_json(path, drop=(), **changes):
    contents = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({k: v for k, v in contents.items() if k not in drop}))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_omitted_config_keys_use_transformers_defaults(family):
    explicit_config = tf.AutoConfig.for_model(family).to_dict()
    assert families.from_hf_config("", {"model_type": family}) == families.from_hf_config(
        "", explicit_config
    )


def test_llama3_rope_defaults_original_max_position_embeddings():
    save_hf_model(CONFIGS[2])
    update_json(
        "source/config.json", rope_parameters={k: v for k, v in LLAMA3.items() if "orig" not in k}
    )
    assert_matches_transformers("source", "source", generate_text(5))


@pytest.mark.parametrize("shards", [1, 2])
def test_pytorch_model_bin_loads_unless_truncated_or_legacy_format(shards):
    state = save_hf_model(CONFIGS[1]).state_dict()
    expected = load("source", "cpu")[0].state_dict()
    for file in Path("source").glob("model*"):
        file.unlink()
    files = {
        name: f"shard{i % 2}.bin" if shards == 2 else "pytorch_model.bin"
        for i, name in enumerate(state)
    }
    for file in set(files.values()):
        part = {name: state[name] for name in state if files[name] == file}
        torch.save(part, f"source/{file}")
    Path("source/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    assert_close(load("source", "cpu")[0].state_dict(), expected)
    os.truncate(f"source/{file}", 900)
    with pytest.raises(ValueError, match=f"{file} is truncated"):
        load("source")
    torch.save(part, f"source/{file}", _use_new_zipfile_serialization=False)
    with pytest.raises(ValueError, match=r"before PyTorch 1\.6"):
        load("source")


@pytest.mark.parametrize(
    "pattern", ["model-00001*", "*.index.json", "tokenizer.json", "config.json"]
)
def test_error_names_the_truncated_file(pattern):
    save_hf_model(CONFIGS[0])
    (file,) = Path("source").glob(pattern)
    os.truncate(file, file.stat().st_size // 2)
    with pytest.raises(ValueError, match=file.name):
        load("source")


TEMPLATE = """{{ bos_token }}{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('no') }}{% endif %}
{{ message.role[0] }} {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}{% if add_generation_prompt %}a{% endif %}"""


def test_a_chat_model_keeps_its_template_and_its_stop_tokens():
    save_hf_model(CONFIGS[1]).bfloat16().save_pretrained("source")
    with pytest.raises(ValueError, match="source has no chat template"):
        run_sample(init_from="source", chat=True, start="Ann")
    Path("source/chat_template.jinja").write_text(TEMPLATE)
    update_json("source/generation_config.json", eos_token_id=[7, 2], top_k=5, do_sample=True)
    train_with(init_from="source", n_kv_head=1, fit_iters=2, out_dir="run")
    export.main({"init_from": "run", "out_dir": "hf"})
    assert load("run")[1].eos_ids == [2, 7]
    reference = tf.AutoModelForCausalLM.from_pretrained("hf")
    tokenizer = tf.AutoTokenizer.from_pretrained("hf")
    assert reference.generation_config.top_k == 5

    messages = [{"role": "system", "content": "Bob"}, {"role": "user", "content": "Ann sees"}]
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    answer = reference.float().generate(**prompt, max_new_tokens=9, do_sample=False)[0].tolist()
    overrides = {"start": "Ann sees", "system": "Bob", "temperature": 0, "max_new_tokens": 9}
    actual = run_sample(out_dir="run", chat=True, **overrides)["tokens"][0]
    assert actual == [i for i in answer[prompt["input_ids"].size(1) :] if i not in (2, 7)]

    Path("chat.jsonl").write_text(json.dumps({"messages": messages}))
    corpus = prepare_corpus("chat.jsonl", "hf")
    ids = [np.fromfile(corpus.directory / name, corpus.dtype) for name in ("train.bin", "val.bin")]
    assert np.concatenate(ids).tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


def test_chat_template_runs_in_the_jinja_sandbox():
    save_hf_model(CONFIGS[0])
    update_json("source/tokenizer_config.json", chat_template="{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match="unsafe"):
        run_sample(init_from="source", chat=True, start="Ann")


@pytest.mark.parametrize("name", ["source", "source/tokenizer.json"])
def test_training_takes_any_tokenizer_json(name, text):
    save_hf_model(CONFIGS[0])
    run_train(dataset=text, tokenizer=name)
    _, tokenizer = load("run")
    reference = tf.AutoTokenizer.from_pretrained("source")
    assert (tokenizer.encode("Ann sees"), tokenizer.eos) == (reference.encode("Ann sees"), 2)


def save_llama2_style_model(**settings):
    """As in SentencePiece, spaces become ▁, and unknown characters fall back to bytes."""
    model = save_hf_model(tf.LlamaConfig(**LLAMA | {"vocab_size": 330, "hidden_size": 96}))
    model.lm_head.weight.data[:259] = 0  # special and byte tokens
    model.lm_head.weight.data[316:] = 0  # padding rows
    model.save_pretrained("source")
    trained = json.loads(Path("source/tokenizer.json").read_text())["model"]
    pieces = [
        *list(trained["vocab"])[:3],
        *(f"<0x{i:02X}>" for i in range(256)),
        *list(trained["vocab"])[3:],
    ]
    vocab = {piece: i for i, piece in enumerate(pieces)}
    merges = list(map(tuple, trained["merges"]))
    tf.LlamaTokenizer(vocab, merges, add_bos_token=True, **settings).save_pretrained("source")
    spaces = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    update_json(
        "source/tokenizer.json",
        normalizer={"type": "Sequence", "normalizers": spaces},
        pre_tokenizer=None,
    )
    update_json("source/config.json", drop=["bos_token_id"])


@pytest.mark.parametrize("legacy", [False, True])
def test_tokens_and_text_equal_transformers_under_llama2s_tokenizer(legacy):
    save_llama2_style_model(legacy=legacy)
    _, tokenizer = load("source")
    reference = tf.AutoTokenizer.from_pretrained("source")
    for text in ("Ann sees", " Ann  sees</s>Bob 龘", "\nBob"):
        assert tokenizer.encode(text) == reference.encode(text) and tokenizer.encode(text)[0] == 1
    ids = tokenizer.encode("a 龘龘 Bob 龘龘é")
    for start in range(1, len(ids)):
        for end in range(start, len(ids) + 1):
            prompt = reference.decode(ids[:start])
            decoded_prefixes = (reference.decode(ids[:n]) for n in range(end, start - 1, -1))
            if "\ufffd" not in prompt:
                detokenizer = IncrementalDetokenizer(tokenizer, ids[:start], (), ())
                pieces = [detokenizer.add(token) or detokenizer.read() for token in ids[start:end]]
                expected = next(text for text in decoded_prefixes if "\ufffd" not in text)
                assert prompt + "".join(pieces) + detokenizer.read(final=True) == expected


@pytest.mark.parametrize("export_format", ["hf", "gguf"])
def test_export_is_atomic_and_respects_the_umask(trained, export_format, monkeypatch):
    overrides = {"init_from": str(trained), "out_dir": "out", "format": export_format}
    previous_umask = os.umask(0o027)
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *args: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            export.main(overrides)
    assert not list(Path().iterdir())
    export.main(overrides)
    os.umask(previous_umask)
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o640}
    with pytest.raises(ValueError, match=r"not empty|exists already"):
        export.main(overrides)


def test_qk_norm_with_qkv_bias_is_refused(text):
    run_train(dataset=text, qk_norm=True, qkv_bias=True)
    with pytest.raises(ValueError, match="qwen3 family has no qkv_bias=True"):
        export.main({"init_from": "run", "out_dir": "hf"})


@pytest.mark.parametrize("export_format", ["hf", "gguf"])
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("per_layer_heads", r"layer 1 has cache_entry_shape=\(2, 1, 8\), expected \(2, 2, 8\)"),
        ("shared_kv", "layer 1 has no KV cache"),
        ("mla", r"layer 0 has cache_entry_shape=\(1, 1, 12\)"),
        ("output_gate", r"it adds the weight h\.0\.attn\.gate\.weight"),
        ("no_rope", "its attention computes another function"),
    ],
)
def test_export_names_the_difference_in_an_edited_model(edit, message, export_format, monkeypatch):
    overrides = {"init_from": "model.pt", "out_dir": "out", "format": export_format}
    with monkeypatch.context() as patch:
        save_edited_checkpoint(edit, patch)
        with pytest.raises(ValueError, match=f"differs from the stock architectures: {message}"):
            export.main(overrides)
    with pytest.raises(ValueError, match=r"the model\.py that trained model\.pt"):
        export.main(overrides)
    assert not Path("out").exists()


def test_an_edit_that_cannot_build_the_source_config_is_a_user_error(monkeypatch):
    save_random_checkpoint(n_layer=3)
    monkeypatch.setattr("nanogqa.model.CausalSelfAttention", EDITS["per_layer_heads"])
    with pytest.raises(ValueError, match=r"cannot run the config of model\.pt \(IndexError"):
        export.main({"init_from": "model.pt", "out_dir": "out"})


def save_random_checkpoint(**settings):
    checkpoint.save_checkpoint(to_checkpoint(create_random_model(**settings)), Path("model.pt"))


@pytest.mark.parametrize(
    ("settings", "model_type"),
    [
        ({"n_embd": 70, "n_head": 4, "head_dim": 16}, "mistral"),
        ({"n_embd": 70, "n_head": 4, "head_dim": 16, "block_size": 5000}, "mistral"),
        ({"n_embd": 70, "n_head": 4, "head_dim": 16, "qk_norm": True}, "qwen3"),
        ({"qkv_bias": True, "head_dim": 16, "n_kv_head": 2}, "llama"),
    ],
    ids=str,
)
def test_a_custom_head_dim_loads_in_transformers(settings, model_type):
    save_random_checkpoint(**settings)
    export.main({"init_from": "model.pt", "out_dir": "hf"})
    assert (
        assert_matches_transformers("model.pt", "hf", "HELLO:123").config.model_type == model_type
    )
    assert load_checkpoint("hf").config == load_checkpoint("model.pt").config
    assert_matches_transformers("hf", "hf", "HELLO:123")


def test_qkv_bias_with_an_indivisible_n_embd_exports_only_as_gguf():
    save_random_checkpoint(n_embd=70, n_head=4, head_dim=16, qkv_bias=True)
    with pytest.raises(ValueError, match="n_head=4 divides n_embd=70"):
        export.main({"init_from": "model.pt", "out_dir": "out"})
    assert not Path("out").exists()
    export.main({"init_from": "model.pt", "out_dir": "out", "format": "gguf"})


@pytest.mark.parametrize(("head_dim", "architecture"), [(8, "qwen2"), (16, "llama")])
def test_gguf_uses_qwen2_only_if_the_heads_span_n_embd(head_dim, architecture):
    save_random_checkpoint(qkv_bias=True, head_dim=head_dim)
    export.main({"init_from": "model.pt", "out_dir": "out", "format": "gguf"})
    reader = gguf.GGUFReader("out/model.gguf")
    assert reader.fields["general.architecture"].contents() == architecture
    assert "blk.1.attn_k.bias" in {tensor.name for tensor in reader.tensors}


def test_a_nonzero_output_projection_bias_is_refused():
    save_hf_model(tf.LlamaConfig(**LLAMA, attention_bias=True))
    with pytest.raises(ValueError, match=r"nonzero o_proj\.bias"):
        load("source")


def read_exported_tensors(source, export_format, **settings):
    output_directory = Path(f"export-{len(list(Path().iterdir()))}")
    arguments = {"init_from": source, "out_dir": str(output_directory), "format": export_format}
    export.main(arguments | settings)
    if export_format == "hf":
        return tf.AutoModelForCausalLM.from_pretrained(output_directory).state_dict()
    dtypes = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
    return {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).to(
            dtypes[tensor.tensor_type.name]
        )
        for tensor in gguf.GGUFReader(output_directory / "model.gguf").tensors
    }


@pytest.mark.parametrize("export_format", ["hf", "gguf"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_default_dtype_is_lossless(dtype, export_format, text):
    save_llama2_style_model()
    tf.AutoModelForCausalLM.from_pretrained("source", dtype=dtype).save_pretrained("source")
    train_with(init_from="source", dataset=text, max_iters=2, eval_iters=1, out_dir="run")
    for source, expected_dtype in (("source", dtype), ("run/ckpt.pt", torch.float32)):
        tensors = read_exported_tensors(source, export_format)
        expected = read_exported_tensors(source, export_format, dtype="float32")
        assert_close(tensors, expected, rtol=0, atol=0, check_dtype=False)
        assert {t.dtype for t in tensors.values() if t.dim() == 2} == {expected_dtype}


def test_gguf_refuses_a_tokenizer_that_llama_cpp_lacks():
    save_hf_model(CONFIGS[0])
    with pytest.raises(ValueError, match="no tokenizer that matches"):
        export.main({"init_from": "source", "out_dir": "out", "format": "gguf"})
    assert not Path("out").exists()


@pytest.mark.parametrize(("dtype", "atol"), [("float32", 0), ("float16", 1e-3), ("q8_0", 0.01)])
def test_gguf_interleaves_rope_pairs(trained, dtype, atol):
    export.main({"init_from": str(trained), "out_dir": "out", "format": "gguf", "dtype": dtype})
    reader = gguf.GGUFReader("out/model.gguf")
    (keys,) = (t for t in reader.tensors if t.name == "blk.1.attn_k.weight")
    rows = [32 + 8 * head + i for head in range(4) for i in (0, 4, 1, 5, 2, 6, 3, 7)]
    expected = load_file(trained / "best.pt")["model"]["h.1.attn.c_attn.weight"][rows]
    assert_close(
        torch.tensor(gguf.dequantize(keys.data, keys.tensor_type)), expected, atol=atol, rtol=0
    )
    assert reader.fields["llama.attention.head_count_kv"].contents() == 4


UNICODE_TEXT = "In 1984,  Zoë's   café sold 12345 🙂 cups.\n\n  Ann sees"


def assert_matches_llama_cpp(source, text):
    """The same ids and the same greedy text, from the programs of a llama.cpp on the PATH."""
    export.main({"init_from": source, "out_dir": "gguf", "format": "gguf", "dtype": "float32"})
    model, tokenizer = load(source, "cpu")

    def run_program(program, *flags):
        arguments = [program, "-m", "gguf/model.gguf", "--no-escape", "-p", text, *flags]
        return subprocess.run(
            arguments, capture_output=True, check=True, stdin=subprocess.DEVNULL
        ).stdout

    assert json.loads(run_program("llama-tokenize", "--ids")) == tokenizer.encode(text)
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "256", "--temp", "0", "-n", "12"]
    reference = run_program(
        "llama-completion", *exact, "-no-cnv", "--no-display-prompt", "--no-warmup"
    )
    actual = model.complete(text, max_new_tokens=12, temperature=0)
    printable_texts = [
        re.sub(r"[^!-~]|\[end of text\]|<unk>|<s>", "", t)
        for t in (actual, reference.decode(errors="replace"))
    ]
    assert printable_texts[0] == printable_texts[1] and printable_texts[0]


needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-completion"), reason="needs llama.cpp")


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tokenizer": "gpt2", "arch": "gpt2", "gelu": "tanh"},
        {"tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "qkv_bias": True},
        {"qk_norm": True, "head_dim": 16},
        {"qkv_bias": True, "head_dim": 16},
        {"qkv_bias": True, "head_dim": 16, "n_embd": 70},
        {"tokenizer": "source"},
    ],
    ids=str,
)
def test_llama_cpp_matches_nanogqa_on_exports(settings):
    save_llama2_style_model()
    Path("a.txt").write_text(generate_text(100) + UNICODE_TEXT + generate_text(100))
    run_train(dataset="a.txt", n_kv_head=2, block_size=96, max_iters=60, **settings)
    assert_matches_llama_cpp("run", UNICODE_TEXT)


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("rope", [LLAMA3, LINEAR], ids=["llama3", "linear"])
def test_llama_cpp_rope_scaling_matches_nanogqa(rope):
    save_llama2_style_model()
    update_json("source/config.json", rope_parameters=rope)
    assert_matches_llama_cpp("source", "Ann sees Bob, and Bob knows Ann. Cleo calls Dan")
