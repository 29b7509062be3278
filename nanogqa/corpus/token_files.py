"""Writes and opens prepared data: train.bin, val.bin and meta.json. docs/design.md has the keys."""

import hashlib
import json
import os
import shutil
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from tqdm import tqdm

from nanogqa.corpus import chat_files, documents
from nanogqa.corpus.documents import Chunk, DocumentReader
from nanogqa.tokenizer import Spec, Tokenizer, create_char_spec
from nanogqa.tokenizer.assistant_mask import RenderedChat
from nanogqa.utils.files import read_json, require_version

TEXT_FORMAT_VERSION = 1
CHAT_FORMAT_VERSION = 2  # so that a release that would ignore the masks refuses the data
MAX_VAL_TOKENS = 5_000_000
TOKEN_FILENAMES = ("train.bin", "val.bin")
CHAT_FILENAMES = (*TOKEN_FILENAMES, "train.mask", "val.mask", "train.index", "val.index")


@dataclass
class Corpus:
    directory: Path
    tokenizer: Tokenizer
    dtype: str
    fingerprint: str  # SHA-256 of the tokens, so that a resumed run detects changed data
    document_count: int | None = None  # None if the directory does not record it
    preview: str = ""  # the start of the first document
    is_chat: bool = False  # whether it has the files of chat_files.py
    skipped_count: int = 0  # conversations with no assistant turn
    later_shards: list["Corpus"] = field(default_factory=list)  # more training text

    def list_shards(self) -> list["Corpus"]:
        return [self, *self.later_shards]

    def count_train_tokens(self) -> int:
        """Those of all shards."""
        return sum(shard.count_tokens("train") for shard in self.list_shards())

    def count_tokens(self, split_name: str) -> int:
        """Those in `directory`, without `later_shards`."""
        byte_count = (self.directory / f"{split_name}.bin").stat().st_size
        return byte_count // np.dtype(self.dtype).itemsize


def hash_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def hash_files(paths: list[Path]) -> str:
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        return hashlib.sha256(b"".join(executor.map(hash_file, paths))).hexdigest()


def list_token_files(directory: Path, is_chat: bool) -> list[Path]:
    return [directory / name for name in (CHAT_FILENAMES if is_chat else TOKEN_FILENAMES)]


def compute_fingerprint(directory: Path, is_chat: bool = False) -> str:
    return hash_files(list_token_files(directory, is_chat))


def get_file_sizes(directory: Path, is_chat: bool) -> list[int]:
    return [path.stat().st_size for path in list_token_files(directory, is_chat)]


def select_dtype(tokenizer: Tokenizer) -> str:
    return "uint16" if tokenizer.vocab_size <= 2**16 else "uint32"


def track_progress(chunks: Iterable[Chunk], label: str) -> Iterator[Chunk]:
    with tqdm(desc=label, unit=" characters", unit_scale=True, delay=1, leave=False) as progress:
        for chunk in chunks:
            yield chunk
            progress.update(len(chunk.text))


def build_char_spec(chunks: Iterable[Chunk]) -> Spec:
    is_present = np.zeros(0x110000, bool)  # indexed by code point
    document_count = 0
    for chunk in track_progress(chunks, "finding characters"):
        is_present[np.frombuffer(chunk.text.encode("utf-32-le"), np.uint32)] = True
        document_count += chunk.starts_document
    return create_char_spec(map(chr, np.flatnonzero(is_present)), eos=document_count > 1)


def encode_chunks(chunks: Iterable[Chunk], tokenizer: Tokenizer, dtype: str) -> Iterator[bytes]:
    """Tokenize on all cores, in order, with end-of-text between documents and a bounded queue."""
    bos = np.array([] if tokenizer.bos is None else [tokenizer.bos], dtype).tobytes()
    eos = np.array([] if tokenizer.eos is None else [tokenizer.eos], dtype).tobytes()
    thread_state = threading.local()

    def encode_batch(batch: list[tuple[bytes, str]]) -> bytes:
        if not hasattr(thread_state, "tokenizer"):  # Threads that share one contend for its regex.
            thread_state.tokenizer = Tokenizer(tokenizer.spec)
        return b"".join(
            prefix + thread_state.tokenizer.to_array(text).astype(dtype).tobytes()
            for prefix, text in batch
        )

    worker_count = os.cpu_count() or 1
    with ThreadPoolExecutor(worker_count) as executor:
        futures: deque[Future[bytes]] = deque()
        batch = []
        batch_chars = 0
        for index, chunk in enumerate(chunks):
            separator = eos + bos if chunk.starts_document else b""
            batch.append((separator if index else bos, chunk.text))
            batch_chars += len(chunk.text)
            if batch_chars >= documents.TEXT_CHUNK_CHARS:
                futures.append(executor.submit(encode_batch, batch))
                batch = []
                batch_chars = 0
            if len(futures) > 2 * worker_count:
                yield futures.popleft().result()
        yield from (future.result() for future in futures)
        if batch:
            yield executor.submit(encode_batch, batch).result()


