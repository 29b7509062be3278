"""The wall time of `python sample.py`, against unbatched generation without a KV cache."""

import statistics
import time
from dataclasses import dataclass

import torch

from benchmarks.common import run_python
from nanogqa import configurator, load
from nanogqa.inference.prompts import encode_prompt
from nanogqa.model import Sampler
from nanogqa.sample import SampleConfig


@dataclass
class SampleBenchmark:
    """python -m benchmarks.sample"""

    out_dir: str = "out/gqa8_shakespeare"  # a trained run


@torch.no_grad()
def main(overrides: configurator.Settings) -> None:
    run_directory = SampleBenchmark(**overrides).out_dir
    defaults = SampleConfig()
    flags = [f"--out_dir={run_directory}", "--device=cpu", "--ignore_eos"]
    sample_seconds = statistics.median(run_python("sample.py", *flags)[0] for _ in range(5))
    model, tokenizer = load(run_directory, "cpu")
    sampler = Sampler(defaults.temperature, defaults.top_k or 0)
    start = time.perf_counter()
    for _ in range(10):
        idx = torch.tensor([encode_prompt(defaults.start, tokenizer)])
        for _ in range(defaults.max_new_tokens):
            logits = model(idx[:, -model.config.block_size :], last_only=True)[:, 0]
            idx = torch.cat([idx, sampler(logits, torch.rand(1, 1))], dim=1)
    uncached_seconds = time.perf_counter() - start
    print(
        f"sample.py, startup included: {sample_seconds:.2f} s. "
        f"Uncached loop alone: {uncached_seconds:.1f} s ({uncached_seconds / sample_seconds:.1f}x)"
    )


if __name__ == "__main__":
    configurator.run_command(main, SampleBenchmark)
