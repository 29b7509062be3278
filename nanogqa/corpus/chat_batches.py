"""Batches of a chat corpus: one whole conversation in each row, padded on the right."""

import random
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanogqa.corpus.batches import IGNORED_TARGET, Split
from nanogqa.corpus.chat_files import INDEX_DTYPE
from nanogqa.corpus.token_files import Corpus
from nanogqa.utils.console import log_message

MAX_SKIPPED_FRACTION = 0.5  # of a split's conversations, for being longer than block_size


@lru_cache(maxsize=4)
def get_epoch_order(seed: int, epoch: int, count: int) -> NDArray[np.integer]:
    """Unlike np.random.Generator, RandomState gives the same stream in every NumPy release."""
    epoch_seed = random.Random(f"{seed} {epoch}").getrandbits(32)
    return np.random.RandomState(epoch_seed).permutation(count)


class ChatSplit(Split):
    """Each offset is that of a conversation's first token. Every row has a target."""

    def __init__(self, corpus: Corpus, name: str, block_size: int) -> None:
        if not corpus.count_tokens(name):
            log_message(f"The {name} split has no conversation, so it uses the train split's.")
            name = "train"
        self.open_file(corpus, name, block_size)
        index = np.fromfile(self.path.with_suffix(".index"), INDEX_DTYPE)
        token_counts = index["token_count"]
        fits = token_counts <= block_size + 1  # the last token is not an input
        self.offsets = (token_counts.cumsum() - token_counts)[fits]
        self.index = index[fits]
        self.n_windows = len(self.index)
        self.report_lengths(name, token_counts)

    def report_lengths(self, name: str, token_counts: NDArray[np.int64]) -> None:
        skipped_count = len(token_counts) - self.n_windows
        required_block_size = token_counts.max() - 1
        problem = (
            f"{skipped_count:,} of the {name} split's {len(token_counts):,} conversations are "
            f"longer than block_size={self.block_size}. The longest needs "
            f"block_size={required_block_size}"
        )
        if skipped_count > MAX_SKIPPED_FRACTION * len(token_counts):
            raise ValueError(f"{problem}. Raise block_size, or shorten or remove them.")
        if skipped_count:
            log_message(f"{problem}. They are skipped, because a conversation is never cut.")
        if name == "train":
            token_count = self.index["token_count"].sum()
            padding_fraction = 1 - (token_count / self.n_windows - 1) / self.block_size
            log_message(
                f"Chat: the loss covers the assistant's {self.index['target_count'].sum():,} of "
                f"{token_count:,} tokens. With one conversation in each row, "
                f"{padding_fraction:.0%} of a batch is padding. The longest needs "
                f"block_size={required_block_size}."
            )

    def get_train_rows(self, seed: int, sample_indices: Iterable[int]) -> list[int]:
        """Indices into self.index. Each epoch visits every conversation once."""
        positions = (divmod(sample_index, self.n_windows) for sample_index in sample_indices)
        return [get_epoch_order(seed, epoch, self.n_windows)[index] for epoch, index in positions]

    def get_train_offsets(self, seed: int, sample_indices: Iterable[int]) -> list[int]:
        return self.offsets[self.get_train_rows(seed, sample_indices)].tolist()

    def count_train_targets(self, seed: int, sample_indices: Sequence[int]) -> int:
        return int(self.index["target_count"][self.get_train_rows(seed, sample_indices)].sum())

    def get_eval_offsets(self, count: int) -> list[int]:
        count = min(count or self.n_windows, self.n_windows)
        return self.offsets[np.arange(count) * self.n_windows // count].tolist()

    def get_unpadded_windows(self, count: int) -> Tensor:
        """Each is consecutive conversations, and wraps around at the end of the file."""
        available_count = max(1, self.n_tokens // self.block_size)
        offsets = self.get_eval_offsets(min(count or available_count, available_count))
        indices = np.add.outer(offsets, np.arange(self.block_size + 1)) % self.n_tokens
        return torch.tensor(np.memmap(self.path, self.dtype, "r")[indices].astype(np.int64))

    def read_tokens(self, offsets: Sequence[int]) -> NDArray[np.int64]:
        """Attention is causal, so the padding after a conversation does not affect its targets."""
        ids = np.zeros((len(offsets), self.block_size + 1), np.int64)
        is_target = np.zeros(ids.shape, bool)
        token_counts = self.index["token_count"][self.offsets.searchsorted(offsets)]
        mask_path = self.path.with_suffix(".mask")
        for row, (offset, count) in enumerate(zip(offsets, token_counts, strict=True)):
            byte_offset = offset * self.dtype.itemsize
            ids[row, :count] = np.fromfile(self.path, self.dtype, count, offset=byte_offset)
            is_target[row, :count] = np.fromfile(mask_path, bool, count, offset=offset)
        targets = np.where(is_target, ids, IGNORED_TARGET)
        return np.stack([ids[:, :-1], targets[:, 1:]])