def iter_chunks_of_one_kind(
    reader: DocumentReader, paths: list[Path], is_chat: bool
) -> Iterator[Chunk]:
    for path in paths:
        for chunk in reader.iter_chunks([path]):
            if (chunk.assistant_spans is not None) != is_chat:
                raise ValueError(
                    f"the dataset mixes conversations and plain text: {path} has "
                    f"{'plain text' if is_chat else 'a conversation'}, unlike the first document. "
                    "Train on them in separate runs, or write the text as assistant turns."
                )
            yield chunk


def move_tail_to_val(train_path: Path, byte_offset: int) -> None:
    with train_path.open("r+b") as train_file, train_path.with_stem("val").open("wb") as val_file:
        train_file.seek(byte_offset)
        shutil.copyfileobj(train_file, val_file)
        train_file.truncate(byte_offset)


def hold_out_val_split(directory: Path, dtype: str, is_chat: bool) -> None:
    if is_chat:
        byte_offsets = chat_files.find_val_byte_offsets(directory, dtype, MAX_VAL_TOKENS)
    else:
        itemsize = np.dtype(dtype).itemsize
        token_count = (directory / "train.bin").stat().st_size // itemsize
        train_token_count = max(int(0.9 * token_count), token_count - MAX_VAL_TOKENS)
        byte_offsets = {".bin": train_token_count * itemsize}
    for suffix, byte_offset in byte_offsets.items():
        move_tail_to_val(directory / f"train{suffix}", byte_offset)


def write_token_files(
    directory: Path,
    train_paths: list[Path],
    val_paths: list[Path],
    spec: Spec | None,
    reader: DocumentReader,
) -> None:
    """Without a `spec`, builds a character vocabulary. Without `val_paths`, holds out the end."""
    tokenizer = Tokenizer(spec or build_char_spec(reader.iter_chunks(train_paths + val_paths)))
    dtype = select_dtype(tokenizer)
    first_chunk = next(reader.iter_chunks(train_paths), None)
    if first_chunk is None:
        raise ValueError(f"there is no text in {os.path.commonpath(train_paths)}")
    is_chat = first_chunk.assistant_spans is not None
    document_count = 0
    conversation_count = 0

    def read_and_count(paths: list[Path]) -> Iterator[Chunk]:
        nonlocal document_count
        for chunk in track_progress(iter_chunks_of_one_kind(reader, paths, is_chat), "tokenizing"):
            document_count += chunk.starts_document
            yield chunk

    for name, paths in zip(TOKEN_FILENAMES, (train_paths, val_paths), strict=True):
        chunks = read_and_count(paths)
        if is_chat:
            chats = (RenderedChat(chunk.text, chunk.assistant_spans or []) for chunk in chunks)
            conversation_count += chat_files.write_conversations(
                directory / name, chats, tokenizer, dtype
            )
        else:
            with (directory / name).open("wb") as file:
                file.writelines(encode_chunks(chunks, tokenizer, dtype))
    if not (directory / "train.bin").stat().st_size:
        missing = 'message with "role": "assistant"' if is_chat else "text"
        raise ValueError(f"there is no {missing} in {os.path.commonpath(train_paths)}")
    if not val_paths:
        hold_out_val_split(directory, dtype, is_chat)
    for path in list_token_files(directory, is_chat):
        with path.open("ab") as file:
            os.fsync(file.fileno())
    metadata = {
        "format_version": CHAT_FORMAT_VERSION if is_chat else TEXT_FORMAT_VERSION,
        "dtype": dtype,
        "bytes": get_file_sizes(directory, is_chat),
        "fingerprint": compute_fingerprint(directory, is_chat),
        "tokenizer": tokenizer.spec,
        "documents": document_count,
        "start": first_chunk.text[:100],
    }
    if is_chat:
        metadata["skipped"] = document_count - conversation_count
    (directory / "meta.json").write_text(json.dumps(metadata))


def open_token_files(directory: Path) -> Corpus:
    metadata = read_json(directory / "meta.json")
    require_version(directory, metadata.get("format_version"), CHAT_FORMAT_VERSION)
    is_chat = metadata["format_version"] == CHAT_FORMAT_VERSION
    if metadata["bytes"] != get_file_sizes(directory, is_chat):
        raise ValueError(
            f"the token files in {directory} have changed. Delete the directory and prepare again."
        )
    return Corpus(
        directory,
        Tokenizer(metadata["tokenizer"]),
        metadata["dtype"],
        metadata["fingerprint"],
        metadata.get("documents"),
        metadata.get("start", ""),
        is_chat,
        metadata.get("skipped", 0),
    )
