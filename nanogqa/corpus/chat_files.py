"""Writes the token files of a chat corpus. Each split has three:

.bin    the ids of its conversations, concatenated
.mask   one byte for each token: 1 if it is a target, which means that the assistant generates it
.index  one INDEX_DTYPE entry for each conversation
"""

from collections.abc import Iterable
from itertools import batched
from pathlib import Path

import numpy as np

from nanogqa.tokenizer import Tokenizer
from nanogqa.tokenizer.assistant_mask import RenderedChat, encode_with_mask

INDEX_DTYPE = np.dtype([("token_count", "<i8"), ("target_count", "<i8")])
ENCODE_BATCH_SIZE = 128  # conversations


def write_conversations(
    token_path: Path, chats: Iterable[RenderedChat], tokenizer: Tokenizer, dtype: str
) -> int:
    """Returns the number written. One with no target is skipped, as its mean loss is NaN."""
    written_count = 0
    with (
        token_path.open("wb") as token_file,
        token_path.with_suffix(".mask").open("wb") as mask_file,
        token_path.with_suffix(".index").open("wb") as index_file,
    ):
        for batch in batched(chats, ENCODE_BATCH_SIZE):
            for ids, mask in encode_with_mask(tokenizer, list(batch)):
                mask[:1] = False  # no input precedes the first token
                if mask.any():
                    token_file.write(np.array(ids, dtype).tobytes())
                    mask_file.write(mask.tobytes())
                    index_file.write(np.array((len(ids), mask.sum()), INDEX_DTYPE).tobytes())
                    written_count += 1
    return written_count


def find_val_byte_offsets(directory: Path, dtype: str, max_val_tokens: int) -> dict[str, int]:
    """By file suffix, where the last 10% of the training conversations begin.

    At least one conversation is held out, unless there is only one.
    """
    token_counts = np.fromfile(directory / "train.index", INDEX_DTYPE)["token_count"]
    count_within_limit = int((token_counts[::-1].cumsum() <= max_val_tokens).sum())
    val_count = max(1, min(len(token_counts) // 10, count_within_limit))
    train_count = max(1, len(token_counts) - val_count)
    train_token_count = int(token_counts[:train_count].sum())
    return {
        ".bin": train_token_count * np.dtype(dtype).itemsize,
        ".mask": train_token_count,
        ".index": train_count * INDEX_DTYPE.itemsize,
    }
