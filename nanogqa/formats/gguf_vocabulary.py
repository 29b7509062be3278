"""A tokenizer -> GGUF metadata.

llama.cpp does not run a tokenizer.json. It has code for each kind of tokenizer and each way of
splitting text, chosen by name, and a wrong name silently changes the tokens. So a tokenizer is
mapped only if it is exactly one of the kinds below.
"""

import json
from typing import TYPE_CHECKING

from nanogqa.tokenizer import END_OF_TEXT, Spec, Tokenizer
from nanogqa.tokenizer.chat import ChatTemplate
from nanogqa.tokenizer.hf_export import build_pipeline
from nanogqa.utils.console import log_message

if TYPE_CHECKING:
    from gguf import GGUFWriter

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # GGUF's token types
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_CODER_SPLITS = (
    "[\r\n]",
    r"\s?\p{L}+",
    r"\s?\p{P}+",
    "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
)
# llama.cpp's name for each byte-level pipeline, as `describe_pipeline` returns it.
PRE_TOKENIZERS: dict[tuple[str, ...], str] = {
    ("bytes with GPT-2's words",): "gpt-2",
    ("single digits", "bytes with GPT-2's words"): "smollm",
    (LLAMA3_PATTERN, "bytes", "ignore_merges"): "llama-bpe",
    (LLAMA3_PATTERN, "bytes"): "dbrx",  # also Phi-4
    ("NFC", QWEN_PATTERN, "bytes"): "qwen2",
    (TEKKEN_PATTERN, "bytes", "ignore_merges"): "tekken",  # Mistral Nemo
    (*DEEPSEEK_CODER_SPLITS, "single digits", "bytes"): "deepseek-coder",
}
# For SentencePiece's pipelines: whether a space goes before the text.
SPACE_PREFIX: dict[tuple[str, ...], bool] = {
    ("Prepend ▁", "Replace   ▁"): True,
    ("Replace   ▁",): False,
    ("Metaspace always",): True,
    ("Metaspace first",): True,
    ("Metaspace never",): False,
    # transformers builds these from a tokenizer.model.
    ("Replace   ▁", r"Replace \A▁ ▁▁", "Metaspace always"): True,
    ("Replace   ▁", "Metaspace first"): True,
}
# If general.name contains "phi3", llama.cpp strips the whitespace after every added token except
# the first three of these. It fails to load a vocabulary that lacks one of the four.
PHI3_TOKENS = ("<unk>", "<s>", END_OF_TEXT, "</s>")


def describe_step(step: Spec | None) -> list[str]:
    """The steps of a normalizer or pre-tokenizer, each with the settings that affect the ids."""
    match step:
        case None:
            return []
        case {"normalizers": steps} | {"pretokenizers": steps}:
            return [text for child in steps for text in describe_step(child)]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["bytes with GPT-2's words" if step.get("use_regex", True) else "bytes"]
        case {"type": "Digits", "individual_digits": True}:
            return ["single digits"]
        case {
            "type": "Split",
            "pattern": {"Regex": regex},
            "behavior": "Isolated",
            "invert": False,
        }:
            return [regex]
        case {"type": "Split", "pattern": {"Regex": regex}, "behavior": "Removed", "invert": True}:
            # Keeping only the matches equals isolating them if every character is in a match.
            if regex in (LLAMA3_PATTERN, QWEN_PATTERN, TEKKEN_PATTERN):
                return [regex]
        case {"type": "Prepend", "prepend": text}:
            return [f"Prepend {text}"]
        case {"type": "Replace", "pattern": {"String": old} | {"Regex": old}, "content": new}:
            return [f"Replace {old} {new}"]
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            return [f"Metaspace {scheme}"]
    return ["NFC" if step == {"type": "NFC"} else json.dumps(step)]


def describe_pipeline(pipeline: Spec) -> tuple[str, ...]:
    """Every setting of a tokenizer.json that selects llama.cpp's tokenizer code."""
    model = pipeline["model"]
    steps = describe_step(pipeline["normalizer"]) + describe_step(pipeline["pre_tokenizer"])
    if model.get("ignore_merges"):
        steps.append("ignore_merges")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            steps.append(f"{key}={model[key]}")
    if model["type"] != "BPE":
        steps.append(model["type"])
    return tuple(steps)


def get_stop_ids(tokenizer: Tokenizer) -> list[int]:
    if not tokenizer.settings.get("chat_template"):
        return tokenizer.eos_ids
    return list(dict.fromkeys(ChatTemplate(tokenizer).get_stop_ids()))


def require_supported_tokenizer(tokenizer: Tokenizer) -> None:
    """The precondition of `add_vocabulary`."""
    if tokenizer.kind != "char":
        pipeline = build_pipeline(tokenizer)
        steps = describe_pipeline(pipeline)
        supported = SPACE_PREFIX if pipeline["model"].get("byte_fallback") else PRE_TOKENIZERS
        if steps not in supported:
            raise ValueError(
                f"llama.cpp has no tokenizer that matches this model's ({'; '.join(steps)}), and "
                "another would change its tokens. Use --format=hf."
            )
    get_stop_ids(tokenizer)  # raises if the chat template fails


