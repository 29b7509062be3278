"""Token ids of imports and exports, against AutoTokenizer and llama.cpp."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import sentencepiece
import transformers as tf
from conftest import create_random_model, generate_text, run_python, to_checkpoint
from test_formats import (
    GPT2,
    GROUPED,
    TEMPLATE,
    needs_llama_cpp,
    save_llama2_style_model,
    update_json,
)
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from nanogqa import load
from nanogqa import tokenizer as nanogqa_tokenizer
from nanogqa.commands import export
from nanogqa.formats import checkpoint
from nanogqa.formats.gguf_vocabulary import TEKKEN_PATTERN
from nanogqa.formats.sources import load_checkpoint
from nanogqa.tokenizer import END_OF_TEXT, create_char_spec, create_gpt2_spec, spec_cache
from nanogqa.tokenizer.chat import ChatTemplate
from nanogqa.tokenizer.hf import load_named_spec

TEXTS = ["Ann sees Bob.", " Ann  sees\n\nBob's 1984 cafés 龘", f"Ann</s> Bob{END_OF_TEXT}\nDan"]
CHAT_TEXT = "<|user|>\nAnn sees<|end|>\n<|assistant|>\n"


@pytest.fixture(autouse=True)
def isolated_cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("NANOGQA_CACHE", str(tmp_path / "cache"))


def build_split(pattern, **options):
    return pre_tokenizers.Split(Regex(pattern), **{"behavior": "isolated"} | options)


# llama.cpp's name -> the splits before the byte-level step, and the BPE model's ignore_merges.
BYTE_LEVEL_PIPELINES = {
    "deepseek-coder": (
        [
            *map(build_split, ["[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-\ud7ff]+"]),
            pre_tokenizers.Digits(individual_digits=True),
        ],
        False,
    ),
    "dbrx": ([build_split(TikTokenConverter().pattern, behavior="removed", invert=True)], False),
    "llama-bpe": ([build_split(TikTokenConverter().pattern)], True),
    "tekken": ([build_split(TEKKEN_PATTERN)], True),
}


def save_model(model_type, vocab_size=330, **settings):
    shape = GPT2 if model_type == "gpt2" else GROUPED
    config = tf.AutoConfig.for_model(model_type, **shape | {"vocab_size": vocab_size} | settings)
    tf.AutoModelForCausalLM.from_config(config).save_pretrained("source")


def train_byte_level_tokenizer(name=None):
    splits, ignore_merges = BYTE_LEVEL_PIPELINES.get(name, ([], False))
    backend = Tokenizer(models.BPE(ignore_merges=ignore_merges))
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splits)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, byte_level])
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=[END_OF_TEXT], initial_alphabet=byte_level.alphabet()
    )
    backend.train_from_iterator([generate_text(50), *TEXTS[:2] * 20], trainer)
    return backend


def save_byte_level_model(model_type="llama", name=None, **settings):
    save_model(model_type, **settings)
    backend = train_byte_level_tokenizer(name)
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END_OF_TEXT)
    tokenizer.save_pretrained("source")


def save_phi3_model():
    """As published: Llama's tokenizer class, and turn markers that strip following whitespace."""
    save_llama2_style_model(legacy=False)
    shutil.move("source", "llama")
    save_model("phi3")
    backend = Tokenizer.from_file("llama/tokenizer.json")
    markers = ["<|user|>", "<|end|>", "<|assistant|>", "</s>"]
    tokens = [AddedToken(marker, rstrip=True, normalized=False) for marker in markers]
    backend.add_special_tokens([END_OF_TEXT, *tokens])
    backend.save("source/tokenizer.json")
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "chat_template": CHAT_TEXT}
    Path("source/tokenizer_config.json").write_text(json.dumps(settings))


def assert_same_ids(texts=TEXTS):
    """Compares the import, the export and its re-import with AutoTokenizer on `source`."""
    reference = tf.AutoTokenizer.from_pretrained("source")
    export.main({"init_from": "source", "out_dir": "hf"})
    imported = load_checkpoint("source").tokenizer
    for tokenizer in (imported, tf.AutoTokenizer.from_pretrained("hf"), load("hf")[1]):
        for text in texts:
            expected = reference.encode(text)
            assert tokenizer.encode(text) == expected
            assert tokenizer.decode(expected) == reference.decode(expected)
    return imported


def export_gguf_fields():
    export.main({"init_from": "source", "out_dir": "gguf", "format": "gguf"})
    fields = gguf.GGUFReader("gguf/model.gguf").fields
    return {key: field.contents() for key, field in fields.items()}


@pytest.mark.parametrize("model_type", ["llama", "mistral", "phi3", "qwen2", "qwen3"])
def test_ids_follow_the_tokenizer_class_that_the_model_type_selects(model_type):
    save_llama2_style_model(legacy=False)
    for path in Path("source").glob("model*"):
        path.unlink()
    save_model(model_type)
    assert_same_ids()


