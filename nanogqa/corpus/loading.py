"""Selects the Split class that reads a corpus."""

from nanogqa.corpus.batches import Split
from nanogqa.corpus.chat_batches import ChatSplit
from nanogqa.corpus.shard_batches import ShardedSplit
from nanogqa.corpus.token_files import Corpus


def open_split(corpus: Corpus, name: str, block_size: int) -> Split:
    """`name` is train or val."""
    if corpus.is_chat:
        return ChatSplit(corpus, name, block_size)
    if corpus.later_shards and name == "train":
        return ShardedSplit(corpus, block_size)
    return Split(corpus, name, block_size)