def add_whitespace_stripping(
    writer: "GGUFWriter", added_tokens: list[Spec], vocabulary: set[str]
) -> None:
    """GGUF has no field for a token's lstrip or rstrip. llama.cpp infers them from general.name."""
    expected = {token["content"] for token in added_tokens if token["rstrip"]}
    phi3_stripping = {token["content"] for token in added_tokens} - set(PHI3_TOKENS[:3])
    mismatched = expected
    if vocabulary.issuperset(PHI3_TOKENS) and len(expected ^ phi3_stripping) < len(expected):
        writer.add_name("phi3")
        mismatched = expected ^ phi3_stripping
    mismatched |= {token["content"] for token in added_tokens if token["lstrip"]}
    if mismatched:
        log_message(
            f"llama.cpp does not apply lstrip and rstrip as this tokenizer does to "
            f"{len(mismatched)} tokens, such as {min(mismatched)}: adjacent whitespace differs."
        )


def add_char_model(writer: "GGUFWriter", tokenizer: Tokenizer) -> dict[int, tuple[str, int]]:
    """RWKV's tokenizer takes the longest match of bytes, and has no special tokens by default."""
    writer.add_tokenizer_model("rwkv")
    escaped = ("".join(f"\\x{byte:02x}" for byte in c.encode()) for c in tokenizer.spec["chars"])
    tokens = {i: (text, NORMAL) for i, text in enumerate(escaped)}
    return tokens | {i: (END_OF_TEXT, CONTROL) for i in tokenizer.eos_ids}


def add_bpe_model(
    writer: "GGUFWriter", tokenizer: Tokenizer, vocab_size: int
) -> dict[int, tuple[str, int]]:
    """Byte-level BPE, or SentencePiece BPE. Returns id -> (token, token type)."""
    pipeline = build_pipeline(tokenizer)
    model = pipeline["model"]
    added = pipeline["added_tokens"]
    steps = describe_pipeline(pipeline)
    tokens = {i: (text, NORMAL) for text, i in model["vocab"].items()}
    tokens |= {t["id"]: (t["content"], CONTROL if t["special"] else USER_DEFINED) for t in added}
    add_whitespace_stripping(writer, added, {text for text, _ in tokens.values()})
    merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
    if model.get("byte_fallback"):
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(SPACE_PREFIX[steps])
        ranks = {a + b: rank for rank, (a, b) in reversed(list(enumerate(merges)))}
        texts = [tokens.get(i, ("", UNUSED))[0] for i in range(vocab_size)]
        scores = [-float(ranks.get(text, 1e9)) for text in texts]  # the highest merges first
        writer.add_token_scores(scores)
        types = {f"<0x{byte:02X}>": BYTE for byte in range(256)} | {model["unk_token"]: UNKNOWN}
        return {i: (text, types.get(text, token_type)) for i, (text, token_type) in tokens.items()}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[steps])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    return tokens


def add_special_tokens(writer: "GGUFWriter", tokenizer: Tokenizer, texts: tuple[str, ...]) -> None:
    """The chat template, BOS and up to three stop tokens. `texts` has the token of each id."""
    writer.add_add_bos_token(tokenizer.bos is not None)
    writer.add_add_eos_token(False)
    settings = tokenizer.settings
    if settings.get("chat_template"):
        writer.add_chat_template(settings["chat_template"])
    # eos_token is sorted first, because llama.cpp renders a template's eos_token from that id.
    stop_ids = sorted(get_stop_ids(tokenizer), key=lambda i: texts[i] != settings.get("eos_token"))
    bos_id = tokenizer.bos
    if bos_id is None:
        bos_token = settings.get("bos_token")
        bos_id = texts.index(bos_token) if bos_token in texts else tokenizer.eos
    if bos_id is not None:
        writer.add_bos_token_id(bos_id)
    setters = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for set_token_id, token_id in zip(setters, stop_ids, strict=False):
        set_token_id(token_id)


def add_vocabulary(writer: "GGUFWriter", tokenizer: Tokenizer, vocab_size: int) -> None:
    """`vocab_size` is the model's, which may exceed the tokenizer's."""
    if tokenizer.kind == "char":
        tokens = add_char_model(writer, tokenizer)
    else:
        tokens = add_bpe_model(writer, tokenizer, vocab_size)
    entries = [tokens.get(i, (f"[PAD{i}]", UNUSED)) for i in range(vocab_size)]
    texts, token_types = zip(*entries, strict=True)
    writer.add_token_list(texts)
    writer.add_token_types(token_types)
    add_special_tokens(writer, tokenizer, texts)
