"""The corpus for distillation without a dataset: the source's own text, with copy spans.

It is a stream in the cache directory that grows by one shard at a time. So generation resumes after
a kill, and a longer run, or one with another n_kv_head, reuses what exists.
"""

import hashlib
import os
import random
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from tqdm import tqdm

from nanogqa.conversion.calibration import shuffle_and_augment
from nanogqa.conversion.source_text import SourceText
from nanogqa.corpus.batches import Split
from nanogqa.corpus.token_files import Corpus, select_dtype
from nanogqa.formats.checkpoint import Checkpoint
from nanogqa.formats.sources import compute_weights_digest
from nanogqa.utils.files import get_cache_directory

VERSION = 1  # of the mixture. Another value starts another stream
CPU_SHARD_SIZE = 32  # sequences
GPU_SHARD_SIZE = 576  # with 1,024 tokens each, their passages nearly fill four batches of 512
VAL_SEQUENCE_COUNT = 8


class GeneratedSplit(Split):
    """Sequences of block_size + 1 tokens, read in order and whole, so no copy span is cut."""

    def get_train_offsets(self, seed: int, sample_indices: Iterable[int]) -> list[int]:
        return [index * (self.block_size + 1) for index in sample_indices]

    def get_eval_offsets(self, count: int) -> list[int]:
        count = min(count or VAL_SEQUENCE_COUNT, VAL_SEQUENCE_COUNT)
        return self.get_train_offsets(0, range(count))


def compute_stream_id(source: Checkpoint, seed: int, block_size: int) -> str:
    """The fingerprint. It does not hash the tokens, which another device would sample otherwise."""
    key = (VERSION, compute_weights_digest(source), seed, block_size)
    return hashlib.sha256(repr(key).encode()).hexdigest()


def generate_shard(text: SourceText, sequence_count: int, length: int, seed: str) -> torch.Tensor:
    random.seed(seed)
    torch.manual_seed(random.getrandbits(63))
    return shuffle_and_augment(text.build_sequences(sequence_count, length), text.tokenizer)


def extend_token_file(
    path: Path, text: SourceText, sequence_count: int, shard_size: int, length: int
) -> None:
    """Append shards until the file has `sequence_count` sequences."""
    dtype = np.dtype(select_dtype(text.tokenizer))
    sequence_bytes = length * dtype.itemsize
    with path.open("ab") as file:
        stored_count = file.tell() // sequence_bytes
        file.truncate(stored_count * sequence_bytes)  # a kill may have cut the last sequence
        starts = range(stored_count, sequence_count, shard_size)
        for start in tqdm(starts, f"generating {path.name}", unit="shard", delay=1, leave=False):
            seed = f"{path.parent.name} {path.name} {start}"
            tokens = generate_shard(text, shard_size, length, seed)
            file.write(tokens.numpy().astype(dtype).tobytes())
            file.flush()
            os.fsync(file.fileno())


def generate_corpus(
    source: Checkpoint, stream_id: str, block_size: int, sequence_count: int, device: torch.device
) -> Corpus:
    """A corpus with at least `sequence_count` training sequences, for GeneratedSplit."""
    directory = get_cache_directory("generated") / Path(stream_id).name[:24]
    directory.mkdir(parents=True, exist_ok=True)
    length = block_size + 1
    # The size of a shard, not of the run, selects the precision, so all runs get the same stream.
    text = SourceText(source, CPU_SHARD_SIZE * length, device)
    shard_size = GPU_SHARD_SIZE if text.device.type == "cuda" else CPU_SHARD_SIZE
    with FileLock(f"{directory}.lock"):
        val_count = VAL_SEQUENCE_COUNT
        extend_token_file(directory / "val.bin", text, val_count, val_count, length)
        extend_token_file(directory / "train.bin", text, sequence_count, shard_size, length)
    return Corpus(directory, source.tokenizer, select_dtype(source.tokenizer), stream_id)
