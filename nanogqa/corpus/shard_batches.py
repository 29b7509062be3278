"""Batches of a corpus whose shards are tokenized separately."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby

import numpy as np
from numpy.typing import NDArray

from nanogqa.corpus.batches import Split, count_epoch_windows
from nanogqa.corpus.token_files import Corpus


class ShardedSplit(Split):
    """The training stream visits the shards in order, so adding one changes no earlier sample.

    Offsets count through the concatenated shards. Evaluation offsets are in the first shard.
    """

    def __init__(self, corpus: Corpus, block_size: int) -> None:
        super().__init__(corpus, "train", block_size)
        self.shards = [Split(shard, "train", block_size) for shard in corpus.list_shards()]
        token_counts = [shard.n_tokens for shard in self.shards]
        self.sample_counts = [count_epoch_windows(count, block_size) for count in token_counts]
        self.first_offsets = list(accumulate(token_counts, initial=0))
        self.first_samples = list(accumulate(self.sample_counts, initial=0))

    def locate_sample(self, sample_index: int) -> tuple[int, int]:
        """The index of its shard, and its index in that shard's own training stream."""
        epoch, index = divmod(sample_index, self.first_samples[-1])
        shard_index = bisect_right(self.first_samples, index) - 1
        index -= self.first_samples[shard_index]
        return shard_index, epoch * self.sample_counts[shard_index] + index

    def get_train_offsets(self, seed: int, sample_indices: Iterable[int]) -> list[int]:
        offsets = []
        locations = map(self.locate_sample, sample_indices)
        for shard_index, group in groupby(locations, key=lambda location: location[0]):
            shard_offsets = self.shards[shard_index].get_train_offsets(seed, [i for _, i in group])
            offsets += [self.first_offsets[shard_index] + offset for offset in shard_offsets]
        return offsets

    def read_tokens(self, offsets: Sequence[int]) -> NDArray[np.int64]:
        rows = []
        for offset in offsets:
            shard_index = bisect_right(self.first_offsets, offset) - 1
            shard_offset = offset - self.first_offsets[shard_index]
            rows.append(self.shards[shard_index].read_tokens([shard_offset]))
        return np.concatenate(rows, axis=1)