def test_phi3_strips_whitespace_after_turn_markers_in_every_format():
    save_phi3_model()
    tokenizer = assert_same_ids([CHAT_TEXT, *TEXTS])
    ids = ChatTemplate(tokenizer).encode_prompt("")
    assert tokenizer.hf_backend.id_to_token(ids[1]) == "▁Ann"
    assert "phi3" in export_gguf_fields()["general.name"]


def test_gguf_of_llama_is_not_named_phi3():
    save_llama2_style_model()
    assert "general.name" not in export_gguf_fields()


def test_added_tokens_decoder_adds_and_modifies_tokens():
    save_byte_level_model()
    added_tokens = {
        "0": {"content": END_OF_TEXT, "special": True, "rstrip": True, "normalized": False},
        "300": {"content": "<tool>", "special": False},
    }
    update_json("source/tokenizer_config.json", added_tokens_decoder=added_tokens)
    tokenizer = assert_same_ids([*TEXTS, "Ann <tool> Bob"])
    assert tokenizer.encode(f"{END_OF_TEXT} <tool>") == [0, 300]


def test_split_special_tokens_is_honored():
    save_byte_level_model()
    update_json("source/tokenizer_config.json", split_special_tokens=True)
    assert 0 not in assert_same_ids().encode(END_OF_TEXT)


@pytest.mark.parametrize("config_eos", [2, 50256, None])
def test_the_tokenizers_end_token_replaces_a_wrong_one_in_config_json(config_eos):
    save_byte_level_model(eos_token_id=config_eos)
    assert assert_same_ids().eos_ids == [0]
    model = tf.AutoModelForCausalLM.from_pretrained("hf")
    assert model.config.eos_token_id == model.generation_config.eos_token_id == 0
    assert export_gguf_fields()["tokenizer.ggml.eos_token_id"] == 0


def test_a_special_token_in_config_json_remains_a_stop_token():
    save_phi3_model()
    end_id = Tokenizer.from_file("source/tokenizer.json").token_to_id("<|end|>")
    update_json("source/tokenizer_config.json", eos_token="<|end|>")
    assert load("source")[1].eos_ids == [end_id, 2]


