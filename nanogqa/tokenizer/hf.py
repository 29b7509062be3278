"""The tokenizer files of a Hugging Face model -> a spec.

transformers does not run tokenizer.json as it is: the model type and several other files select
and modify the pipeline. So AutoTokenizer loads the files, and the spec stores the pipeline that it
built. Running a spec needs only the `tokenizers` package.
"""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import TYPE_CHECKING

from nanogqa.tokenizer import (
    END_OF_TEXT,
    Spec,
    Tokenizer,
    create_char_spec,
    create_gpt2_spec,
    parse_tokenizer_json,
    spec_cache,
)
from nanogqa.utils import hub
from nanogqa.utils.console import log_message
from nanogqa.utils.files import open_text, read_json
from nanogqa.utils.optional import require_package

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

MIN_TRANSFORMERS_VERSION = "5.27"
SETTINGS_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
# The vocabulary formats of a model without a tokenizer.json.
VOCABULARY_FILES = ("tokenizer.model", "tekken.json", "vocab.json", "merges.txt")
COMMON_EOS_TOKENS = (END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]")


def find_files(source: str, names: tuple[str, ...]) -> dict[str, Path]:
    paths = {name: hub.find_file(source, name) for name in names}
    return {name: path for name, path in paths.items() if path}


def find_tokenizer_files(source: str) -> dict[str, Path]:
    """transformers is given only local files, because it treats some hub failures as a 404."""
    paths = find_files(source, ("tokenizer.json",)) or find_files(source, VOCABULARY_FILES)
    if not paths:
        raise ValueError(f"{source} has none of tokenizer.json, {', '.join(VOCABULARY_FILES)}")
    return paths | find_files(source, SETTINGS_FILES)


def copy_tokenizer_file(path: Path, destination: Path) -> None:
    """Removes a text file's BOM, which transformers rejects, and reports invalid JSON by path."""
    if destination.suffix == ".model":
        require_package("sentencepiece", f"Reading {path}")
        shutil.copyfile(path, destination)
    elif destination.suffix == ".json":
        destination.write_text(json.dumps(read_json(path)))
    else:
        with open_text(path) as file:
            destination.write_bytes(file.read().encode())


def import_transformers(source: str) -> ModuleType:
    """Older releases silently give other ids: 5.20 drops all of deepseek-coder's whitespace."""
    purpose = f"Reading the tokenizer of {source}"
    requirement = f"'transformers>={MIN_TRANSFORMERS_VERSION}'"
    transformers = require_package("transformers", purpose, requirement)
    parse_version = require_package("packaging.version", purpose).parse
    if parse_version(transformers.__version__) < parse_version(MIN_TRANSFORMERS_VERSION):
        raise ValueError(
            f"{purpose} needs a newer transformers than {transformers.__version__}: "
            f"pip install {requirement}"
        )
    return transformers


def load_transformers_tokenizer(
    source: str, paths: dict[str, Path], use_auto_class: bool
) -> "PreTrainedTokenizerFast":
    """Without `use_auto_class`, no model-specific class replaces the pipeline of tokenizer.json."""
    transformers = import_transformers(source)
    hf_config = read_json(paths["config.json"]) if "config.json" in paths else {}
    config_class = transformers.PreTrainedConfig
    if hf_config.get("model_type") in transformers.CONFIG_MAPPING:
        config_class = transformers.CONFIG_MAPPING[hf_config["model_type"]]
    # Only the fields that select a tokenizer class, so that no other field can fail validation.
    config = config_class(name_or_path=source, tokenizer_class=hf_config.get("tokenizer_class"))
    with TemporaryDirectory() as directory:
        for name, path in paths.items():
            copy_tokenizer_file(path, Path(directory, name))
        try:
            if not use_auto_class:
                return transformers.PreTrainedTokenizerFast.from_pretrained(directory)
            return transformers.AutoTokenizer.from_pretrained(
                directory, config=config, trust_remote_code=False, mistral_format=False
            )
        except Exception as error:  # tokenizers raises the base class
            cause = str(error).replace(directory, source)
            message = f"transformers cannot load {', '.join(paths)} of {source}: {cause}"
            raise ValueError(message) from error


def remove_tokens_without_embeddings(pipeline: Spec, row_count: int) -> list[str]:
    """Some models name a token, usually <pad>, that was added without resizing the embedding.

    Returns the removed tokens.
    """
    added_tokens = pipeline["added_tokens"]
    pipeline["added_tokens"] = [token for token in added_tokens if token["id"] < row_count]
    return [token["content"] for token in added_tokens if token["id"] >= row_count]


def build_settings(
    tokenizer: "PreTrainedTokenizerFast", paths: dict[str, Path], vocabulary: dict[str, int]
) -> Spec:
    """tokenizer_config.json, with the values that other files or the tokenizer's class supplied."""
    path = paths.get("tokenizer_config.json")
    settings = read_json(path) if path else {}
    settings.pop("extra_special_tokens", None)
    extra_tokens = map(str, tokenizer.extra_special_tokens)
    settings["additional_special_tokens"] = [token for token in extra_tokens if token in vocabulary]
    for key in (*tokenizer.SPECIAL_TOKENS_ATTRIBUTES, *tokenizer.special_tokens_map):
        token = tokenizer.special_tokens_map.get(key)
        settings[key] = token if token in vocabulary else None
    template = tokenizer.chat_template
    settings["chat_template"] = template.get("default") if isinstance(template, dict) else template
    settings["padding_side"] = tokenizer.padding_side
    return settings


