"""A corpus name or path -> a directory of token files, cached by content."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from filelock import FileLock

from nanogqa.corpus import token_files
from nanogqa.corpus.batches import count_epoch_windows
from nanogqa.corpus.documents import DocumentReader
from nanogqa.corpus.fields import ChatRenderer
from nanogqa.corpus.locate import find_files, is_directory, list_shard_downloads, resolve_dataset
from nanogqa.corpus.token_files import Corpus
from nanogqa.tokenizer import Spec, Tokenizer, create_char_spec, create_gpt2_spec, load_nanogpt_spec
from nanogqa.tokenizer.assistant_mask import AssistantSpanFinder, RenderedChat
from nanogqa.tokenizer.hf import load_named_spec
from nanogqa.utils.console import log_message
from nanogqa.utils.files import get_cache_directory, stage_directory

BUILTIN_TOKENIZERS = ("char", "gpt2")  # the default and the presets' values of --tokenizer
# In a tokenizer spec: the fingerprint of the bare token files that --tokenizer was given for.
BARE_FINGERPRINT_KEY = "bare_fingerprint"


def resolve_spec(tokenizer: str | Spec) -> Spec | None:
    """Return None for `char`, whose vocabulary comes from the corpus."""
    if not isinstance(tokenizer, str):
        return tokenizer
    if tokenizer == "char":
        return None
    return create_gpt2_spec() if tokenizer == "gpt2" else load_named_spec(tokenizer)


def open_bare_token_files(directory: Path, tokenizer: str | Spec) -> Corpus:
    """Open token files with no metadata, as the ids of --tokenizer or else, like nanoGPT, GPT-2's.

    A model's spec does not say what made the files. It is accepted only if it has their
    fingerprint, which is stored here and saved in the checkpoints of a run on them.
    """
    fingerprint = token_files.compute_fingerprint(directory)
    if isinstance(tokenizer, str) and tokenizer not in BUILTIN_TOKENIZERS:
        spec = load_named_spec(tokenizer) | {BARE_FINGERPRINT_KEY: fingerprint}
    elif not isinstance(tokenizer, str) and tokenizer.get(BARE_FINGERPRINT_KEY) == fingerprint:
        spec = tokenizer
    else:
        log_message(f"{directory} has no meta.json or meta.pkl, so its ids are read as GPT-2's.")
        spec = create_gpt2_spec()
    file_tokenizer = Tokenizer(spec)
    return Corpus(directory, file_tokenizer, token_files.select_dtype(file_tokenizer), fingerprint)


def open_prepared(directory: Path, tokenizer: str | Spec) -> Corpus:
    """Open nanogqa's or nanoGPT's token files. Any but a built-in `tokenizer` must match them."""
    if (directory / "meta.json").exists():
        corpus = token_files.open_token_files(directory)
    elif (directory / "meta.pkl").exists():
        char_tokenizer = Tokenizer(load_nanogpt_spec(directory / "meta.pkl"))
        fingerprint = token_files.compute_fingerprint(directory)
        corpus = Corpus(directory, char_tokenizer, "uint16", fingerprint)
    else:
        corpus = open_bare_token_files(directory, tokenizer)
    if tokenizer in BUILTIN_TOKENIZERS:
        if tokenizer == "gpt2" and corpus.tokenizer.kind != "gpt2":
            log_message(f"{directory} fixes tokenizer={corpus.tokenizer.kind} (not gpt2).")
        return corpus
    is_model_spec = not isinstance(tokenizer, str)
    requested = Tokenizer(load_named_spec(tokenizer) if isinstance(tokenizer, str) else tokenizer)
    if not corpus.tokenizer.has_same_ids(requested):
        name = "the model's tokenizer" if is_model_spec else f"tokenizer={tokenizer}"
        raise ValueError(f"{directory} was not made with {name}. Pass its text as --dataset.")
    return replace(corpus, tokenizer=requested) if is_model_spec else corpus


def build_chat_renderer(spec: Spec | None) -> ChatRenderer[RenderedChat] | None:
    """The template is not run before the first conversation, so it cannot fail a text corpus."""
    tokenizer = Tokenizer(spec or create_char_spec(""))
    if not tokenizer.settings.get("chat_template"):
        return None
    get_span_finder = cache(partial(AssistantSpanFinder, tokenizer))
    return lambda messages, tools: get_span_finder().render(messages, tools)


def tokenize_cached(
    train_paths: list[Path], val_paths: list[Path], spec: Spec | None, reader: DocumentReader
) -> Corpus:
    cache_key = {
        "format_version": token_files.TEXT_FORMAT_VERSION,
        "reader_version": reader.version,
        "train": token_files.hash_files(train_paths),
        "val": token_files.hash_files(val_paths),
        "suffixes": ["".join(path.suffixes[-2:]).lower() for path in train_paths + val_paths],
        "tokenizer": spec,
        "text_key": reader.text_key,
    }
    key_hash = hashlib.sha256(json.dumps(cache_key).encode()).hexdigest()
    directory = get_cache_directory("tokens") / key_hash[:24]
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{directory}.lock"):
        if not directory.exists():
            log_message(f"Preparing tokens in {directory}")
            with stage_directory(directory) as staging:
                token_files.write_token_files(staging, train_paths, val_paths, spec, reader)
    return token_files.open_token_files(directory)


def tokenize_shards(
    downloads: list[Callable[[], Path]],
    spec: Spec,
    reader: DocumentReader,
    token_count: int,
    block_size: int,
) -> Corpus:
    """The fewest leading shards whose training windows hold `token_count` tokens, or else all.

    The validation split and the fingerprint come from the first shard, so they are the same for
    any `token_count`, and a resumed run can add shards.
    """
    shards = []
    window_count = 0
    for download in downloads:
        shards.append(tokenize_cached([download()], [], spec, reader))
        window_count += count_epoch_windows(shards[-1].count_tokens("train"), block_size)
        if window_count * block_size >= token_count:
            break
    first_shard, *later_shards = shards
    fingerprint = hashlib.sha256(f"sharded {first_shard.fingerprint}".encode()).hexdigest()
    return replace(first_shard, fingerprint=fingerprint, later_shards=later_shards)


def log_corpus_summary(corpus: Corpus) -> None:
    document_count = sum(shard.document_count or 0 for shard in corpus.list_shards())
    train_token_count = corpus.count_train_tokens()
    log_message(
        f"Data: {document_count:,} documents, {train_token_count:,} tokens to train on and "
        f"{corpus.count_tokens('val'):,} to validate on. The first starts {corpus.preview!r}"
    )
    if corpus.skipped_count:
        log_message(f"Conversations skipped for having no assistant turn: {corpus.skipped_count:,}")


def prepare_corpus(
    dataset: str,
    tokenizer: str | Spec,
    text_key: str | None = None,
    token_count: int | None = 0,
    block_size: int = 1,
) -> Corpus:
    """`tokenizer` is a value of --tokenizer, or the spec of the model that will read the tokens.

    Of a recipe with shards, only enough are prepared to train on `token_count` tokens in windows
    of `block_size`, and at least one. With token_count=None, all are, in one directory. So they
    are for a character vocabulary, which must cover every shard.
    """
    dataset = resolve_dataset(dataset)
    if is_directory(dataset) and Path(dataset, "train.bin").is_file():
        corpus = open_prepared(Path(dataset), tokenizer)
    else:
        spec = resolve_spec(tokenizer)
        reader = DocumentReader(text_key, build_chat_renderer(spec))
        downloads = list_shard_downloads(dataset)
        if downloads and token_count is not None and spec and spec["kind"] != "char":
            corpus = tokenize_shards(downloads, spec, reader, token_count, block_size)
        else:
            corpus = tokenize_cached(*find_files(dataset), spec, reader)
    if corpus.document_count is not None:
        log_corpus_summary(corpus)
    return corpus