def test_an_export_names_the_generic_class_and_keeps_transformers_version():
    save_byte_level_model(name="deepseek-coder")
    update_json("source/tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    update_json("source/config.json", transformers_version="4.34.1")
    assert_same_ids()
    settings = json.loads(Path("hf/tokenizer_config.json").read_text())
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert json.loads(Path("hf/config.json").read_text())["transformers_version"] == "4.34.1"


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_model_with_only_tokenizer_model_opens(model_type, legacy):
    save_model(model_type)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(generate_text(50).splitlines()),
        model_prefix="source/tokenizer",
        model_type="bpe",
        vocab_size=310,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": legacy}
    Path("source/tokenizer_config.json").write_text(json.dumps(settings))
    reference = sentencepiece.SentencePieceProcessor("source/tokenizer.model")
    assert assert_same_ids().encode(TEXTS[0]) == reference.encode(TEXTS[0], add_bos=True)
    assert export_gguf_fields()["tokenizer.ggml.add_space_prefix"]


@pytest.mark.parametrize("vocab_size", [300, 320])
@pytest.mark.parametrize("model_type", ["gpt2", "qwen2"])
def test_a_model_with_only_vocab_json_and_merges_txt_opens(model_type, vocab_size):
    save_model(model_type, vocab_size)
    train_byte_level_tokenizer().model.save("source")
    assert assert_same_ids().eos_ids == [0]


def test_an_exported_gpt2_vocabulary_still_matches_gpt2_token_files():
    gpt2 = nanogqa_tokenizer.Tokenizer(create_gpt2_spec())
    model = create_random_model(vocab_size=gpt2.vocab_size, n_embd=6, head_dim=2, n_head=4)
    checkpoint.save_checkpoint(to_checkpoint(model, gpt2), Path("model.pt"))
    export.main({"init_from": "model.pt", "out_dir": "hf"})
    imported = load("hf")[1]
    assert imported.has_same_ids(gpt2)
    assert [imported.encode(text) for text in TEXTS] == [gpt2.encode(text) for text in TEXTS]


def test_a_pad_token_past_the_last_embedding_row_is_ordinary_text(capsys):
    save_byte_level_model(vocab_size=300)
    reference = tf.AutoTokenizer.from_pretrained("source")
    expected = reference.encode("Ann <pad>")
    reference.add_special_tokens({"pad_token": "<pad>"})
    reference.save_pretrained("source")
    assert assert_same_ids().encode("Ann <pad>") == expected
    assert tf.AutoTokenizer.from_pretrained("hf").encode("Ann <pad>") == expected
    assert capsys.readouterr().err.count("no embedding for <pad>") == 2  # also on a cache hit


def test_a_vocabulary_larger_than_the_embedding_is_refused():
    save_byte_level_model(vocab_size=290)
    with pytest.raises(ValueError, match="300 tokens, but its model has vocab_size=290"):
        load("source")


@pytest.mark.parametrize("has_eos", [False, True])
@pytest.mark.parametrize("qkv_bias", [False, True])
def test_a_char_export_keeps_its_ids_and_imports_as_char(qkv_bias, has_eos):
    text = f"你 好\n {END_OF_TEXT}"  # without "a"
    tokenizer = nanogqa_tokenizer.Tokenizer(create_char_spec(sorted(set(text)), eos=has_eos))
    model = create_random_model(vocab_size=tokenizer.vocab_size, qkv_bias=qkv_bias)
    checkpoint.save_checkpoint(to_checkpoint(model, tokenizer), Path("model.pt"))
    export.main({"init_from": "model.pt", "out_dir": "hf"})
    exported = tf.AutoTokenizer.from_pretrained("hf")
    assert exported.encode(text) == tokenizer.encode(text)
    assert load("hf")[1].spec == tokenizer.spec
    exported.save_pretrained("saved-again")
    assert load_named_spec("saved-again") == tokenizer.spec


def test_an_older_transformers_is_refused_with_the_install_command(monkeypatch):
    save_byte_level_model()
    monkeypatch.setattr("transformers.__version__", "5.20.2")
    with pytest.raises(ValueError, match=r"pip install 'transformers>=5\.27'"):
        load("source")


def test_a_repeat_load_gives_the_same_spec_without_importing_transformers():
    save_byte_level_model()
    expected = load_checkpoint("source").tokenizer.spec
    script = """
import json, sys
from nanogqa.formats.sources import load_checkpoint
print(json.dumps([load_checkpoint("source").tokenizer.spec, "transformers" in sys.modules]))
"""
    assert json.loads(run_python("-c", script).stdout) == [expected, False]


@pytest.mark.parametrize(
    ("filename", "change", "key", "expected"),
    [
        ("tokenizer_config.json", {"split_special_tokens": True}, "split_special_tokens", True),
        ("generation_config.json", {"eos_token_id": 7}, "eos_ids", [0, 7]),
    ],
)
def test_a_changed_file_invalidates_the_cached_spec(filename, change, key, expected):
    save_byte_level_model()
    assert load_checkpoint("source").tokenizer.spec[key] != expected
    update_json(f"source/{filename}", **change)
    assert load_checkpoint("source").tokenizer.spec[key] == expected


def test_a_changed_package_version_invalidates_the_cached_spec(monkeypatch):
    save_byte_level_model()
    load_checkpoint("source")
    assert spec_cache.get_package_versions()["transformers"] == [tf.__version__]
    monkeypatch.setattr(spec_cache, "get_package_versions", lambda: {"transformers": ["99.0"]})
    load_checkpoint("source")
    assert len(list(Path("cache/tokenizers").iterdir())) == 2


def test_a_truncated_entry_or_an_unwritable_cache_gives_the_same_spec(monkeypatch):
    save_byte_level_model()
    expected = load_checkpoint("source").tokenizer.spec
    (entry_path,) = Path("cache/tokenizers").iterdir()
    entry_path.write_bytes(entry_path.read_bytes()[:100])
    assert load_checkpoint("source").tokenizer.spec == expected
    assert spec_cache.read_entry(entry_path) == (expected, [])
    monkeypatch.setenv("NANOGQA_CACHE", "source/config.json/cache")  # under a regular file
    assert load_checkpoint("source").tokenizer.spec == expected


def test_tokenizer_files_with_a_bom_give_the_same_spec():
    save_byte_level_model()
    Path("source/chat_template.jinja").write_text(TEMPLATE)
    expected = load_named_spec("source")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        path = Path("source", name)
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    assert load_named_spec("source") == expected


def test_a_tokenizer_file_with_another_name_keeps_its_pipeline_beside_a_model():
    save_model("qwen2")
    backend = train_byte_level_tokenizer()
    backend.save("source/own.json")
    tokenizer = nanogqa_tokenizer.Tokenizer(load_named_spec("source/own.json"))
    assert tokenizer.encode(TEXTS[1]) == backend.encode(TEXTS[1]).ids
    assert tokenizer.eos_ids == [0]


@pytest.mark.parametrize("name", BYTE_LEVEL_PIPELINES)
def test_gguf_names_the_pre_tokenizer(name):
    save_byte_level_model(name=name)
    assert export_gguf_fields()["tokenizer.ggml.pre"] == name


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize("name", [*BYTE_LEVEL_PIPELINES, "phi3"])
def test_llama_cpp_gives_the_ids_of_auto_tokenizer(name):
    if name == "phi3":
        save_phi3_model()
    else:
        save_byte_level_model(name=name)
    row = run_python("-m", "benchmarks.token_ids", "--sources=source").stdout.splitlines()[-1]
    scores = "6/6, 3/3" if name == "phi3" else "6/6"
    assert row == f"| source | {scores} | {scores} | {scores} |"
