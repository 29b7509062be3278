"""A tokenizer -> the files from which transformers loads it unchanged."""

import json

from nanogqa.tokenizer import END_OF_TEXT, Spec, Tokenizer

# tokenizer.json already includes the effect of these keys. Applying them again could change it.
APPLIED_SETTINGS = (
    "added_tokens_decoder",
    "add_bos_token",
    "add_eos_token",
    "auto_map",
    "fast_tokenizer_files",
    "fix_mistral_regex",
)


def build_pipeline(tokenizer: Tokenizer) -> Spec:
    """The contents of tokenizer.json."""
    spec = tokenizer.spec
    if tokenizer.kind == "hf":
        return json.loads(tokenizer.hf_backend.to_str())  # with every default made explicit
    vocabulary = tokenizer.get_vocabulary()
    model: Spec = {"type": "BPE", "vocab": vocabulary, "merges": []}
    pipeline: Spec = {"version": "1.0", "model": model, "normalizer": None, "pre_tokenizer": None}
    if tokenizer.kind == "gpt2":
        model["merges"] = spec["merges"].splitlines()[1:]
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        pipeline |= {"pre_tokenizer": byte_level, "decoder": byte_level}
    else:
        # BPE without merges gives one token per character. The unknown token is not in the
        # vocabulary, so an unknown character raises an error instead of being dropped.
        model["unk_token"] = "<unknown>"
        pipeline["decoder"] = {"type": "Fuse"}
    pipeline["added_tokens"] = []
    if END_OF_TEXT in vocabulary:
        token = {"id": vocabulary[END_OF_TEXT], "content": END_OF_TEXT, "special": True}
        flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        pipeline["added_tokens"].append(token | flags)
    return pipeline


def build_tokenizer_files(tokenizer: Tokenizer) -> dict[str, str]:
    """File name -> contents."""
    settings: Spec = {
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if tokenizer.kind == "gpt2":
        settings |= dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT)
    elif tokenizer.kind == "char" and tokenizer.eos_ids:
        settings["eos_token"] = END_OF_TEXT
    settings |= {
        key: value for key, value in tokenizer.settings.items() if key not in APPLIED_SETTINGS
    }
    # The one class that runs tokenizer.json as it is, under the name that transformers 4 also has.
    settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    settings["split_special_tokens"] = tokenizer.splits_special_tokens
    files = {
        "tokenizer.json": json.dumps(build_pipeline(tokenizer), ensure_ascii=False),
        "tokenizer_config.json": json.dumps(settings, indent=2),
    }
    if settings.get("chat_template"):
        files["chat_template.jinja"] = settings["chat_template"]
    return files
