"""Token files -> batches. A batch depends only on the seed and the step."""

import math
import random
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nanogqa.corpus.token_files import Corpus

PREFETCH_BATCH_COUNT = 2
IGNORED_TARGET = -1  # GPT.compute_loss ignores negative targets


def count_epoch_windows(token_count: int, block_size: int) -> int:
    """One fewer than fit, so that each epoch can shift them."""
    return max(1, (token_count - 1) // block_size - 1)


def copy_to_device(array: NDArray[np.int64], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the inputs and targets in `array` (2, B, T). A CUDA copy is asynchronous."""
    tokens = torch.from_numpy(array)
    if device.type == "cuda":
        tokens = tokens.pin_memory()
    x, y = tokens.to(device, non_blocking=device.type == "cuda")
    return x, y


class Split:
    """Windows of block_size + 1 tokens, read from disk on demand."""

    def __init__(self, corpus: Corpus, name: str, block_size: int) -> None:
        self.open_file(corpus, name, block_size)
        self.n_windows = (self.n_tokens - 1) // block_size
        if self.n_windows < 1:
            raise ValueError(
                f"the {name} split has {self.n_tokens} tokens, but block_size={block_size} needs "
                f"{block_size + 1}. Add text or lower block_size."
            )

    def open_file(self, corpus: Corpus, name: str, block_size: int) -> None:
        self.path = corpus.directory / f"{name}.bin"
        self.dtype = np.dtype(corpus.dtype)
        self.block_size = block_size
        self.vocab_size = corpus.tokenizer.vocab_size
        self.fingerprint = corpus.fingerprint
        self.n_tokens = corpus.count_tokens(name)

    def get_train_offsets(self, seed: int, sample_indices: Iterable[int]) -> list[int]:
        """Return the token offset of each sample of the infinite training stream.

        Each epoch shifts the windows and visits every one once. A stride that is coprime to the
        window count permutes them in constant memory.
        """
        window_count = count_epoch_windows(self.n_tokens, self.block_size)
        spare_token_count = self.n_tokens - window_count * self.block_size
        offsets = []
        current_epoch = None
        for sample_index in sample_indices:
            epoch, index = divmod(sample_index, window_count)
            if epoch != current_epoch:
                current_epoch = epoch
                rng = random.Random(f"{seed} {epoch}")
                shift = rng.randrange(spare_token_count)
                first_window = rng.randrange(window_count)
                # A stride near the golden ratio spreads consecutive samples evenly.
                stride = int(window_count * rng.uniform(0.615, 0.621))
                while math.gcd(stride, window_count) != 1:
                    stride += 1
            offsets.append(shift + (first_window + index * stride) % window_count * self.block_size)
        return offsets

    def count_train_targets(self, seed: int, sample_indices: Sequence[int]) -> int:
        """Return how many targets of those samples are not IGNORED_TARGET, without reading them."""
        return len(sample_indices) * self.block_size

    def get_eval_offsets(self, count: int) -> list[int]:
        """Return the token offsets of up to `count` evenly spaced windows, or of all for 0."""
        count = min(count or self.n_windows, self.n_windows)
        return [index * self.n_windows // count * self.block_size for index in range(count)]

    def get_unpadded_windows(self, count: int) -> Tensor:
        """Return up to `count` evenly spaced windows of block_size + 1 tokens, all of them text."""
        x, y = self.get_batch(self.get_eval_offsets(count), torch.device("cpu"))
        return torch.cat([x, y[:, -1:]], dim=1)

    def get_batch(self, offsets: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return inputs and targets, each (len(offsets), block_size)."""
        return copy_to_device(self.read_tokens(offsets), device)

    def prefetch_batches(
        self, offset_lists: Iterable[Sequence[int]], device: torch.device
    ) -> Generator[tuple[Tensor, Tensor]]:
        """`get_batch` for each list, while a thread reads the next ones from disk.

        That thread calls no CUDA function, which would fail the capture of a CUDA graph.
        """
        with ThreadPoolExecutor(1) as reader:
            reads = (reader.submit(self.read_tokens, offsets) for offsets in offset_lists)
            pending = deque(islice(reads, PREFETCH_BATCH_COUNT))
            while pending:
                tokens = pending.popleft().result()
                batch = copy_to_device(tokens, device)
                pending.extend(islice(reads, 1))
                yield batch

    def read_tokens(self, offsets: Sequence[int]) -> NDArray[np.int64]:
        """Return inputs and targets as one array (2, len(offsets), block_size)."""
        windows = np.empty((len(offsets), self.block_size + 1), self.dtype)
        with self.path.open("rb", buffering=0) as file:
            for window, offset in zip(windows, offsets, strict=True):
                file.seek(offset * self.dtype.itemsize)
                if file.readinto(window) != window.nbytes or window.max() >= self.vocab_size:
                    raise ValueError(
                        f"{self.path} is truncated or has ids beyond its tokenizer's "
                        f"vocab_size={self.vocab_size}, near token {offset}"
                    )
        return np.stack([windows[:, :-1], windows[:, 1:]]).astype(np.int64)