def build_spec(
    source: str, paths: dict[str, Path], row_count: int | None = None, use_auto_class: bool = True
) -> tuple[Spec, list[str]]:
    """The spec, and the tokens that it omits because the embedding has only `row_count` rows."""
    tokenizer = load_transformers_tokenizer(source, paths, use_auto_class)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{source} uses {type(tokenizer).__name__}, which has no tokenizer.json")
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    pipeline |= {"truncation": None, "padding": None}
    removed_tokens = []
    if row_count is not None:
        removed_tokens = remove_tokens_without_embeddings(pipeline, row_count)
    text = json.dumps(pipeline, ensure_ascii=False)
    backend = parse_tokenizer_json(text, source)
    vocabulary = backend.get_vocab()
    settings = build_settings(tokenizer, paths, vocabulary)
    # A token's own text is encodable even by a vocabulary without an unknown token.
    probe = backend.encode(min(vocabulary))
    spec = {
        "kind": "hf",
        "json": text,
        "settings": json.dumps(settings),
        "vocab_size": max(vocabulary.values()) + 1,
        "bos": probe.ids[0] if probe.special_tokens_mask[:1] == [1] else None,
        "eos_ids": [vocabulary[settings["eos_token"]]] if settings["eos_token"] else [],
        "split_special_tokens": tokenizer.split_special_tokens,
    }
    return spec, removed_tokens


def convert_to_char_spec(tokenizer: Tokenizer) -> Spec | None:
    """The equivalent `char` spec, if this is the export of one."""
    pipeline = json.loads(tokenizer.spec["json"])
    model = pipeline["model"]
    if model["type"] != "BPE" or model["merges"] or model["unk_token"] in model["vocab"]:
        return None
    if pipeline["normalizer"] or pipeline["pre_tokenizer"] or tokenizer.settings["chat_template"]:
        return None
    vocabulary = tokenizer.get_vocabulary()
    chars = sorted((token for token in vocabulary if len(token) == 1), key=vocabulary.__getitem__)
    candidate = Tokenizer(create_char_spec(chars, eos=END_OF_TEXT in vocabulary))
    has_same_special_ids = tokenizer.bos is None and tokenizer.eos_ids == candidate.eos_ids
    return candidate.spec if has_same_special_ids and candidate.has_same_ids(tokenizer) else None


def to_id_list(value: int | list[int] | None) -> list[int]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def merge_eos_ids(
    tokenizer: Tokenizer, config_ids: list[int], generation_ids: list[int]
) -> list[int]:
    """The tokenizer's own end token, then those of config.json and generation_config.json.

    A config.json often keeps its family's default eos_token_id after the vocabulary was replaced,
    and generation_config.json copies it. If that id is an ordinary token, it is left out.
    """
    stale_ids = set(config_ids) - set(tokenizer.added_ids) if tokenizer.eos_ids else set()
    valid_ids = [
        token_id
        for token_id in config_ids + generation_ids
        if token_id in range(tokenizer.vocab_size) and token_id not in stale_ids
    ]
    return list(dict.fromkeys(tokenizer.eos_ids + valid_ids))


def build_model_spec(
    source: str,
    paths: dict[str, Path],
    row_count: int,
    config_eos: int | list[int] | None,
    generation_eos: int | list[int] | None,
) -> tuple[Spec, list[str]]:
    """The result is cached on disk: increment spec_cache.CACHE_VERSION if it changes."""
    spec, removed_tokens = build_spec(source, paths, row_count)
    if spec["vocab_size"] > row_count:
        raise ValueError(
            f"the tokenizer of {source} has {spec['vocab_size']:,} tokens, "
            f"but its model has vocab_size={row_count}"
        )
    eos_ids = merge_eos_ids(Tokenizer(spec), to_id_list(config_eos), to_id_list(generation_eos))
    spec |= {"eos_ids": eos_ids}
    return convert_to_char_spec(Tokenizer(spec)) or spec, removed_tokens


def load_model_spec(
    source: str,
    row_count: int,
    config_eos: int | list[int] | None,
    generation_eos: int | list[int] | None,
) -> Spec:
    """The tokenizer of a model with `row_count` embedding rows and these eos_token_id values."""
    if source.removeprefix("openai-community/") in hub.GPT2_NAMES and not Path(source).is_dir():
        return create_gpt2_spec(source)  # tiktoken is faster, and is always installed
    paths = find_tokenizer_files(source)
    cache_path = spec_cache.get_entry_path(paths, [source, row_count, config_eos, generation_eos])
    entry = spec_cache.read_entry(cache_path)
    if entry is None:
        entry = build_model_spec(source, paths, row_count, config_eos, generation_eos)
        spec_cache.write_entry(cache_path, *entry)
    spec, removed_tokens = entry
    if removed_tokens:
        names = ", ".join(removed_tokens)
        log_message(f"{source} has no embedding for {names}: encoded as ordinary text.")
    return spec


def load_named_spec(name: str) -> Spec:
    """For --tokenizer: a tokenizer.json under any file name, a directory or a hub id."""
    path = Path(name)
    if path.is_file():
        paths = {"tokenizer.json": path} | find_files(str(path.parent), SETTINGS_FILES)
        spec, _ = build_spec(name, paths, use_auto_class=path.name == "tokenizer.json")
    elif path.is_dir() or (name.count("/") == 1 and not name.endswith(".json")):
        spec, _ = build_spec(name, find_tokenizer_files(name))
    else:
        raise ValueError(f"tokenizer must be char, gpt2, a path or a hub id, not {name!r}")
    if not spec["eos_ids"]:
        vocabulary = Tokenizer(spec).get_vocabulary()
        eos_ids = [vocabulary[token] for token in COMMON_EOS_TOKENS if token in vocabulary]
        spec["eos_ids"] = eos_ids[:1]
    if not spec["eos_ids"]:
        log_message(f"{name} has no end-of-text token, so nothing will separate documents.")
    return convert_to_char_spec(Tokenizer(spec)) or spec
