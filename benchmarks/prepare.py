"""Throughput and peak memory of `prepare` at two sizes, against tiktoken alone on all cores."""

import gzip
import json
import os
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common import run_python
from nanogqa import configurator
from nanogqa.tokenizer import Tokenizer, create_gpt2_spec

PREPARE_SCRIPT = """
import sys
from benchmarks.common import get_peak_memory
from nanogqa.corpus.prepare import prepare_corpus
prepare_corpus(sys.argv[1], "gpt2")
print(get_peak_memory())
"""


@dataclass
class PrepareBenchmark:
    """python -m benchmarks.prepare --text=wikitext2-valid.txt"""

    text: str = ""  # repeated up to each size
    megabytes: tuple[int, ...] = (100, 1000)  # the sizes


def measure_tiktoken_seconds(text: str, copy_count: int) -> float:
    """For its batch call, on text that is already in memory."""
    encoding = Tokenizer(create_gpt2_spec()).tiktoken_backend
    chunks = [text[i : i + 2**16] for i in range(0, len(text), 2**16)] * copy_count
    start = time.perf_counter()
    for i in range(0, len(chunks), 256):
        encoding.encode_ordinary_batch(chunks[i : i + 256], num_threads=os.cpu_count() or 1)
    return time.perf_counter() - start


def compare_compressed(text: str, megabytes: int) -> None:
    """The same records as .jsonl and as .jsonl.gz, which repeats one gzip member."""
    records = (json.dumps({"text": text[i : i + 4000]}) for i in range(0, len(text), 4000))
    uncompressed = "".join(f"{record}\n" for record in records).encode()
    copy_count = round(megabytes * 1e6 / len(uncompressed))
    for name, content in (
        ("corpus.jsonl", uncompressed),
        ("corpus.jsonl.gz", gzip.compress(uncompressed)),
    ):
        with tempfile.TemporaryDirectory() as directory:
            os.environ["NANOGQA_CACHE"] = directory
            with Path(directory, name).open("wb") as file:
                file.writelines([content] * copy_count)
            seconds, peak_bytes = run_python("-c", PREPARE_SCRIPT, Path(directory, name))
        rate = copy_count * len(uncompressed) / 1e6 / seconds
        print(f"  {name}: {rate:.1f} MB/s of records; peak {int(peak_bytes) / 2**20:.0f} MiB")


def main(overrides: configurator.Settings) -> None:
    config = PrepareBenchmark(**overrides)
    text = Path(config.text).read_bytes()
    for megabytes in config.megabytes:
        with tempfile.TemporaryDirectory() as directory:
            os.environ["NANOGQA_CACHE"] = directory
            path = Path(directory, "corpus.txt")
            half_copy_count = max(1, round(megabytes * 1e6 / len(text) / 2))
            with path.open("wb") as file:
                file.writelines([text] * 2 * half_copy_count)
            # tiktoken encodes one half before `prepare` and one after, to cancel drift in load.
            tiktoken_seconds = measure_tiktoken_seconds(text.decode(), half_copy_count)
            seconds, peak_bytes = run_python("-c", PREPARE_SCRIPT, path)
            tiktoken_seconds += measure_tiktoken_seconds(text.decode(), half_copy_count)
            rate = path.stat().st_size / 1e6 / seconds
            tiktoken_rate = path.stat().st_size / 1e6 / tiktoken_seconds
        print(
            f"{megabytes} MB: {rate:.1f} MB/s, {rate / tiktoken_rate:.0%} of tiktoken's "
            f"{tiktoken_rate:.1f}; peak {int(peak_bytes) / 2**20:.0f} MiB"
        )
        compare_compressed(text.decode(), megabytes)


if __name__ == "__main__":
    configurator.run_command(main, PrepareBenchmark)
